"""The GPU's layer-by-layer path: prompts, and the decode steps that the megakernel does not take.

A batch is padded to the next of a fixed set of sizes, and each size is one CUDA graph. Its inputs reach the device in
one copy, and nothing here waits for the device, so the host can queue several passes ahead.

A pipeline stage receives and sends the residual stream around its graph, in stream order. On a rank that cannot run the
megakernel whole, the graphs for few decoding rows hold its parts instead of the layers' kernels.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ling.batch import BLOCK_TOKENS, CARRY, PAD, Batch
from ling.kernels.decode.host import MegakernelParts
from ling.kernels.prompt import attention_work, tiles
from ling.kernels.prompt.launch import compile_only
from ling.mesh import Mesh
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.gpu_ops import GpuOps, GpuTokens
from ling.model.sampler import SCORED_LOGITS
from ling.model.weights import Weights

PROMPT_TOKENS = 8192
_STAGING_BUFFERS = 16  # passes that the host can queue before it waits for the oldest one's copy
_FIXED_SCRATCH = 192 * 2**20  # attention's partial results, cuBLAS's workspace, the graphs and the RoPE table


def scratch_bytes(config: ModelConfig, shard: Shard, max_rows: int, prompt_tokens: int = PROMPT_TOKENS) -> int:
    """Device memory that a `LayeredPath` takes beyond the weights and the cache."""
    attention = (3 * len(shard.heads) + 2 * len(shard.kv_heads)) * config.head_dim
    # A layer's expert outputs are still held while the next layer's are made.
    experts = (config.experts_per_token + 1) * (2 * config.hidden + len(shard.expert_width)) + 4 * config.experts
    sums = 8 * config.hidden if shard.tp > 1 else 0
    passed = 2 * config.hidden if len(shard.layers) < config.layers else 0
    halves = 6 * config.hidden + attention + len(shard.dense_width) + experts + sums + passed
    return _FIXED_SCRATCH + 2 * halves * max(prompt_tokens, max_rows) + _logits_bytes(shard, max_rows)


def _logits_bytes(shard: Shard, max_rows: int) -> int:
    """A batch's logits and those of a prompt that is being scored, with their copies."""
    return 4 * (max_rows * shard.head_rows + SCORED_LOGITS // shard.tp) * (2 if shard.tp == 1 else 3 * shard.tp + 1)


def _sizes(smallest: int, largest: int) -> list[int]:
    """Steps of a half or a third, and of 256 from 512 on."""
    sizes = [size for power in range(3, 9) for size in (2**power, 3 * 2**power // 2)] + list(range(512, largest, 256))
    return [size for size in sizes if smallest <= size < largest] + [largest]


def _seat(seats: NDArray[np.int32], tokens: NDArray[np.int32]) -> None:
    """Send `tokens` to the experts."""
    seats[0] = len(tokens)
    seats[1:][tokens] = np.arange(len(tokens), dtype=np.int32)


def _pad(words: NDArray[np.int32] | Tensor, fields: dict[str, slice]) -> None:
    """Make the inputs of a pass that is all padding."""
    words[: fields["tables"].start] = 0
    words[fields["places"]] = -1
    for name in ("seats", "last_seats"):
        words[fields[name]][1:] = -1


@dataclass
class _Bucket:
    """One padded size: where its inputs lie in the buffer, and its graph."""

    fields: dict[str, slice]
    tokens: GpuTokens
    run: int  # tokens in one piece of attention
    graph: torch.cuda.CUDAGraph | None = None


class LayeredPath:
    """Call `warm_up` once, then `logits` for each pass, or `run` on a pipeline stage that is not the last.

    With several ranks, all must be given the same batches. Only the last stage knows what was sampled, so with stages
    a batch has one step and no CARRY. `parts` read their rows from their own `Launches`, so describe a batch first.
    A prompt's pass waits for each layer's event in `restored` before it touches that layer's cache.
    """

    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        weights: Weights,
        cache: Tensor,
        mesh: Mesh,
        last_token: Tensor,
        max_rows: int,
        max_model_len: int,
        prompt_tokens: int = PROMPT_TOKENS,
        parts: MegakernelParts | None = None,
        restored: Sequence[torch.cuda.Event] = (),
    ) -> None:
        self._ops = GpuOps(config, shard, last_token, weights.expert_store.addresses if weights.expert_store else None)
        self._decoder = Decoder(config, shard, weights, mesh, self._ops, max_model_len)
        self._cache, self._max_rows, self._parts, self._restored = cache, max_rows, parts, restored
        self._table_blocks = -(-max_model_len // BLOCK_TOKENS)
        self._sizes = {True: _sizes(8, max_rows), False: _sizes(32, prompt_tokens)}
        if parts and max_rows > 1:
            self._sizes[True].insert(0, 1)
        layouts = {(kind, size): self._layout(kind, size) for kind, sizes in self._sizes.items() for size in sizes}
        words = max(fields["tables"].stop for fields in layouts.values())
        self._inputs = last_token.new_zeros(words)
        self._buckets = {key: self._bucket(key[0], fields) for key, fields in layouts.items()}
        staging = torch.zeros(_STAGING_BUFFERS, words, dtype=torch.int32, pin_memory=cache.is_cuda)
        self._staging = itertools.cycle([(row, torch.cuda.Event() if cache.is_cuda else None) for row in staging])
        self._hidden = weights.final_norm.new_zeros(max(prompt_tokens, max_rows), config.hidden)
        self._mesh, self._first_stage, self._last_stage = mesh, mesh.stage == 0, mesh.stage == mesh.pp - 1
        self._passed = torch.zeros_like(self._hidden[: None if mesh.pp > 1 else 0], dtype=torch.float32)
        self._live = 0

    @torch.no_grad()
    def warm_up(self) -> None:
        """Compile and load every kernel, and capture every graph. The cache is not touched."""
        shard = self._decoder.shard
        # The layers around the first with experts use every kernel that any layer does.
        first_moe = shard.moe_layers.start
        sample = range(max(shard.layers.start, first_moe - 2), min(shard.layers.stop, first_moe + 2))
        buckets = sorted(self._buckets.values(), key=lambda bucket: -len(bucket.tokens.ids))
        head_inputs = [self._hidden.new_zeros(rows, self._hidden.shape[1]) for rows in tiles.HEAD_TOKENS]

        def rehearse() -> None:
            for bucket in buckets:
                _pad(self._inputs, bucket.fields)
                self._forward(bucket, sample)
            for hidden in head_inputs if self._last_stage else ():
                self.logits_of(hidden)

        with compile_only():
            rehearse()
        rehearse()
        if self._cache.is_cuda:
            self._capture(buckets)
        if self._last_stage:
            # PyTorch keeps this block and cuts logits from it, instead of taking a new one for each larger size.
            self._hidden.new_empty(_logits_bytes(shard, self._max_rows), dtype=torch.uint8)
        with self._between_stages(1):  # NCCL connects two ranks at their first message
            pass

    @torch.no_grad()
    def logits(self, batch: Batch, step: int = 0) -> Tensor:
        """Queue one pass. Returns float32 [rows, vocabulary] for each row's last token; its rows may be strided.

        `step` counts the passes of a decoding batch. From 1 on, each row's token is its slot's `last_token`, and a row
        whose budget is spent writes nothing to the cache and has meaningless logits.
        """
        last = self.run(batch, step)
        return self.logits_of(self.hidden if batch.decoding else self._hidden[last])

    @torch.no_grad()
    def run(self, batch: Batch, step: int = 0) -> Tensor:
        """Queue this stage's layers. Returns where each row's last token is in `hidden`."""
        self._live = int(batch.lengths.sum())
        sizes = self._sizes[batch.decoding]
        if self._live > sizes[-1] or len(batch.lengths) > self._max_rows:
            raise ValueError(f"A pass takes at most {sizes[-1]} tokens in {self._max_rows} rows")
        bucket = self._buckets[batch.decoding, sizes[bisect.bisect_left(sizes, self._live)]]
        staging, copied = next(self._staging)
        if copied:
            copied.synchronize()
        words = self._fill(staging.numpy(), bucket, batch, step)
        self._inputs[:words].copy_(staging[:words], non_blocking=True)
        if self._parts:
            self._parts.step.fill_(step)
        with self._between_stages(self._live):
            if bucket.graph:
                bucket.graph.replay()
            else:
                self._forward(bucket)
        if copied:
            copied.record()
        return self._inputs[bucket.fields["last"]][: len(batch.lengths)]

    @property
    def hidden(self) -> Tensor:
        """[tokens, hidden] after the last norm, for the latest pass's tokens, row after row and without padding.

        Only each row's last token is complete, unless the batch is `scored`.
        """
        return self._hidden[: self._live]

    def logits_of(self, hidden: Tensor) -> Tensor:
        """For any contiguous rows of `hidden`. `scratch_bytes` covers `max_rows`, and a scored chunk."""
        return self._decoder.logits(hidden)

    def expert_reads(self) -> Tensor:
        """How many of this rank's experts the latest pass read, summed over the layers."""
        return self._ops.counts[:, :-1].count_nonzero()

    @contextmanager
    def _between_stages(self, tokens: int) -> Iterator[None]:
        """A rank's counterparts are those with the same share of the stages before and after."""
        mesh = self._mesh
        if not self._first_stage:
            dist.recv(self._passed[:tokens], mesh.rank - mesh.tp, mesh.pipeline)
        yield
        if not self._last_stage:
            dist.send(self._passed[:tokens], mesh.rank + mesh.tp, mesh.pipeline)

    def _layout(self, decoding: bool, size: int) -> dict[str, slice]:
        """The tables come last, so that only their used part is copied."""
        tile, rows = tiles.attention_tile(self._ops.card, decoding), min(size, self._max_rows)
        pieces = attention_work.most_pieces(size, rows, self._run(decoding), self._ops.pieces_wanted(tile))
        lengths = {
            "seats": 1 + size,
            "last_seats": 1 + size,
            "ids": size,
            "positions": size,
            "places": size,
            "last": rows,
        }
        lengths |= {"work": pieces * len(attention_work.FIELDS), "tables": rows * self._table_blocks}
        starts = itertools.accumulate(
            (-(-length // 4) * 4 for length in lengths.values()), initial=0
        )  # 16-byte aligned
        return {name: slice(start, start + lengths[name]) for name, start in zip(lengths, starts, strict=False)}

    def _run(self, decoding: bool) -> int:
        shard = self._decoder.shard
        return tiles.attention_tile(self._ops.card, decoding).rows * len(shard.kv_heads) // len(shard.heads)

    def _bucket(self, decoding: bool, fields: dict[str, slice]) -> _Bucket:
        views = {name: self._inputs[place] for name, place in fields.items() if name != "last"}
        views["work"] = views["work"].view(-1, len(attention_work.FIELDS))
        tokens = GpuTokens(**views, tile=tiles.attention_tile(self._ops.card, decoding))
        return _Bucket(fields, tokens, self._run(decoding))

    def _fill(self, words: NDArray[np.int32], bucket: _Bucket, batch: Batch, step: int) -> int:
        """Write a pass's inputs, and return how many words they take."""
        tables, tile, lengths = batch.block_tables[:, : self._table_blocks], bucket.tokens.tile, batch.lengths
        ids, starts, ends = batch.tokens[batch.tokens != PAD], batch.positions, lengths.cumsum(dtype=np.int32)
        order = routed = np.arange(len(ids), dtype=np.int32)
        if batch.decoding:  # a row is one token
            spent = step >= batch.budgets
            ids = np.where((ids == CARRY) | (step > 0), -1 - batch.slots, ids)
            starts, routed = np.where(spent, 0, starts + step), order[~spent]
        positions = order + (starts + lengths - ends).repeat(lengths)
        blocks = tables.take(np.arange(0, tables.size, tables.shape[1]).repeat(lengths) + positions // BLOCK_TOKENS)
        places = blocks * BLOCK_TOKENS + (positions & (BLOCK_TOKENS - 1))
        wanted = self._ops.pieces_wanted(tile)
        values = {
            "ids": ids,
            "positions": positions,
            "places": np.where(spent, -1, places) if batch.decoding else places,
            "last": ends - 1,
            "work": attention_work.cut(lengths, starts, tables.shape[1], bucket.run, tile.positions, wanted),
            "tables": tables,
        }
        _pad(words, bucket.fields)
        for name, value in values.items():
            words[bucket.fields[name]][: value.size] = value.ravel()
        _seat(words[bucket.fields["seats"]], routed)
        _seat(words[bucket.fields["last_seats"]], routed if batch.decoding or batch.scored is not None else ends - 1)
        return bucket.fields["tables"].start + tables.size

    def _forward(self, bucket: _Bucket, layers: range | None = None) -> None:
        ops, weights, tokens = self._ops, self._decoder.weights, bucket.tokens
        ops.begin(tokens, () if tokens.tile.decoding else self._restored)
        passed = self._passed[: len(tokens.ids)]
        stream = ops.embed(tokens.ids, weights.embedding) if self._first_stage else passed
        branch = None
        if self._parts and tokens.tile.decoding and len(stream) <= self._parts.most_rows:
            self._run_parts(self._parts, stream)
        else:
            branch = self._decoder.run_layers(stream, tokens, self._cache, layers)  # type: ignore[arg-type]
        ops.add_norm(stream, branch, weights.final_norm, self._hidden[: len(stream)])  # also completes `stream`
        if self._first_stage and not self._last_stage:
            passed.copy_(stream)
        if weights.expert_store and tokens.tile.decoding:
            weights.expert_store.uses.add_(ops.counts[:, :-1].clamp(max=1))

    def _run_parts(self, parts: MegakernelParts, stream: Tensor) -> None:
        branches = 2 * len(self._decoder.layers)
        at_once = 1 if self._mesh.tp > 1 else branches
        for first in range(0, branches, at_once):
            parts.run_part(stream, self._cache, range(first, first + at_once))
            self._mesh.all_reduce(stream)

    def _capture(self, buckets: list[_Bucket]) -> None:
        """Largest first, so that the others fit in the memory that it took."""
        pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            self._hidden[:64] @ self._hidden[:64].T  # cuBLAS sets up each stream on first use, which cannot be captured
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            for bucket in buckets:
                bucket.graph = torch.cuda.CUDAGraph()
                bucket.graph.capture_begin(pool, capture_error_mode="thread_local")
                self._forward(bucket)
                bucket.graph.capture_end()

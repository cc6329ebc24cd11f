"""Fills one rank's `Weights` from a checkpoint or at random, a bounded piece at a time."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ling.model.checkpoint import Checkpoint
from ling.model.config import GATE_RUN, TILE_ROWS, Format, Formats, ModelConfig, Shard
from ling.model.disk_experts import DiskExperts, ExpertCache
from ling.model.expert_store import ExpertStore, pinned_like
from ling.model.importance import column_importance
from ling.model.layout import Layout, MlpLayout, Source, Span, Stored
from ling.model.matrix import Matrix
from ling.model.memory import resident_experts
from ling.model.quantize import quantize_fp8, quantize_groups
from ling.model.random_weights import RandomSource
from ling.model.schemes import BITS, GROUP_COLUMNS, UNQUANTIZED, matrix_formats
from ling.model.weights import Mlp, Weights

_PIECE_WEIGHTS = {"cuda": 2**25, "cpu": 2**21}  # read and converted at once by one thread
_MOST_THREADS = 8

Run = tuple[Span, ...]  # consecutive rows of a matrix: one span, or a gate's and an up's to interleave
Place = Callable[[Tensor], Tensor] | None  # allocates the like of a meta tensor; None allocates on the device


@dataclass(frozen=True)
class _Piece:
    target: Matrix  # [rows, columns]; rows past those of the runs are zeroed
    runs: Sequence[Run]  # of equal length, and after the same norm
    columns: range

    def fill(self, source: Source, importance: dict[Stored | None, Tensor]) -> int:
        values, scales = source.read([span for run in self.runs for span in run])
        values = self._arrange(values, 1)
        if self.target.bits == UNQUANTIZED:
            self.target.data.copy_(values)
        elif scales is None and self.target.floating:
            self.target.store(*quantize_fp8(values))
        elif scales is None:
            norm = self.runs[0][0].tensor.norm
            self.target.store(*quantize_groups(values, self.target.bits, importance.get(norm)))
        else:
            self.target.store(values, self._arrange(scales, GROUP_COLUMNS[self.target.bits]))
        return self.target.nbytes

    def _arrange(self, values: Tensor, group: int) -> Tensor:
        values = values[:, self.columns.start // group : self.columns.stop // group]
        if len(self.runs[0]) == 2:
            values = values.unflatten(0, (len(self.runs), 2, -1, GATE_RUN)).transpose(1, 2).flatten(0, 3)
        padding = self.target.shape[0] - len(values)
        return F.pad(values, (0, 0, 0, padding)) if padding else values


class _Plan:
    """Allocates a rank's tensors, and lists the pieces that will fill them."""

    def __init__(self, config: ModelConfig, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.shard, self.device, self.dtype = config, shard, device, dtype
        self.pieces: list[_Piece] = []

    def weights(self, layout: Layout, formats: Formats, place_experts: Place = None) -> Weights:
        c, shard = self.config, self.shard
        layers = [layout.layers[index] for index in shard.layers]
        dense, moe = layers[: len(shard.dense_layers)], layers[len(shard.dense_layers) :]
        q_rows, kv_rows = (range(h.start * c.head_dim, h.stop * c.head_dim) for h in (shard.heads, shard.kv_heads))
        qkv = [(span[rows],) for at in layers for span, rows in zip(at.qkv, (q_rows, kv_rows, kv_rows), strict=True)]
        experts = [at.experts[index] for at in moe for index in shard.experts]
        if c.tied_head and not formats.head:
            embedding = self.tensor((shard.tp * shard.head_rows, c.hidden), [layout.embedding])
            head = Matrix(UNQUANTIZED, embedding.split(shard.head_rows)[shard.rank])
        else:
            embedding = self.tensor((c.vocab_size, c.hidden), [layout.embedding])
            head = self.matrix((shard.head_rows, c.hidden), formats.head, [(layout.head[shard.vocabulary],)])
        qk_norms = [span for at in layers for span in at.qk_norm]
        routers = [at.router for at in moe if at.router]
        biases = [at.router_bias for at in moe if at.router_bias]
        return Weights(
            embedding=embedding[: c.vocab_size],
            attention_norm=self.tensor((len(layers), c.hidden), [at.attention_norm for at in layers]),
            qkv=self.matrix((len(layers), len(q_rows) + 2 * len(kv_rows), c.hidden), formats.qkv, qkv),
            qk_norm=self.tensor((len(layers), 2, c.head_dim), qk_norms) if qk_norms else None,
            output=self.matrix(
                (len(layers), c.hidden, len(q_rows)), formats.output, [(at.output,) for at in layers], q_rows
            ),
            mlp_norm=self.tensor((len(layers), c.hidden), [at.mlp_norm for at in layers]),
            dense=self.mlp((len(dense),), formats.dense, [at.mlp for at in dense if at.mlp], shard.dense_width),
            router=self.tensor((len(moe), c.experts, c.hidden), routers) if routers else None,
            router_bias=self.tensor((len(moe), c.experts), biases, torch.float32) if biases else None,
            shared=self.mlp((len(moe),), formats.shared, [at.mlp for at in moe if at.mlp], shard.shared_width),
            experts=self.mlp(
                (len(moe), len(shard.experts)), formats.experts, experts, shard.expert_width, place_experts
            ),
            final_norm=self.tensor((c.hidden,), [layout.final_norm]),
            head=head,
        )

    def mlp(
        self, leading: tuple[int, ...], held: Format | None, mlps: list[MlpLayout], width: range, place: Place = None
    ) -> Mlp | None:
        if not mlps:
            return None
        hidden = self.config.hidden
        return Mlp(
            self.matrix(
                (*leading, 2 * len(width), hidden), held, [(m.gate[width], m.up[width]) for m in mlps], None, place
            ),
            self.matrix((*leading, hidden, len(width)), held, [(m.down,) for m in mlps], width, place),
        )

    def tensor(self, shape: tuple[int, ...], spans: list[Span], dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self._add_pieces(Matrix(UNQUANTIZED, tensor.view(-1, shape[-1])), [(span,) for span in spans], range(shape[-1]))
        return tensor

    def matrix(
        self,
        shape: tuple[int, ...],
        held: Format | None,
        runs: Sequence[Run],
        columns: range | None = None,
        place: Place = None,
    ) -> Matrix:
        matrix = Matrix.empty(shape, BITS[held], self.dtype, "meta" if place else self.device, held == "fp8")
        if place:
            matrix = matrix.map(place)
        self._add_pieces(matrix, runs, columns or range(shape[-1]))
        return matrix

    def _add_pieces(self, matrix: Matrix, runs: Sequence[Run], columns: range) -> None:
        if matrix.data.is_meta:
            return
        run_columns = len(runs[0]) * runs[0][0].tensor.shape[-1]
        most_rows = max(1, _PIECE_WEIGHTS[self.device.type] // run_columns // TILE_ROWS) * TILE_ROWS
        start = 0
        for batch in _batches(runs, most_rows):
            stop = start + sum(len(span.rows) for run in batch for span in run)
            if matrix.bits != UNQUANTIZED:
                stop += -stop % TILE_ROWS  # only the head's last piece is ragged
            self.pieces.append(_Piece(matrix.rows(start, stop), batch, columns))
            start = stop
        padding = matrix.rows(start, torch.Size(matrix.shape[:-1]).numel())
        padding.data.zero_()
        if padding.scales is not None:
            padding.scales.zero_()


def _batches(runs: Sequence[Run], most_rows: int) -> Iterator[list[Run]]:
    """Cut long runs, and gather like neighbours, so that each batch has up to `most_rows` a span."""
    cut = (
        tuple(span[range(start, start + most_rows)] for span in run)
        for run in runs
        for start in range(0, len(run[0].rows), most_rows)
    )
    for (rows, _), equal in itertools.groupby(cut, key=lambda run: (len(run[0].rows), run[0].tensor.norm)):
        while batch := list(itertools.islice(equal, most_rows // rows)):
            yield batch


def _fill(
    pieces: list[_Piece], source: Source, importance: dict[Stored | None, Tensor], threads: int, quiet: bool
) -> None:
    total = sum(piece.target.nbytes for piece in pieces)
    with (
        ThreadPoolExecutor(threads, "load") as pool,
        tqdm(
            desc="Loading weights", total=total, unit="B", unit_scale=True, delay=1, mininterval=1, disable=quiet
        ) as bar,
    ):
        for size in pool.map(lambda piece: piece.fill(source, importance), pieces):
            bar.update(size)


def empty_weights(
    config: ModelConfig, shard: Shard, quantize: Format | None = None, dtype: torch.dtype = torch.bfloat16
) -> Weights:
    """The right shapes on the meta device, for compiling kernels without a GPU."""
    return _Plan(config, shard, torch.device("meta"), dtype).weights(Layout(config), matrix_formats(config, quantize))


def load_weights(
    folder: str | Path | None,
    config: ModelConfig,
    shard: Shard,
    device: torch.device | str,
    dtype: torch.dtype,
    quantize: Format | None = None,
    random: bool = False,
    expert_memory: int | None = None,
) -> Weights:
    """`folder` is not read for random weights. A quantised checkpoint stays as it is.

    `expert_memory` bounds the bytes of routed experts on the device. The rest stay in RAM, or on disk.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())  # the threads below have their own current device
    formats = matrix_formats(config, quantize)
    Shard.of(config, shard.tp, shard.ep, tiled=formats != Formats())  # refuses a split that cuts a block
    layout = Layout(config)
    source: Source = RandomSource(device) if random or folder is None else Checkpoint(folder, config, device, layout)
    importance = column_importance(source, layout)
    plan = _Plan(config, shard, device, dtype)
    slots = resident_experts(config, shard, dtype.itemsize, quantize, expert_memory)
    elsewhere = pinned_like if device.type == "cuda" else torch.empty_like  # on a CPU, experts stay as shapes
    with torch.inference_mode(False):  # which is a setting of one thread
        weights = plan.weights(layout, formats, None if slots is None else elsewhere)
    if device.type == "cuda":
        threads = 1 if random else min(_MOST_THREADS, os.cpu_count() or 1)  # drawing only queues launches
    else:
        threads = min(_MOST_THREADS, torch.get_num_threads())
    _fill(plan.pieces, source, importance, threads, quiet=shard.rank > 0 or shard.layers.start > 0)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the scratch becomes room for the KV cache
    if slots is None or weights.experts is None:
        return weights
    if device.type == "cuda":
        with torch.inference_mode(False):
            return replace(weights, expert_store=ExpertStore(weights.experts, slots, device))
    experts = [layout.layers[layer].experts[index] for layer in shard.moe_layers for index in shard.experts]

    def read_expert(number: int) -> Mlp:
        plan = _Plan(config, shard, device, dtype)
        expert = plan.mlp((), formats.experts, [experts[number]], shard.expert_width)
        for piece in plan.pieces:
            piece.fill(source, importance)
        assert expert
        return expert

    cache, numbers = ExpertCache(read_expert, len(experts), slots), np.arange(len(experts))
    stack = DiskExperts(weights.experts.gate_up, weights.experts.down, cache, numbers.reshape(-1, len(shard.experts)))
    return replace(weights, experts=stack, expert_cache=cache)

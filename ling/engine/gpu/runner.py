"""Queues each batch's kernels and copies on one stream, and hands back a way to wait for the result."""

import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling.batch import PAD, Batch, Outcome, Scores
from ling.cache.host_tier import HostTier, staging_bytes
from ling.engine import budget
from ling.engine.gpu.binding import device_sampler, kernel_rows, megakernel, megakernel_parts, verifier, verifying_rows
from ling.engine.gpu.layered import PROMPT_TOKENS, LayeredPath
from ling.engine.gpu.memory import scratch_bytes
from ling.engine.gpu.pace import Pace
from ling.engine.gpu.peers import connect_peers
from ling.engine.gpu.rehearsal import rehearsal
from ling.engine.torch_runner import blank_outcome
from ling.kernels.decode.host import LOGIT_ROWS, MOST_STEPS, ROW_VARIANTS, Megakernel
from ling.kernels.prompt.launch import compile_only
from ling.mesh import Mesh
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache
from ling.model.memory import kv_block_bytes
from ling.model.sampler import SlotState, score_prompt
from ling.model.weights import Weights
from ling.settings import Settings

LAUNCH_SECONDS = 0.005  # two launches are queued, so a cancellation or an arrival waits about twice this

log = logging.getLogger(__name__)


class GpuRunner:
    prompt_tokens = PROMPT_TOKENS
    prompt_tokens_beside_streams = 2048
    launches_ahead = 1

    def __init__(self, decoder: Decoder, blocks: int, settings: Settings, token_count: int) -> None:
        config, shard, mesh, device = decoder.config, decoder.shard, decoder.mesh, decoder.rope.device
        positions, self._most_rows = len(decoder.rope), settings.max_batch_size
        self._config, self._shard, self._mesh, self._weights = config, shard, mesh, decoder.weights
        self._state = SlotState(self._most_rows, config.vocab_size, device)
        self.cache = allocate_kv_cache(config, shard, blocks, device, _cache_dtype(settings))
        self._host_tier = HostTier(self.cache, settings.host_cache)
        self._sampler = device_sampler(self._state, token_count, positions)
        self._launches = self._sampler.launches
        self._pace = Pace(config, shard, settings, self.cache)
        self.step_seconds = self._pace.step_seconds

        peers = connect_peers(decoder) if mesh.pp == 1 and mesh.tp > 1 and not settings.nccl_only else None
        whole, int8_cache = mesh.world == 1 or peers is not None, self.cache.dtype == torch.int8
        options: dict[str, Any] = {"int8_cache": int8_cache, "peers": peers}
        self._parts = None if whole else megakernel_parts(decoder, self._sampler, self._most_rows, int8_cache)
        self._megakernel = self._parts or megakernel(decoder, self._sampler, self._most_rows, **options)
        drafts = ROW_VARIANTS[-1] * (whole and settings.speculate != "off")
        self._verifier = verifier(decoder, self._sampler, drafts, **options)
        self.verified_tokens = self._verifier.most_rows
        self._layered = LayeredPath(
            config, shard, decoder.weights, self.cache, mesh, self._state.last_token, self._most_rows, positions,
            parts=self._parts, restored=self._host_tier.restored,
        )  # fmt: skip

    @property
    def path(self) -> str:
        rows = min(self._megakernel.most_rows, self._most_rows)
        if rows == 0:
            return "layer-by-layer GPU kernels, without the megakernel"
        kernel = "the megakernel's parts with NCCL between them" if self._parts else "the megakernel"
        return f"{kernel} up to {rows} rows" + (", and layer-by-layer kernels above" * (rows < self._most_rows))

    def warm_up(self) -> None:
        """Compiles and loads every kernel, so that no request waits for one."""
        began = time.monotonic()
        log.info("Compiling the decode kernels")
        with compile_only():
            self._sampler.sample(self._megakernel.logits, 0, compile_only=True)
            for kernel in (self._megakernel, self._verifier):
                for geometry in kernel.variants:
                    kernel.compile(geometry.rows, self.cache)
        log.info("Compiling the prompt kernels and capturing their graphs (%.1f s so far)", time.monotonic() - began)
        self._layered.warm_up()
        self._mesh.smallest(0)  # the megakernel's waits are too short for a peer that is still compiling
        # PyTorch loads each of its own kernels, and pins each size of buffer, on first use.
        counts = sorted({1, self._most_rows, *(min(each.rows, self._most_rows) for each in self._megakernel.variants)})
        shapes = [(rows, 1, decoding) for rows in counts for decoding in (False, True)]
        shapes += [(1, each.rows, True) for each in self._verifier.variants]
        for (rows, width, decoding), top in itertools.product(shapes, (0, 20)):
            self.launch(rehearsal(rows, width, decoding, top, self._config.vocab_size))()

    def rows_per_launch(self, streams: int) -> int:
        return self._pace.fastest_rows(streams, self._megakernel.most_rows * (self._parts is None))

    def steps_per_launch(self, rows: int, context: int) -> int:
        steps = round(LAUNCH_SECONDS / self.step_seconds(rows, context)) if self._mesh.pp == 1 else 1
        return max(1, min(steps, MOST_STEPS, LOGIT_ROWS // rows))

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        with self._host_tier.moving(batch.transfers):
            if self._weights.expert_store:
                self._weights.expert_store.rebalance()
            return self._verify(batch) if batch.verifying else self._compute(batch)

    def _compute(self, batch: Batch) -> Callable[[], Outcome]:
        steps = max(1, int(batch.budgets.max()))
        few = batch.decoding and len(batch.slots) <= self._megakernel.most_rows
        if few and not self._parts:
            return self._decode(self._megakernel, batch, kernel_rows(batch), steps, batch.block_tables)
        if batch.decoding:
            self._describe(batch, kernel_rows(batch), steps, batch.block_tables if few else None)
        if self._mesh.stage < self._mesh.pp - 1:  # the last stage samples
            self._layered.run(batch)
            return self._when_done(lambda: blank_outcome(batch))
        return self._run_layers(batch, steps)

    def _decode(
        self, kernel: Megakernel, batch: Batch, rows: NDArray[np.void], steps: int, tables: NDArray[np.int32]
    ) -> Callable[[], Outcome]:
        self._describe(batch, rows, steps, tables)
        kernel.run(len(rows), self.cache)
        return self._outcome(self._best(batch, kernel.logits, steps, len(rows)))

    def _verify(self, batch: Batch) -> Callable[[], Outcome]:
        rows, origins = verifying_rows(batch)
        collect = self._decode(self._verifier, batch, rows, 1, batch.block_tables[origins])

        def by_sequence(values: NDArray, blank: int = 0) -> NDArray:
            gathered = np.full((*batch.tokens.shape, *values.shape[2:]), blank, values.dtype)
            gathered[origins, rows["drafts_deep"]] = values[:, 0]
            return gathered

        def outcome() -> Outcome:
            flat = collect()
            tokens, scores = by_sequence(flat.tokens, PAD), Scores(*map(by_sequence, vars(flat.scores).values()))
            return replace(flat, tokens=tokens, counts=(tokens != PAD).sum(1, dtype=np.int32), scores=scores)

        return outcome

    def _run_layers(self, batch: Batch, steps: int) -> Callable[[], Outcome]:
        best = []
        for step in range(steps):
            logits = self._layered.logits(batch, step)
            if not batch.decoding:  # after the pass is queued, which keeps this off the way to a first token
                self._describe(batch, kernel_rows(batch), steps, None)
            self._sampler.sample(logits, step)
            best += self._best(batch, logits, 1, len(logits))
        if batch.decoding:
            self._launches.expert_reads.add_(self._layered.expert_reads())  # the parts count their own
        prompt_scores = score_prompt(batch, self._layered.hidden, self._layered.logits_of, self._config.vocab_size)
        return self._outcome(best, prompt_scores)

    def _describe(self, batch: Batch, rows: NDArray[np.void], steps: int, tables: NDArray[np.int32] | None) -> None:
        for admission in batch.admissions:
            self._state.admit(admission)
        if batch.masks is not None:
            self._sampler.set_masks(batch.masks)
        self._launches.describe(rows, steps, tables, masked=batch.masks is not None)

    def _best(self, batch: Batch, logits: Tensor, steps: int, rows: int) -> list[Tensor]:
        """If the batch wants alternatives: the ids and the bits of the largest logits, int32 [2, rows, steps, top]."""
        if not (top := int(batch.sampling["top_logprobs"].max())):
            return []
        values, tokens = logits[: steps * rows, : self._config.vocab_size].topk(top)
        return [torch.stack((tokens.int(), values.view(torch.int32))).view(2, steps, rows, top).transpose(1, 2)]

    def _outcome(self, best: list[Tensor], prompt_scores: Scores | None = None) -> Callable[[], Outcome]:
        results, expert_reads = self._launches.fetch()
        alternatives = torch.cat(best, 2).to("cpu", non_blocking=True) if best else None

        def outcome() -> Outcome:
            tokens, none = results["token"].copy(), np.zeros((2, *results.shape, 0), np.int32)
            top_tokens, top_logits = none if alternatives is None else alternatives.numpy()
            top_logprobs = top_logits.view(np.float32) - results["log_total"][..., None]
            return Outcome(
                tokens=tokens,
                counts=(tokens != PAD).sum(1, dtype=np.int32),
                scores=Scores(results["logprob"].copy(), top_tokens, top_logprobs),
                prompt_scores=prompt_scores,
                distinct_experts=int(expert_reads[0]) / len(self._shard.moe_layers) if expert_reads[0] else None,
                expert_hits=self._weights.expert_hits,
            )

        return self._when_done(outcome)

    def _when_done(self, outcome: Callable[[], Outcome]) -> Callable[[], Outcome]:
        finished = torch.cuda.Event()
        finished.record()

        def wait() -> Outcome:
            finished.synchronize()
            return outcome()

        return wait


def _cache_dtype(settings: Settings) -> torch.dtype:
    return torch.int8 if settings.kv_cache == "int8" else torch.bfloat16


def load_runner(
    settings: Settings, mesh: Mesh, config: ModelConfig, weights: Weights, token_count: int
) -> tuple[GpuRunner, int]:
    """A warm runner, and the blocks of its KV cache."""
    shard = Shard.of(config, mesh.tp, mesh.ep, mesh.tp_rank, pp=mesh.pp, stage=mesh.stage, tiled=True)
    decoder = Decoder(config, shard, weights, mesh, max_positions=settings.max_model_len)
    held = torch.cuda.memory_reserved()
    limit = budget.gpu_limit(settings, torch.cuda.mem_get_info()[0] + held)
    taken = held + scratch_bytes(config, shard, settings.max_batch_size) + staging_bytes(settings.host_cache)
    block_bytes = kv_block_bytes(config, shard, _cache_dtype(settings).itemsize)
    blocks = mesh.smallest(budget.cache_blocks(limit, taken, block_bytes))
    runner = GpuRunner(decoder, blocks, settings, token_count)
    runner.warm_up()
    return runner, blocks

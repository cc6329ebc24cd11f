"""Queues each batch's kernels and copies on one stream, and hands back a way to wait for the result."""

import itertools
import logging
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ling.batch import NULL_BLOCK, PAD, SAMPLING, Admission, Batch, Outcome, Scores
from ling.engine import budget
from ling.engine.gpu.binding import device_sampler, kernel_rows, megakernel
from ling.engine.gpu.layered import PROMPT_TOKENS, LayeredPath
from ling.engine.gpu.memory import scratch_bytes
from ling.engine.gpu.peers import connect_peers
from ling.kernels.decode.host import LOGIT_ROWS, MOST_STEPS
from ling.kernels.prompt.launch import compile_only
from ling.mesh import Mesh
from ling.model.config import ModelConfig, Shard
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache
from ling.model.memory import kv_block_bytes, step_bytes
from ling.model.sampler import SlotState, score_prompt
from ling.model.weights import Weights
from ling.settings import Settings

LAUNCH_SECONDS = 0.0045  # two launches are queued, so a cancellation or an arrival waits about twice this
LAYER_SECONDS = 10e-6  # that a layer takes beyond reading its bytes

log = logging.getLogger(__name__)


class GpuRunner:
    prompt_tokens = PROMPT_TOKENS
    prompt_tokens_beside_streams = 2048
    launches_ahead = 1

    def __init__(self, decoder: Decoder, blocks: int, settings: Settings, token_count: int) -> None:
        config, shard, mesh, device = decoder.config, decoder.shard, decoder.mesh, decoder.rope.device
        positions, self._most_rows = len(decoder.rope), settings.max_batch_size
        self._config, self._shard, self._mesh = config, shard, mesh
        self._state = SlotState(self._most_rows, config.vocab_size, device)
        self._cache = allocate_kv_cache(config, shard, blocks, device, torch.bfloat16)
        self._layered = LayeredPath(
            config, shard, decoder.weights, self._cache, mesh, self._state.last_token, self._most_rows, positions
        )
        self._sampler = device_sampler(self._state, token_count, positions)
        self._launches = self._sampler.launches
        peers = connect_peers(decoder) if mesh.tp > 1 and not settings.nccl_only else None
        self._megakernel = megakernel(
            decoder, self._sampler, self._most_rows if peers or mesh.tp == 1 else 0, peers=peers
        )
        card = torch.cuda.get_device_properties(device)
        self._bytes_per_second = card.memory_clock_rate * 1e3 * card.memory_bus_width / 4
        self._weight_bytes = [step_bytes(config, shard, 2, settings.quantize, n) for n in range(self._most_rows + 1)]
        self._position_bytes = self._cache[:, 0, :, 0].nbytes

    @property
    def path(self) -> str:
        rows = min(self._megakernel.most_rows, self._most_rows)
        if rows == 0:
            return "layer-by-layer GPU kernels, without the megakernel" + " and with NCCL's sums" * (self._mesh.tp > 1)
        return f"the megakernel up to {rows} rows" + (", and layer-by-layer kernels above" * (rows < self._most_rows))

    def warm_up(self) -> None:
        """Compiles and loads every kernel, so that no request waits for one."""
        began = time.monotonic()
        log.info("Compiling the decode kernels")
        logits = self._megakernel.logits
        with compile_only():
            self._sampler.sample(logits, 0, compile_only=True)
            for geometry in self._megakernel.variants:
                self._megakernel.run(geometry.rows, self._cache, compile_only=True)
        log.info("Compiling the prompt kernels and capturing their graphs (%.1f s so far)", time.monotonic() - began)
        self._layered.warm_up()
        self._mesh.smallest(0)  # the megakernel's waits are too short for a peer that is still compiling
        # PyTorch loads each of its own kernels, and pins each size of buffer, on first use.
        for rows in {1, self._most_rows, *(min(v.rows, self._most_rows) for v in self._megakernel.variants)}:
            for decoding, top in itertools.product((False, True), (0, 20)):
                self.launch(_rehearsal(rows, decoding, top, self._config.vocab_size))()

    def steps_per_launch(self, rows: int, context: int) -> int:
        read = (self._weight_bytes[rows] + context * self._position_bytes) / self._bytes_per_second
        steps = round(LAUNCH_SECONDS / (read + LAYER_SECONDS * len(self._shard.layers)))
        return max(1, min(steps, MOST_STEPS, LOGIT_ROWS // rows))

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        rows, steps = len(batch.slots), max(1, int(batch.budgets.max()))
        top = int(batch.sampling["top_logprobs"].max())
        prompt_scores, best = None, []
        if batch.decoding and rows <= self._megakernel.most_rows:
            self._describe(batch, steps, batch.block_tables)
            self._megakernel.run(rows, self._cache)
            if top:
                best.append(self._best(self._megakernel.logits[: steps * rows].view(steps, rows, -1), top))
        else:
            for step in range(steps):
                logits = self._layered.logits(batch, step)
                if step == 0:  # after the pass is queued, which keeps this off the way to a first token
                    self._describe(batch, steps, None)
                self._sampler.sample(logits, step)
                if top:
                    best.append(self._best(logits[None], top))
            if batch.decoding:
                self._launches.expert_reads.copy_(self._layered.expert_reads())
            prompt_scores = score_prompt(batch, self._layered.hidden, self._layered.logits_of, self._config.vocab_size)
        results, expert_reads = self._launches.fetch()
        alternatives = torch.cat(best, 2).to("cpu", non_blocking=True) if top else None
        finished = torch.cuda.Event()
        finished.record()

        def outcome() -> Outcome:
            finished.synchronize()
            tokens = results["token"].copy()
            top_tokens, top_logits = np.zeros((2, rows, steps, 0), np.int32) if not top else alternatives.numpy()  # type: ignore[union-attr]
            top_logprobs = top_logits.view(np.float32) - results["log_total"][..., None]
            scores = Scores(results["logprob"].copy(), top_tokens, top_logprobs)
            distinct = int(expert_reads[0]) / len(self._shard.moe_layers) if expert_reads[0] > 0 else None
            return Outcome(tokens, (tokens != PAD).sum(1, dtype=np.int32), scores, prompt_scores, distinct)

        return outcome

    def _describe(self, batch: Batch, steps: int, tables: np.ndarray | None) -> None:
        for admission in batch.admissions:
            self._state.admit(admission)
        if batch.masks is not None:
            self._sampler.set_masks(batch.masks)
        self._launches.describe(kernel_rows(batch), steps, tables, masked=batch.masks is not None)

    def _best(self, logits: Tensor, top: int) -> Tensor:
        """From [steps, rows, vocabulary], the ids and the bits of the `top` largest: int32 [2, rows, steps, top]."""
        values, tokens = logits[..., : self._config.vocab_size].transpose(0, 1).topk(top)
        return torch.stack((tokens.int(), values.view(torch.int32)))


def _rehearsal(rows: int, decoding: bool, top: int, vocab_size: int) -> Batch:
    """A batch that uses every feature, and writes only to the null block."""
    zeros, one = np.zeros((rows, 1), np.int32), np.ones(1, np.int32)
    sampling = np.zeros(rows, SAMPLING)
    sampling[["top_p", "repetition_penalty", "top_logprobs"]] = (1, 1, top)
    return Batch(
        decoding=decoding,
        tokens=zeros,
        lengths=zeros[:, 0] + 1,
        positions=zeros[:, 0],
        block_tables=zeros + NULL_BLOCK,
        slots=np.arange(rows, dtype=np.int32),
        budgets=zeros[:, 0] + 1,
        sampling=sampling,
        admissions=[Admission(slot, one, one, one, one, one.astype(np.float32)) for slot in range(rows)],
        masks=np.full((rows, (vocab_size + 31) // 32), -1, np.int32) if top else None,
        scored=zeros if top and not decoding else None,
    )


def load_runner(
    settings: Settings, mesh: Mesh, config: ModelConfig, weights: Weights, token_count: int
) -> tuple[GpuRunner, int]:
    """A warm runner, and the blocks of its KV cache."""
    shard = Shard.of(config, mesh.tp, mesh.ep, mesh.tp_rank, tiled=True)
    decoder = Decoder(config, shard, weights, mesh, max_positions=settings.max_model_len)
    held = torch.cuda.memory_reserved()
    limit = budget.gpu_limit(settings, torch.cuda.mem_get_info()[0] + held)
    taken = held + scratch_bytes(config, shard, settings.max_batch_size)
    block_bytes = kv_block_bytes(config, shard, 2)
    blocks = mesh.smallest(budget.cache_blocks(limit, taken, block_bytes))
    runner = GpuRunner(decoder, blocks, settings, token_count)
    runner.warm_up()
    return runner, blocks

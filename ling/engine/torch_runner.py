"""Executes batches with the PyTorch decoder, in place."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ling.batch import BLOCK_TOKENS, PAD, Batch, Outcome, Scores
from ling.cache.host_tier import HostTier
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache
from ling.model.memory import step_bytes
from ling.model.sampler import SlotState, sample, score, score_prompt
from ling.model.tokens import Tokens
from ling.settings import Settings

# Rough figures for a CPU. Drafting depends only on the ratios between steps.
_BYTES_PER_SECOND = 10e9
_ARITHMETIC_SHARE = 0.15  # a token's arithmetic, as a share of the time to read its weights


class TorchRunner:
    path = "the PyTorch decoder"
    prompt_tokens = 512
    prompt_tokens_beside_streams = 128
    launches_ahead = 0
    verified_tokens = 16

    def __init__(self, decoder: Decoder, blocks: int, settings: Settings, token_count: int) -> None:
        config, shard, dtype = decoder.config, decoder.shard, decoder.weights.embedding.dtype
        self._decoder, self._token_count = decoder, token_count
        self._state = SlotState(settings.max_batch_size, config.vocab_size, "cpu")
        stored = torch.int8 if settings.kv_cache == "int8" else dtype
        self.cache = _untouched_zeros(allocate_kv_cache(config, shard, blocks, "meta", stored))
        self._host_tier = HostTier(self.cache, settings.host_cache)
        self._weight_bytes = cache(partial(step_bytes, config, shard, dtype.itemsize, settings.quantize))

    def rows_per_launch(self, streams: int) -> int:
        return streams

    def steps_per_launch(self, rows: int, context: int) -> int:
        return 1

    def step_seconds(self, tokens: int, context: int) -> float:
        read = self._weight_bytes(tokens) + context * self.cache[:, 0].nbytes / BLOCK_TOKENS
        return (read + _ARITHMETIC_SHARE * tokens * self._weight_bytes(1)) / _BYTES_PER_SECOND

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        with self._host_tier.moving(batch.transfers):
            outcome = replace(self._compute(batch), expert_hits=self._decoder.weights.expert_hits)
        return lambda: outcome

    def _compute(self, batch: Batch) -> Outcome:
        tokens = Tokens.from_batch(batch, "cpu", self._state.last_token)
        return self._sample(batch, tokens, self._decoder.forward(tokens, self.cache))

    def _sample(self, batch: Batch, tokens: Tokens, hidden: Tensor) -> Outcome:
        decoder, state, outcome = self._decoder, self._state, blank_outcome(batch)
        for admission in batch.admissions:
            state.admit(admission)
        if batch.verifying:
            logits, rows = decoder.logits(hidden), np.arange(len(batch.slots))
            for step in range(batch.tokens.shape[1]):
                places = tokens.starts[rows] + step
                chosen = self._choose(batch, outcome, rows, step, logits[places], tokens.positions[places].numpy() + 1)
                left = batch.lengths[rows] - step - 1  # drafts; the next is that many columns from the end
                rows = rows[(left > 0) & (chosen == batch.tokens[rows, -left])]
                if not len(rows):
                    break
        elif len(rows := np.flatnonzero(batch.budgets)):
            logits = decoder.logits(hidden[tokens.last[rows]])
            self._choose(batch, outcome, rows, 0, logits, (batch.positions + batch.lengths)[rows])
        return replace(outcome, prompt_scores=score_prompt(batch, hidden, decoder.logits, decoder.config.vocab_size))

    def _choose(
        self, batch: Batch, outcome: Outcome, rows: np.ndarray, step: int, logits: Tensor, positions: np.ndarray
    ) -> np.ndarray:
        """Sample the tokens at `positions` for some rows, and enter them in `outcome`."""
        slots, masks = batch.slots[rows], None if batch.masks is None else batch.masks[rows]
        chosen = sample(logits, self._state, slots, batch.sampling[rows], positions, self._token_count, masks)
        outcome.tokens[rows, step] = chosen
        outcome.counts[rows] += chosen != PAD
        for name, values in vars(score(logits, chosen, outcome.scores.top_tokens.shape[-1])).items():
            getattr(outcome.scores, name)[rows, step] = values[:, 0]
        return chosen


def blank_outcome(batch: Batch) -> Outcome:
    """No tokens, in arrays of the shapes that one step of `batch` fills."""
    rows, top = len(batch.slots), int(batch.sampling["top_logprobs"].max())
    shape = rows, batch.tokens.shape[1] if batch.verifying else 1

    def scores(*shape: int) -> Scores:
        return Scores(
            np.zeros(shape, np.float32), np.zeros((*shape, top), np.int32), np.zeros((*shape, top), np.float32)
        )

    prompt_scores = None if batch.scored is None else scores(*batch.scored.shape)
    return Outcome(np.full(shape, PAD, np.int32), np.zeros(rows, np.int32), scores(*shape), prompt_scores)


def _untouched_zeros(like: Tensor) -> Tensor:
    """Zeros whose pages the system supplies only when they are first written."""
    memory = np.zeros(math.prod(like.shape) * like.element_size(), np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)

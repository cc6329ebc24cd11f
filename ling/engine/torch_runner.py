"""Executes batches with the PyTorch decoder, in place."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ling.batch import PAD, Batch, Outcome, Scores
from ling.model.decoder import Decoder
from ling.model.kv_cache import allocate_kv_cache
from ling.model.sampler import SlotState, sample, score, score_prompt
from ling.model.tokens import Tokens


class TorchRunner:
    path = "the PyTorch decoder"
    prompt_tokens = 512
    prompt_tokens_beside_streams = 128
    launches_ahead = 0

    def __init__(self, decoder: Decoder, blocks: int, slots: int, token_count: int) -> None:
        self._decoder, self._token_count = decoder, token_count
        self._state = SlotState(slots, decoder.config.vocab_size, "cpu")
        self._cache = _untouched_zeros(
            allocate_kv_cache(decoder.config, decoder.shard, blocks, "meta", decoder.weights.embedding.dtype)
        )

    def steps_per_launch(self, rows: int, context: int) -> int:
        return 1

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        tokens = Tokens.from_batch(batch, "cpu", self._state.last_token)
        outcome = self._sample(batch, tokens, self._decoder.forward(tokens, self._cache))
        return lambda: outcome

    def _sample(self, batch: Batch, tokens: Tokens, hidden: Tensor) -> Outcome:
        decoder, state, outcome = self._decoder, self._state, blank_outcome(batch)
        for admission in batch.admissions:
            state.admit(admission)
        rows = np.flatnonzero(batch.budgets)
        if len(rows):
            logits = decoder.logits(hidden[tokens.last[rows]])
            positions = (batch.positions + batch.lengths)[rows]
            masks = None if batch.masks is None else batch.masks[rows]
            chosen = sample(logits, state, batch.slots[rows], batch.sampling[rows], positions, self._token_count, masks)
            outcome.tokens[rows, 0], outcome.counts[rows] = chosen, chosen != PAD
            for name, values in vars(score(logits, chosen, outcome.scores.top_tokens.shape[-1])).items():
                getattr(outcome.scores, name)[rows] = values
        return replace(outcome, prompt_scores=score_prompt(batch, hidden, decoder.logits, decoder.config.vocab_size))


def blank_outcome(batch: Batch) -> Outcome:
    """No tokens, in arrays of the shapes that one step of `batch` fills."""
    rows, top = len(batch.slots), int(batch.sampling["top_logprobs"].max())

    def scores(*shape: int) -> Scores:
        return Scores(
            np.zeros(shape, np.float32), np.zeros((*shape, top), np.int32), np.zeros((*shape, top), np.float32)
        )

    prompt_scores = None if batch.scored is None else scores(*batch.scored.shape)
    return Outcome(np.full((rows, 1), PAD, np.int32), np.zeros(rows, np.int32), scores(rows, 1), prompt_scores)


def _untouched_zeros(like: Tensor) -> Tensor:
    """Zeros whose pages the system supplies only when they are first written."""
    memory = np.zeros(math.prod(like.shape) * like.element_size(), np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)

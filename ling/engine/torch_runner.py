"""Executes batches with the PyTorch decoder, in place."""

import math
from collections.abc import Callable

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

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        outcome = self._compute(batch)
        return lambda: outcome

    @torch.inference_mode()
    def _compute(self, batch: Batch) -> Outcome:
        decoder, state = self._decoder, self._state
        for admission in batch.admissions:
            state.admit(admission)
        tokens = Tokens.from_batch(batch, "cpu", state.last_token)
        hidden = decoder.forward(tokens, self._cache)
        prompt_scores = score_prompt(batch, hidden, decoder.logits, decoder.config.vocab_size)

        shape, top = (len(batch.slots), 1), int(batch.sampling["top_logprobs"].max())
        sampled = np.full(shape, PAD, np.int32)
        scores = Scores(
            np.zeros(shape, np.float32), np.zeros((*shape, top), np.int32), np.zeros((*shape, top), np.float32)
        )
        rows = np.flatnonzero(batch.budgets)
        if len(rows):
            logits = decoder.logits(hidden[tokens.last[rows]])
            positions = (batch.positions + batch.lengths)[rows]
            masks = None if batch.masks is None else batch.masks[rows]
            chosen = sample(logits, state, batch.slots[rows], batch.sampling[rows], positions, self._token_count, masks)
            sampled[rows, 0] = chosen
            for name, values in vars(score(logits, chosen, top)).items():
                getattr(scores, name)[rows] = values
        return Outcome(sampled, (sampled[:, 0] != PAD).astype(np.int32), scores, prompt_scores)


def _untouched_zeros(like: Tensor) -> Tensor:
    """Zeros whose pages the system supplies only when they are first written."""
    memory = np.zeros(math.prod(like.shape) * like.element_size(), np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)

"""Batches that use every feature and write only to the null block, for warming up."""

import numpy as np

from ling.batch import NULL_BLOCK, SAMPLING, Admission, Batch


def rehearsal(rows: int, width: int, decoding: bool, top: int, vocab_size: int) -> Batch:
    """With `top` alternatives, it also masks and scores where a batch of its kind can."""
    tokens, zeros, one = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32), np.ones(1, np.int32)
    sampling = np.zeros(rows, SAMPLING)
    sampling[["top_p", "repetition_penalty", "top_logprobs"]] = (1, 1, top)
    return Batch(
        decoding=decoding,
        tokens=tokens,
        lengths=zeros + width,
        positions=zeros,
        block_tables=np.full((rows, 1), NULL_BLOCK, np.int32),
        slots=np.arange(rows, dtype=np.int32),
        budgets=zeros + width,
        sampling=sampling,
        admissions=[Admission(slot, one, one, one, one, one.astype(np.float32)) for slot in range(rows)],
        masks=np.full((rows, (vocab_size + 31) // 32), -1, np.int32) if top and width == 1 else None,
        scored=tokens if top and not decoding else None,
    )

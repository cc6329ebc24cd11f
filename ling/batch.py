"""What rank 0 asks of every rank in one launch, and what comes back. NumPy only."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16  # positions in one block of the KV cache
NULL_BLOCK = 0  # never handed out; pads block tables
PAD = -1  # fills `Batch.tokens` on the left
CARRY = -2  # stands for the token that the row's slot sampled last, which the host may not have seen yet

# One row's sampling settings. Every field is four bytes, so kernels read a row as words.
SAMPLING = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy
        ("top_p", np.float32),  # 1 is off
        ("top_k", np.int32),  # 0 is off
        ("min_p", np.float32),  # 0 is off
        ("repetition_penalty", np.float32),  # 1 is off
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("earliest_stop", np.int32),  # a stop token is never sampled for a position before this one
        ("plain", np.int32),  # 1 promises no bias, penalty or `min_tokens`, so kernels need not read the slot's marks
        ("top_logprobs", np.int32),  # alternatives wanted for each token
    ]
)


@dataclass(frozen=True)
class Admission:
    """Resets a slot for a request that starts, or that resumes after preemption."""

    slot: int
    prompt: NDArray[np.int32]  # for the repetition penalty; may be empty when that is off
    output: NDArray[np.int32]  # tokens generated before a preemption
    stop_tokens: NDArray[np.int32]
    bias_tokens: NDArray[np.int32]
    bias_values: NDArray[np.float32]


@dataclass(frozen=True)
class Transfers:
    """Copies between the KV cache and its host tier, as pairs (block, host page). Spills come before fetches."""

    spills: NDArray[np.int32]  # [n, 2] to the host
    fetches: NDArray[np.int32]  # [n, 2] from it


@dataclass(frozen=True)
class Batch:
    """Prompt chunks, or decoding rows, never both.

    A decoding row samples up to its budget, feeding each token back, and ends early at a stop token. Its
    slot then stays stopped, so a launch that was queued behind it yields nothing for that row.

    A decoding batch that is wider than 1 verifies drafts. A row is its last token and then its drafts, its budget is
    its length, and there is neither CARRY nor a mask. One step computes every position. The row then samples after its
    first token, exactly as without drafts, and goes on for as long as the sample equals the next draft.
    """

    decoding: bool
    tokens: NDArray[np.int32]  # [rows, width], left-padded: the last column is the one sampled from
    lengths: NDArray[np.int32]  # [rows] real tokens in each row
    positions: NDArray[np.int32]  # [rows] position of each row's first real token
    block_tables: NDArray[np.int32]  # [rows, blocks]; covers every position that this launch may write
    slots: NDArray[np.int32]  # [rows] each below the largest batch size; a request keeps its slot while it runs
    budgets: NDArray[np.int32]  # [rows] most tokens to sample; a prompt's last chunk has 1 and the others 0
    sampling: NDArray[np.void]  # [rows] of SAMPLING
    admissions: list[Admission] = field(default_factory=list)  # applied before anything is computed
    masks: NDArray[np.int32] | None = None  # [rows, ceil(vocabulary / 32)]; a set bit allows the first token
    scored: NDArray[np.int32] | None = None  # like `tokens`: the following token to score, or PAD
    transfers: Transfers | None = None  # made before anything is computed

    @property
    def verifying(self) -> bool:
        return self.decoding and self.tokens.shape[1] > 1


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of the model itself, before temperature, penalties and filters."""

    logprobs: NDArray[np.float32]  # [rows, n]
    top_tokens: NDArray[np.int32]  # [rows, n, k], best first; k is the batch's largest `top_logprobs`
    top_logprobs: NDArray[np.float32]  # [rows, n, k]


@dataclass(frozen=True)
class Outcome:
    """The result of one batch."""

    tokens: NDArray[np.int32]  # [rows, steps]; a row's first `counts` are real, and include a stop token
    counts: NDArray[np.int32]  # [rows]
    scores: Scores  # of `tokens`
    prompt_scores: Scores | None = None  # of `Batch.scored`
    distinct_experts: float | None = None  # that the mean layer read in the last decode step, on a GPU
    expert_hits: tuple[int, int] | None = None  # running totals: expert reads that found it on the GPU, and all reads

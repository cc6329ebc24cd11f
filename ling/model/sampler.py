"""Choosing tokens and scoring them, in PyTorch. The device sampler mirrors this definition."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling.batch import PAD, Admission, Batch, Scores

IN_PROMPT, STOP, GENERATED = 1, 2, 4  # a mark is two flags, then the number of times that the token was generated
SCORED_LOGITS = 2**24  # held at once while a prompt is scored


class SlotState:
    """What sampling remembers of each running request."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device | str) -> None:
        self.last_token = torch.zeros(slots, dtype=torch.int32, device=device)
        self.stopped = torch.zeros(slots, dtype=torch.int32, device=device)
        self.marks = torch.zeros(slots, vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.zeros(slots, vocab_size, dtype=torch.float32, device=device)

    def admit(self, admission: Admission) -> None:
        """Reset a slot. On a GPU this only queues work on the current stream."""
        slot, vocab_size = admission.slot, self.marks.shape[1]
        self.stopped[slot].zero_()
        self.marks[slot].zero_()
        self.bias[slot].zero_()
        stops = np.unique(admission.stop_tokens[admission.stop_tokens < vocab_size])
        marked = (np.unique(admission.prompt), stops, admission.output)
        marks = np.repeat(np.array([IN_PROMPT, STOP, GENERATED], np.int32), [len(tokens) for tokens in marked])
        _add_at(self.marks[slot], np.concatenate(marked), marks)
        _add_at(self.bias[slot], admission.bias_tokens, admission.bias_values.astype(np.float32))


def _add_at(row: Tensor, tokens: NDArray, values: NDArray) -> None:
    if len(tokens):
        pairs = torch.from_numpy(np.stack((tokens.astype(np.int32), values.view(np.int32))))
        if row.is_cuda:
            pairs = pairs.pin_memory().to(row.device, non_blocking=True)
        row.index_add_(0, pairs[0], pairs[1].view(row.dtype))


def sample(
    logits: Tensor,
    state: SlotState,
    slots: NDArray[np.int32],
    sampling: NDArray[np.void],
    positions: NDArray[np.int32],
    token_count: int,
    masks: NDArray[np.int32] | None = None,
) -> NDArray[np.int32]:
    """A token for each row of `logits` [rows, vocab_size], recorded in `state`; PAD where the slot has stopped.

    `positions` are those of the tokens being sampled. Ids from `token_count` up have no token and are never chosen.
    """
    tokens = np.full(len(slots), PAD, np.int32)
    for row, (slot, settings, position) in enumerate(zip(slots.tolist(), sampling, positions.tolist(), strict=True)):
        if state.stopped[slot]:
            continue
        mask = None if masks is None else masks[row]
        z = adjusted_logits(logits[row], state.marks[slot], state.bias[slot], settings, position, token_count, mask)
        tokens[row] = token = _choose(z, settings, position)
        state.last_token[slot] = token
        state.stopped[slot] = (state.marks[slot, token] & STOP) != 0
        state.marks[slot, token] += GENERATED
    return tokens


def adjusted_logits(
    logits: Tensor,
    marks: Tensor,
    bias: Tensor,
    settings: np.void,
    position: int,
    token_count: int,
    mask: NDArray[np.int32] | None = None,
) -> Tensor:
    """One row's logits after bias, penalties and bans."""
    z = logits + bias
    repetition, frequency, presence = (
        float(settings[f"{name}_penalty"]) for name in ("repetition", "frequency", "presence")
    )
    if repetition != 1:
        z = torch.where((marks & ~STOP) != 0, torch.where(z > 0, z / repetition, z * repetition), z)
    if frequency or presence:
        counts = marks // GENERATED
        z = z - frequency * counts - presence * (counts > 0)
    z[token_count:] = -math.inf
    if mask is not None:
        allowed = np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), count=len(z), bitorder="little")
        z.masked_fill_(torch.from_numpy(allowed == 0).to(z.device), -math.inf)
    if position < settings["earliest_stop"]:
        z.masked_fill_((marks & STOP) != 0, -math.inf)
    return z


def lowest_allowed(z: Tensor, settings: np.void) -> float:
    """The least value of `z`, already divided by the temperature, that passes top-k, top-p and min-p.

    Tokens that tie pass or fail together.
    """
    top_k, top_p, min_p = int(settings["top_k"]), float(settings["top_p"]), float(settings["min_p"])
    floor = -math.inf
    if 0 < top_k < len(z):
        floor = float(z.topk(top_k, sorted=False).values.min())
    if top_p < 1:
        ranked = torch.from_numpy(np.sort(z[z >= floor].cpu().numpy())).flip(0)
        mass = ranked.double().softmax(0).cumsum(0)
        floor = float(ranked[min(int((mass < top_p).sum()), len(ranked) - 1)])
    if min_p > 0:
        floor = max(floor, float(z.max() + math.log(min_p)))
    return floor


def _choose(z: Tensor, settings: np.void, position: int) -> int:
    best = int(z.argmax())  # the lowest id among equals
    if settings["temperature"] == 0 or not z[best].isfinite():
        return best
    z = (z - z[best]) / float(settings["temperature"])  # near zero, so that a tiny temperature keeps the noise's bits
    allowed = (z >= lowest_allowed(z, settings)).nonzero()[:, 0]
    noise = exponential_noise(allowed.cpu().numpy(), int(settings["seed_low"]), int(settings["seed_high"]), position)
    return int(allowed[(z[allowed] - torch.from_numpy(np.log(noise)).to(z.device)).argmax()])


def exponential_noise(tokens: NDArray, seed_low: int, seed_high: int, position: int) -> NDArray[np.float32]:
    """An Exp(1) draw for each token id, which depends on nothing but the arguments."""
    a = _fmix32(np.uint32(seed_low) + _fmix32(np.array([position], np.uint32)))
    b = _fmix32(np.uint32(seed_high) ^ _fmix32(a + np.uint32(0x9E3779B9)))
    bits = _fmix32(_fmix32(tokens.astype(np.uint32) ^ a) + b)
    uniform = ((bits >> 1).astype(np.float32) + np.float32(0.5)) * np.float32(2**-31)
    return -np.log1p(-np.minimum(uniform, np.float32(1 - 2**-24)))


def _fmix32(x: NDArray) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def score_tensors(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Scores` for `logits` [..., vocab_size] and `tokens` [...], left on the device."""
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(top)
    return logprobs.gather(-1, tokens.long().clamp(min=0)[..., None])[..., 0], best.indices.int(), best.values


def score(logits: Tensor, tokens: NDArray[np.int32], top: int) -> Scores:
    """`Scores` [rows, 1] of one token a row, from `logits` [rows, vocab_size]."""
    fields = score_tensors(logits, torch.tensor(tokens, device=logits.device), top)
    return Scores(*(field[:, None].cpu().numpy() for field in fields))


def score_prompt(batch: Batch, hidden: Tensor, logits: Callable[[Tensor], Tensor], vocab_size: int) -> Scores | None:
    """`Scores` of `batch.scored`, zero where that is PAD, from the batch's unpadded final hidden states.

    `logits` is called for a few tokens at a time, in the same way on every rank.
    """
    if batch.scored is None:
        return None
    top, shape = int(batch.sampling["top_logprobs"].max()), batch.scored.shape
    scores = Scores(np.zeros(shape, np.float32), np.zeros((*shape, top), np.int32), np.zeros((*shape, top), np.float32))
    rows, columns = np.nonzero(np.arange(shape[1]) >= shape[1] - batch.lengths[:, None])
    wanted = np.flatnonzero(batch.scored[rows, columns] != PAD)
    step = max(1, SCORED_LOGITS // vocab_size)
    for start in range(0, len(wanted), step):
        chosen = wanted[start : start + step]
        places = rows[chosen], columns[chosen]
        tokens = torch.from_numpy(batch.scored[places]).to(hidden.device)
        fields = score_tensors(logits(hidden[torch.from_numpy(chosen)]), tokens, top)
        for array, field in zip((scores.logprobs, scores.top_tokens, scores.top_logprobs), fields, strict=True):
            array[places] = field.cpu().numpy()
    return scores

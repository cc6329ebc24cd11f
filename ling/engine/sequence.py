"""A request as the scheduler tracks it."""

import math
import secrets
import time
from array import array
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from ling.batch import SAMPLING, Admission
from ling.cache import BlockTable
from ling.engine.drafter import Drafter
from ling.engine.errors import ContextTooLong, InvalidRequest
from ling.engine.request import Request, SamplingParams, TokenScore

MAX_TOP_LOGPROBS = 20
_GREEDY_BELOW = 1e-5  # logits divided by less could overflow


@dataclass(frozen=True)
class Limits:
    """What a request is checked against."""

    vocabulary: int
    context: int
    eos_tokens: tuple[int, ...] = ()


class Sequence:
    """Raises InvalidRequest unless `request` can run.

    `scheduled` counts the positions that launches have been asked to compute. It runs ahead of `tokens` while
    launches are in flight, as if each will use its whole budget: one that does not has ended the sequence,
    or has rejected drafts.
    """

    def __init__(self, request: Request, limits: Limits, pin: bool = False) -> None:
        params = request.params
        _check_params(params, limits.vocabulary)
        self.request = request
        self.prompt_length = len(request.prompt)
        self.limit = _final_length(self.prompt_length, params, limits.context)
        self.tokens = _token_array(request.prompt, limits.vocabulary, "prompt")
        self.table = BlockTable(self.tokens, request.cache_salt)
        # A finished grammar allows nothing but EOS, so it has to stop there.
        eos = () if params.ignore_eos and request.constraint is None else limits.eos_tokens
        self.stop_tokens = frozenset((*params.stop_token_ids, *eos))
        self.sampling = _sampling_row(params, self.prompt_length, limits.vocabulary)
        self.pin = pin  # keep its blocks from eviction once it has finished
        self.arrival = time.monotonic()

        self.slot = -1  # while waiting, and once finished
        self.scheduled = 0
        self.drafter: Drafter | None = None
        self.turn = 0  # rises each time that it is decoded
        self.prefill_end = 0  # tokens known when it was given its slot
        self.queued_seconds: float | None = None  # set when it first runs
        self.cached_tokens = 0
        self.pinned_tokens = 0
        self.prompt_scores: list[TokenScore] | None = None if params.prompt_logprobs is None else []  # until sent

    @property
    def reusable(self) -> int:
        """Leading tokens that may come from the cache: not the last, nor any whose logits are still to be scored."""
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

    def admission(self) -> Admission:
        params = self.request.params
        prompt_end = 0 if params.repetition_penalty == 1 else self.prompt_length
        return Admission(
            slot=self.slot,
            prompt=np.array(self.tokens[:prompt_end], np.int32),
            output=np.array(self.tokens[self.prompt_length :], np.int32),
            stop_tokens=np.array(sorted(self.stop_tokens), np.int32),
            bias_tokens=np.array(list(params.logit_bias), np.int32),
            bias_values=np.array(list(params.logit_bias.values()), np.float32),
        )


def _final_length(prompt: int, params: SamplingParams, context: int) -> int:
    if not prompt:
        raise InvalidRequest("The prompt is empty: it needs at least one token.", "prompt")
    wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    if prompt + wanted > context:
        raise ContextTooLong(
            f"This model's maximum context length is {context} tokens, but the request needs {prompt + wanted}: "
            f"{prompt} for the prompt and {wanted} for the answer. Shorten one of them.",
            "prompt" if prompt >= context else "max_tokens",
        )
    if params.min_tokens > wanted:
        raise InvalidRequest(f"min_tokens ({params.min_tokens}) is above max_tokens ({wanted}).", "min_tokens")
    return context if params.max_tokens is None else prompt + wanted


def _token_array(tokens: list[int], vocabulary: int, param: str) -> array:
    try:
        packed = array("I", tokens)  # fills three times as fast as the signed type
        if not packed or np.array(packed).max() < vocabulary:
            return packed
    except (TypeError, OverflowError):
        pass
    raise InvalidRequest(f"{param} may hold only token ids from 0 to {vocabulary - 1}.", param)


def _check_params(params: SamplingParams, vocabulary: int) -> None:
    whole = {
        "max_tokens": (0, math.inf),
        "min_tokens": (0, math.inf),
        "top_k": (-1, math.inf),
        "seed": (-(2**63), 2**64 - 1),
        "logprobs": (0, MAX_TOP_LOGPROBS),
        "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
    }
    real = {
        "temperature": (0, 2),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "repetition_penalty": (0, math.inf),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
    }
    for name, (low, high) in (whole | real).items():
        value = getattr(params, name)
        if value is not None and (not low <= value <= high or (name in whole and not isinstance(value, Integral))):
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InvalidRequest(f"{name} must be a {'whole ' if name in whole else ''}number {span}.", name)
    for name in ("top_p", "repetition_penalty"):
        if getattr(params, name) == 0:
            raise InvalidRequest(f"{name} must be above 0.", name)
    if not all(-100 <= value <= 100 for value in params.logit_bias.values()):
        raise InvalidRequest("logit_bias values must be from -100 to 100.", "logit_bias")
    _token_array(list(params.logit_bias), vocabulary, "logit_bias")
    _token_array(list(params.stop_token_ids), vocabulary, "stop_token_ids")


def _sampling_row(params: SamplingParams, prompt_length: int, vocabulary: int) -> np.ndarray:
    """Extreme but legal values are moved to the nearest that 32-bit arithmetic handles."""
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    values = {
        "temperature": 0 if params.temperature < _GREEDY_BELOW else params.temperature,
        "top_p": max(params.top_p, 1e-9),
        "top_k": params.top_k if 0 < params.top_k < vocabulary else 0,
        "min_p": params.min_p,
        "repetition_penalty": min(max(params.repetition_penalty, 1e-9), 1e9),
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "seed_low": seed % 2**32,
        "seed_high": seed >> 32,
        "earliest_stop": prompt_length + params.min_tokens,
        "plain": not (penalized or params.logit_bias or params.min_tokens),
        "top_logprobs": max(params.logprobs or 0, params.prompt_logprobs or 0),
    }
    return np.array(tuple(values[name] for name in SAMPLING.names or ()), SAMPLING)

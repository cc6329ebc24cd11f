"""What callers hand to the engine, and what they get back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt."""

    max_tokens: int | None = None  # None is the rest of the context; 0 only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()  # matched on text by the caller, which then cancels
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives for each generated token
    prompt_logprobs: int | None = None  # the same for each prompt token after the first


class Constraint(Protocol):
    """A grammar's state, used on the engine's thread."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Set the bit of every token that may come next, and clear the rest."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True)
class TokenScore:
    logprob: float
    top: list[tuple[int, float]]  # (token, log-probability), best first


@dataclass(slots=True)
class Update:
    """What one launch added to a request. The last one has a `finish_reason` or an `error`."""

    tokens: list[int]  # a stop token is included
    scores: list[TokenScore] | None = None
    prompt_scores: list[TokenScore] | None = None  # on the first update
    cached_tokens: int = 0
    queued_seconds: float = 0.0  # from `submit` to the first launch
    finish_reason: Literal["stop", "length"] | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    listener: Callable[[Update], None]  # called on the engine's thread, so it must not block
    cache_salt: str | None = None
    constraint: Constraint | None = None

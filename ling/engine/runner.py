"""What the master and worker loops need from whatever executes batches on a rank."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ling.batch import Batch, Outcome

if TYPE_CHECKING:
    from torch import Tensor


class Runner(Protocol):
    prompt_tokens: int  # most real tokens in one prompt batch on an idle server
    prompt_tokens_beside_streams: int  # the same while other rows are decoding
    launches_ahead: int  # launches worth queueing behind the running one; 0 where `launch` computes in place
    verified_tokens: int  # most real tokens in a batch that verifies drafts; 0 where it cannot
    cache: "Tensor"  # the KV cache, [layers, blocks, ...]

    @property
    def path(self) -> str:
        """Names the code that decodes, for the log."""

    def rows_per_launch(self, streams: int) -> int:
        """How many of `streams` decoding streams to run at once. If fewer, they take turns."""

    def steps_per_launch(self, rows: int, context: int) -> int:
        """The largest budget for `rows` decoding rows that hold `context` positions between them."""

    def step_seconds(self, tokens: int, context: int) -> float:
        """About how long one decode step takes for `tokens` tokens, whose rows hold `context` positions together."""

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        """Queue `batch` behind earlier launches. Calling the result waits for it, without holding the GIL.

        Results are collected in launch order, on every rank.
        """

"""What the master and worker loops need from whatever executes batches on a rank."""

from collections.abc import Callable
from typing import Protocol

from ling.batch import Batch, Outcome


class Runner(Protocol):
    prompt_tokens: int  # most real tokens in one prompt batch on an idle server
    prompt_tokens_beside_streams: int  # the same while other rows are decoding
    launches_ahead: int  # launches worth queueing behind the running one; 0 where `launch` computes in place

    @property
    def path(self) -> str:
        """Names the code that decodes, for the log."""

    def steps_per_launch(self, rows: int, context: int) -> int:
        """The largest budget for `rows` decoding rows that hold `context` positions between them."""

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        """Queue `batch` behind earlier launches. Calling the result waits for it, without holding the GIL.

        Results are collected in launch order, on every rank.
        """

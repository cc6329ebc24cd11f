"""Carries news from the engine's thread to the event loop, with one wake-up for all streams."""

import asyncio
from collections import deque
from collections.abc import Callable

# The loop shares the GIL with the engine, which must never wait long for it. Past this rate, a stream's tokens
# gather into larger chunks.
CHUNKS_PER_SECOND = 8000
_TIMER_RESOLUTION = 0.001


class Pacer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: deque[Callable[[], None]] = deque()
        self._urgent: deque[Callable[[], None]] = deque()
        self._flush_requested = False
        self._urgent_requested = False

    def post(self, wake: Callable[[], None], urgent: bool) -> None:
        """Have `wake` called on the loop; at once if `urgent`, else when the pace allows. For the engine's thread."""
        # Append before reading a flag, as the loop clears a flag before draining: then no wake-up is lost.
        if urgent:
            self._urgent.append(wake)
            if not self._urgent_requested:
                self._urgent_requested = True
                self.loop.call_soon_threadsafe(self._flush_urgent)
        else:
            self._due.append(wake)
            if not self._flush_requested:
                self._flush_requested = True
                self.loop.call_soon_threadsafe(self._flush)

    def _flush_urgent(self) -> None:
        self._urgent_requested = False
        _drain(self._urgent)

    def _flush(self) -> None:
        pause = _drain(self._due) / CHUNKS_PER_SECOND
        if pause >= _TIMER_RESOLUTION:
            self.loop.call_later(pause, self._flush)
        else:
            self._flush_requested = False
            _drain(self._due)


def _drain(wakes: deque[Callable[[], None]]) -> int:
    count = len(wakes)
    for _ in range(count):
        wakes.popleft()()
    return count

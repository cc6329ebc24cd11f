"""Notices a loop that has stopped turning, as it does when a GPU never finishes a launch."""

import threading
from collections.abc import Callable

import torch

_TICK_SECONDS = 0.5
_CPU_PATIENCE = 30  # a launch on the CPU may rightly take minutes; there, lost ranks show as collectives timing out


class Watchdog:
    """While entered, calls `on_stall` once, on its own thread, if `feed` has not been called for too long."""

    def __init__(self, rank_timeout: float, device: torch.device, on_stall: Callable[[Exception], None]) -> None:
        self._seconds = rank_timeout * (_CPU_PATIENCE if device.type == "cpu" else 1)
        self._on_stall = on_stall
        self._ticks = 0  # not the clock, so a process that was suspended as a whole resumes unharmed
        self._stall: TimeoutError | None = None
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._thread.join()

    def feed(self) -> None:
        """Ends a loop that turns again after it has been given up on."""
        if self._stall:
            raise self._stall
        self._ticks = 0

    def _watch(self) -> None:
        while not self._left.wait(_TICK_SECONDS):
            self._ticks += 1
            if self._ticks * _TICK_SECONDS > self._seconds:
                self._stall = TimeoutError(f"A launch took over {self._seconds:g} seconds: a rank or a GPU is lost.")
                self._on_stall(self._stall)
                return

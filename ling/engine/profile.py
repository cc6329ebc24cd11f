"""A torch profile of rank 0's launches. Recording is tied to the thread that starts it, the engine's."""

import time
from collections.abc import Callable
from pathlib import Path

import torch.profiler

from ling.engine.errors import InvalidRequest

MOST_LAUNCHES = 50  # recording stops by itself here, so that a forgotten profile cannot fill memory


class Profiler:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).absolute()
        self._profile: torch.profiler.profile | None = None
        self._launches_left = 0

    def start(self) -> None:
        if self._profile:
            raise InvalidRequest("A profile is running already. Stop it first.")
        self._folder.mkdir(parents=True, exist_ok=True)
        profile = torch.profiler.profile(activities=torch.profiler.supported_activities())
        profile.start()
        self._profile, self._launches_left = profile, MOST_LAUNCHES

    def count_launch(self) -> None:
        if self._profile and self._launches_left:
            self._launches_left -= 1
            if not self._launches_left:
                self._profile.stop()

    def stop(self) -> Callable[[], Path]:
        """Returns the slow part, which writes the trace and may run on any thread."""
        profile, self._profile = self._profile, None
        if not profile:
            raise InvalidRequest("No profile is running. Start one first.")
        if self._launches_left:
            profile.stop()
        path = self._folder / f"ling-{time.time_ns() // 10**6}.json"

        def write() -> Path:
            profile.export_chrome_trace(str(path))
            return path

        return write

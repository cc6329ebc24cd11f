"""Rank 0's loop: take commands, plan a launch, tell every rank, and hand out what comes back."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from ling.batch import Outcome
from ling.cache.pin_files import PinFiles
from ling.chat_utils import ControlInfo, ControlMessageType, Pin, barrier, chat_synchronize_ranks
from ling.engine.errors import QueueTimeout
from ling.engine.pins import record_pin
from ling.engine.profile import Profiler
from ling.engine.request import Update
from ling.engine.runner import Runner
from ling.engine.scheduler import Plan, Scheduler
from ling.engine.sequence import Sequence
from ling.engine.watchdog import Watchdog
from ling.mesh import Mesh
from ling.settings import Settings


class Master:
    """Other threads only put functions in `commands`; everything else belongs to the thread in `run`."""

    def __init__(
        self,
        settings: Settings,
        mesh: Mesh,
        runner: Runner,
        scheduler: Scheduler,
        deliver: Callable[[list[tuple[Sequence, Update]]], None],
        pin_files: PinFiles | None = None,
    ) -> None:
        self.commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.scheduler = scheduler
        self.profiler = Profiler(settings.profile_dir)
        self._settings, self._mesh, self._runner, self._deliver = settings, mesh, runner, deliver
        self._in_flight: deque[tuple[Plan, Callable[[], Outcome]]] = deque()
        self._keepalive_seconds = min(1.0, settings.rank_timeout / 4)
        self._last_message = time.monotonic()
        self._deadline = math.inf
        self._pin_files = pin_files
        self._saved_pins = set(scheduler.cache.pinned)

    def stop_within(self, seconds: float) -> None:
        """Have `run` return once no work is left, or after `seconds`."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def run(self, watchdog: Watchdog) -> None:
        while time.monotonic() < self._deadline:
            watchdog.feed()
            if self.has_work():
                self.step()
            elif self._deadline < math.inf:
                break
            else:
                self._idle(watchdog)
        while self._in_flight:
            self._collect()
        self._hand_out()
        self.record_pins()
        self._meet(ControlMessageType.EXIT)
        if self._pin_files:
            self._pin_files.finish()

    def record_pins(self) -> list[Future[None]]:
        """Have every rank bring its pin files up to date. Gives the work that is left on this rank's."""
        if not self._pin_files:
            return []
        while self._in_flight:
            self._collect()
        cache, writes = self.scheduler.cache, []
        for key in self._saved_pins ^ cache.pinned.keys():
            blocks = cache.pinned.get(key, [])
            pin = Pin(np.frombuffer(b"".join(cache.keys_of(blocks)) or key, np.int32), np.array(blocks, np.int32))
            self._send(ControlInfo(ControlMessageType.PIN, pin=pin))
            writes.append(record_pin(self._pin_files, pin))
            barrier(self._mesh)
        self._saved_pins = set(cache.pinned)
        return writes

    def step(self) -> None:
        """Make at most one launch, and collect one unless another is worth queueing first."""
        while not self.commands.empty():
            self.commands.get()()
        if self.scheduler.waiting:
            self._expire()
        ahead = self._runner.launches_ahead
        plan = self.scheduler.plan()
        if plan:
            only_queues = ahead and (plan.batch.decoding or self._mesh.pp > 1)
            if not only_queues:  # this launch keeps the host busy, and no token should wait behind it
                while any(earlier.batch.budgets.any() for earlier, _ in self._in_flight):
                    self._collect()
                    self._hand_out()
                self._hand_out()
            self._send(ControlInfo(ControlMessageType.NORMAL, plan.batch))
            self._in_flight.append((plan, self._runner.launch(plan.batch)))
            self.scheduler.launched(plan)
            self.profiler.count_launch()
        self._hand_out()
        if self._in_flight and (not plan or len(self._in_flight) > ahead):
            self._collect()
            if self._in_flight:  # otherwise the device is idle, and the next launch comes first
                self._hand_out()

    def has_work(self) -> bool:
        scheduler = self.scheduler
        return bool(self._in_flight or scheduler.running or scheduler.waiting or scheduler.updates)

    def _idle(self, watchdog: Watchdog) -> None:
        """Wait for a command; if it brings work, gather more for `--batch-delay`."""
        self._await_command(math.inf)
        until = time.monotonic() + self._settings.batch_delay / 1000
        while 0 < len(self.scheduler.waiting) < self._settings.max_batch_size and time.monotonic() < until:
            watchdog.feed()
            self._await_command(until)

    def _await_command(self, until: float) -> None:
        keepalive = self._last_message + self._keepalive_seconds
        if time.monotonic() >= keepalive:
            self._meet(ControlMessageType.KEEPALIVE)
            return
        with suppress(Empty):
            self.commands.get(timeout=max(0.0, min(until, keepalive) - time.monotonic()))()

    def _expire(self) -> None:
        seconds = self._settings.queue_timeout
        for sequence in self.scheduler.waiting_since(time.monotonic() - seconds):
            error = QueueTimeout(f"The server is busy: the request found no place within {seconds:g} seconds.")
            self.scheduler.end(sequence, Update([], error=error))

    def _collect(self) -> None:
        plan, wait = self._in_flight.popleft()
        self.scheduler.complete(plan, wait())

    def _hand_out(self) -> None:
        if updates := self.scheduler.updates:
            self.scheduler.updates = []
            self._deliver(updates)

    def _send(self, info: ControlInfo) -> None:
        chat_synchronize_ranks(self._mesh, info)
        self._last_message = time.monotonic()

    def _meet(self, message: ControlMessageType) -> None:
        self._send(ControlInfo(message))
        barrier(self._mesh)

"""The loop of every rank but 0, which holds no policy: it launches what it is sent."""

from collections import deque
from collections.abc import Callable

from ling.batch import Outcome
from ling.cache.pin_files import PinFiles
from ling.chat_utils import ControlMessageType, barrier, chat_synchronize_ranks
from ling.engine.pins import record_pin
from ling.engine.runner import Runner
from ling.engine.watchdog import Watchdog
from ling.mesh import Mesh


def follow_master(mesh: Mesh, runner: Runner, pin_files: PinFiles | None, watchdog: Watchdog) -> None:
    in_flight: deque[Callable[[], Outcome]] = deque()
    while True:
        info = chat_synchronize_ranks(mesh)
        watchdog.feed()
        if info.batch:
            in_flight.append(runner.launch(info.batch))
        while len(in_flight) > (runner.launches_ahead if info.batch else 0):
            in_flight.popleft()()
        if info.pin and pin_files:
            record_pin(pin_files, info.pin)
        if not info.batch:
            barrier(mesh)
        if info.message is ControlMessageType.EXIT:
            if pin_files:
                pin_files.finish()
            return

"""Rank 0 as gunicorn's only worker. It starts the other ranks itself, as plain processes."""

import os
import socket
import subprocess
import sys
from typing import Any

from gunicorn.errors import AppImportError, HaltServer
from gunicorn.workers.base import Worker

from ling.engine.placement import GUNICORN_MARK, LOOPBACK, Placement, split, wanted_ranks
from ling.server import process
from ling.settings import SettingsError, from_args

_RANK_EXIT_SECONDS = 5


class RankZero(Worker):
    """Serves with uvicorn on gunicorn's sockets, and drains on SIGTERM."""

    current: "RankZero | None" = None

    def load_wsgi(self) -> None:
        RankZero.current = self
        self.ranks: list[subprocess.Popen] = []
        super().load_wsgi()

    def handle_quit(self, sig: int, frame: object) -> None:
        """gunicorn's quick stop, as on Ctrl-C. The other ranks die with this process."""
        os._exit(0)

    def run(self) -> None:
        from ling.server.front import serve_app

        failure = serve_app(self.wsgi, [listener.sock for listener in self.sockets], self.notify).failure
        if not failure:
            for rank in self.ranks:
                rank.wait(_RANK_EXIT_SECONDS)
        process.leave(failure)


def load_app() -> Any:
    """`chat_server:app`."""
    worker = RankZero.current
    if worker is None:
        raise AppImportError(
            "chat_server:app needs `gunicorn -c launch/gunicorn.conf.py`, without --preload: "
            "the engine must start in one worker, after the fork."
        )
    settings = from_args()
    world = wanted_ranks(settings)
    split(settings, world)
    rendezvous = socket.create_server((LOOPBACK, 0)) if world > 1 else None
    place = Placement("gunicorn", 0, world, 0, world, LOOPBACK, rendezvous.getsockname()[1] if rendezvous else 0)
    process.set_up_log(settings, place)
    process.leave_on_signal()
    process.die_with_parent()
    try:
        for listener in worker.sockets:
            if listener.sock.family != socket.AF_UNIX:
                process.require_key_beyond_loopback(settings, listener.getsockname()[0])
        worker.ranks = [_start_rank(rank, place) for rank in range(1, world)]
        mesh = process.join_mesh(settings, place, rendezvous)
        from ling.server.front import build_app

        return build_app(settings, mesh)
    except Exception as error:
        process.leave(error)


def _start_rank(rank: int, place: Placement) -> subprocess.Popen:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": place.world, "LOCAL_WORLD_SIZE": place.world}
    numbers |= {"MASTER_PORT": place.port, GUNICORN_MARK: 1}
    env = os.environ | process.rank_variables() | {name: str(number) for name, number in numbers.items()}
    return subprocess.Popen([sys.executable, "-m", "ling", "serve"], env=env)


def on_starting(arbiter: Any) -> None:
    config = arbiter.cfg
    refusals = {
        "each worker would load its own copy of the model; use one, and LING_TP for more GPUs": config.workers != 1,
        "--reload would restart rank 0 without the other ranks": config.reload,
        "--max-requests would restart rank 0 without the other ranks": config.max_requests,
    }
    for reason, applies in refusals.items():
        if applies:
            raise RuntimeError(f"ling cannot start: {reason}.")
    try:
        split(from_args(), wanted_ranks(from_args()))
    except SettingsError as error:
        raise RuntimeError(str(error)) from None


def pre_fork(arbiter: Any, worker: Worker) -> None:
    """A second worker, after a crash, HUP or TTIN, could not join the ranks or share their GPUs."""
    if worker.age > 1:
        raise HaltServer("ling's worker cannot be replaced or joined by another. Restart the whole job.", 1)

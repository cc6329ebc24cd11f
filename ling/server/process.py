"""Setting up and ending a rank's process. Importing this does not import torch."""

import ctypes
import ipaddress
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from ling.engine.placement import Placement
from ling.settings import Settings, SettingsError

if TYPE_CHECKING:
    from ling.mesh import Mesh

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


def set_up_log(settings: Settings, place: Placement) -> None:
    """Other ranks would only repeat rank 0, so they log nothing below a warning, unless debugging."""
    rank = f" [rank {place.rank}]" if place.world > 1 else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s{rank} %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    level = getattr(logging, settings.log_level.upper())
    logging.getLogger("ling").setLevel(max(level, logging.WARNING) if place.rank and level > logging.DEBUG else level)


def die_with_parent() -> None:
    """Have Linux kill this process, even a frozen one, when the launcher that started it is gone."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def rank_variables() -> dict[str, str]:
    """With these, `python -m ling` finds this very package, whatever the working directory holds."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(paths)}


def join_mesh(settings: Settings, place: Placement, listener: socket.socket | None = None) -> "Mesh":
    """Import torch and meet the other ranks. OpenMP and NCCL may narrow the launcher's CPU affinity meanwhile."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    from ling.engine.ranks import join

    process.cpu_affinity(cores)
    if not place.one_node:  # the wait for another node may be long, and no Python handler runs during it
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
    mesh = join(settings, place, listener)
    leave_on_signal()
    process.cpu_affinity(cores)
    return mesh


def require_key_beyond_loopback(settings: Settings, address: str) -> None:
    if not (ipaddress.ip_address(address).is_loopback or settings.api_key or settings.allow_no_api_key):
        raise SettingsError(
            f"Listening on {address} lets other machines use this server. "
            "Set --api-key (or LING_API_KEY), or pass --allow-no-api-key."
        )


def listen(settings: Settings) -> socket.socket:
    """Take the HTTP port, before anything slow."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM
        )[0]
        require_key_beyond_loopback(settings, str(address[0]))
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise SettingsError(
            f"Cannot listen on {settings.host} port {settings.port}: {cause}. Choose another --host or --port."
        ) from None


def leave(failure: BaseException | None = None) -> NoReturn:
    """End the process now. An orderly exit would wait for threads that are stuck on a lost rank or GPU."""
    if failure:
        from ling.engine.ranks import describe_failure

        expected = isinstance(failure, ValueError | OSError) or describe_failure(failure).startswith(("Out", "Another"))
        trace = failure if log.isEnabledFor(logging.DEBUG) or not expected else None
        log.error("%s", describe_failure(failure), exc_info=trace)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if failure else 0)


def leave_on_signal() -> None:
    """Until a rank serves, there is nothing to finish."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))

"""The life of one rank's process."""

import signal
from typing import TYPE_CHECKING, NoReturn

from ling.engine.placement import Placement
from ling.server import process
from ling.settings import Settings

if TYPE_CHECKING:
    from ling.mesh import Mesh


def run_rank(settings: Settings, place: Placement) -> NoReturn:
    process.set_up_log(settings, place)
    process.leave_on_signal()
    if place.launcher in ("torchrun", "gunicorn"):
        process.die_with_parent()
    try:
        mesh = process.join_mesh(settings, place)
        if place.rank:
            _work(settings, mesh)
            process.leave()
        listener = process.listen(settings)  # once the ranks have met, so that they all stop if this fails
        from ling.server.front import build_app, serve_app

        process.leave(serve_app(build_app(settings, mesh), [listener]).failure)
    except Exception as error:
        process.leave(error)


def _work(settings: Settings, mesh: "Mesh") -> None:
    import gc

    from ling.engine.loading import Model
    from ling.engine.watchdog import Watchdog
    from ling.engine.worker import follow_master

    loaded = Model(settings, mesh).load()
    for number in process.STOP_SIGNALS:  # launchers signal every rank at once, and rank 0 needs this one to drain
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()
    with Watchdog(settings.rank_timeout, mesh.device, process.leave) as watchdog:
        follow_master(mesh, loaded.runner, loaded.pin_files, watchdog)

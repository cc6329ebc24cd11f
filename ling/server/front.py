"""Rank 0: the HTTP server on the main thread, beside the engine on its own."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from ling.api.app import create_app
from ling.engine.engine import Engine
from ling.mesh import Mesh
from ling.settings import Settings

_SWITCH_SECONDS = 1e-4  # the longest that the HTTP thread keeps the GIL from the engine; Python's own is 5 ms
_LAST_BYTES_SECONDS = 3  # for readers to take what is left once the engine has stopped
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first

log = logging.getLogger(__name__)


def build_app(settings: Settings, mesh: Mesh) -> FastAPI:
    engine = Engine(settings, mesh)
    engine.start()
    app = create_app(engine, settings)
    app.state.engine = engine
    return app


def serve_app(app: FastAPI, sockets: list[socket.socket], on_tick: Callable[[], object] = lambda: None) -> Engine:
    """Serve until the engine has stopped or broken, and return it."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_BYTES_SECONDS,
    )
    for listener in sockets:
        log.info("Listening on %s", _url(listener))
    _Server(config, app.state.engine, on_tick).run(sockets)
    return app.state.engine


class _Server(uvicorn.Server):
    """Follows the engine: while that drains, the port stays open, and answers new requests with 503."""

    def __init__(self, config: uvicorn.Config, engine: Engine, on_tick: Callable[[], object]) -> None:
        super().__init__(config)
        self._engine, self._on_tick = engine, on_tick
        self._settled = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Through the loop, as the interrupted code may hold the engine's lock.
        asyncio.get_running_loop().call_soon_threadsafe(self._drain, sig)

    def _drain(self, sig: int) -> None:
        if self._engine.state != "draining":
            log.info("Stopping; open requests get %g s", self._engine.settings.drain_timeout)
            self._engine.drain()
        elif sig == signal.SIGINT:  # Ctrl-C again
            self._engine.drain(0)

    async def on_tick(self, counter: int) -> bool:
        self._on_tick()
        if self._engine.state == "ready" and not self._settled:
            self._settled = True
            gc.freeze()  # a full collection of what start-up left would stop every stream for 100 ms or more
            gc.set_threshold(20_000)
            sys.setswitchinterval(_SWITCH_SECONDS)
        return await super().on_tick(counter) or self._engine.state in ("stopped", "broken")


def _url(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

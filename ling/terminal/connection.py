"""Reaches a model the same way whether a server has it or this process loads it."""

import argparse
import asyncio
import logging
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace

from ling.client import Client, Json, add_server_flags
from ling.settings import MODEL_FLAGS, Settings, SettingsError, add_flags, flag_name, from_args, number


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--temperature", type=number(float, 0, 2), metavar="T", help="0 to 2 (default: the model's)")
    parser.add_argument("--max-tokens", type=number(int, 1), metavar="N", help="of an answer (default: no limit)")
    parser.add_argument("--seed", type=number(int, 0, 2**63 - 1), metavar="N", help="makes sampling repeatable")
    add_server_flags(parser)
    add_flags(parser.add_argument_group("to load a model instead of using a server"), MODEL_FLAGS)  # type: ignore[arg-type]


def request_fields(args: argparse.Namespace) -> Json:
    return {name: value for name in ("temperature", "max_tokens", "seed") if (value := getattr(args, name)) is not None}


def with_system(system: str | None, messages: list[Json]) -> list[Json]:
    return [{"role": "system", "content": system}, *messages] if system else messages


def connect(args: argparse.Namespace) -> AbstractAsyncContextManager[Client]:
    given = [name for name in MODEL_FLAGS if getattr(args, name) is not None]
    if given and not args.url:
        return _load(from_args(args))
    if unused := [flag_name(name) for name in given if name != "model"]:
        raise SettingsError(f"With --url the server has its own settings; leave out {', '.join(unused)}.")
    return Client(args.url, args.api_key)


@asynccontextmanager
async def _load(settings: Settings) -> AsyncIterator[Client]:
    """Serves the API on a socket that only this user can open."""
    import uvicorn

    from ling.api.app import create_app
    from ling.engine.engine import Engine

    logging.basicConfig(format="%(message)s")
    logging.getLogger("ling.engine").setLevel(settings.log_level.upper())
    logging.getLogger("ling.api").setLevel(logging.ERROR)
    settings = replace(settings, api_key=None, max_queue=2**31, queue_timeout=1e9)
    engine = Engine(settings)
    engine.start()
    try:
        await asyncio.to_thread(engine.wait_ready)
        server = uvicorn.Server(uvicorn.Config(create_app(engine, settings), log_config=None, lifespan="off"))
        server.capture_signals = nullcontext  # type: ignore[assignment, method-assign]  # Ctrl-C is the command's
        with tempfile.TemporaryDirectory(prefix="ling-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := os.path.join(folder, "socket"))
            listener.listen(1024)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with Client("http://localhost", None, path) as client:
                    yield client
            finally:
                server.should_exit = True
                await serving
    finally:
        engine.stop()

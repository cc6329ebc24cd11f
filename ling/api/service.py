"""What the routes share: reading a body, and keeping slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from ling.api import limits
from ling.api.errors import ApiError
from ling.api.metrics import Metrics
from ling.api.pacer import Pacer
from ling.api.planner import Planner
from ling.api.schemas import ModelRequest, parse_json
from ling.engine.engine import Engine
from ling.engine.errors import Unavailable

# Each is about a millisecond of work, below which a thread would cost more time than it frees.
INLINE_PARSE_BYTES = 128 * 1024
INLINE_TEXT_BYTES = 4 * 1024

Parsed = TypeVar("Parsed", bound=ModelRequest)
Result = TypeVar("Result")


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.planner = Planner(engine)
        self.metrics = Metrics(engine)
        # Apart, so that neither slow grammars nor huge bodies stand in the way of ordinary prompts.
        self.text_threads = ThreadPoolExecutor(4, "ling-text")
        self.bulk_threads = ThreadPoolExecutor(1, "ling-bulk")
        self.grammar_threads = ThreadPoolExecutor(4, "ling-grammar")
        self._pacer: Pacer | None = None
        # Building these holds the GIL, so it must not fall to a request.
        self.planner.grammars, engine.tokenizer.shown_bytes  # noqa: B018

    @property
    def pacer(self) -> Pacer:
        loop = asyncio.get_running_loop()
        if self._pacer is None or self._pacer.loop is not loop:
            self._pacer = Pacer(loop)
        return self._pacer

    def require_ready(self) -> None:
        if (state := self.engine.state) != "ready":
            raise Unavailable(f"The server is {state}.")

    async def read(self, request: Request, schema: type[Parsed]) -> tuple[Parsed, int]:
        """The checked body, and its size in bytes."""
        raw = await _read_bytes(request)
        body = await self.run(self.threads_for(len(raw), INLINE_PARSE_BYTES), parse_json, schema, raw)
        if body.model not in ("", self.engine.model_name):
            message = f"The model {body.model[:200]!r} does not exist. This server has {self.engine.model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return body, len(raw)

    def threads_for(self, size: int, inline_size: int = INLINE_TEXT_BYTES) -> ThreadPoolExecutor | None:
        if size <= inline_size:
            return None
        return self.text_threads if size <= limits.BODY_BYTES // 8 else self.bulk_threads

    @staticmethod
    async def run(threads: ThreadPoolExecutor | None, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` on one of `threads`, or here if there are none."""
        if threads is None:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def takes(schema: type[ModelRequest]) -> dict[str, Any]:
    """The OpenAPI entry of a route that reads its body itself."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


async def _read_bytes(request: Request) -> bytes:
    pieces: list[bytes] = []
    size = 0
    try:
        if int(request.headers.get("content-length", 0)) <= limits.BODY_BYTES:
            async for piece in request.stream():
                pieces.append(piece)
                if (size := size + len(piece)) > limits.BODY_BYTES:
                    break
            else:
                return b"".join(pieces)
    except ClientDisconnect:
        raise ApiError(400, "The body ended early.") from None
    raise ApiError(413, f"The body is larger than {limits.BODY_BYTES >> 20} MiB.", code="body_too_large")

"""One HTTP request's time in the engine: from `submit` to the last byte, or to the client's hanging up."""

import asyncio
import time

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ling.api import limits
from ling.api.choice import Choice, Delta, join
from ling.api.errors import ApiError, log, report
from ling.api.metrics import Metrics
from ling.api.pacer import Pacer
from ling.api.writers import Writer
from ling.engine.engine import Engine
from ling.engine.request import Update

KEEP_ALIVE_SECONDS = 5.0
INLINE_LOGPROBS = 1024  # more than this are written on a thread
_LOOSE_DELTAS = 256  # of a choice, before they are joined to save memory
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _HungUp(Exception):
    pass


class Generation(Response):
    """Submits the writer's choices when it is sent, and frees their places however it ends."""

    def __init__(
        self, engine: Engine, pacer: Pacer, metrics: Metrics, writer: Writer, stream: bool, arrival: float
    ) -> None:
        super().__init__()
        self._engine, self._pacer, self._metrics, self._writer = engine, pacer, metrics, writer
        self._stream = stream
        self._arrival = arrival
        params = writer.choices[0].request.params
        self._scored = params.logprobs is not None
        self._weight = 1 + (params.logprobs or 0)  # of a token, in memory and in time to write
        self._open = len(writer.choices)
        self._last_read = [arrival] * self._open
        self._woken = asyncio.Event()
        self._failure: Exception | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._keep_alive_due = False
        # Written on the engine's thread too.
        self._posted = False
        self._unread = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = self._writer.choices
        for choice in choices:
            choice.listen(self._notify)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._engine.submit(*(choice.request for choice in choices))
            self._metrics.keep_logging()
            if self._stream:
                await self._send_stream(send)
            else:
                await Response(await self._gather(), media_type="application/json")(scope, receive, send)
        except _HungUp:
            log.info("request %s: the client hung up", self._writer.request_id)
        finally:
            watcher.cancel()
            self._release()

    async def _gather(self) -> bytes:
        deltas: list[list[Delta]] = [[] for _ in self._writer.choices]
        logprobs = 0
        while self._open:
            for choice, delta in await self._read():
                own = deltas[choice.index]
                own.append(delta)
                if len(own) > _LOOSE_DELTAS:
                    own[:] = [join(own)]
                logprobs += self._logprob_count(choice, delta)
            if logprobs > limits.WHOLE_REPLY_LOGPROBS:
                message = f"One reply holds at most {limits.WHOLE_REPLY_LOGPROBS} log-probabilities. Stream it."
                raise ApiError(400, message, "logprobs")
        whole = [join(pieces) for pieces in deltas]
        write = self._writer.whole
        body = await asyncio.to_thread(write, whole) if logprobs > INLINE_LOGPROBS else write(whole)
        self._log_success()
        return body

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._keep_alive = self._pacer.loop.call_later(KEEP_ALIVE_SECONDS, self._on_keep_alive)
        try:
            while True:
                news = await self._read()
                if self._scored and sum(self._logprob_count(*pair) for pair in news) > INLINE_LOGPROBS:
                    events = await asyncio.to_thread(self._events, news)
                else:
                    events = self._events(news)
                if not self._open:
                    break
                await send({"type": "http.response.body", "body": events or b": keep-alive\n\n", "more_body": True})
            events += self._writer.closing_events()
        except _HungUp:
            raise
        except Exception as error:
            self._release()
            events = b"data: %b\n\n" % orjson.dumps(report(error, self._writer.request_id).body())
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})
        if not self._open:
            self._log_success()

    def _events(self, news: list[tuple[Choice, Delta]]) -> bytes:
        return b"".join([self._writer.event(choice, delta) for choice, delta in news])

    def _logprob_count(self, choice: Choice, delta: Delta) -> int:
        echoed = delta.first and choice.request.params.prompt_logprobs is not None
        return (len(delta.scores) + echoed * len(choice.request.prompt)) * self._weight

    async def _read(self) -> list[tuple[Choice, Delta]]:
        """Wait for news. Gives none if it is time for a keep-alive comment."""
        while True:
            # Only the loop sets this, so however fast the engine is, other requests get their turn.
            await self._woken.wait()
            self._woken.clear()
            if self._failure:
                raise self._failure
            self._posted, self._unread = False, 0  # before reading, so that a later update posts again
            news = [(c, self._read_choice(c)) for c in self._writer.choices if c.unread and not c.finish_reason]
            if news or self._keep_alive_due:
                self._keep_alive_due = False
                return news

    def _read_choice(self, choice: Choice) -> Delta:
        delta = choice.read()
        now, metrics = time.monotonic(), self._metrics
        if delta.first and choice.first_update:
            metrics.time_to_first_token.observe(now - self._arrival)
            metrics.request_queue_time.observe(choice.first_update.queued_seconds)
        elif count := len(delta.tokens):
            metrics.inter_token_latency.observe((now - self._last_read[choice.index]) / count, count)
        self._last_read[choice.index] = now
        if choice.finish_reason:
            choice.release(self._engine)
            self._open -= 1
            metrics.count_success(choice.finish_reason, now - self._arrival)
        return delta

    def _notify(self, choice: Choice, update: Update) -> None:
        """Runs on the engine's thread, once a launch for each choice, so it does next to nothing."""
        self._unread += len(update.tokens) * self._weight
        urgent = (
            choice.first_update is None
            or update.finish_reason is not None
            or update.error is not None
            or self._unread > limits.UNREAD_TOKENS
        )
        if urgent or not self._posted:
            self._posted = True
            self._pacer.post(self._wake, urgent)

    def _wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()
        elif self._stream and self._unread > limits.UNREAD_TOKENS and not self._failure:
            self._fail(ApiError(400, "The stream was not read, so its generation was stopped.", code="slow_reader"))

    def _on_keep_alive(self) -> None:
        self._keep_alive = self._pacer.loop.call_later(KEEP_ALIVE_SECONDS, self._on_keep_alive)
        if time.monotonic() - max(self._last_read) > KEEP_ALIVE_SECONDS / 2:
            self._keep_alive_due = True
            self._wake()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._fail(_HungUp())

    def _fail(self, failure: Exception) -> None:
        self._failure = failure
        self._release()
        self._wake()

    def _release(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()
        for choice in self._writer.choices:
            choice.release(self._engine)
            choice.unread.clear()

    def _log_success(self) -> None:
        writer = self._writer
        log.info(
            "request %s: %d prompt tokens (%d cached), %d generated, %.3f s",
            writer.request_id,
            writer.prompt_tokens,
            writer.cached_tokens,
            writer.completion_tokens,
            time.monotonic() - self._arrival,
        )

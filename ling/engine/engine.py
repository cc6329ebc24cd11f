"""Rank 0's handle on the engine. Every method may be called from any thread."""

import atexit
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from ling.batch import BLOCK_TOKENS
from ling.engine.errors import InvalidRequest, QueueFull, Unavailable
from ling.engine.loading import Model
from ling.engine.master import Master
from ling.engine.ranks import describe_failure, lone_mesh
from ling.engine.request import Request, SamplingParams, Update
from ling.engine.scheduler import Scheduler
from ling.engine.sequence import Limits, Sequence
from ling.engine.stats import Stats
from ling.engine.watchdog import Watchdog
from ling.mesh import Mesh
from ling.settings import Settings

State = Literal["starting", "ready", "draining", "stopped", "broken"]
T = TypeVar("T")

log = logging.getLogger(__name__)

_LAST_SECONDS = 2  # for a thread that may be stuck, or still loading


class Engine:
    """The constructor reads the config and the tokenizer, so its attributes are there before `start`."""

    def __init__(self, settings: Settings, mesh: Mesh | None = None) -> None:
        self.settings = settings
        self._mesh = mesh or lone_mesh(settings)
        self._model = model = Model(settings, self._mesh)
        self.model_source = model.name  # a hub id or a folder
        self.model_name = settings.served_model_name or model.name
        self.folder, self.config, self.tokenizer = model.folder, model.config, model.tokenizer
        self.quantize = model.quantize
        self.max_model_len = model.context  # may shrink, before "ready", to what the cache holds
        self.state: State = "starting"
        self.failure: BaseException | None = None  # why it is "broken"

        self._lock = threading.RLock()  # for `state`, `_open` and `_futures`; a finaliser may call `stop` inside it
        self._open: dict[Request, Sequence] = {}
        self._futures: set[Future] = set()
        self._master: Master | None = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        """Load the weights and serve, on the engine's thread. Returns at once."""
        atexit.register(self.stop)
        self._thread.start()

    def wait_ready(self) -> None:
        """Block until the engine is ready, or raise what stopped it from starting."""
        self._started.wait()
        if self.failure:
            raise self.failure
        self._ready_master()

    def submit(self, *requests: Request) -> None:
        """Queue all of the requests or none. Raises InvalidRequest, ContextTooLong, QueueFull or Unavailable.

        The engine adds the model's EOS tokens unless `ignore_eos`. Give each of `n` samples its own seed.
        """
        self._enqueue([self._sequence(request) for request in requests])

    def cancel(self, request: Request) -> None:
        """Free the request's place by the next launch. It gets no closing update. Harmless once it has finished."""
        with self._lock:
            if (sequence := self._open.pop(request, None)) and self._master:
                self._master.commands.put(partial(self._master.scheduler.remove, sequence))

    def stats(self) -> Stats:
        if not (master := self._master):
            return Stats()
        cache, running = master.scheduler.cache, len(master.scheduler.running)
        free, cached = cache.free, cache.cached
        return Stats(
            running=running,
            waiting=max(0, len(self._open) - running),
            **asdict(master.scheduler.totals),
            blocks_total=cache.total,
            blocks_used=max(0, cache.total - free - cached),
            blocks_cached=cached,
            blocks_free=free,
            host_blocks_total=cache.host.total,
            host_blocks_used=len(cache.host.page_of),
            pinned_prompts=cache.pins,
            prefix_cache_enabled=cache.enabled,
            distinct_experts=master.scheduler.distinct_experts,
            expert_hits=master.scheduler.expert_hits,
        )

    def reset_cache(self) -> Future[None]:
        """Forget every cached prefix and pin."""
        return self._change_pins(_uncancellable(), lambda master: master.scheduler.cache.reset())

    def set_cache_enabled(self, enabled: bool) -> Future[None]:
        """While it is off, prefixes are neither found nor kept. What was stored is there when it is on again."""
        return self._ask(lambda master: setattr(master.scheduler.cache, "enabled", enabled))

    def pin(self, prompt: list[int], cache_salt: str | None = None) -> Future[int]:
        """Compute the prompt and keep it from eviction. Gives the tokens pinned, or fails as `submit` does."""

        def listen(update: Update) -> None:
            if sequence.pinned_tokens and not update.error:
                self._change_pins(future, lambda _: sequence.pinned_tokens, draining_too=True)
            else:
                reason = "Pinning needs the prefix cache on, and pinned prompts may take at most half of it."
                _settle(future, partial(_raise, update.error or InvalidRequest(reason, "prompt")))

        if len(prompt) < BLOCK_TOKENS:
            raise InvalidRequest(f"A prompt to pin needs at least {BLOCK_TOKENS} tokens, a whole block.", "prompt")
        future: Future[int] = _uncancellable()
        sequence = self._sequence(Request(prompt, SamplingParams(max_tokens=0), listen, cache_salt), pin=True)
        self._enqueue([sequence])
        return future

    def unpin(self, prompt: list[int], cache_salt: str | None = None) -> Future[bool]:
        """Gives whether the prompt was pinned."""
        table = self._sequence(Request(prompt, SamplingParams(max_tokens=0), lambda _: None, cache_salt)).table
        return self._change_pins(_uncancellable(), lambda master: master.scheduler.cache.unpin(table))

    def start_profile(self) -> Future[None]:
        """Fails with InvalidRequest if a profile is running."""
        return self._ask(lambda master: master.profiler.start())

    def stop_profile(self) -> Future[Path]:
        """Gives the trace's file. Fails with InvalidRequest if no profile is running."""
        stopped = self._ask(lambda master: master.profiler.stop())
        written: Future[Path] = _uncancellable()
        threading.Thread(target=_settle, args=(written, lambda: stopped.result()()), name="profile").start()
        return written

    def drain(self, seconds: float | None = None) -> None:
        """Refuse new requests, give open ones `seconds` or `--drain-timeout`, then stop. Returns at once."""
        seconds = self.settings.drain_timeout if seconds is None else seconds
        with self._lock:
            if self.state == "starting":
                self.state = "stopped"
                self._started.set()
            elif self.state in ("ready", "draining") and self._master:
                self.state = "draining"
                self._master.commands.put(partial(self._master.stop_within, seconds))

    def stop(self) -> None:
        """Fail open requests, and wait for the launches in flight."""
        atexit.unregister(self.stop)
        self.drain(0)
        # A thread that is still inside PyTorch at exit aborts Python.
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(self.settings.drain_timeout if self.state == "draining" else _LAST_SECONDS)

    def _sequence(self, request: Request, pin: bool = False) -> Sequence:
        self._ready_master()
        return Sequence(request, self._limits, pin)

    def _enqueue(self, sequences: list[Sequence]) -> None:
        room = self.settings.max_batch_size + self.settings.max_queue
        if len(sequences) > room:
            raise InvalidRequest(f"This server holds at most {room} answers at once, not {len(sequences)}.", "n")
        with self._lock:
            master = self._ready_master()
            if len(self._open) + len(sequences) > room:
                raise QueueFull(f"The server is busy with {len(self._open)} requests. Try again shortly.")
            self._open.update((sequence.request, sequence) for sequence in sequences)
            master.commands.put(partial(master.scheduler.add, *sequences))

    def _ready_master(self) -> Master:
        if self.state != "ready" or not self._master:
            raise Unavailable(f"The server is {self.state}.")
        return self._master

    def _ask(self, call: Callable[[Master], T]) -> Future[T]:
        """Run `call` on the engine's thread, between launches."""
        future: Future[T] = _uncancellable()
        future.add_done_callback(self._futures.discard)
        with self._lock:
            master = self._ready_master()
            self._futures.add(future)
            master.commands.put(partial(_settle, future, partial(call, master)))
        return future

    def _change_pins(self, future: Future[T], change: Callable[[Master], T], draining_too: bool = False) -> Future[T]:
        """Run `change` as `_ask` does, but settle `future` only once the pin files show it.

        A lost rank raises on the engine's thread, and so stops the engine.
        """

        def run() -> None:
            result, writes = change(master), master.record_pins()
            if writes:  # they end in order
                writes[-1].add_done_callback(lambda _: _settle(future, partial(_once_written, writes, result)))
            else:
                _settle(future, lambda: result)

        future.add_done_callback(self._futures.discard)
        with self._lock:
            master = self._master if draining_too and self._master else self._ready_master()
            self._futures.add(future)
            master.commands.put(run)
        return future

    def _deliver(self, updates: list[tuple[Sequence, Update]]) -> None:
        with self._lock:
            updates = [pair for pair in updates if self._open.get(pair[0].request) is pair[0]]
            for sequence, update in updates:
                if update.finish_reason or update.error:
                    self._open.pop(sequence.request, None)
        for sequence, update in updates:
            self._notify(sequence.request, update)

    def _notify(self, request: Request, update: Update) -> None:
        try:
            request.listener(update)
        except Exception:
            log.exception("A request's listener failed, so the request is cancelled")
            self.cancel(request)

    def _run(self) -> None:
        try:
            runner, cache, self.max_model_len, pin_files = self._model.load()
            self._limits = Limits(self.config.vocab_size, self.max_model_len, tuple(self.tokenizer.stop_token_ids))
            speculate = self.settings.speculate != "off"
            scheduler = Scheduler(runner, cache, self._limits, self.settings.max_batch_size, self._mesh.pp, speculate)
            master = Master(self.settings, self._mesh, runner, scheduler, self._deliver, pin_files)
            with self._lock:
                if self.state == "starting":
                    self._master, self.state = master, "ready"
                else:
                    master.stop_within(0)
            self._started.set()
            with Watchdog(self.settings.rank_timeout, self._mesh.device, self._close) as watchdog:
                master.run(watchdog)
        except BaseException as error:
            self._close(error)
        else:
            self._close(None)

    def _close(self, failure: BaseException | None) -> None:
        with self._lock:
            if self.state in ("stopped", "broken"):
                return
            self.failure, self._master = failure, None
            requests, self._open = self._open, {}
            self.state = "broken" if failure else "stopped"
        self._started.set()
        reason = f"The engine failed: {describe_failure(failure)}" if failure else "The server is shutting down."
        for request in requests:
            self._notify(request, Update([], error=Unavailable(reason)))
        for future in list(self._futures):
            _settle(future, partial(_raise, Unavailable(reason)))


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    with suppress(InvalidStateError):  # a failing engine may have settled it
        try:
            result = call()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _once_written(writes: list[Future[None]], result: T) -> T:
    for write in writes:
        if error := write.exception():
            raise Unavailable(f"The cache has changed, but --pin-dir has not: {error}")
    return result


def _raise(error: Exception) -> Any:
    raise error

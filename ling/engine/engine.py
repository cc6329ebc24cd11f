"""Rank 0's handle on the engine. Every method may be called from any thread."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal

from ling.engine.request import Request
from ling.engine.stats import Stats
from ling.settings import Settings

State = Literal["starting", "ready", "draining", "stopped", "broken"]


class Engine:
    """The constructor reads the config and the tokenizer, so these attributes are there before `start`."""

    settings: Settings
    model_name: str  # --served-model-name, or the model's id
    folder: Path  # holds config.json, and generation_config.json if the model has one
    config: Any  # ling.model's config
    tokenizer: Any  # ling.text.tokenizer's
    max_model_len: int  # may shrink before "ready" to what the cache holds
    state: State

    def __init__(self, settings: Settings) -> None:
        raise NotImplementedError

    def start(self) -> None:
        """Load the weights and serve, on the engine's thread. Returns at once."""

    def wait_ready(self) -> None:
        """Block until the engine is ready, or raise what stopped it from starting."""

    def submit(self, *requests: Request) -> None:
        """Queue all of the requests or none. Raises InvalidRequest, ContextTooLong, QueueFull or Unavailable.

        The engine adds the model's EOS tokens unless `ignore_eos`. Give each of `n` samples its own seed.
        """

    def cancel(self, request: Request) -> None:
        """Free the request's place by the next launch. It gets no closing update. Harmless once it has finished."""

    def stats(self) -> Stats:
        raise NotImplementedError

    def reset_cache(self) -> Future[None]:
        """Forget every cached prefix and pin."""
        raise NotImplementedError

    def set_cache_enabled(self, enabled: bool) -> Future[None]:
        raise NotImplementedError

    def pin(self, prompt: list[int], cache_salt: str | None = None) -> Future[int]:
        """Compute the prompt and keep it from eviction. Gives the tokens pinned, or fails as `submit` does."""
        raise NotImplementedError

    def unpin(self, prompt: list[int], cache_salt: str | None = None) -> Future[bool]:
        """Gives whether the prompt was pinned."""
        raise NotImplementedError

    def start_profile(self) -> Future[None]:
        """Fails with InvalidRequest if a profile is running."""
        raise NotImplementedError

    def stop_profile(self) -> Future[Path]:
        """Gives the trace's file. Fails with InvalidRequest if no profile is running."""
        raise NotImplementedError

    def drain(self) -> None:
        """Refuse new requests, give open ones `--drain-timeout`, then stop. Returns at once."""

    def stop(self) -> None:
        """Fail open requests, and wait for the engine's thread to end."""

"""One streamed answer."""

import re
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

from ling.client import Client, Json, streamed

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without what a terminal would take as a command."""
    return _CONTROL_CHARACTERS.sub("", text)


@dataclass
class Answer:
    """Filled as chunks arrive, so an answer that is stopped keeps what it has."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # of the prompt and the answer, if they were asked for
    finish_reason: str | None = None
    tokens: int = 0
    cached_tokens: int = 0
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0

    async def read(
        self, client: Client, path: str, body: Json, show: Callable[[str], object], think: Callable[[str], object]
    ) -> None:
        sent, first_tokens = perf_counter(), 0
        async with aclosing(client.events(path, streamed(body))) as events:
            async for event in events:
                if usage := event.get("usage"):
                    self.tokens = usage["completion_tokens"]
                    self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                for choice in event["choices"]:
                    delta = choice.get("delta") or {}
                    self.token_ids += event.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
                    self.token_ids += choice.get("token_ids") or []
                    self.finish_reason = choice.get("finish_reason")
                    if first_tokens:
                        seconds = perf_counter() - sent - self.first_token_seconds
                        self.tokens_per_second = (self.tokens - first_tokens) / seconds
                    else:
                        first_tokens, self.first_token_seconds = self.tokens, perf_counter() - sent
                    if thought := delta.get("reasoning_content"):
                        think(thought)
                    if piece := delta.get("content") or choice.get("text"):
                        self.text += piece
                        show(piece)

    def summary(self) -> str:
        rate = f", {self.tokens_per_second:,.1f} tok/s" if self.tokens_per_second else ""
        first = f"first token {1000 * self.first_token_seconds:,.0f} ms"
        return f"{self.tokens:,} token{'s' * (self.tokens != 1)}{rate}, {first}, {self.cached_tokens:,} cached"

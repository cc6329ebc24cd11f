"""One sample of one prompt: the engine's updates go in, and the reply comes out piece by piece."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ling.engine.engine import Engine
from ling.engine.request import Request, SamplingParams, TokenScore, Update
from ling.text.detokenizer import Detokenizer
from ling.text.grammar import Grammar
from ling.text.reply import CallPiece, Parts, ReplyParser
from ling.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """What a choice has gained since it was last read."""

    parts: Parts
    tokens: list[int]
    scores: list[TokenScore]
    first: bool


def join(deltas: list[Delta]) -> Delta:
    """A choice's deltas as one, with each tool call in one piece."""
    pieces: dict[int, list[CallPiece]] = {}
    for delta in deltas:
        for piece in delta.parts.calls:
            pieces.setdefault(piece.index, []).append(piece)
    parts = Parts(
        "".join(delta.parts.content for delta in deltas),
        "".join(delta.parts.reasoning for delta in deltas),
        [CallPiece(index, call[0].name, "".join(piece.arguments for piece in call)) for index, call in pieces.items()],
    )
    tokens = [token for delta in deltas for token in delta.tokens]
    return Delta(parts, tokens, [score for delta in deltas for score in delta.scores], first=True)


def _ignore(update: Update) -> None:
    pass


class Choice:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        prompt: list[int],
        params: SamplingParams,
        cache_salt: str | None = None,
        grammar: Grammar | None = None,
        parser: ReplyParser | None = None,
    ) -> None:
        self.index = index
        self.request = Request(prompt, params, _ignore, cache_salt, grammar)
        self.unread: deque[Update] = deque()
        self.first_update: Update | None = None
        self.token_count = 0
        self.finish_reason: str | None = None
        self._parser = parser
        self._detokenizer = Detokenizer(tokenizer.shown_bytes, params.stop, params.min_tokens)

    def listen(self, notify: Callable[["Choice", Update], None]) -> None:
        """Call this before submitting. `notify` runs on the engine's thread whenever there is more to read."""

        def receive(update: Update) -> None:
            self.unread.append(update)
            notify(self, update)

        self.request.listener = receive

    def release(self, engine: Engine) -> None:
        """Free the request's place, and its memory without waiting for the cycle collector."""
        if self.request.listener is not _ignore:
            self.request.listener = _ignore
            engine.cancel(self.request)

    def read(self) -> Delta:
        """Join the unread updates, of which there must be one. Raises the error that ended the request.

        The text can end a choice before the engine does, so the reader releases one that has a `finish_reason`.
        """
        first = self.first_update is None
        if first:
            self.first_update = self.unread[0]
        tokens: list[int] = []
        scores: list[TokenScore] = []
        reason: str | None = None
        while self.unread:
            update = self.unread.popleft()
            if update.error:
                raise update.error
            tokens += update.tokens
            scores += update.scores or ()
            reason = update.finish_reason

        detokenizer = self._detokenizer
        text = detokenizer.push(tokens[:-1] if reason == "stop" else tokens)
        if detokenizer.stopped:
            kept = detokenizer.count - self.token_count
            del tokens[kept:], scores[kept:]
            reason = "stop"
        elif reason:
            text += detokenizer.finish()
        self.token_count += len(tokens)

        if parser := self._parser:
            parts = parser.push(text, final=reason is not None)
            if parser.complete or (reason == "stop" and parser.call_count):
                reason = "tool_calls"
        else:
            parts = Parts(text)
        self.finish_reason = reason
        return Delta(parts, tokens, scores, first)

    @property
    def cached_tokens(self) -> int:
        return self.first_update.cached_tokens if self.first_update else 0

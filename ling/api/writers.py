"""The JSON of replies, whole or as the events of a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from ling.api.choice import Choice, Delta
from ling.api.schemas import ChatRequest, CompletionRequest, GenerationRequest
from ling.engine.request import TokenScore
from ling.text.detokenizer import utf8_decoder
from ling.text.reply import CallPiece
from ling.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this


class Writer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: GenerationRequest, choices: list[Choice], tokenizer: Tokenizer, model: str, request_id: str
    ) -> None:
        self.choices = choices
        self.request_id = request_id
        self._body = body
        self._tokenizer = tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._event_head = b'data: %b,"choices":[' % orjson.dumps(self._envelope | {"object": self.chunk_object})[:-1]
        self._running_usage = body.stream_options.continuous_usage_stats
        self.prompt_tokens = sum(len(choice.request.prompt) for choice in choices[:: body.n])
        self.cached_tokens = 0
        self.completion_tokens = 0

    def event(self, choice: Choice, delta: Delta) -> bytes:
        entry = orjson.dumps(self._entry(choice, delta, streamed=True))
        extras = b',"usage":' + orjson.dumps(self._usage()) if self._running_usage else b""
        if delta.first and (fields := self._top_level()):
            extras += b"," + orjson.dumps(fields)[1:-1]
        return b"%b%b]%b}\n\n" % (self._event_head, entry, extras)

    def closing_events(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return b""
        return b'%b],"usage":%b}\n\n' % (self._event_head, orjson.dumps(self._usage()))

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        entries = [
            orjson.Fragment(orjson.dumps(self._entry(choice, delta, streamed=False)))
            for choice, delta in zip(self.choices, deltas, strict=True)
        ]
        return orjson.dumps({**self._envelope, "choices": entries, "usage": self._usage(), **self._top_level()})

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _entry(self, choice: Choice, delta: Delta, streamed: bool) -> dict[str, Any]:
        self.completion_tokens += len(delta.tokens)
        if delta.first and choice.index % self._body.n == 0:
            self.cached_tokens += choice.cached_tokens
        entry: dict[str, Any] = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish_reason}
        if self._body.return_token_ids:
            entry["token_ids"] = delta.tokens
        self._fill(entry, choice, delta, streamed)
        return entry

    @abstractmethod
    def _fill(self, entry: dict[str, Any], choice: Choice, delta: Delta, streamed: bool) -> None: ...

    def _top_level(self) -> dict[str, Any]:
        return {}

    def _bytes(self, token: int) -> bytes:
        table = self._tokenizer.token_bytes
        return table[token] if token < len(table) else b""

    def _name(self, token: int) -> str:
        """Distinct for distinct tokens, as the keys of `top_logprobs` must be."""
        raw = self._bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatRequest

    def _fill(self, entry: dict[str, Any], choice: Choice, delta: Delta, streamed: bool) -> None:
        parts = delta.parts
        message: dict[str, Any] = {"role": "assistant"} if delta.first else {}
        if parts.content or not parts.calls:
            message["content"] = parts.content
        elif delta.first:
            message["content"] = None
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(choice, piece, streamed) for piece in parts.calls]
        entry["delta" if streamed else "message"] = message
        if self._body.logprobs:
            content = [
                self._scored(token, score.logprob) | {"top_logprobs": [self._scored(*other) for other in score.top]}
                for token, score in zip(delta.tokens, delta.scores, strict=True)
            ]
            entry["logprobs"] = {"content": _in_slices(content)}

    def _top_level(self) -> dict[str, Any]:
        return {"prompt_token_ids": self.choices[0].request.prompt} if self._body.return_token_ids else {}

    def _call(self, choice: Choice, piece: CallPiece, streamed: bool) -> dict[str, Any]:
        call: dict[str, Any] = {"index": piece.index} if streamed else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        return call | tool_call(f"{self.request_id[:16]}_{choice.index}", piece)

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(self._bytes(token))}


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, body: CompletionRequest, choices: list[Choice], *rest: Any) -> None:
        super().__init__(body, choices, *rest)
        self._offsets: dict[int, _Offsets] = {}

    def _fill(self, entry: dict[str, Any], choice: Choice, delta: Delta, streamed: bool) -> None:
        body, prompt = self._body, choice.request.prompt
        echo = ""
        if delta.first and body.echo:
            given = body.prompt[choice.index // body.n]
            echo = given if isinstance(given, str) else self._tokenizer.decode(given)
        entry["text"] = echo + delta.parts.content
        if delta.first and body.return_token_ids:
            entry["prompt_token_ids"] = prompt
        if body.logprobs is None:
            return

        if delta.first:
            self._offsets[choice.index] = _Offsets(len(echo))
        tokens, scores = delta.tokens, list[TokenScore | None](delta.scores)
        offsets = self._offsets[choice.index].of(self._tokenizer.shown_bytes[token] for token in tokens)
        if delta.first and body.echo and choice.first_update:
            tokens, scores = prompt + tokens, [None, *(choice.first_update.prompt_scores or ()), *scores]
            offsets = [min(start, len(echo)) for start in _Offsets(0).of(map(self._bytes, prompt))] + offsets
        top = [score and self._alternatives(token, score) for token, score in zip(tokens, scores, strict=True)]
        entry["logprobs"] = {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for score in scores],
            "top_logprobs": _in_slices(top),
            "text_offset": offsets,
        }

    def _alternatives(self, token: int, score: TokenScore) -> dict[str, float]:
        """The best tokens and, as at OpenAI, the chosen one."""
        return {self._name(other): max(value, LOWEST_LOGPROB) for other, value in [*score.top, (token, score.logprob)]}


class _Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self, start: int) -> None:
        self._position = start
        self._decode = utf8_decoder("replace").decode

    def of(self, pieces: Iterable[bytes]) -> list[int]:
        starts = []
        for piece in pieces:
            starts.append(self._position)
            self._position += len(self._decode(piece))
        return starts


def tool_call(reply_id: str, piece: CallPiece) -> dict[str, Any]:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{reply_id}_{piece.index}", "type": "function", "function": function}


def _in_slices(items: list[Any]) -> orjson.Fragment:
    """A list as JSON, written a little at a time: orjson holds the GIL throughout a call."""
    slices = (orjson.dumps(items[start : start + 256])[1:-1] for start in range(0, len(items), 256))
    return orjson.Fragment(b"[%b]" % b",".join(slices))

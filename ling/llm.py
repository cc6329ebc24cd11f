"""The engine in your own process, with no HTTP."""

import secrets
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from queue import SimpleQueue
from typing import Any, Literal, overload

from ling.api.choice import Choice, Delta, join
from ling.api.planner import Planner
from ling.api.schemas import ChatRequest, parse
from ling.api.writers import tool_call
from ling.engine.engine import Engine
from ling.engine.request import SamplingParams, TokenScore
from ling.settings import Settings

Prompt = str | list[int]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    """A whole answer or, in a stream, what was added to it. Only the last piece has a `finish_reason`."""

    index: int  # of the prompt
    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # whole, in OpenAI's shape, on the last piece
    logprobs: list[TokenScore] = field(default_factory=list)
    prompt_logprobs: list[TokenScore] = field(default_factory=list)  # on the first piece


Stream = Generator[Completion, None, None]


class LLM:
    """Loads a model and generates with it. Calls from several threads share one batch.

    `settings` are the server's flags, such as `quantize="int4"`. Closing a stream cancels its requests.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        settings = {"max_queue": 2**31, "queue_timeout": 1e9} | settings  # one's own work is never turned away
        self.engine = Engine(Settings(model=None if model is None else str(model), **settings))
        self.tokenizer = self.engine.tokenizer
        self._planner = Planner(self.engine)
        self.close = weakref.finalize(self, self.engine.stop)
        self.engine.start()
        self.engine.wait_ready()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def generate(self, prompts: Prompt, params: SamplingParams | None = None) -> Completion: ...
    @overload
    def generate(
        self, prompts: list[str] | list[list[int]], params: SamplingParams | None = None
    ) -> list[Completion]: ...
    @overload
    def generate(self, prompts: Any, params: SamplingParams | None = None, *, stream: Literal[True]) -> Stream: ...
    def generate(
        self, prompts: Any, params: SamplingParams | None = None, *, stream: bool = False
    ) -> Completion | list[Completion] | Stream:
        """Continue a prompt (text or token ids), or each of a list of prompts."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and not hasattr(prompts[0], "__len__"))
        params = params or SamplingParams(**self.tokenizer.sampling_defaults)
        choices = [
            Choice(index, self.tokenizer, self._planner.encode(prompt, True, None, self.engine.max_model_len), params)
            for index, prompt in enumerate([prompts] if single else prompts)
        ]
        if stream:
            return self._stream(choices)
        answers = self._finish(choices)
        return answers[0] if single else answers

    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, *, stream: Literal[True], **fields: Any
    ) -> Stream: ...
    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, *, stream: Literal[False] = False, **fields: Any
    ) -> Completion: ...
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, *, stream: bool = False, **fields: Any
    ) -> Completion | Stream:
        """Answer a conversation. `fields` are those of the HTTP request, such as `tools` or `response_format`."""
        if unknown := fields.keys() - (ChatRequest.model_fields.keys() - {"n"}):
            raise TypeError(f"chat() does not take {', '.join(sorted(unknown))}")
        if params and (twice := fields.keys() & vars(params).keys()):
            raise TypeError(f"Put {', '.join(sorted(twice))} in the SamplingParams, or leave those out.")
        choices = self._planner.chat(parse(ChatRequest, {**fields, "messages": messages}), params)
        return self._stream(choices) if stream else self._finish(choices)[0]

    def _finish(self, choices: list[Choice]) -> list[Completion]:
        deltas: list[list[Delta]] = [[] for _ in choices]
        for choice, delta in self._run(choices):
            deltas[choice.index].append(delta)
        return [_completion(choice, join(own), own) for choice, own in zip(choices, deltas, strict=True)]

    def _stream(self, choices: list[Choice]) -> Stream:
        with_calls: list[list[Delta]] = [[] for _ in choices]
        for choice, delta in self._run(choices):
            if delta.parts.calls:
                with_calls[choice.index].append(delta)
            yield _completion(choice, delta, with_calls[choice.index])

    def _run(self, choices: list[Choice]) -> Generator[tuple[Choice, Delta], None, None]:
        news: SimpleQueue[Choice] = SimpleQueue()
        for choice in choices:
            choice.listen(lambda choice, update: news.put(choice))
        unfinished = len(choices)
        try:
            self.engine.submit(*(choice.request for choice in choices))
            while unfinished:
                choice = news.get()
                if choice.unread and not choice.finish_reason:
                    delta = choice.read()
                    if choice.finish_reason:
                        choice.release(self.engine)
                        unfinished -= 1
                    yield choice, delta
        finally:
            for choice in choices:
                choice.release(self.engine)


def _completion(choice: Choice, delta: Delta, so_far: list[Delta]) -> Completion:
    calls = join(so_far).parts.calls if choice.finish_reason else []
    return Completion(
        index=choice.index,
        text=delta.parts.content,
        token_ids=delta.tokens,
        finish_reason=choice.finish_reason,
        prompt_tokens=len(choice.request.prompt),
        cached_tokens=choice.cached_tokens,
        reasoning=delta.parts.reasoning,
        tool_calls=[tool_call(secrets.token_hex(8), call) for call in calls],
        logprobs=delta.scores,
        prompt_logprobs=(delta.first and choice.first_update and choice.first_update.prompt_scores) or [],
    )

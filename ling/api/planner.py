"""Turns a request's body into choices that are ready for the engine. No method touches the event loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ling.api import limits
from ling.api.choice import Choice
from ling.api.schemas import ChatRequest, CompletionRequest, Conversation, Function, GenerationRequest, PromptRequest
from ling.engine.engine import Engine
from ling.engine.errors import ContextTooLong, InvalidRequest
from ling.engine.request import SamplingParams
from ling.text.encoder import TooManyTokens
from ling.text.grammar import Grammar, GrammarCompiler, ReplyShape, Schema
from ling.text.markup import THINK_OPEN
from ling.text.reply import ReplyParser
from ling.text.tokenizer import SAMPLING_DEFAULTS, Tokenizer

COMPLETION_TOKENS = 16  # OpenAI's default for plain completions
_SEED_STRIDE = 0x9E3779B97F4A7C15  # sets the samples of neighbouring seeds far apart


class Planner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.tokenizer: Tokenizer = engine.tokenizer

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        if len(body.prompt) * body.n > limits.CHOICES:
            raise InvalidRequest(
                f"One request may ask for at most {limits.CHOICES} choices (prompts times n).", "prompt"
            )
        params = self._sampling(body, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
        choices: list[Choice] = []
        for given in body.prompt:
            prompt = self.encode(given, body.add_special_tokens, body.cache_salt, self._engine.max_model_len)
            if params.max_tokens is None:
                room = max(self._engine.max_model_len - len(prompt), 1)
                own = replace(params, max_tokens=min(max(COMPLETION_TOKENS, params.min_tokens), room))
            else:
                own = params
            choices += self._samples(len(choices), prompt, own, body)
        return choices

    def chat(self, body: ChatRequest, params: SamplingParams | None = None) -> list[Choice]:
        """`params` stands in for the body's sampling settings."""
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs: true.", "top_logprobs")
        params = params or self._sampling(body, logprobs=body.top_logprobs if body.logprobs else None)
        offers_tools = bool(body.tools) and body.tool_choice != "none"
        text = self._render(body, offers_tools)
        prompt = self.encode(text, False, body.cache_salt, self._engine.max_model_len, "messages")
        thinking = text[-32:].rstrip().endswith(THINK_OPEN)

        grammar = None
        if shape := reply_shape(body):
            with _blame("tools" if shape.functions else "response_format"):
                grammar = self.grammars.compile(replace(shape, thinking=thinking))
        parser = partial(
            ReplyParser,
            thinking=thinking,
            max_calls=(math.inf if body.parallel_tool_calls else 1) if offers_tools else 0,
            calls_after_content=shape is None or shape.free_text,
        )
        return self._samples(0, prompt, params, body, grammar, parser)

    def prompt(self, body: PromptRequest, limit: int) -> list[int]:
        if bool(body.messages) == bool(body.prompt) or len(body.prompt or ()) > 1:
            raise InvalidRequest("Give either one prompt or messages.", "prompt")
        if body.prompt:
            return self.encode(body.prompt[0], body.add_special_tokens is not False, body.cache_salt, limit)
        return self.encode(self._render(body, True), bool(body.add_special_tokens), body.cache_salt, limit, "messages")

    def encode(
        self, prompt: str | Sequence[int], add_special_tokens: bool, salt: str | None, limit: int, param: str = "prompt"
    ) -> list[int]:
        try:
            if isinstance(prompt, str):
                prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, limit=limit, salt=salt)
            if len(prompt) > limit:
                raise TooManyTokens(len(prompt))
        except TooManyTokens as error:
            raise ContextTooLong(
                f"This model's maximum context length is {self._engine.max_model_len} tokens, "
                f"but the prompt has {error.count} or more. Shorten it.",
                param,
            ) from None
        return list(prompt)

    def _render(self, body: Conversation, with_tools: bool) -> str:
        with _blame("messages"):
            return self.tokenizer.render_chat(
                [message.model_dump(exclude_none=True) for message in body.messages],
                tools=[tool.model_dump(exclude_none=True) for tool in body.tools] if with_tools else None,
                add_generation_prompt=body.add_generation_prompt,
                variables=body.chat_template_kwargs,
            )

    def _sampling(self, body: GenerationRequest, **scoring: int | None) -> SamplingParams:
        given = {name: value for name in SAMPLING_DEFAULTS if (value := getattr(body, name)) is not None}
        settings: dict[str, Any] = self.tokenizer.sampling_defaults | given | scoring
        return SamplingParams(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            min_tokens=body.min_tokens,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            seed=body.seed,
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
            **settings,
        )

    def _samples(
        self,
        first_index: int,
        prompt: list[int],
        params: SamplingParams,
        body: GenerationRequest,
        grammar: Grammar | None = None,
        parser: Callable[[], ReplyParser] | None = None,
    ) -> list[Choice]:
        return [
            Choice(
                first_index + sample,
                self.tokenizer,
                prompt,
                _with_own_seed(params, sample),
                body.cache_salt,
                grammar.copy() if grammar else None,
                parser() if parser else None,
            )
            for sample in range(body.n)
        ]


def reply_shape(body: ChatRequest) -> ReplyShape | None:
    """What the reply must be held to, if anything."""
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools if choice != "none"]
    if not isinstance(choice, str):
        functions = [function for function in functions if function.name == choice.function.name]
    forced = choice not in ("none", "auto")
    if forced and not functions:
        raise InvalidRequest("tool_choice asks for a function that is not in tools.", "tool_choice")

    value = None
    if (wanted := body.response_format) and not forced:
        if wanted.type == "json_object":
            value = Schema({"type": "object"})
        elif wanted.type == "json_schema" and wanted.json_schema:
            value = Schema(wanted.json_schema.definition)
    if not (forced or value or any(function.strict for function in functions)):
        return None
    return ReplyShape(
        free_text=not (forced or value),
        json=value,
        functions={function.name: _arguments_schema(function) for function in functions},
        several_calls=body.parallel_tool_calls and isinstance(choice, str),
    )


def _arguments_schema(function: Function) -> Schema:
    definition = function.parameters or {"properties": {}}
    if definition.get("properties") == {} and not definition.get("required"):  # it takes nothing
        definition = {"additionalProperties": False} | definition
    return Schema({**definition, "type": "object"}, lenient=not function.strict)


def _with_own_seed(params: SamplingParams, sample: int) -> SamplingParams:
    if params.seed is None or sample == 0:
        return params
    return replace(params, seed=(params.seed + sample * _SEED_STRIDE) % 2**64 - 2**63)


@contextmanager
def _blame(param: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error), param) from None

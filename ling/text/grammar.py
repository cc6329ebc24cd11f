"""Grammars that hold a reply to JSON or to tool calls while it is decoded, run by llguidance."""

import json
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ling.text.json_schema import close_objects
from ling.text.markup import THINK_CLOSE, TOOL_CALL_CLOSE, TOOL_CALL_OPEN
from ling.text.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.*)/"
# One spelling of white space, as `json.dumps` has it: a model that may choose can pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STACK_BYTES = 512 * 2**20  # address space, touched only as far as needed
_stack_size_lock = threading.Lock()  # the size for new threads is one setting for the whole process


class GrammarError(ValueError):
    """A schema is invalid, or too complex to compile or to follow."""


@dataclass(frozen=True)
class Schema:
    definition: Mapping[str, Any]
    lenient: bool = False  # skip keywords that cannot be enforced instead of refusing them


@dataclass(frozen=True)
class ReplyShape:
    """A reply is one of the things allowed here; free text may also be followed by calls."""

    free_text: bool = False
    json: Schema | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)
    several_calls: bool = False
    thinking: bool = False  # the prompt has opened the reasoning, which must close first


class Grammar:
    """One reply's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(mask)]
        mask[: len(words)] = words
        mask[len(words) :] = 0
        self.check()

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def check(self) -> None:
        if error := self._matcher.get_error():
            raise GrammarError(f"The schema cannot be enforced: {error.splitlines()[0][:300]}")


class GrammarCompiler:
    """Building one holds the GIL for about a second; `compile` does not hold it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._vocabulary = LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.stop_token_ids or None)

    def compile(self, shape: ReplyShape) -> Grammar:
        """llguidance recurses along references and properties, and overflowing a usual stack kills the process."""
        with ThreadPoolExecutor(1, "ling-compile") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile, shape)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, shape: ReplyShape) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, self._lark(shape), log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the dearest, and shows a grammar that allows nothing
        grammar = Grammar(matcher)
        grammar.check()
        return grammar

    def _lark(self, shape: ReplyShape) -> str:
        rules, replies = [], []
        if shape.json:
            replies.append("value")
            rules.append(f"value: {_json_rule(shape.json)}")
        if shape.functions:
            opening = self._tag(TOOL_CALL_OPEN)
            more = rf'("\n" {opening} call)*' if shape.several_calls else ""
            replies.append(f"{'until_call' if shape.free_text else opening} call {more}")
            choices = " | ".join(f"function_{n}" for n in range(len(shape.functions)))
            rules.append(rf'call: "\n{{\"name\": " ({choices}) "}}\n" {self._tag(TOOL_CALL_CLOSE)}')
            for n, (name, schema) in enumerate(shape.functions.items()):
                head = json.dumps(f'"{name}", "arguments": ', ensure_ascii=False)
                rules += [f"function_{n}: {head} arguments_{n}", f"arguments_{n}: {_json_rule(schema)}"]
        if shape.free_text:
            replies.append("BEFORE_CALL" if self._special_id(TOOL_CALL_OPEN) is not None else "TEXT")
            rules += [f"TEXT: {_ANY_TEXT}", *self._text_until(TOOL_CALL_OPEN, "call")]
        if shape.thinking:
            rules += self._text_until(THINK_CLOSE, "answer")
        start = r'until_answer "\n"? "\n"? reply' if shape.thinking else "reply"
        return "\n".join([f"start: {start}", f"reply: {' | '.join(replies)}", *rules])

    def _special_id(self, tag: str) -> int | None:
        token = self._backend.token_to_id(tag)
        return token if token is not None and self._vocabulary.is_special_token(token) else None

    def _tag(self, tag: str) -> str:
        token = self._special_id(tag)
        return json.dumps(tag) if token is None else f"<[{token}]>"

    def _text_until(self, tag: str, name: str) -> list[str]:
        """The rule `until_<name>`: any text, up to and including the first `tag`."""
        if self._special_id(tag) is None:
            return [f"until_{name}[lazy]: {_ANY_TEXT} {self._tag(tag)}"]
        before = f"BEFORE_{name.upper()}"  # may not spell the tag out, which the parser would take for the token
        return [
            f"until_{name}: {before} {self._tag(tag)}",
            f"{before}: {_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(tag)} {_ANY_TEXT})",
        ]


def _json_rule(schema: Schema) -> str:
    options = {**_JSON_STYLE, "lenient": schema.lenient, "coerce_one_of": schema.lenient}
    return "%json " + json.dumps({**close_objects(schema.definition), "x-guidance": options})

"""Splits a chat reply, as it arrives, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ling.text.detokenizer import partial_match_start
from ling.text.markup import THINK_CLOSE, THINK_OPEN, TOOL_CALL_CLOSE, TOOL_CALL_OPEN

_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_JSON_MARK = re.compile(r'\\.?|["{}<]', re.DOTALL)


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None  # on a call's first piece only
    arguments: str


@dataclass(slots=True)
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """The joined result does not depend on how the text is cut. What only looks like a call stays content.

    Each state takes what it can from `_text`, and returns the next state, or None to wait for more.
    """

    def __init__(self, *, thinking: bool = False, max_calls: float = 0, calls_after_content: bool = True) -> None:
        """`thinking` says that the prompt has already opened the reasoning."""
        self._state: Callable[[], object] = self._before_reasoning if thinking else self._opening
        self._max_calls = max_calls
        self._calls_after_content = calls_after_content
        self._text = ""
        self._gap = ""  # white space before the open call's tag, given back if that is no call
        self._depth = 0
        self._in_string = False
        self._final = False
        self._parts = Parts()
        self.call_count = 0
        self.complete = False  # the last allowed call has ended

    def push(self, text: str, final: bool = False) -> Parts:
        self._text += text
        self._final = final
        self._parts = Parts()
        while callable(following := self._state()):
            self._state = following
        return self._parts

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _take_before(self, tag: str) -> tuple[str, bool]:
        """Take the text up to `tag` and the white space before it, or all that cannot be part of those."""
        end = self._text.find(tag)
        if end < 0 and self._final:
            return self._take(len(self._text)), False
        certain = self._text[: end if end >= 0 else partial_match_start(self._text, tag)].rstrip()
        return self._take(len(certain)), end >= 0

    def _opening(self) -> object:
        start = self._text.lstrip()
        if start.startswith(THINK_OPEN):
            self._text = start.removeprefix(THINK_OPEN)
            return self._before_reasoning
        return None if THINK_OPEN.startswith(start) and not self._final else self._content

    def _before_reasoning(self) -> object:
        self._text = self._text.lstrip()
        return self._reasoning if self._text else None

    def _reasoning(self) -> object:
        text, closed = self._take_before(THINK_CLOSE)
        self._parts.reasoning += text
        if not closed:
            return None
        self._text = self._text.partition(THINK_CLOSE)[2]
        return self._before_content

    def _before_content(self) -> object:
        self._text = self._text.lstrip()
        return self._content if self._text else None

    def _content(self) -> object:
        if not self._max_calls:
            self._parts.content += self._text
            self._text = ""
            return None
        if not self._calls_after_content and not TOOL_CALL_OPEN.startswith(self._text.lstrip()[: len(TOOL_CALL_OPEN)]):
            self._max_calls = 0
            return self._content
        text, opened = self._take_before(TOOL_CALL_OPEN)
        self._parts.content += text
        if not opened:
            return None
        self._gap, _, self._text = self._text.partition(TOOL_CALL_OPEN)
        return self._call_head

    def _call_head(self) -> object:
        if head := _CALL_HEAD.match(self._text):
            self._take(head.end())
            self._begin_call(head[1], "")
            self._depth, self._in_string = 0, False
            return self._arguments
        # Any other spelling is judged once it is whole.
        body, tag, rest = self._text.partition(TOOL_CALL_CLOSE)
        if not tag and not self._final:
            return None
        self._text = rest
        if calls := _whole_calls(body):
            for call in calls:
                if self.call_count < self._max_calls:
                    self._begin_call(*call)
            return self._after_call
        self._parts.content += self._gap + TOOL_CALL_OPEN + body + tag
        return self._content

    def _begin_call(self, name: str, arguments: str) -> None:
        self._parts.calls.append(CallPiece(self.call_count, name, arguments))
        self.call_count += 1

    def _arguments(self) -> object:
        end, closed = len(self._text), False
        for mark in _JSON_MARK.finditer(self._text):
            if mark[0] == "\\":  # an escape that is cut in two
                end = end if self._final else mark.start()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (mark[0] == "{") - (mark[0] == "}")
                if closed := mark[0] == "<" or self._depth == 0:
                    end = mark.start() if mark[0] == "<" else mark.end()
                    break
        if self._parts.calls:
            self._parts.calls[-1].arguments += self._take(end)
        elif end:
            self._parts.calls.append(CallPiece(self.call_count - 1, None, self._take(end)))
        return self._call_tail if closed else None

    def _call_tail(self) -> object:
        self._text = self._text.lstrip("} \t\r\n")
        if self._text.startswith(TOOL_CALL_CLOSE):
            self._take(len(TOOL_CALL_CLOSE))
        elif TOOL_CALL_CLOSE.startswith(self._text):
            return None
        return self._after_call

    def _after_call(self) -> object:
        self.complete = self.call_count >= self._max_calls
        return None if self.complete else self._before_content


def _whole_calls(body: str) -> list[tuple[str, str]]:
    """The name and arguments of a call, or of each in a list. Empty if `body` is neither."""
    calls = []
    try:
        parsed = json.loads(body)
        for call in parsed if isinstance(parsed, list) else [parsed]:
            name, arguments = call["name"], call.get("arguments") or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            (name + text).encode()  # refuses a name that is no string, and lone surrogates
            calls.append((name, text))
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return calls

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling.text.reply import ReplyParser


def parse(pieces, **options):
    parser = ReplyParser(**{"max_calls": math.inf} | options)
    content, reasoning, calls = "", "", []
    for parts in [*map(parser.push, pieces), parser.push("", final=True)]:
        content, reasoning = content + parts.content, reasoning + parts.reasoning
        for piece in parts.calls:
            if piece.name is not None:
                calls.append([piece.name, ""])
            calls[piece.index][1] += piece.arguments
    return content, reasoning, calls


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


ARGUMENTS = '{"a": {"b": "\\"}\\\\"}, "c": "</tool_call>"}'
F = call('{"name": "f", "arguments": {}}')


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" plain <b>text</b> <tool ", {}, (" plain <b>text</b> <tool ", "", [])),
        (call(f'{{"name": "f", "arguments": {ARGUMENTS}}}'), {}, ("", "", [["f", ARGUMENTS]])),
        (f"Sure.\n{F}\n{F}\n", {}, ("Sure.", "", [["f", "{}"]] * 2)),
        (f"{F}\n{F} more", {"max_calls": 1}, ("", "", [["f", "{}"]])),
        (F, {"max_calls": 0}, (F, "", [])),
        (f'"{F}"', {"calls_after_content": False}, (f'"{F}"', "", [])),
        (call('{"arguments": {"a": 1}, "name": "f"}'), {}, ("", "", [["f", '{"a": 1}']])),
        (call('{"name": "f", "arguments": "{\\"a\\": 1}"}'), {}, ("", "", [["f", '{"a": 1}']])),
        (call('{"name": "f"}'), {}, ("", "", [["f", "{}"]])),
        ('<tool_call>[{"name": "f"}, {"name": "g"}]', {}, ("", "", [["f", "{}"], ["g", "{}"]])),
        ('<tool_call>[{"name": "f"}, {"name": "g"}]', {"max_calls": 1}, ("", "", [["f", "{}"]])),
        ("Try " + call("this") + " now", {}, ("Try " + call("this") + " now", "", [])),
        (call('{"name": 5}'), {}, (call('{"name": 5}'), "", [])),
        ('<tool_call>\n{"name": "f", "arguments": {"a', {}, ("", "", [["f", '{"a']])),
        ("\n<think>\nHm.\n\nSo.\n</think>\n\nYes <think>", {}, ("Yes <think>", "Hm.\n\nSo.", [])),
        (f"Maybe {F}\n</think>\n{F}", {"thinking": True}, ("", f"Maybe {F}", [["f", "{}"]])),
        ("<think>cut short </thi", {}, ("", "cut short </thi", [])),
        ("<thin", {}, ("<thin", "", [])),
    ],
)
def test_replies_whole_and_a_character_at_a_time(text, options, expected):
    assert parse([text], **options) == parse(text, **options) == expected


FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "f", "arguments": {', F, *'{}"\\<\n a']


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.booleans(), st.booleans(), st.sampled_from([0, 1, 9]))
def test_the_result_does_not_depend_on_the_cuts(fragments, thinking, after_content, max_calls):
    options = {"thinking": thinking, "calls_after_content": after_content, "max_calls": max_calls}
    text = "".join(fragments)
    assert parse([text], **options) == parse(text, **options) == parse(fragments, **options)

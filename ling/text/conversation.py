"""Fits a conversation to what a chat template understands, since templates silently drop the rest."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ling.text.markup import TOOL_CALL_CLOSE, TOOL_CALL_OPEN
from ling.text.template import ChatTemplate


def fit_to_template(
    template: ChatTemplate, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None
) -> list[Mapping[str, Any]]:
    """Tools, calls and results that the template has no place for are written into ordinary turns."""
    fitted = [_fit_message(template, message) for message in messages]
    if tools and not template.mentions("tools"):
        offer = "\n".join(["You can call these functions:", *map(_as_json, tools), "Write a call like this:"])
        offer += "\n" + _call_text({"name": "NAME", "arguments": {}})
        if fitted[0]["role"] == "system":
            fitted[0] = {**fitted[0], "content": f"{fitted[0]['content']}\n\n{offer}"}
        else:
            fitted.insert(0, {"role": "system", "content": offer})
    return fitted


def _fit_message(template: ChatTemplate, message: Mapping[str, Any]) -> Mapping[str, Any]:
    role = message["role"]
    if role == "developer" and not template.mentions("developer"):
        return {**message, "role": "system"}
    if role == "tool" and not template.mentions("tool_calls"):
        # Without the last sentence, a model that was not trained on tools repeats its call.
        return {
            "role": "user",
            "content": f"The function returned:\n{message['content']}\n\nNow answer in plain words.",
        }
    if message.get("tool_calls") and not template.mentions("tool_calls"):
        calls = [_call_text(call["function"]) for call in message["tool_calls"]]
        return {"role": role, "content": "\n".join(filter(None, [message["content"], *calls]))}
    return message


def _call_text(function: Mapping[str, Any]) -> str:
    return f"{TOOL_CALL_OPEN}\n{_as_json(function)}\n{TOOL_CALL_CLOSE}"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

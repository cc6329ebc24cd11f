"""Renders a checkpoint's chat template as transformers does, without the seconds that importing it takes."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._words = frozenset(re.findall(r"\w+", source))
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now, **named_tokens)
        # `generation` blocks only mark text for training.
        plain = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
        plain = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", plain)
        try:
            self._template = environment.from_string(plain)
        except TemplateError as error:
            raise ValueError(f"The model's chat template is not valid Jinja: {error}") from error

    def render(self, variables: Mapping[str, Any], add_generation_prompt: bool) -> str:
        try:
            return self._template.render({**variables, "add_generation_prompt": add_generation_prompt})
        except Exception as error:  # a template is a program, and fails as programs do on input it did not expect
            raise ValueError(f"The model's chat template refused these messages: {error}") from error

    def mentions(self, word: str) -> bool:
        """Whether the template names a role, field or variable, and so has a place for it."""
        return word in self._words


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

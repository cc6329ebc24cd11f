"""Text to token ids and back, from a model folder's data files. A checkpoint's own code is never run."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from ling.text import made_up
from ling.text.conversation import fit_to_template
from ling.text.encoder import Encoder
from ling.text.markup import GRANITE_TOOL_CALL, THINK_CLOSE, THINK_OPEN, TOOL_CALL_CLOSE, TOOL_CALL_OPEN
from ling.text.template import ChatTemplate

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Tokenizer:
    """A model's vocabulary, chat template, stop tokens and sampling defaults. Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
        stop_token_ids: Iterable[int] = (),
        sampling_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.backend = backend
        self.named_tokens = dict(named_tokens or {})
        self.template = ChatTemplate(chat_template, self.named_tokens) if chat_template else None
        self.sampling_defaults = dict(sampling_defaults or {})
        self.token_count: int = backend.get_vocab_size()  # ids from here up have no token
        eos = backend.token_to_id(self.named_tokens.get("eos_token", ""))
        self.stop_token_ids = sorted({*stop_token_ids, *([] if eos is None else [eos])})

        backend.no_padding()
        backend.no_truncation()
        self.control_tokens = _settle_control_tokens(backend)
        # A control token's text with this mark inside is not recognised as that token. The normaliser, which runs
        # after control tokens are found, then removes the mark, and what was typed is encoded as ordinary text.
        self._mark = secrets.token_hex(12)
        self._control_start = _first_characters(self.control_tokens)
        unmark = normalizers.Replace(self._mark, "")
        backend.normalizer = normalizers.Sequence([unmark, backend.normalizer]) if backend.normalizer else unmark
        self._encoder = Encoder(backend)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None, salt: str | None = None
    ) -> list[int]:
        """Encode a raw prompt, in which control tokens count. See `Encoder.encode` for `limit` and `salt`."""
        return self._encoder.encode(text, add_special_tokens, limit, salt)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """A conversation as text for `encode`, in which only the template's own control tokens count."""
        if self.template is None:
            raise ValueError("This model has no chat template, so it can only complete plain prompts.")
        given = {
            **(variables or {}),
            "messages": fit_to_template(self.template, messages, tools),
            "tools": tools or None,
        }
        return self.template.render(self._as_plain_text(given), add_generation_prompt)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, control tokens included."""
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id stands for."""
        spell = _byte_level_bytes if self.is_byte_level else _sentencepiece_bytes
        table = [b""] * self.token_count
        for token, index in self.backend.get_vocab(with_added_tokens=False).items():
            table[index] = spell(token)
        for index, added in self.backend.get_added_tokens_decoder().items():
            table[index] = added.content.encode()
        return table

    @cached_property
    def shown_bytes(self) -> list[bytes]:
        """What each id adds to a reply: nothing for a control token, but tool-call tags stay for the parser."""
        table = list(self.token_bytes)
        shown = {TOOL_CALL_OPEN: TOOL_CALL_OPEN, GRANITE_TOOL_CALL: TOOL_CALL_OPEN, TOOL_CALL_CLOSE: TOOL_CALL_CLOSE}
        for text, index in self.control_tokens.items():
            table[index] = shown.get(text, "").encode()
        return table

    @property
    def is_byte_level(self) -> bool:
        return isinstance(self.backend.decoder, decoders.ByteLevel)

    def _as_plain_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._as_plain_text(key): self._as_plain_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_plain_text(item) for item in value]
        return value


def load_tokenizer(folder: str | Path, *, made_up_size: int | None = None) -> Tokenizer:
    """Read a model folder's tokenizer. If it has none and `made_up_size` is given, make one up with that many ids."""
    folder = Path(folder)
    generation = _read_json(folder / "generation_config.json")
    stop_ids = _eos_ids(_read_json(folder / "config.json")) + _eos_ids(generation)
    defaults = {name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0

    path = folder / "tokenizer.json"
    if path.exists():
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is damaged ({error}). Download it again.") from error
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        template = _chat_template(folder, config)
        named = {name: _token_text(config[name]) for name in NAMED_TOKENS if config.get(name)}
    elif made_up_size is not None:
        stop_ids = [index for index in stop_ids if index < made_up_size]
        backend = made_up.build_backend(made_up_size, stop_ids[0] if stop_ids else made_up_size - 1)
        template, named = made_up.CHAT_TEMPLATE, {"eos_token": made_up.END_OF_TURN}
    else:
        raise ValueError(f"{folder} has no tokenizer.json. Copy it from the model's repository.")
    return Tokenizer(
        backend, chat_template=template, named_tokens=named, stop_token_ids=stop_ids, sampling_defaults=defaults
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Download it again.") from error


def _eos_ids(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _token_text(entry: str | Mapping[str, str]) -> str:
    return entry if isinstance(entry, str) else entry["content"]


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _settle_control_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    """Find the added tokens that structure a conversation, and have them matched before normalisation.

    Checkpoints do not always flag such tags as special. Reasoning tags are left out: templates look for them in
    the text of earlier replies.
    """
    found = {}
    for index, token in backend.get_added_tokens_decoder().items():
        text = token.content
        if (token.special or re.fullmatch(r"<.+>", text)) and text not in (THINK_OPEN, THINK_CLOSE):
            found[text] = index
            if token.normalized or not token.special:
                settled = AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)
                backend.add_special_tokens([settled])
    return found


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of every occurrence of one of `texts`, also where they overlap."""
    tails: dict[str, list[str]] = {}
    for text in texts:
        tails.setdefault(re.escape(text[0]), []).append(re.escape(text[1:]))
    return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in tails.items()) or "(?!)")


# Byte-level BPE spells the bytes that are not printable in Latin-1 with the code points from 256 up.
_UNPRINTABLE = {256 + n: byte for n, byte in enumerate([*range(33), *range(127, 161), 173])}


def _byte_level_bytes(token: str) -> bytes:
    return token.translate(_UNPRINTABLE).encode("latin-1", "replace")


def _sentencepiece_bytes(token: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

"""Encodes long text in spans and remembers them.

Encoding 8,000 tokens takes longer than the model needs to answer them from its cache, and a conversation sends
the same beginning again on every turn.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator

import tokenizers

SPAN_CHARACTERS = 1024
REMEMBERED_SPANS = 8192  # about two million tokens, in 20 MB
_USUAL_TOKEN_CHARACTERS = 8  # on average, tokens are shorter than this
_COUNTED_CHARACTERS = 32768
_TOKENS_FROM_A_CUT = 64  # more than cutting a word in two adds

# A word ends here for the pre-tokenisers of byte-level BPE, so no token reaches across.
_WORD_END = re.compile("[0-9A-Za-z\u0430-\u044f\u4e00-\u9fa5](?=[ \n\uff0c\u3002])")
_PROBE = "It's one of the 1234 ways\n\n  to say 5 \u4f60\u597d\uff0c\u4e16\u754c\u3002 in a\nline \n"


class TooManyTokens(ValueError):
    """The text has at least `count` tokens, which is over the limit. The rest was not encoded."""

    def __init__(self, count: int) -> None:
        super().__init__(f"The text has at least {count} tokens.")
        self.count = count


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._remembered: OrderedDict[tuple[str | None, str], array[int]] = OrderedDict()
        self._lock = threading.Lock()
        bare, wrapped = (backend.encode("a", add_special_tokens=wrap).ids for wrap in (False, True))
        start = wrapped.index(bare[0])
        self._before, self._after = wrapped[:start], wrapped[start + len(bare) :]
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        # False for SentencePiece vocabularies, which put a space before every text.
        self._may_cut = not any(_WORD_END.search(text) for text in added) and self._encode([_PROBE])[0] == [
            token for tokens in self._encode(list(_spans(_PROBE, 0))) for token in tokens
        ]

    def encode(self, text: str, add_special_tokens: bool, limit: int | None, salt: str | None) -> list[int]:
        """Raises `TooManyTokens` for a text far past `limit`. Spans are reused only under an equal `salt`."""
        text.encode()  # names a lone surrogate, which the library would call a wrong type
        if limit is not None and len(text) > limit * _USUAL_TOKEN_CHARACTERS:
            self._refuse_if_past(limit, text)
        tokens = list(self._before) if add_special_tokens else []
        if len(text) <= SPAN_CHARACTERS or not self._may_cut:
            tokens += self._encode([text])[0]
        else:
            for encoded in self._recall_or_encode(list(_spans(text, SPAN_CHARACTERS)), salt):
                tokens += encoded
        return tokens + self._after if add_special_tokens else tokens

    def _refuse_if_past(self, limit: int, text: str) -> None:
        """Count in blindly cut pieces, which bounds time and memory also for a text that is one huge word."""
        count = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            count += len(self._encode([text[start : start + _COUNTED_CHARACTERS]])[0]) - _TOKENS_FROM_A_CUT
            if count > limit:
                raise TooManyTokens(count)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # Unlike `encode`, the batch call lets go of the GIL.
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _recall_or_encode(self, spans: list[str], salt: str | None) -> list["array[int]"]:
        with self._lock:
            known = {span: self._remembered[salt, span] for span in spans if (salt, span) in self._remembered}
        if new := [span for span in spans if span not in known]:
            known.update((span, array("i", tokens)) for span, tokens in zip(new, self._encode(new), strict=True))
        with self._lock:
            for span, encoded in known.items():
                if len(span) <= 4 * SPAN_CHARACTERS:
                    self._remembered[salt, span] = encoded
                    self._remembered.move_to_end((salt, span))
            while len(self._remembered) > REMEMBERED_SPANS:
                self._remembered.popitem(last=False)
        return [known[span] for span in spans]


def _spans(text: str, least: int) -> Iterator[str]:
    """Cut at the first word end after every `least` characters, so that equal beginnings give equal spans."""
    start = 0
    while cut := _WORD_END.search(text, start + least):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]

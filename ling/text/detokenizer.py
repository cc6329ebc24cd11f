"""Turns a growing list of tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

utf8_decoder = codecs.getincrementaldecoder("utf-8")


def partial_match_start(text: str, marker: str) -> int:
    """Where the longest ending of `text` that could grow into `marker` starts; `len(text)` if there is none."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class Detokenizer:
    """The result does not depend on how the tokens are grouped into calls."""

    def __init__(self, table: Sequence[bytes], stops: Sequence[str] = (), min_tokens: int = 0) -> None:
        self._table = table
        self._stops = [stop for stop in ([stops] if isinstance(stops, str) else stops or ()) if stop]
        self._min_tokens = min_tokens
        self._decode = utf8_decoder("replace").decode
        self._held = ""
        self.count = 0  # tokens taken; the one that completes a stop string is the last
        self.stopped = False

    def push(self, tokens: Sequence[int]) -> str:
        table = self._table
        if not self._stops:
            self.count += len(tokens)
            return self._decode(b"".join([table[token] for token in tokens]))

        text = self._held
        for token in tokens:
            searched = len(text)
            text += self._decode(table[token])
            self.count += 1
            if self.count > self._min_tokens:
                starts = [text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._stops]
                if max(starts) >= 0:
                    self.stopped = True
                    return text[: min(start for start in starts if start >= 0)]
        safe = min(partial_match_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back. A character that the end of the output cut short is dropped."""
        return "" if self.stopped else self._held

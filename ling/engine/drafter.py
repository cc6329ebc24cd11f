"""Guesses how one request goes on, from what followed the same tokens earlier in its own prompt and output."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

_ORDERS = (5, 2)  # lengths of the n-grams that are indexed
_MOST_TABLE_BITS = 17  # a table holds one place for each hash
_MULTIPLIER = 0x9E3779B1
_LONGEST = 16  # matches of this length and more count as one kind
_CATCH_UP = 64  # more new tokens than this are indexed at once, with nothing learnt from them
_PRIOR = [0.0] + [length / (length + 2) for length in range(1, _LONGEST + 1)]
_LEARNING_RATE = 0.08


class Drafter:
    """Follows one earlier place whose context matches the end of `tokens`, which is only ever appended to.

    Every token is guessed, drafted or not, so the chance that a match of each length goes on is learnt for free.
    """

    def __init__(self, tokens: array) -> None:
        self._tokens = tokens
        bits = min((2 * len(tokens) + 4096).bit_length(), _MOST_TABLE_BITS)
        self._shift = 32 - bits
        self._tables = [array("i", bytes(4 << bits)) for _ in _ORDERS]  # by hash, the latest place after the n-gram
        self._chances = _PRIOR.copy()  # by the match's length
        self._seen = 0
        self._source = 0  # the place of the next guess
        self._matched = 0  # tokens before it that equal the last ones; 0 if there is no guess

    def guesses(self) -> Iterator[tuple[float, int]]:
        """The tokens to come, each with the chance that it and all before it are right. May be endless."""
        self._catch_up()
        tokens, chance, length, source = self._tokens, 1.0, self._matched, self._source
        while length:
            for place in range(source, self._seen):  # and round again, for text that repeats itself
                chance *= self._chances[length]
                length = min(length + 1, _LONGEST)
                yield chance, tokens[place]

    def _catch_up(self) -> None:
        tokens = self._tokens
        if len(tokens) - self._seen > _CATCH_UP:
            self._index_at_once(len(tokens) - 1)
        for place in range(self._seen, len(tokens)):
            if self._matched:
                right = tokens[self._source] == tokens[place]
                self._chances[self._matched] += _LEARNING_RATE * (right - self._chances[self._matched])
                self._source += 1
                self._matched = min(self._matched + 1, _LONGEST) if right else 0
            self._index(place + 1)
        self._seen = len(tokens)

    def _index(self, end: int) -> None:
        """Enter the n-grams that end before `end`, and move to an earlier place of theirs if it matches better."""
        tokens = self._tokens
        for order, table in zip(_ORDERS, self._tables, strict=True):
            if end < order:
                continue
            key = self._hash(tokens[end - order : end])
            earlier, table[key] = table[key], end
            if earlier and self._matched < _LONGEST:
                length, most = 0, min(earlier, _LONGEST)
                while length < most and tokens[earlier - 1 - length] == tokens[end - 1 - length]:
                    length += 1
                if length > self._matched:
                    self._source, self._matched = earlier, length

    def _index_at_once(self, stop: int) -> None:
        start = max(self._seen + 1, max(_ORDERS))
        tokens = np.frombuffer(self._tokens[:stop], np.uint32)
        for order, table in zip(_ORDERS, self._tables, strict=True):
            keys = self._hash(tokens[start - back : stop + 1 - back] for back in range(order, 0, -1))
            np.frombuffer(table, np.int32)[keys] = np.arange(start, stop + 1, dtype=np.int32)
        self._seen, self._matched = stop, 0

    def _hash(self, ngram: Any) -> Any:
        """Of tokens, or of uint32 arrays of them."""
        key = 0
        for token in ngram:
            key = (key + token + 1) * _MULTIPLIER & 0xFFFFFFFF
        return key >> self._shift

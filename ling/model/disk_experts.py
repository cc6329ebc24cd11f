"""Routed experts that stay on disk, for a CPU whose memory does not hold them all."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ling.model.weights import Mlp

HALF_LIFE = 64  # a use counts half once the average expert has been read this often since


class ExpertCache:
    """Gives any of `count` experts, through `read` unless it is among the `slots` most used."""

    def __init__(self, read: Callable[[int], Mlp], count: int, slots: int) -> None:
        self.hits = self.reads = 0
        self._read, self._slots = read, slots
        self._kept: dict[int, Mlp] = {}
        self._scores = np.zeros(count)
        self._barred = np.full(count, np.inf)  # 0 for those kept, so that a sum with the scores finds the least used

    def get(self, number: int) -> Mlp:
        self.reads += 1
        if self.reads % len(self._scores) == 0:
            self._scores *= 0.5 ** (1 / HALF_LIFE)
        self._scores[number] += 1
        if number in self._kept:
            self.hits += 1
            return self._kept[number]
        if self._kept and len(self._kept) == self._slots:
            least = int((self._scores + self._barred).argmin())
            if self._scores[number] > self._scores[least] + 1:  # a lead of one may only be the order of the layers
                del self._kept[least]
                self._barred[least] = np.inf
        expert = self._read(number)
        if len(self._kept) < self._slots:
            self._kept[number], self._barred[number] = expert, 0
        return expert


@dataclass(frozen=True)
class DiskExperts(Mlp):
    """A stack whose own matrices are only shapes. Indexing it down to one expert gives that expert's weights."""

    cache: ExpertCache
    numbers: np.ndarray  # each expert's in the cache, in the stack's leading dimensions

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Mlp:
        numbers = self.numbers[index]
        if numbers.ndim:
            return DiskExperts(self.gate_up[index], self.down[index], self.cache, numbers)
        return self.cache.get(int(numbers))

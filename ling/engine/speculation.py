"""Decides, launch by launch, whether drafts are worth verifying."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ling.batch import Batch
from ling.engine.drafter import Drafter
from ling.engine.runner import Runner
from ling.engine.sequence import Sequence

UNQUEUED_SECONDS = 0.0002  # for which a GPU idles before a launch that was not queued ahead
_MARGIN = 1.1  # drafts must promise this many times the plain rate
_STAKE = 0.015  # the share of plain decoding's time that may be lost on drafts
_MOST_CREDIT = 12  # in plain steps
_SHORT_STEPS, _SHORT_LAUNCHES = 3, 4  # after drafts that paid, the next are looked for this closely


@dataclass(frozen=True, slots=True)
class Choice:
    steps: int  # for a row without drafts
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)


class Speculator:
    """Drafts need every token on the host, so verifying gives up launches that are queued ahead.

    An account bounds what that can cost. Drafts pay into it the time that they save, or draw what they waste, and plain
    launches pay in a small share of theirs. While it is overdrawn, decoding is as without drafts.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle_seconds = UNQUEUED_SECONDS if runner.launches_ahead else 0.0
        self._credit = 0.0  # seconds
        self._short_launches = 0
        self._drained = False  # the queue of launches has run empty because of drafts

    def choose(self, streams: list[Sequence], steps: int) -> Choice | None:
        """How to decode `streams` next, `steps` being usual. None means that a launch must complete first."""
        if len(streams) >= self._runner.verified_tokens:
            return Choice(steps)
        context = sum(s.scheduled for s in streams)
        plain = self._runner.step_seconds(len(streams), context)
        if self._credit >= 0:
            drafts = self._best_drafts(streams, context, plain)
            self._drained |= bool(drafts)
            if (drafts or self._short_launches) and any(s.scheduled >= len(s.tokens) for s in streams):
                return None
            if drafts:
                return Choice(1, drafts)
            if self._short_launches:
                self._short_launches -= 1
                self._credit -= self._idle_seconds
                return Choice(min(steps, _SHORT_STEPS))
        self._earn(_STAKE * steps * plain - self._drained * self._idle_seconds, plain)
        self._drained = False
        return Choice(steps)

    def settle(self, batch: Batch, produced: int) -> None:
        """Enter a verifying batch that gave `produced` tokens."""
        rows, context = len(batch.slots), int(batch.positions.sum())
        plain = self._runner.step_seconds(rows, context)
        spent = self._runner.step_seconds(int(batch.lengths.sum()), context) + self._idle_seconds
        saved = produced / rows * plain - spent
        self._earn(saved, plain)
        if saved > 0:
            self._short_launches = _SHORT_LAUNCHES

    def _earn(self, seconds: float, plain: float) -> None:
        self._credit = min(self._credit + seconds, _MOST_CREDIT * plain)

    def _best_drafts(self, streams: list[Sequence], context: int, plain: float) -> dict[Sequence, list[int]]:
        """The likeliest guesses of all rows, as many as give the most tokens a second. Empty if none would pay."""
        rows = len(streams)
        likeliest = heapq.merge(*map(_guesses, streams), key=lambda guess: -guess[0])
        guesses = list(islice(likeliest, self._runner.verified_tokens - rows))
        expected, best_rate, best_count = float(rows), _MARGIN * rows / plain, 0
        for count, (chance, _, _) in enumerate(guesses, 1):
            expected += chance
            rate = expected / (self._runner.step_seconds(rows + count, context) + self._idle_seconds)
            if rate > best_rate:
                best_rate, best_count = rate, count
        drafts: dict[Sequence, list[int]] = {}
        for _, token, sequence in guesses[:best_count]:
            drafts.setdefault(sequence, []).append(token)
        return drafts


def _guesses(sequence: Sequence) -> Iterator[tuple[float, int, Sequence]]:
    sequence.drafter = sequence.drafter or Drafter(sequence.tokens)
    for chance, token in islice(sequence.drafter.guesses(), sequence.limit - 2 - sequence.scheduled):
        yield chance, token, sequence

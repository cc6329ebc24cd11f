"""Decides what each launch computes, and turns what it produced into updates. No torch here."""

import itertools
import time
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from ling.batch import BLOCK_TOKENS, CARRY, NULL_BLOCK, PAD, SAMPLING, Admission, Batch, Outcome, Scores
from ling.cache import ON_HOST, KVCacheManager
from ling.engine.errors import ContextTooLong, InvalidRequest
from ling.engine.request import TokenScore, Update
from ling.engine.runner import Runner
from ling.engine.sequence import Limits, Sequence
from ling.engine.speculation import Choice, Speculator

_PADDED_AREA = 16  # a prompt matrix, padding included, holds at most this many times the batch's token budget
_TURN = attrgetter("turn")


@dataclass(frozen=True, slots=True)
class Plan:
    batch: Batch
    rows: list[Sequence]


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    host_cache_hits: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence waits and is computed again later.

    Plans are launched and completed in the order in which they were made. A slot or a block may therefore be handed
    on while a launch that uses it is in flight: the new holder's launches run after that one.
    """

    def __init__(
        self,
        runner: Runner,
        cache: KVCacheManager,
        limits: Limits,
        max_rows: int,
        stages: int = 1,
        speculate: bool = False,
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()  # preempted ones first, then by arrival
        self.running: dict[Sequence, None] = {}  # oldest first
        self.updates: list[tuple[Sequence, Update]] = []  # the caller takes these
        self.totals = Totals()
        self.distinct_experts: float | None = None
        self.expert_hits: tuple[int, int] | None = None
        self._runner, self._stages = runner, stages
        self._speculator = Speculator(runner) if speculate and runner.verified_tokens else None
        self._verifying = False  # nobody knows where those rows stand until the launch completes
        self._mask_words = -(-limits.vocabulary // 32)
        self._free_slots = list(reversed(range(max_rows)))
        self._tables = np.full((max_rows, cache.blocks_for(limits.context)), NULL_BLOCK, np.int32)  # by slot
        self._sampling = np.zeros(max_rows, SAMPLING)  # by slot
        self._in_flight = 0
        self._turns = itertools.count(1)
        self._prompt_went_last = False

    def add(self, *sequences: Sequence) -> None:
        self.waiting.extend(sequences)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is. What launches in flight produce for it is dropped."""
        if sequence in self.running:
            del self.running[sequence]
            self.cache.close(sequence.table)
            self._free_slots.append(sequence.slot)
            sequence.slot = -1
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def end(self, sequence: Sequence, update: Update) -> None:
        self.remove(sequence)
        self.updates.append((sequence, update))

    def waiting_since(self, moment: float) -> list[Sequence]:
        """The sequences that arrived before `moment` and have never run."""
        late = []
        for sequence in self.waiting:
            if sequence.queued_seconds is None:
                if sequence.arrival >= moment:
                    break
                late.append(sequence)
        return late

    def plan(self) -> Plan | None:
        """The next launch. None means that there is no work, or that a launch in flight must complete first."""
        streams = [s for s in self.running if s.prefill_end <= s.scheduled < s.limit - 1]
        plan = None if streams and self._prompt_went_last else self._plan_prompts(beside_streams=bool(streams))
        if streams and not plan:
            plan = self._plan_decode(streams)
        if plan:
            self._prompt_went_last = not plan.batch.decoding
            self._verifying |= plan.batch.verifying
            self._in_flight += 1
        return plan

    def launched(self, plan: Plan) -> None:
        """Offer a prompt's blocks for reuse while the device computes them: whoever finds them runs later."""
        if not plan.batch.decoding:
            for sequence in plan.rows:
                if sequence.slot >= 0:
                    self.cache.publish(sequence.table, sequence.scheduled)

    def complete(self, plan: Plan, outcome: Outcome) -> None:
        self._in_flight -= 1
        self.distinct_experts = outcome.distinct_experts or self.distinct_experts
        self.expert_hits = outcome.expert_hits or self.expert_hits
        batch = plan.batch
        sampled, counts = outcome.tokens.tolist(), outcome.counts.tolist()
        if self._speculator and batch.verifying:
            self._speculator.settle(batch, sum(counts))
            self._take_back_drafts(plan, counts)
        for row, sequence in enumerate(plan.rows):
            if sequence.slot < 0:
                continue
            if not batch.decoding:
                if sequence.prompt_scores is not None and batch.scored is not None and outcome.prompt_scores:
                    columns = np.flatnonzero(batch.scored[row] != PAD)
                    alternatives = sequence.request.params.prompt_logprobs or 0
                    sequence.prompt_scores += _token_scores(outcome.prompt_scores, row, columns, alternatives)
                if batch.positions[row] + batch.lengths[row] < sequence.prefill_end:
                    continue
            self._advance(sequence, sampled[row][: counts[row]], outcome.scores, row)

    def _take_back_drafts(self, plan: Plan, counts: list[int]) -> None:
        """The positions of rejected drafts lie past the tokens, so they are never published, and are computed again."""
        self._verifying = False
        for sequence, length, count in zip(plan.rows, plan.batch.lengths.tolist(), counts, strict=True):
            sequence.scheduled -= length - count
            self.totals.drafts += length > 1
            self.totals.draft_tokens += length - 1
            self.totals.accepted_tokens += count - 1

    def _advance(self, sequence: Sequence, tokens: list[int], scores: Scores, row: int) -> None:
        request = sequence.request
        update = self._update(sequence, tokens)
        if request.params.logprobs is not None:
            update.scores = _token_scores(scores, row, slice(len(tokens)), request.params.logprobs)
        if tokens:
            sequence.tokens.extend(tokens)
            self.cache.publish(sequence.table, len(sequence.tokens) - 1)
            self.totals.generation_tokens += len(tokens)
        if tokens and tokens[-1] in sequence.stop_tokens:
            update.finish_reason = "stop"
        elif len(sequence.tokens) == sequence.limit:
            update.finish_reason = "length"
        elif request.constraint:
            try:
                request.constraint.accept(tokens[0])
            except Exception as error:
                update.error = error
        if update.finish_reason or update.error:
            self.remove(sequence)
            if sequence.pin:
                sequence.pinned_tokens = self.cache.pin(sequence.table)
        self.updates.append((sequence, update))

    def _update(self, sequence: Sequence, tokens: list[int]) -> Update:
        update = Update(tokens, None, sequence.prompt_scores, sequence.cached_tokens, sequence.queued_seconds or 0.0)
        sequence.prompt_scores = None
        return update

    def _plan_prompts(self, beside_streams: bool) -> Plan | None:
        budget = self._runner.prompt_tokens_beside_streams if beside_streams else self._runner.prompt_tokens
        area = _PADDED_AREA * budget
        begun = deque(s for s in self.running if s.scheduled < s.prefill_end)
        rows: list[Sequence] = []
        lengths: list[int] = []
        admissions = []
        while budget and (width := area // (len(rows) + 1)) >= max(lengths, default=1):
            if begun:
                sequence = begun.popleft()
            elif admitted := self._admit():
                sequence = admitted
                admissions.append(sequence.admission())
            else:
                break
            rows.append(sequence)
            lengths.append(min(sequence.prefill_end - sequence.scheduled, budget, width))
            budget -= lengths[-1]
        if not rows:
            return None

        width = max(lengths)
        tokens = np.full((len(rows), width), PAD, np.int32)
        scored = tokens.copy() if any(s.prompt_scores is not None for s in rows) else None
        budgets = []
        for row, (sequence, length) in enumerate(zip(rows, lengths, strict=True)):
            start, end = sequence.scheduled, sequence.scheduled + length
            tokens[row, -length:] = sequence.tokens[start:end]
            if scored is not None and sequence.prompt_scores is not None:
                first = max(start, len(sequence.prompt_scores))  # a preempted prompt keeps the scores it has
                following = sequence.tokens[first + 1 : end + 1]
                scored[row, width - (end - first) :][: len(following)] = following
            budgets.append(int(end == sequence.prefill_end < sequence.limit))
        return self._commit(rows, tokens, lengths, budgets, admissions, scored)

    def _admit(self) -> Sequence | None:
        """Give the first waiting sequence a slot and blocks for all its tokens, if there is room."""
        while self.waiting and self._free_slots:
            sequence = self.waiting[0]
            prefix = self.cache.find(sequence.table, sequence.reusable)
            if len(prefix) < sequence.reusable // BLOCK_TOKENS and any(
                len(prefix) < other.prefill_end // BLOCK_TOKENS
                and self.cache.will_publish(other.table, sequence.table, len(prefix))
                for other in self.running
            ):
                return None  # the same prompt is being read, as for `n` samples: share its blocks when they are there
            if self.cache.open(sequence.table, prefix, spare=len(self.running)):  # each may soon need one more
                self._start(self.waiting.popleft(), prefix)
                return sequence
            if self.running:
                return None
            self._end_for_lack_of_room(sequence)
        return None

    def _start(self, sequence: Sequence, prefix: list[int]) -> None:
        cached = len(prefix) * BLOCK_TOKENS
        self.running[sequence] = None
        sequence.slot = slot = self._free_slots.pop()
        sequence.scheduled, sequence.prefill_end = cached, len(sequence.tokens)
        self._tables[slot] = NULL_BLOCK
        self._tables[slot, : len(sequence.table.blocks)] = sequence.table.blocks
        self._sampling[slot] = sequence.sampling
        if sequence.queued_seconds is None:
            sequence.queued_seconds = time.monotonic() - sequence.arrival
            sequence.cached_tokens = cached
            self.totals.prompt_tokens += sequence.prompt_length
            self.totals.prefix_cache_queries += sequence.prompt_length * self.cache.enabled
            self.totals.prefix_cache_hits += cached
            self.totals.host_cache_hits += prefix.count(ON_HOST) * BLOCK_TOKENS

    def _end_for_lack_of_room(self, sequence: Sequence) -> None:
        """Alone, a sequence fits in the cache, unless pinned prompts take its room."""
        if len(sequence.tokens) > sequence.prompt_length:
            update = self._update(sequence, [])
            update.finish_reason = "length"
        else:
            room = self.cache.available * BLOCK_TOKENS
            message = f"This model's maximum context length is {room} tokens while the pinned prompts stay pinned."
            update = Update([], error=ContextTooLong(message, "prompt"))
        self.end(sequence, update)

    def _plan_decode(self, streams: list[Sequence]) -> Plan | None:
        if self._verifying:
            return None
        streams = self._whose_turn(streams)
        # A grammar needs each token on the host. Its neighbours keep step with it, or it would crawl behind them.
        constrained = [s for s in streams if s.request.constraint]
        if any(s.scheduled >= len(s.tokens) for s in constrained):
            return None
        steps = 1 if constrained else self._runner.steps_per_launch(len(streams), sum(s.scheduled for s in streams))
        choice = self._speculator.choose(streams, steps) if self._speculator and not constrained else Choice(steps)
        if not choice:
            return None
        steps, drafts = choice.steps, choice.drafts
        rows, budgets = [], []
        for sequence in streams:
            if sequence.slot < 0:  # preempted for an older one
                continue
            end = min(sequence.scheduled + steps + len(drafts.get(sequence, ())), sequence.limit - 1)
            if end > len(sequence.table.blocks) * BLOCK_TOKENS:
                end = min(end, self._make_room(sequence, end))
            if sequence.slot < 0:
                continue
            if end == sequence.scheduled:
                return None
            rows.append(sequence)
            budgets.append(end - sequence.scheduled)
        if not rows:
            return None
        for sequence in sorted(rows, key=_TURN):
            sequence.turn = next(self._turns)
        if drafts:
            tokens = np.full((len(rows), max(budgets)), PAD, np.int32)
            for row, (sequence, length) in enumerate(zip(rows, budgets, strict=True)):
                tokens[row, -length:] = [sequence.tokens[-1], *drafts.get(sequence, ())][:length]
            return self._commit(rows, tokens, budgets, budgets)
        last = [s.tokens[s.scheduled] if s.scheduled < len(s.tokens) else CARRY for s in rows]
        return self._commit(rows, np.array(last, np.int32)[:, None], [1] * len(rows), budgets)

    def _whose_turn(self, streams: list[Sequence]) -> list[Sequence]:
        """Those that have waited longest. With stages, only those whose last token has come back can go."""
        rows = self._runner.rows_per_launch(len(streams))
        if self._stages > 1:
            streams = [s for s in streams if s.scheduled < len(s.tokens)]
        chosen = set(sorted(streams, key=_TURN)[:rows])
        return [s for s in streams if s in chosen]

    def _make_room(self, sequence: Sequence, end: int) -> int:
        """Grow towards `end` positions, and return how many there is room for.

        If that is not even one more, preempt, but only with nothing in flight, when every token is on the host.
        """
        blocks = sequence.table.blocks
        had = len(blocks)
        while (room := self.cache.grow(sequence.table, end)) == sequence.scheduled and not self._in_flight:
            newest = next(reversed(self.running))
            self.remove(newest)
            self.waiting.appendleft(newest)
            self.totals.preemptions += 1
            if newest is sequence:
                return 0
        self._tables[sequence.slot, had : len(blocks)] = blocks[had:]
        return room

    def _commit(
        self,
        rows: list[Sequence],
        tokens: NDArray[np.int32],
        lengths: list[int],
        budgets: list[int],
        admissions: list[Admission] | None = None,
        scored: NDArray[np.int32] | None = None,
    ) -> Plan:
        """Build the batch, which decodes if `admissions` is None, and count its positions as scheduled."""
        decoding = admissions is None
        columns = np.array([lengths, [s.scheduled for s in rows], [s.slot for s in rows], budgets], np.int32)
        for sequence, advance in zip(rows, budgets if decoding else lengths, strict=True):
            sequence.scheduled += advance
        slots = columns[2]
        sampling = self._sampling.take(slots)
        batch = Batch(
            decoding=decoding,
            tokens=tokens,
            lengths=columns[0],
            positions=columns[1],
            block_tables=self._tables[slots, : self.cache.blocks_for(max(s.scheduled for s in rows))],
            slots=slots,
            budgets=columns[3],
            sampling=sampling,
            admissions=admissions or [],
            masks=self._masks(rows, budgets, sampling),
            scored=scored,
            transfers=self.cache.host.take_transfers(),
        )
        return Plan(batch, rows)

    def _masks(self, rows: list[Sequence], budgets: list[int], sampling: np.ndarray) -> NDArray[np.int32] | None:
        masks = None
        for row, sequence in enumerate(rows):
            if sequence.request.constraint is None or not budgets[row]:
                continue
            if masks is None:
                masks = np.full((len(rows), self._mask_words), -1, np.int32)
            try:
                sequence.request.constraint.fill_mask(masks[row])
                if not masks[row].any():
                    raise InvalidRequest("The grammar allows no token here.", "response_format")
            except Exception as error:
                masks[row] = -1  # the row still runs this once, and what it yields is dropped
                self.end(sequence, Update([], error=error))
            if sampling["earliest_stop"][row] > sequence.scheduled and _allows_only(masks[row], sequence.stop_tokens):
                sampling["earliest_stop"][row] = 0  # the grammar is complete, so min_tokens gives way
        return masks


def _allows_only(mask: NDArray[np.int32], tokens: frozenset[int]) -> bool:
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    allowed[list(tokens)] = 0
    return not allowed.any()


def _token_scores(scores: Scores, row: int, columns: slice | np.ndarray, alternatives: int) -> list[TokenScore]:
    tokens = scores.top_tokens[row, columns, :alternatives].tolist()
    values = scores.top_logprobs[row, columns, :alternatives].tolist()
    return [
        TokenScore(logprob, list(zip(tokens[index], values[index], strict=True)))
        for index, logprob in enumerate(scores.logprobs[row, columns].tolist())
    ]

"""A toy model, whose every token depends on its whole context, and a runner that serves it from a paged cache.

Like a GPU, the runner does nothing at `launch`: the work happens, in order, when a result is collected.
"""

import zlib
from collections import deque

import numpy as np

from ling.batch import BLOCK_TOKENS, CARRY, NULL_BLOCK, PAD, Outcome, Scores
from ling.cache import KVCacheManager
from ling.chat_utils import ControlInfo, ControlMessageType
from ling.engine.master import Master
from ling.engine.request import Request, SamplingParams
from ling.engine.scheduler import Scheduler
from ling.engine.sequence import Limits, Sequence
from ling.mesh import Mesh
from ling.settings import Settings

VOCABULARY, EOS = 40, 39


def digest(*numbers):
    return zlib.crc32(np.array(numbers, np.int64).tobytes())


def next_token(context, generated, seed, banned):
    """With an odd seed, it mostly repeats what came seven tokens earlier, so that drafts are often right."""
    allowed = [token for token in range(VOCABULARY) if token not in banned]
    if seed % 2 and len(context) >= 7 and digest(*context) % 12 and context[-7] in allowed:
        return context[-7]
    return allowed[digest(*context, generated, seed) % len(allowed)]


def logprob(context, token):
    return -float(digest(*context, token) % 1000)


class Alternating:
    """A grammar: each token has the other parity than the last."""

    def __init__(self):
        self.parity = 0

    def banned(self):
        return set(range(1 - self.parity, VOCABULARY, 2))

    def fill_mask(self, mask):
        bits = [token < VOCABULARY and token not in self.banned() for token in range(32 * len(mask))]
        mask[:] = np.packbits(bits, bitorder="little").view(np.int32)

    def accept(self, token):
        assert token not in self.banned()
        self.parity ^= 1


def answer(prompt, params, constrained=False):
    """The tokens of a request, worked out with no engine."""
    tokens, grammar = list(prompt), Alternating()
    stops = {*params.stop_token_ids, *([] if params.ignore_eos and not constrained else [EOS])}
    for generated in range(params.max_tokens):
        banned = (stops if generated < params.min_tokens else set()) | (grammar.banned() if constrained else set())
        tokens.append(next_token(tokens, generated, params.seed, banned))
        grammar.parity ^= 1
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :]


class ToyRunner:
    path = "a toy"
    verified_tokens = 8

    def __init__(self, blocks, steps=4, ahead=1, prompt_tokens=64, at_once=1000, stages=1):
        self.prompt_tokens, self.prompt_tokens_beside_streams = prompt_tokens, prompt_tokens // 2
        self.launches_ahead, self._steps = ahead, steps
        self.rows_per_launch = lambda streams: min(at_once, -(-streams // stages))
        self.batches, self.events = [], []
        self._cache = np.full((blocks, BLOCK_TOKENS), -99)
        self._slots, self._queue, self._host = {}, deque(), {}

    def steps_per_launch(self, rows, context):
        return self._steps

    def step_seconds(self, tokens, context):
        return 0.01 + 0.001 * tokens

    def launch(self, batch):
        self.batches.append(batch)
        self.events.append("decode" if batch.decoding else "prompt")
        self._queue.append(batch)
        assert len(self._queue) <= self.launches_ahead + 1

        def collect():
            assert self._queue.popleft() is batch
            self.events.append("collect")
            return self._compute(ControlInfo.unpack(ControlInfo(ControlMessageType.NORMAL, batch).pack()).batch)

        return collect

    def _compute(self, batch):
        if batch.transfers:
            assert not (batch.decoding and len(batch.transfers.fetches))
            self._host |= {page: self._cache[block].copy() for block, page in batch.transfers.spills}
            for block, page in batch.transfers.fetches:
                self._cache[block] = self._host[page]
        if batch.verifying:
            assert CARRY not in batch.tokens and batch.masks is None and (batch.budgets == batch.lengths).all()
            assert batch.lengths.sum() <= self.verified_tokens
        for given in batch.admissions:
            self._slots[given.slot] = {
                "generated": len(given.output),
                "stops": set(given.stop_tokens),
                "stopped": False,
            }
        rows, width = batch.tokens.shape
        assert len(set(batch.slots)) == rows
        sampled = np.full((rows, max(batch.budgets.max(), 1)), PAD, np.int32)
        scores, prompt_scores = _no_scores(sampled.shape), _no_scores(batch.tokens.shape)
        for row, settings in enumerate(batch.sampling):
            slot, table, padding = self._slots[batch.slots[row]], batch.block_tables[row], width - batch.lengths[row]
            assert (batch.tokens[row, :padding] == PAD).all()
            if slot["stopped"]:
                continue
            context = self._cache[table].ravel()[: batch.positions[row]].tolist()
            for column in range(padding, width):
                self._write(
                    table, context, slot["last"] if batch.tokens[row, column] == CARRY else batch.tokens[row, column]
                )
                if batch.scored is not None and batch.scored[row, column] != PAD:
                    prompt_scores.logprobs[row, column] = logprob(context, batch.scored[row, column])
            if batch.verifying:  # the drafts stay in the cache, right or wrong
                del context[batch.positions[row] + 1 :]
            for step in range(batch.budgets[row]):
                if step and batch.verifying:
                    if slot["last"] != batch.tokens[row, padding + step]:
                        break
                    context.append(slot["last"])
                elif step:
                    self._write(table, context, slot["last"])
                banned = set(slot["stops"]) if len(context) < settings["earliest_stop"] else set()
                if batch.masks is not None and not step:
                    banned |= set(
                        np.flatnonzero(np.unpackbits(batch.masks[row].view(np.uint8), bitorder="little") == 0)
                    )
                sampled[row, step] = slot["last"] = next_token(context, slot["generated"], settings["seed_low"], banned)
                scores.logprobs[row, step] = logprob(context, slot["last"])
                slot["generated"] += 1
                if slot["last"] in slot["stops"]:
                    slot["stopped"] = True
                    break
        return Outcome(sampled, (sampled != PAD).sum(1), scores, None if batch.scored is None else prompt_scores)

    def _write(self, table, context, token):
        block, offset = divmod(len(context), BLOCK_TOKENS)
        assert table[block] != NULL_BLOCK and token >= 0
        self._cache[table[block], offset] = token
        context.append(int(token))


def _no_scores(shape):
    return Scores(np.zeros(shape, np.float32), np.zeros((*shape, 0), np.int32), np.zeros((*shape, 0), np.float32))


class Rig:
    """The real master loop, scheduler and cache on the toy, turned by hand."""

    def __init__(self, blocks=64, rows=4, settings=None, stages=1, speculate=False, host_pages=0, **runner_options):
        self.runner = ToyRunner(blocks, stages=stages, **runner_options)
        self.cache = KVCacheManager(blocks, BLOCK_TOKENS, host_pages)
        self.limits = Limits(VOCABULARY, (blocks - 1) * BLOCK_TOKENS, (EOS,))
        self.scheduler = Scheduler(self.runner, self.cache, self.limits, rows, stages, speculate and stages == 1)
        self.master = Master(settings or Settings(), Mesh(pp=stages), self.runner, self.scheduler, self._deliver)
        self.master._send = lambda info: None  # there is no other rank to tell
        self.updates = {}

    def submit(self, prompt, salt=None, constraint=None, pin=False, **params):
        request = Request(list(prompt), SamplingParams(**{"seed": 0} | params), None, salt, constraint)
        sequence = Sequence(request, self.limits, pin)
        self.updates[sequence] = []
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        self.master.step()
        self.cache.check([sequence.table for sequence in self.scheduler.running])

    def finish(self):
        for _ in range(5000):
            if not self.master.has_work():
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run(self, prompt, **options):
        """The last update of a request that runs to its end."""
        sequence = self.submit(prompt, **options)
        self.finish()
        return self.updates[sequence][-1]

    def tokens(self, sequence):
        return [token for update in self.updates[sequence] for token in update.tokens]

    def _deliver(self, updates):
        self.runner.events.append("deliver")
        for sequence, update in updates:
            self.updates[sequence].append(update)

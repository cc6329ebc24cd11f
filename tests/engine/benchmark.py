"""The host's CPU time for a launch, around a runner that does nothing: python -m tests.engine.benchmark"""

import statistics
import time

import numpy as np

from ling.batch import BLOCK_TOKENS, Outcome, Scores
from ling.cache import KVCacheManager
from ling.engine.master import Master
from ling.engine.request import Request, SamplingParams
from ling.engine.scheduler import Scheduler
from ling.engine.sequence import Limits, Sequence
from ling.mesh import Mesh
from ling.settings import Settings

LIMITS = Limits(vocabulary=157184, context=32768)


class IdleRunner:
    path, prompt_tokens, prompt_tokens_beside_streams, launches_ahead = "nothing", 8192, 8192, 1

    def rows_per_launch(self, streams):
        return streams

    def steps_per_launch(self, rows, context):
        return 10 if rows == 1 else 1

    def launch(self, batch):
        tokens = np.ones((len(batch.budgets), batch.budgets.max()), np.int32)
        return lambda: Outcome(tokens, batch.budgets, Scores(tokens, tokens, tokens))


class AnyToken:
    def fill_mask(self, mask):
        mask[:] = -1

    def accept(self, token):
        pass


def new_master():
    runner = IdleRunner()
    scheduler = Scheduler(runner, KVCacheManager(600_000, BLOCK_TOKENS), LIMITS, 256)
    return Master(Settings(), Mesh(), runner, scheduler, lambda updates: None)


def microseconds(work):
    start = time.thread_time_ns()
    work()
    return (time.thread_time_ns() - start) / 1000


def decode(rows, context, constraint=None):
    master = new_master()
    for row in range(rows):
        master.scheduler.add(Sequence(Request([row] * context, SamplingParams(), print, None, constraint), LIMITS))
    while master.scheduler.waiting or any(s.scheduled < context for s in master.scheduler.running):
        master.step()
    return statistics.median(microseconds(master.step) for _ in range(100))


def admit(cached):
    master, times = new_master(), []
    for trial in range(20):
        request = Request([0 if cached else trial] * 8192 + [trial] * 32, SamplingParams(max_tokens=1), print)
        times.append(microseconds(lambda: (master.scheduler.add(Sequence(request, LIMITS)), master.step())))  # noqa: B023
        while master.has_work():
            master.step()
    return statistics.median(times)


if __name__ == "__main__":
    for rows, context in ((1, 1024), (1, 30000), (256, 1024), (256, 30000)):
        print(f"decode launch, {rows} rows at {context} tokens: {decode(rows, context):.0f} us")
    print(f"decode launch, 1 constrained row: {decode(1, 1024, AnyToken()):.0f} us")
    for cached in (False, True):
        print(f"first launch of an 8K prompt{', cached' * cached}: {admit(cached):.0f} us")

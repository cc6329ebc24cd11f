"""When a stream's tokens arrived, and the figures that follow from that."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import pairwise


class Unmeasurable(Exception):
    """This server cannot give the figure. The message says why."""


@dataclass
class Trace:
    sent: float = 0.0
    times: list[float] = field(default_factory=list)  # of the chunks that held tokens
    counts: list[int] = field(default_factory=list)  # tokens so far, at each of those times
    cached_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    def token_gaps(self) -> list[float]:
        """The wait for each token after the first chunk. Tokens that arrive together share their wait."""
        steps = pairwise(zip(self.times, self.counts, strict=True))
        return [(t1 - t0) / (n1 - n0) for (t0, n0), (t1, n1) in steps for _ in range(n1 - n0)]

    def longest_pause(self, start: float, end: float) -> float:
        """The longest time between two chunks that overlaps the interval."""
        return max(after - before for before, after in pairwise(self.times) if after > start and before < end)


def all_decoding(traces: list[Trace]) -> tuple[float, float]:
    """From the last row's first token to the last token of the first row that ends."""
    return max(trace.times[0] for trace in traces), min(trace.times[-1] for trace in traces)


def decode_rate(traces: list[Trace]) -> float:
    """Tokens a second over all rows. Each row is timed from chunk to chunk, so a chunk's size adds no error."""
    start, end = all_decoding(traces)
    rate = 0.0
    for trace in traces:
        first, last = bisect_left(trace.times, start), bisect_right(trace.times, end) - 1
        if last <= first:
            raise Unmeasurable("the rows never all decoded at once; raise --max-batch-size or --tokens")
        rate += (trace.counts[last] - trace.counts[first]) / (trace.times[last] - trace.times[first])
    return rate

"""Prometheus metrics under vLLM's names, and the summary line in the log."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ling.api.errors import log
from ling.batch import BLOCK_TOKENS
from ling.engine.engine import Engine
from ling.engine.stats import Stats

SUMMARY_SECONDS = 10.0
_BOUNDS = [step * 10**power / 100_000 for power in range(7) for step in (10, 25, 50)]  # 0.1 ms to 500 s


class Histogram:
    """Unlike the library's, it takes many equal values in one call: tokens arrive several at a time."""

    def __init__(self, help: str) -> None:
        self.help = help
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += times
        self.total += seconds * times


def _expert_figures(stats: Stats) -> Iterator[tuple[Any, str, str, float]]:
    """Those that the runner reports."""
    if stats.distinct_experts is not None:
        help = "Routed experts that the mean layer read in the latest decode step."
        yield GaugeMetricFamily, "distinct_experts_per_layer", help, stats.distinct_experts
    if stats.expert_hits:
        hits, reads = stats.expert_hits
        yield CounterMetricFamily, "expert_reads", "Reads of routed experts.", reads
        yield CounterMetricFamily, "expert_hits", "Those that were in --expert-memory.", hits
        yield GaugeMetricFamily, "expert_hit_rate", "Hits over reads since the start, 0 to 1.", hits / max(reads, 1)


class Metrics(Collector):
    """For use on the event loop only."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.time_to_first_token = Histogram("From a request's arrival to its first token.")
        self.inter_token_latency = Histogram("Between two tokens; those that arrive together share the wait.")
        self.e2e_request_latency = Histogram("From a request's arrival to its last token.")
        self.request_queue_time = Histogram("Spent waiting for a place in the batch.")
        self._successes = {"stop": 0, "length": 0}
        self._logging = False
        self._summarised = Stats()

    def count_success(self, finish_reason: str, seconds: float) -> None:
        self._successes["length" if finish_reason == "length" else "stop"] += 1
        self.e2e_request_latency.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats, model = self._engine.stats(), self._engine.model_name
        for kind, name, help, value in (
            (GaugeMetricFamily, "num_requests_running", "Requests in the batch.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", stats.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1.", stats.kv_cache_usage),
            (GaugeMetricFamily, "kv_cache_tokens", "Room in the KV cache.", stats.blocks_total * BLOCK_TOKENS),
            (GaugeMetricFamily, "host_cache_tokens", "Room in its host tier.", stats.host_blocks_total * BLOCK_TOKENS),
            (CounterMetricFamily, "prompt_tokens", "Prompt tokens, cached ones included.", stats.prompt_tokens),
            (CounterMetricFamily, "generation_tokens", "Tokens generated.", stats.generation_tokens),
            (CounterMetricFamily, "prefix_cache_queries", "Tokens looked up in the cache.", stats.prefix_cache_queries),
            (CounterMetricFamily, "prefix_cache_hits", "Tokens found in the cache.", stats.prefix_cache_hits),
            (CounterMetricFamily, "num_preemptions", "Requests paused for lack of cache.", stats.preemptions),
            (CounterMetricFamily, "host_cache_hits", "Tokens restored from the host tier.", stats.host_cache_hits),
            (CounterMetricFamily, "spec_decode_num_drafts", "Drafts verified.", stats.drafts),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafted tokens accepted.", stats.accepted_tokens),
            *_expert_figures(stats),
        ):
            family = kind(f"ling:{name}", help, labels=["model_name"])
            family.add_metric([model], value)
            yield family

        ended = CounterMetricFamily(
            "ling:request_success", "Choices finished.", labels=["model_name", "finished_reason"]
        )
        for reason, count in self._successes.items():
            ended.add_metric([model, reason], count)
        yield ended

        for name, histogram in vars(self).items():
            if isinstance(histogram, Histogram):
                times = HistogramMetricFamily(f"ling:{name}_seconds", histogram.help, labels=["model_name"])
                buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
                times.add_metric([model], list(buckets), histogram.total)
                yield times

    def keep_logging(self) -> None:
        """Log a summary every few seconds from now until the engine is idle."""
        if not self._logging:
            self._logging = True
            asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self._summarise, time.monotonic())

    def _summarise(self, since: float) -> None:
        before, now, seconds = self._summarised, self._engine.stats(), time.monotonic() - since
        queries = now.prefix_cache_queries - before.prefix_cache_queries
        log.info(
            "prompt %.0f tokens/s, decode %.0f tokens/s, %d running, %d waiting, cache %.1f%% used, %.1f%% hit rate",
            (now.prompt_tokens - before.prompt_tokens) / seconds,
            (now.generation_tokens - before.generation_tokens) / seconds,
            now.running,
            now.waiting,
            100 * now.kv_cache_usage,
            100 * (now.prefix_cache_hits - before.prefix_cache_hits) / max(queries, 1),
        )
        self._summarised, self._logging = now, False
        if now.running or now.waiting:
            self.keep_logging()

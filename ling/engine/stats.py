"""The engine's figures, for metrics and the log."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    running: int = 0
    waiting: int = 0
    # Totals since the start.
    prompt_tokens: int = 0  # cached ones included
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # tokens looked up
    prefix_cache_hits: int = 0  # tokens found
    host_cache_hits: int = 0  # those among them that came back from the host tier
    preemptions: int = 0
    drafts: int = 0  # rows that were verified with at least one
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # Blocks of the KV cache: used + cached + free = total.
    blocks_total: int = 0
    blocks_used: int = 0  # held by a request or a pin
    blocks_cached: int = 0  # reusable, and evicted when room is needed
    blocks_free: int = 0
    host_blocks_total: int = 0
    host_blocks_used: int = 0
    pinned_prompts: int = 0
    prefix_cache_enabled: bool = True
    distinct_experts: float | None = None  # that the mean layer read in the latest decode step, on a GPU
    expert_hits: tuple[int, int] | None = None  # as in `Outcome`

    @property
    def kv_cache_usage(self) -> float:
        return self.blocks_used / max(self.blocks_total, 1)

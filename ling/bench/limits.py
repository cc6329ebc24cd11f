"""The least time that a card's memory and arithmetic allow, if routing is uniform."""

from dataclasses import dataclass

from ling.batch import BLOCK_TOKENS
from ling.model.config import Format, ModelConfig, Shard
from ling.model.memory import kv_block_bytes, parameter_count, step_bytes

_ITEMSIZE = 2


@dataclass(frozen=True)
class Limits:
    config: ModelConfig
    quantize: Format | None
    bytes_per_second: float
    flops: float
    int8_cache: bool = False

    def seconds(self, rows: int, new_tokens: int, context: int) -> float:
        """For one pass in which each row computes the last `new_tokens` of its `context` and samples once."""
        c, shard, tokens = self.config, Shard.of(self.config), rows * new_tokens
        cache = rows * context * kv_block_bytes(c, shard, 1 if self.int8_cache else _ITEMSIZE) / BLOCK_TOKENS
        head = c.vocab_size * c.hidden
        body = parameter_count(c, active=True) - head * (1 if c.tied_head else 2)
        attention = 2 * c.layers * c.heads * c.head_dim * (context - (new_tokens - 1) / 2)
        return max(
            (step_bytes(c, shard, _ITEMSIZE, self.quantize, tokens) + cache) / self.bytes_per_second,
            2 * (tokens * (body + attention) + rows * head) / self.flops,
        )

"""Sizes from the config alone, shared by the server and `ling plan`. Needs no torch."""

from ling.batch import BLOCK_TOKENS
from ling.model.config import TILE_COLUMNS, TILE_ROWS, Format, ModelConfig, Shard
from ling.model.schemes import BITS, GROUP_COLUMNS, matrix_formats

KV_SCALE_BYTES = 16  # after the codes of each head's K and V in an 8-bit cache
_FP8_SCALE_BYTES = 16  # of each block


def _always_read(c: ModelConfig, shard: Shard) -> dict[str, int]:
    """A rank's weights in each stack that every token passes through."""
    attention = len(shard.layers) * c.head_dim * c.hidden
    return {
        "qkv": (len(shard.heads) + 2 * len(shard.kv_heads)) * attention,
        "output": len(shard.heads) * attention,
        "dense": 3 * len(shard.dense_layers) * len(shard.dense_width) * c.hidden,
        "shared": 3 * len(shard.moe_layers) * len(shard.shared_width) * c.hidden,
    }


def _norms_and_routers(c: ModelConfig, shard: Shard) -> int:
    layers = len(shard.layers)
    return (2 * layers + 1 + len(shard.moe_layers) * c.experts) * c.hidden + 2 * layers * c.head_dim * c.qk_norm


def _biases(c: ModelConfig, shard: Shard) -> int:
    return len(shard.moe_layers) * c.experts * c.router_bias


def _matrix_bytes(weights: int, held: Format | None, itemsize: int) -> int:
    if held is None:
        return weights * itemsize
    if held == "fp8":
        return weights + _FP8_SCALE_BYTES * weights // (TILE_ROWS * TILE_COLUMNS)
    return weights * BITS[held] // 8 + 2 * weights // GROUP_COLUMNS[BITS[held]]


def parameter_count(config: ModelConfig, active: bool = False) -> int:
    """All parameters, or with `active` those outside the experts that a token does not choose."""
    c, shard = config, Shard.of(config)
    experts = 3 * c.moe_layers * c.expert_width * c.hidden * (c.experts_per_token if active else c.experts)
    tables = (1 if c.tied_head else 2) * c.vocab_size * c.hidden
    return sum(_always_read(c, shard).values()) + experts + _norms_and_routers(c, shard) + _biases(c, shard) + tables


def expert_count(shard: Shard) -> int:
    """A rank's routed experts, over all its layers."""
    return len(shard.moe_layers) * len(shard.experts)


def expert_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Format | None = None) -> int:
    """A rank's share of one routed expert."""
    weights = 3 * len(shard.expert_width) * config.hidden
    return _matrix_bytes(weights, matrix_formats(config, quantize).experts, itemsize)


def resident_experts(
    config: ModelConfig, shard: Shard, itemsize: int, quantize: Format | None, expert_memory: int | None
) -> int | None:
    """How many experts `expert_memory` bytes hold, or None if they hold all, or there is no such limit."""
    each = expert_bytes(config, shard, itemsize, quantize)
    return None if expert_memory is None or expert_memory >= each * expert_count(shard) else expert_memory // each


def weight_bytes(
    config: ModelConfig, shard: Shard, itemsize: int, quantize: Format | None = None, expert_memory: int | None = None
) -> int:
    """What `load_weights` holds on its device. `itemsize` is that of the dtype: 2 for bfloat16, 4 for float32."""
    one_table = config.tied_head and not matrix_formats(config, quantize).head
    rows_outside_head = (shard.tp - 1) * shard.head_rows if one_table else config.vocab_size
    resident = resident_experts(config, shard, itemsize, quantize, expert_memory)
    experts = expert_count(shard) if resident is None else resident
    return rows_outside_head * config.hidden * itemsize + _read_bytes(config, shard, itemsize, quantize, experts)


def step_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Format | None, rows: int = 1) -> int:
    """Weights that a rank reads in one decode step of `rows` rows, if routing is uniform."""
    unchosen = (1 - config.experts_per_token / max(config.experts, 1)) ** rows
    return _read_bytes(config, shard, itemsize, quantize, (1 - unchosen) * expert_count(shard))


def _read_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Format | None, experts: float) -> int:
    formats = matrix_formats(config, quantize)
    stacks = _always_read(config, shard) | {"head": shard.head_rows * config.hidden}
    return (
        sum(_matrix_bytes(weights, getattr(formats, stack), itemsize) for stack, weights in stacks.items())
        + round(experts * expert_bytes(config, shard, itemsize, quantize))
        + _norms_and_routers(config, shard) * itemsize
        + _biases(config, shard) * 4
    )


def kv_block_bytes(config: ModelConfig, shard: Shard, itemsize: int) -> int:
    """One block of the KV cache, over all of the rank's layers. An `itemsize` of 1 means the 8-bit cache."""
    entry = 2 * config.head_dim * itemsize + (KV_SCALE_BYTES if itemsize == 1 else 0)
    return len(shard.layers) * len(shard.kv_heads) * BLOCK_TOKENS * entry

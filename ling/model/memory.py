"""Sizes from the config alone, shared by the server and `ling plan`. Needs no torch."""

from dataclasses import dataclass

from ling.batch import BLOCK_TOKENS
from ling.model.config import ModelConfig, Quantize, Shard
from ling.model.schemes import GROUP_COLUMNS, UNQUANTIZED, matrix_bits


@dataclass(frozen=True)
class _Counts:
    """One rank's weights, by how they are stored and how often they are read."""

    matrices: int  # attention, dense and shared
    experts: int
    plain: int  # norms and routers
    biases: int


def _counts(c: ModelConfig, shard: Shard) -> _Counts:
    layers, dense, moe = len(shard.layers), len(shard.dense_layers), len(shard.moe_layers)
    attention = 2 * (len(shard.heads) + len(shard.kv_heads)) * c.head_dim
    widths = dense * len(shard.dense_width) + moe * len(shard.shared_width)
    return _Counts(
        matrices=(layers * attention + 3 * widths) * c.hidden,
        experts=3 * moe * len(shard.experts) * len(shard.expert_width) * c.hidden,
        plain=(2 * layers + 1 + moe * c.experts) * c.hidden + 2 * layers * c.head_dim * c.qk_norm,
        biases=moe * c.experts * c.router_bias,
    )


def _matrix_bytes(weights: int, bits: int, itemsize: int) -> int:
    return weights * itemsize if bits == UNQUANTIZED else weights * bits // 8 + 2 * weights // GROUP_COLUMNS[bits]


def parameter_count(config: ModelConfig, active: bool = False) -> int:
    """All parameters, or with `active` those outside the experts that a token does not choose."""
    counts = _counts(config, Shard.of(config))
    experts = counts.experts // max(config.experts, 1) * (config.experts_per_token if active else config.experts)
    tables = (1 if config.tied_head else 2) * config.vocab_size * config.hidden
    return counts.matrices + experts + counts.plain + counts.biases + tables


def weight_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Quantize | None = None) -> int:
    """What `load_weights` allocates. `itemsize` is that of the dtype: 2 for bfloat16, 4 for float32."""
    _, head_bits = matrix_bits(config, quantize)
    one_table = config.tied_head and head_bits == UNQUANTIZED
    rows_outside_head = (shard.tp - 1) * shard.head_rows if one_table else config.vocab_size
    return rows_outside_head * config.hidden * itemsize + _read_bytes(config, shard, itemsize, quantize, 1.0)


def step_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Quantize | None, rows: int = 1) -> int:
    """Weights that a rank reads in one decode step of `rows` rows, if routing is uniform."""
    unchosen = (1 - config.experts_per_token / max(config.experts, 1)) ** rows
    return _read_bytes(config, shard, itemsize, quantize, 1 - unchosen)


def _read_bytes(config: ModelConfig, shard: Shard, itemsize: int, quantize: Quantize | None, chosen: float) -> int:
    counts = _counts(config, shard)
    bits, head_bits = matrix_bits(config, quantize)
    return (
        _matrix_bytes(counts.matrices + round(counts.experts * chosen), bits, itemsize)
        + _matrix_bytes(shard.head_rows * config.hidden, head_bits, itemsize)
        + counts.plain * itemsize
        + counts.biases * 4
    )


def kv_block_bytes(config: ModelConfig, shard: Shard, itemsize: int) -> int:
    """One block of the KV cache, over all of the rank's layers."""
    return len(shard.layers) * len(shard.kv_heads) * BLOCK_TOKENS * 2 * config.head_dim * itemsize

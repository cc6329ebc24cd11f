"""The scale search of `ling.model.quantize` in one pass over the weights, with the same bits as its PyTorch code."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_WEIGHTS = 2048


@triton.jit
def _round(x):
    """To the nearest whole number, ties to even, for |x| < 2^22: the sum has no bits left for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit(do_not_specialize=["count", "row_groups"])
def search_kernel(
    weights_ptr,
    importance_ptr,
    codes_ptr,
    scales_ptr,  # int16: the bits of bf16
    count,
    row_groups,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOWEST: tl.constexpr,
    REACHES: tl.constexpr,
    TRIES: tl.constexpr,
    UNITS: tl.constexpr,
    SMALLEST: tl.constexpr,
):
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    places, real = group[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :], group < count
    weights = tl.load(weights_ptr + places, real[:, None], 0.0).to(tl.float32)
    low, high = tl.min(weights, 1), tl.max(weights, 1)
    extreme = tl.where(high > -low, high, low)
    empty = tl.abs(extreme) < SMALLEST
    unit = tl.where(empty, 1.0, extreme * (-1.0 / UNITS))
    whole = _round(tl.div_rn(weights, unit[:, None]))
    importance = tl.load(importance_ptr + (group % row_groups)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    importance += tl.where(whole == -UNITS, 1.0, 0.0)
    best_gain, best_fit = tl.zeros_like(unit), tl.full([GROUPS], UNITS / (-LOWEST - 1.0), tl.float32)
    for index in tl.static_range(TRIES):
        codes = tl.minimum(tl.maximum(_round(whole * (REACHES[index] / UNITS)), LOWEST), -LOWEST - 1.0)
        weighted = codes * importance
        dot = tl.sum(weighted * whole, 1)
        fit = tl.div_rn(dot, tl.maximum(tl.sum(weighted * codes, 1), 1.0))
        gain = fit * dot
        best_fit = tl.where(gain > best_gain, fit, best_fit)
        best_gain = tl.maximum(gain, best_gain)
    bits = (best_fit * unit).to(tl.int32, bitcast=True)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to bf16, ties to even
    scale = (bits << 16).to(tl.float32, bitcast=True)
    codes = tl.minimum(tl.maximum(_round(tl.div_rn(weights, scale[:, None])), LOWEST), -LOWEST - 1.0)
    tl.store(codes_ptr + places, codes.to(tl.int8), real[:, None])
    tl.store(scales_ptr + group, tl.where(empty, 0, bits).to(tl.int16), real)


def search_scales(
    groups: Tensor,
    importance: Tensor,
    codes: Tensor,
    scales: Tensor,
    bits: int,
    reaches: tuple[float, ...],
    units: int,
    smallest: float,
) -> None:
    """Fill int8 `codes` and bf16 `scales` from `groups` [rows, groups of a row, columns]. All are contiguous."""
    rows, row_groups, columns = groups.shape
    count = rows * row_groups
    tile = _TILE_WEIGHTS // columns
    search_kernel[(triton.cdiv(count, tile),)](
        groups,
        importance,
        codes,
        scales.view(torch.int16),
        count,
        row_groups,
        GROUPS=tile,
        COLUMNS=columns,
        LOWEST=-(2.0 ** (bits - 1)),
        REACHES=reaches or None,
        TRIES=len(reaches),
        UNITS=units,
        SMALLEST=smallest,
        enable_fp_fusion=True,
    )

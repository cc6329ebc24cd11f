"""Symmetric group quantisation with searched scales.

Every device chooses the same scales and codes: the search sums whole numbers that float32 holds exactly, so neither
the order of a sum nor a fused multiply-add can change it.
"""

import torch
from torch import Tensor

from ling.model.schemes import FP8_SCALE_ROWS, GROUP_COLUMNS

# The search sees a group as whole numbers, with its extreme weight at -UNITS.
# Its largest sum is 32 columns x code 8 x importance 256 x UNITS = 2^24.
UNITS = 256
SMALLEST = 2.0**-100  # a group below this is stored as zeros, which keeps subnormal numbers out
# Where the extreme weight may land, in codes below zero. At 8 bits there is little to gain, and it lands on -127.
REACHES = {4: (7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0), 8: ()}
_CPU_WEIGHTS = 2**17  # a slice that stays in the CPU's cache


def quantize_groups(weight: Tensor, bits: int, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """int8 codes [..., out, in] and bf16 scales [..., out, groups]. `importance` is that of `column_importance`."""
    columns, group = weight.shape[-1], GROUP_COLUMNS[bits]
    groups = weight.contiguous().view(-1, columns // group, group)
    if importance is None:
        importance = torch.ones(columns, dtype=torch.float32, device=weight.device)
    codes = torch.empty_like(groups, dtype=torch.int8)
    scales = groups.new_empty(groups.shape[:2], dtype=torch.bfloat16)
    if weight.is_cuda:
        from ling.kernels.quantize import search_scales

        with torch.cuda.device(weight.device):
            search_scales(groups, importance, codes, scales, bits, REACHES[bits], UNITS, SMALLEST)
    else:
        step = max(1, _CPU_WEIGHTS // columns)
        for start in range(0, len(groups), step):
            rows = slice(start, start + step)
            codes[rows], scales[rows] = _search(groups[rows].float(), importance.view(-1, group), bits)
    return codes.view(weight.shape), scales.view(*weight.shape[:-1], -1)


def quantize_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes [..., out, in] and float32 scales [..., out, groups]. Only random weights are made FP8 here."""
    blocks = weight.float().reshape(-1, FP8_SCALE_ROWS, weight.shape[-1] // GROUP_COLUMNS[8], GROUP_COLUMNS[8])
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=SMALLEST) / torch.finfo(torch.float8_e4m3fn).max
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    return codes.view(weight.shape), scales.expand(-1, FP8_SCALE_ROWS, -1, -1).reshape(*weight.shape[:-1], -1)


def _search(weights: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round each group at every reach, fit a scale to each rounding by weighted least squares, and keep the closest."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = weights.amin(-1, keepdim=True), weights.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    empty = extreme.abs() < SMALLEST
    unit = torch.where(empty, 1.0, extreme * (-1 / UNITS))
    whole = (weights / unit).round_()
    importance = importance + (whole == -UNITS)  # large weights tend to meet large inputs
    best_gain, best_fit = torch.zeros_like(unit), torch.full_like(unit, UNITS / highest)
    for reach in REACHES[bits]:
        codes = (whole * (reach / UNITS)).round_().clamp_(lowest, highest)
        weighted = codes * importance
        dot = (weighted * whole).sum(-1, keepdim=True)
        fit = dot / weighted.mul_(codes).sum(-1, keepdim=True).clamp_(min=1)
        gain = fit * dot  # the weighted squared error is a constant minus this
        best_fit = torch.where(gain > best_gain, fit, best_fit)
        best_gain = torch.maximum(gain, best_gain)
    scales = (best_fit * unit).bfloat16()
    codes = (weights / scales.float()).round_().clamp_(lowest, highest)
    return codes.to(torch.int8), scales.masked_fill_(empty, 0).squeeze(-1)

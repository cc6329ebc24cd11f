"""Symmetric group quantisation with searched scales.

Every device chooses the same scales and codes: the search runs on whole numbers that float32 holds exactly, so
neither the order of a sum nor a fused multiply-add can change it.
"""

import torch
from torch import Tensor

from ling.model.matrix import Matrix
from ling.model.schemes import GROUP_COLUMNS

UNITS = 2048  # the search sees a group as whole numbers, with its extreme weight at -UNITS
SMALLEST = 2.0**-100  # a group below this is stored as zeros, which keeps subnormal numbers out
# Where the extreme weight may land, in codes below zero. Multiples of 1/8, so that products stay exact.
REACHES = {4: (7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0), 8: (127.0,)}
_CPU_GROUPS = 4096  # a slice that stays in the CPU's cache


def quantize_groups(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """int8 codes [..., out, in] and bf16 scales [..., out, groups]."""
    groups = weight.contiguous().view(-1, GROUP_COLUMNS[bits])
    codes = torch.empty_like(groups, dtype=torch.int8)
    scales = torch.empty(len(groups), dtype=torch.bfloat16, device=weight.device)
    if weight.is_cuda:
        from ling.kernels.quantize import search_scales

        with torch.cuda.device(weight.device):
            search_scales(groups, codes, scales, bits, REACHES[bits], UNITS, SMALLEST)
    else:
        for start in range(0, len(groups), _CPU_GROUPS):
            part = slice(start, start + _CPU_GROUPS)
            codes[part], scales[part] = search(groups[part], bits)
    return codes.view(weight.shape), scales.view(*weight.shape[:-1], -1)


def quantize_matrix(weight: Tensor, bits: int) -> Matrix:
    return Matrix.pack(*quantize_groups(weight, bits), bits)


def search(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round each group at every reach, fit a scale to each rounding by least squares, and keep the closest."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    weights = groups.float()
    low, high = weights.amin(-1, keepdim=True), weights.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    empty = extreme.abs() < SMALLEST
    unit = torch.where(empty, 1.0, extreme * (-1 / UNITS))
    whole = (weights / unit).round_()
    best_gain, best_fit = torch.zeros_like(unit), torch.ones_like(unit)
    for reach in REACHES[bits]:
        codes = (whole * (reach / UNITS)).round_().clamp_(lowest, highest)
        dot = (codes * whole).sum(-1, keepdim=True)
        fit = dot / codes.square_().sum(-1, keepdim=True).clamp_(min=1)
        gain = fit * dot  # the squared error is sum(whole^2) - gain
        best_fit = torch.where(gain > best_gain, fit, best_fit)
        best_gain = torch.maximum(gain, best_gain)
    scales = (best_fit * unit).bfloat16()
    codes = (weights / scales.float()).round_().clamp_(lowest, highest)
    return codes.to(torch.int8), scales.masked_fill_(empty, 0).squeeze(-1)

"""The residual stream: its start, and the sum and norm that follow every block."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs, launch


class Parts(NamedTuple):
    """A sum left for the next kernel to do, in the order of the parts."""

    values: Tensor  # [tokens, parts, features]
    weights: Tensor | None = None  # [tokens, parts] float32; a part whose weight is zero may hold anything


@triton.jit
def sum_parts(values, weights, token, columns, inside, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    for part in tl.static_range(PARTS):
        value = tl.load(values + (token.to(tl.int64) * PARTS + part) * WIDTH + columns, inside, 0.0).to(tl.float32)
        if weights is not None:
            weight = tl.load(weights + token * PARTS + part)
            value = tl.where(weight != 0, value * weight, 0.0)
        total += value
    return total


@triton.jit(do_not_specialize_on_alignment=["last_token"])
def embed_tokens(ids, last_token, table, out, SCALE: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr):
    token = tl.program_id(0)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(CHAINED)
    index = tl.load(ids + token)
    if index < 0:
        index = tl.load(last_token + (-1 - index))
    row = tl.load(table + index.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, row.to(tl.float32) * SCALE, columns < WIDTH)


@triton.jit
def add_and_norm(
    residual, values, weights, gain, out,
    PARTS: tl.constexpr, SCALE: tl.constexpr, EPS: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    gains = tl.load(gain + columns, inside)
    await_inputs(CHAINED)
    x = tl.load(residual + token * WIDTH + columns, inside, 0.0)
    if values is not None:
        x += SCALE * sum_parts(values, weights, token, columns, inside, PARTS, WIDTH)
        tl.store(residual + token * WIDTH + columns, x, inside)
    tl.store(out + token * WIDTH + columns, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gains, inside)


@triton.jit
def add_parts(values, weights, out, PARTS: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr):
    token = tl.program_id(0)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(CHAINED)
    total = sum_parts(values, weights, token, columns, columns < WIDTH, PARTS, WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def _warps(width: int) -> int:
    return min(16, max(1, triton.next_power_of_2(width) // 256))


def embed(card: Card, ids: Tensor, last_token: Tensor, table: Tensor, scale: float) -> Tensor:
    """float32 rows of `table`. A negative id stands for `last_token[-1 - id]`."""
    width = table.shape[1]
    out = torch.empty(len(ids), width, dtype=torch.float32, device=table.device)
    launch(card, embed_tokens, (len(ids),), ids, last_token, table, out, scale, width, num_warps=_warps(width))
    return out


def add_norm(
    card: Card, residual: Tensor, branch: Parts | None, scale: float, gain: Tensor, eps: float, out: Tensor
) -> Tensor:
    """Add `scale` times `branch` to `residual`, and put its RMS norm in `out`."""
    tokens, width = residual.shape
    values, weights = branch or (None, None)
    arguments = (residual, values, weights, gain, out, 0 if values is None else values.shape[1], scale, eps, width)
    launch(card, add_and_norm, (tokens,), *arguments, num_warps=_warps(width))
    return out


def summed(card: Card, branch: Parts) -> Tensor:
    """float32 [tokens, features]."""
    tokens, parts, width = branch.values.shape
    out = torch.empty(tokens, width, dtype=torch.float32, device=branch.values.device)
    launch(card, add_parts, (tokens,), *branch, out, parts, width, num_warps=_warps(width))
    return out

"""The residual stream: its start, and the sum and norm that follow every block."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs, launch

ROOMY = 96  # registers; left alone, ptxas keeps to 32 by loading one part after another


class Parts(NamedTuple):
    """A sum left for the next kernel to do, in the order of the parts."""

    values: Tensor  # [tokens, parts, features]
    weights: Tensor | None = None  # [tokens, parts] float32; a part whose weight is zero may hold anything


@gluon.jit
def _columns(WIDTH: gl.constexpr):
    return gl.arange(0, max(256, triton.next_power_of_2(WIDTH)), gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))


@gluon.jit
def sum_parts(values, weights, token, columns, inside, PARTS: gl.constexpr, WIDTH: gl.constexpr):
    total = gl.zeros_like(columns, dtype=gl.float32)
    for part in gl.static_range(PARTS):
        row = values + (token.to(gl.int64) * PARTS + part) * WIDTH
        value = gl.load(row + columns, inside, 0.0, eviction_policy="evict_first").to(gl.float32)  # its last use
        if weights is None:
            total += value
        else:
            weight = gl.load(weights + token * PARTS + part)
            total = gl.where(weight != 0, total + value * weight, total)
    return total


@gluon.jit(do_not_specialize_on_alignment=["last_token"])
def embed_tokens(ids, last_token, table, out, SCALE: gl.constexpr, WIDTH: gl.constexpr, CHAINED: gl.constexpr):
    token = gl.program_id(0)
    columns = _columns(WIDTH)
    await_inputs(CHAINED)
    index = gl.load(ids + token)
    if index < 0:
        index = gl.load(last_token + (-1 - index))
    row = gl.load(table + index.to(gl.int64) * WIDTH + columns, columns < WIDTH)
    gl.store(out + token * WIDTH + columns, row.to(gl.float32) * SCALE, columns < WIDTH)


@gluon.jit
def add_and_norm(
    residual, values, weights, gain, out,
    PARTS: gl.constexpr, SCALE: gl.constexpr, EPS: gl.constexpr, WIDTH: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    token = gl.program_id(0)
    columns = _columns(WIDTH)
    inside = columns < WIDTH
    gains = gl.load(gain + columns, inside)
    await_inputs(CHAINED)
    x = gl.load(residual + token * WIDTH + columns, inside, 0.0)
    if values is not None:
        x += SCALE * sum_parts(values, weights, token, columns, inside, PARTS, WIDTH)
        gl.store(residual + token * WIDTH + columns, x, inside)
    normed = x * gl.rsqrt(gl.sum(x * x, 0) / WIDTH + EPS) * gains
    # Each of a token's experts reads this, with much more than the L2 cache holds streaming by in between.
    gl.store(out + token * WIDTH + columns, normed, inside, eviction_policy="evict_last")


@gluon.jit
def add_parts(
    values, weights, more, out, PARTS: gl.constexpr, MORE: gl.constexpr, WIDTH: gl.constexpr, CHAINED: gl.constexpr
):
    token = gl.program_id(0)
    columns = _columns(WIDTH)
    await_inputs(CHAINED)
    total = sum_parts(values, weights, token, columns, columns < WIDTH, PARTS, WIDTH)
    if more is not None:
        total += sum_parts(more, None, token, columns, columns < WIDTH, MORE, WIDTH)
    gl.store(out + token * WIDTH + columns, total, columns < WIDTH)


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
    launch(card, add_and_norm, (tokens,), *arguments, num_warps=_warps(width), maxnreg=ROOMY)
    return out


def summed(card: Card, branch: Parts, more: Tensor | None = None) -> Tensor:
    """float32 [tokens, features]. `more` holds further parts, without weights."""
    tokens, parts, width = branch.values.shape
    out = torch.empty(tokens, width, dtype=torch.float32, device=branch.values.device)
    arguments = (*branch, more, out, parts, 0 if more is None else more.shape[1], width)
    launch(card, add_parts, (tokens,), *arguments, num_warps=_warps(width), maxnreg=ROOMY)
    return out

"""Norms and turns queries and keys, and writes keys and values to the paged cache, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs, launch
from ling.kernels.prompt.residual import sum_parts

HEADS_AT_ONCE = tl.constexpr(8)


@triton.jit
def turn_and_cache(
    qkv, gains, turns, positions, places, queries, cache,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    EPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    token = tl.program_id(0)
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    dim = tl.arange(0, DIM)[None, :]
    partner = tl.where(dim < HALF, dim + HALF, dim - HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    exists = head < HEADS + 2 * KV_HEADS
    turned = ~is_value & (dim < 2 * HALF)
    place = tl.load(places + token)
    turn = turns + tl.load(positions + token) * (2 * HALF) + tl.where(dim < HALF, dim, dim - HALF)
    cos, sin = tl.load(turn, turned, 1.0), tl.load(turn + HALF, turned, 0.0)
    sin = tl.where(dim < HALF, -sin, sin)
    if gains is not None:
        gain = gains + tl.where(is_query, 0, DIM)
        cos *= tl.load(gain + dim, ~is_value, 1.0).to(tl.float32)
        sin *= tl.load(gain + partner, turned, 0.0).to(tl.float32)

    await_inputs(CHAINED)
    x = sum_parts(qkv, None, token, head * DIM + dim, exists, PARTS, WIDTH)
    y = x * cos + sum_parts(qkv, None, token, head * DIM + partner, turned, PARTS, WIDTH) * sin
    if gains is not None:
        y *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS))
    tl.store(queries + (token * HEADS + head) * DIM + dim, y, is_query)
    page = (place // 16).to(tl.int64) * KV_HEADS + head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    entry = (page * 16 + place % 16) * 2 + is_value.to(tl.int32)
    tl.store(cache + entry * DIM + dim, y, exists & ~is_query & (place >= 0))


def turn(
    card: Card, qkv: Tensor, gains: Tensor | None, eps: float, turns: Tensor, positions: Tensor, places: Tensor,
    cache: Tensor,
) -> Tensor:  # fmt: skip
    """Queries [tokens, heads, dim] from `qkv` [tokens, parts, features].

    `places` holds 16 * block + offset for each token's keys and values, or -1 to drop them.
    """
    tokens, parts, width = qkv.shape
    _, kv_heads, _, _, dim = cache.shape
    heads = width // dim - 2 * kv_heads
    queries = torch.empty(tokens, heads, dim, dtype=cache.dtype, device=cache.device)
    grid = (tokens, triton.cdiv(width // dim, HEADS_AT_ONCE.value))
    tensors = (qkv, gains, turns, positions, places, queries, cache)
    launch(card, turn_and_cache, grid, *tensors, parts, heads, kv_heads, dim, turns.shape[-1], eps, num_warps=dim // 32)
    return queries

"""Norms and turns queries and keys, and writes keys and values to the paged cache, in one launch."""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs_in_company, launch
from ling.kernels.prompt.residual import ROOMY, sum_parts
from ling.kernels.prompt.tensor_cores import row_layout

HEADS_AT_ONCE = gl.constexpr(8)
SCALE_BYTES = gl.constexpr(16)  # after a position's codes in an 8-bit cache: K's scale, V's, and padding


@gluon.jit
def _store_codes(entry, y, dim, is_value, wanted):
    """Put each row of `y` in its half of an 8-bit cache's `entry`, and its scale behind both halves."""
    DIM: gl.constexpr = y.shape[1]
    x = y.to(gl.bfloat16).to(gl.float32)
    peak = gl.max(gl.abs(x), 1)[:, None]
    limit = gl.full_like(peak, 127.0)
    gain = gl.div_rn(limit, peak)
    scaled = x * gl.where(gain < float("inf"), gain, 0.0)
    codes = gl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,r", [scaled], gl.int32, is_pure=True, pack=1)
    half = is_value.to(gl.int32)
    gl.store(entry + half * DIM + dim, codes.to(gl.int8), wanted)
    gl.store((entry + 2 * DIM).to(gl.pointer_type(gl.float32)) + half, gl.div_rn(peak, limit), wanted)


@gluon.jit
def turn_and_cache(
    qkv, gains, turns, positions, places, queries, cache,
    PARTS: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, HALF: gl.constexpr,
    EPS: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    WIDTH: gl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    layout: gl.constexpr = row_layout(DIM, gl.num_warps())
    token = gl.program_id(0)
    head = gl.program_id(1) * HEADS_AT_ONCE + gl.arange(0, HEADS_AT_ONCE, gl.SliceLayout(1, layout))[:, None]
    dim = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    partner = gl.where(dim < HALF, dim + HALF, dim - HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    exists = head < HEADS + 2 * KV_HEADS
    turned = ~is_value & (dim < 2 * HALF)
    place = gl.load(places + token)
    turn = turns + gl.load(positions + token) * (2 * HALF) + gl.where(dim < HALF, dim, dim - HALF)
    cos, sin = gl.load(turn, turned, 1.0), gl.load(turn + HALF, turned, 0.0)
    sin = gl.where(dim < HALF, -sin, sin)
    if gains is not None:
        gain = gains + gl.where(is_query, 0, DIM)
        cos *= gl.load(gain + dim, ~is_value, 1.0).to(gl.float32)
        sin *= gl.load(gain + partner, turned, 0.0).to(gl.float32)

    await_inputs_in_company(CHAINED)
    x = sum_parts(qkv, None, token, head * DIM + dim, exists, PARTS, WIDTH)
    y = x * cos + sum_parts(qkv, None, token, head * DIM + partner, turned, PARTS, WIDTH) * sin
    if gains is not None:
        y *= gl.where(is_value, 1.0, gl.rsqrt(gl.sum(x * x, 1)[:, None] / DIM + EPS))
    gl.store(queries + (token * HEADS + head) * DIM + dim, y, is_query)
    page = (place // 16).to(gl.int64) * KV_HEADS + head - gl.where(is_value, HEADS + KV_HEADS, HEADS)
    if cache.dtype.element_ty == gl.int8:
        entry = cache + (page * 16 + place % 16) * (2 * DIM + SCALE_BYTES)
        _store_codes(entry, y, dim, is_value, exists & ~is_query & (place >= 0))
    else:
        entry = (page * 16 + place % 16) * 2 + is_value.to(gl.int32)
        gl.store(cache + entry * DIM + dim, y, exists & ~is_query & (place >= 0))


def turn(
    card: Card, qkv: Tensor, gains: Tensor | None, eps: float, turns: Tensor, positions: Tensor, places: Tensor,
    cache: Tensor,
) -> Tensor:  # fmt: skip
    """Queries [tokens, heads, dim] from `qkv` [tokens, parts, features].

    `places` holds 16 * block + offset for each token's keys and values, or -1 to drop them.
    """
    tokens, parts, width = qkv.shape
    kv_heads = cache.shape[1]
    dim = (cache.shape[-1] - SCALE_BYTES.value) // 2 if cache.dtype == torch.int8 else cache.shape[-1]
    heads = width // dim - 2 * kv_heads
    queries = torch.empty(tokens, heads, dim, dtype=torch.bfloat16, device=cache.device)
    grid = (tokens, triton.cdiv(width // dim, HEADS_AT_ONCE.value))
    tensors = (qkv, gains, turns, positions, places, queries, cache)
    launch(
        card,
        turn_and_cache,
        grid,
        *tensors,
        parts,
        heads,
        kv_heads,
        dim,
        turns.shape[-1],
        eps,
        num_warps=dim // 32,
        maxnreg=ROOMY,
    )
    return queries

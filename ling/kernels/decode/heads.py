"""A new token's queries, key and value: received from the QKV phase, normed and rotated, a warp for each."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, warp
from ling.kernels.decode.arguments import Model
from ling.kernels.decode.geometry import MATH_WARPS
from ling.kernels.decode.thread import Thread


class Token(NamedTuple):
    column: gl.tensor
    kv_head: gl.tensor
    position: gl.tensor


@gluon.jit
def receive(me: Thread, model: Model, layer: gl.tensor, token: Token, place: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The new K (place 0), V (1) or a query (2 on), normed and rotated: this lane's pair of every 64 values."""
    S: gl.constexpr = G.shape
    GROUP: gl.constexpr = S.heads // S.kv_heads
    PARTS: gl.constexpr = S.head_dim // 64
    HALF: gl.constexpr = S.rotary_dim // 4  # pairs in half of the rotated values
    head = gl.where(place < 2, S.heads + place * S.kv_heads + token.kv_head, token.kv_head * GROUP + place - 2)
    angles = model.rope + token.position * S.rotary_dim + (me.lane & (HALF - 1)) * 2
    cos_low, cos_high = ptx.as_float(ptx.load(angles)), ptx.as_float(ptx.load(angles + 1))
    sin_low, sin_high = ptx.as_float(ptx.load(angles + 2 * HALF)), ptx.as_float(ptx.load(angles + 2 * HALF + 1))
    cells, wanted, weights = (), (), ()
    for part in gl.static_range(PARTS):
        cells = cells + (
            me.mail + G.mail.qkv + token.column * (S.qkv.tiles * 8) + (head * PARTS + part) * 32 + me.lane,
        )
        wanted = wanted + (place < GROUP + 2,)
        if S.qk_norm:
            norm = ptx.words(model.qk_norm) + ((layer * 2 + (place == 0).to(gl.int32)) * PARTS + part) * 32
            weights = weights + (ptx.load(norm + me.lane),)
    raw = mailbox.receive(cells, wanted, me.tag)

    values = [ptx.unpack(pair) for pair in raw]
    factor = 1.0
    if S.qk_norm:
        squares = 0.0
        weighted = ()
        for part in gl.static_range(PARTS):
            low, high = values[part]
            squares = gl.fma(low, low, gl.fma(high, high, squares))
            weight_low, weight_high = ptx.unpack(weights[part])
            weighted = weighted + ((low * weight_low, high * weight_high),)
        values = weighted
        factor = ptx.rsqrt(gl.fma(warp.sum_float(squares), 1.0 / S.head_dim, S.norm_eps))
    result = ()
    for part in gl.static_range(PARTS):
        low, high = values[part]
        if part * 64 < S.rotary_dim:
            if HALF == 32:
                other_low, other_high = values[1 - part]
            else:
                other_low, other_high = warp.swap(low, HALF), warp.swap(high, HALF)
            pair = part * 32 + me.lane
            sign = gl.where(pair < HALF, -1.0, 1.0)
            low = gl.where(pair < 2 * HALF, gl.fma(other_low, sin_low * sign, low * cos_low), low)
            high = gl.where(pair < 2 * HALF, gl.fma(other_high, sin_high * sign, high * cos_high), high)
        result = result + (gl.where(place == 1, raw[part], ptx.pack(low * factor, high * factor)),)
    return result


@gluon.jit
def query(me: Thread, head: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.queries + head * (2 * G.shape.head_dim + 16)


@gluon.jit
def prepare(me: Thread, model: Model, layer: gl.tensor, token: Token, G: gl.constexpr) -> gl.tuple:
    """Puts the queries in shared memory. Warps 0 and 1 get the new K and V back."""
    PLACES: gl.constexpr = G.shape.heads // G.shape.kv_heads + 2
    heads = ()
    for first in gl.static_range(0, PLACES, MATH_WARPS):
        place = first + me.warp
        pairs = receive(me, model, layer, token, place, G)
        for part in gl.static_range(len(pairs)):
            pair, word = pairs[part], me.lane
            if G.shape.int8_cache:  # keys unpack as values (0, 2) and (1, 3) of every four, so queries are put likewise
                other, odd = warp.swap(pair, 1), me.lane & 1
                pair = gl.where(odd == 0, (pair & 0xFFFF) | (other << 16), ((other >> 16) & 0xFFFF) | (pair & -65536))
                word = (me.lane & ~7) + odd * 4 + ((me.lane & 7) >> 1)
            ptx.store_shared(query(me, place - 2, G) + part * 128 + word * 4, pair, (place >= 2) & (place < PLACES))
        heads = heads + (pairs,)
    return heads[0]

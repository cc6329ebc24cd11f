"""Attention over one span of 64 positions in the ring, for the query heads of one KV head, in either cache format.

A bf16 span fills two slots, as 4 pages of 8 pieces that each hold K and V of 2 positions. The 8 rows of an ldmatrix
come from the 8 pieces of a page, which the padding between pieces spreads over the banks. An int8 span fills one
slot, and its entries are K's codes, V's codes, the two scales and padding.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import heads, ptx, ring, warp
from ling.kernels.decode.geometry import PAGE_TOKENS, PIECE_PITCH, SUMS_PITCH
from ling.kernels.decode.projections import LOG2_E
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread
from ling.kernels.dequantize import int8_pair

ONES = gl.constexpr(0x3F803F80)
VALUE_SCALES = gl.constexpr(32 * SUMS_PITCH.value)  # follow the scores, in the same order


class Softmax(NamedTuple):
    """A running softmax. Lanes 4g to 4g + 3 hold head g; warp w holds two pairs a lane of values 16w to 16w + 15."""

    top: gl.tensor
    total: gl.tensor
    sums: gl.tuple


@gluon.jit
def piece(me: Thread, first_page: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """What this lane copies into a slot: its page, where in the page and in the slot, and how many bytes."""
    if G.shape.int8_cache:
        BYTES: gl.constexpr = PAGE_TOKENS * G.shape.entry_bytes
        return first_page + (me.lane & 3), 0, me.lane * BYTES, gl.where(me.lane < 4, BYTES, 0)
    else:
        PAIR: gl.constexpr = 2 * G.shape.entry_bytes
        page = first_page + ((me.lane >> 3) & 1)
        return page, (me.lane & 7) * PAIR, me.lane * PIECE_PITCH, gl.where(me.lane < 16, PAIR, 0)


@gluon.jit
def take(me: Thread, cursor: Cursor, G: gl.constexpr) -> gl.tuple:
    if G.shape.int8_cache:
        return (ring.take(me, cursor, G),)
    else:
        return ring.take(me, cursor, G), ring.take(me, ring.advance(cursor, G), G)


@gluon.jit
def release(me: Thread, cursor: Cursor, softmax: Softmax, G: gl.constexpr) -> Cursor:
    weighed = softmax.sums[0] + softmax.sums[2]  # one from each of the two chains of MMAs that read the values
    cursor = ring.release(me, cursor, weighed, G)
    return cursor if G.shape.int8_cache else ring.release(me, cursor, weighed, G)


@gluon.jit
def entry(slots: gl.tuple, page: gl.tensor, pair: gl.tensor, odd: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """Where position 2 * pair + odd of one of the span's pages lies."""
    if G.shape.int8_cache:
        return slots[0] + (page * PAGE_TOKENS + pair * 2 + odd) * G.shape.entry_bytes
    else:
        return (
            gl.where(page < 2, slots[0], slots[1]) + ((page & 1) * 8 + pair) * PIECE_PITCH + odd * G.shape.entry_bytes
        )


@gluon.jit
def encode(me: Thread, pairs: gl.tuple, is_value: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """A key or a value as this lane's (offset in an entry, word, whether to store it)s."""
    D: gl.constexpr = G.shape.head_dim
    words = ()
    if G.shape.int8_cache:
        largest = 0
        for part in gl.static_range(len(pairs)):
            largest = gl.maximum(largest, gl.maximum(pairs[part] & 0x7FFF, (pairs[part] >> 16) & 0x7FFF))
        peak = ptx.as_float(warp.max_int(largest) << 16)
        gain = gl.where(peak > 0, gl.div_rn(127.0, peak), 0.0)
        for part in gl.static_range(len(pairs)):
            low, high = ptx.unpack(pairs[part])
            codes = (ptx.round(low * gain) & 0xFF) | ((ptx.round(high * gain) & 0xFF) << 8)
            codes |= warp.swap(codes, 1) << 16
            words = words + ((is_value * D + part * 64 + me.lane * 2, codes, me.lane & 1 == 0),)
        words = words + ((2 * D + is_value * 4, ptx.as_word(gl.div_rn(peak, 127.0)), me.lane == 0),)
    else:
        for part in gl.static_range(len(pairs)):
            words = words + ((is_value * (2 * D) + part * 128 + me.lane * 4, pairs[part], gl.to_tensor(True)),)
    return words


@gluon.jit
def insert(slots: gl.tuple, position: gl.tensor, encoded: gl.tuple, G: gl.constexpr) -> None:
    target = entry(slots, (position >> 4) & 3, (position >> 1) & 7, position & 1, G)
    for i in gl.static_range(len(encoded)):
        ptx.store_shared(target + encoded[i][0], encoded[i][1], encoded[i][2])


@gluon.jit
def _widen(codes: gl.tuple) -> gl.tuple:
    """Each word's even bytes as a pair of bf16, then its odd bytes."""
    pairs = ()
    for i in gl.static_range(len(codes)):
        pairs = pairs + (int8_pair(codes[i], ONES), int8_pair(codes[i] >> 8, ONES))
    return pairs


@gluon.jit
def _scores(me: Thread, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.sums + me.lane * SUMS_PITCH


@gluon.jit
def score(me: Thread, slots: gl.tuple, last: gl.tensor, G: gl.constexpr) -> None:
    """Warp w scores the even or odd positions of page w / 2, up to `last`, in units of log2."""
    D: gl.constexpr = G.shape.head_dim
    page, odd_ones, chunk = me.warp >> 1, me.warp & 1, (me.lane >> 3) * 16
    queries = heads.query(me, gl.minimum(me.lane & 7, G.shape.heads // G.shape.kv_heads - 1), G) + chunk
    row = entry(slots, page, me.lane & 7, odd_ones, G) + chunk
    keys = ()
    for part in gl.static_range(D // (64 if G.shape.int8_cache else 32)):
        keys = keys + ptx.load_matrices(row + part * 64)
    if G.shape.int8_cache:
        keys = _widen(keys)
    even, odd, zero = ptx.zero_sums(), ptx.zero_sums(), gl.to_tensor(0)
    for part in gl.static_range(D // 32):
        q = ptx.load_matrices(queries + part * 64)
        even = ptx.mma(even, (q[0], zero, q[1], zero), keys[4 * part], keys[4 * part + 1])
        odd = ptx.mma(odd, (q[2], zero, q[3], zero), keys[4 * part + 2], keys[4 * part + 3])
    scores, value_scales = (), ()
    for i in gl.static_range(2):
        pair = (me.lane & 3) * 2 + i
        inside = page * PAGE_TOKENS + pair * 2 + odd_ones <= last
        result = (even[i] + odd[i]) * (G.shape.score_scale * LOG2_E)
        if G.shape.int8_cache:
            key_scale, value_scale = ptx.load_shared2(entry(slots, page, pair, odd_ones, G) + 2 * D)
            result *= ptx.as_float(key_scale)
            value_scales = value_scales + (gl.where(inside, value_scale, 0),)
        scores = scores + (gl.where(inside, result, -float("inf")),)
    ptx.store_shared2(_scores(me, G) + me.warp * 8, scores[0], scores[1])
    if G.shape.int8_cache:
        ptx.store_shared2(_scores(me, G) + VALUE_SCALES + me.warp * 8, value_scales[0], value_scales[1])


@gluon.jit
def _sixteen(address: gl.tensor) -> gl.tuple:
    words = ()
    for page in gl.static_range(4):
        words = words + ptx.load_shared4(address + page * 16)
    return [ptx.as_float(word) for word in words]


@gluon.jit
def _values(me: Thread, slots: gl.tuple, last: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """For each page, two B operands of eight of this warp's values each: the first and last, or the even and odd."""
    D: gl.constexpr = G.shape.head_dim
    part, pair, odd = me.warp & (D // 16 - 1), me.lane & 7, (me.lane >> 3) & 1
    values = ()
    if G.shape.int8_cache:
        for page in gl.static_range(0, 4, 2):
            w = _widen(ptx.load_matrices_transposed(entry(slots, page + (me.lane >> 4), pair, odd, G) + D + part * 16))
            values = values + (w[0], w[2], w[1], w[3], w[4], w[6], w[5], w[7])
    else:
        for page in gl.static_range(4):
            row = entry(slots, page, pair, odd, G) + 2 * D + part * 32 + (me.lane >> 4) * 16
            # What lies beyond the context may be NaN, which a weight of 0 would not cancel.
            inside = page * PAGE_TOKENS + pair * 2 + odd <= last
            values = values + ptx.load_matrices_transposed(gl.where(inside, row, me.shared + G.shared.zeros))
    return values


@gluon.jit
def weigh(me: Thread, slots: gl.tuple, last: gl.tensor, so_far: Softmax, G: gl.constexpr) -> Softmax:
    scores, values = _sixteen(_scores(me, G)), _values(me, slots, last, G)
    top = so_far.top
    for i in gl.static_range(0, 16, 4):
        top = gl.maximum(
            top, gl.maximum(gl.maximum(scores[i], scores[i + 1]), gl.maximum(scores[i + 2], scores[i + 3]))
        )
    top = gl.maximum(top, warp.swap(top, 1))
    top = gl.maximum(top, warp.swap(top, 2))
    fade = ptx.exp2(so_far.top - top)
    weights = [ptx.exp2(score - top) for score in scores]
    shares = weights  # of the stored values
    if G.shape.int8_cache:
        scales, scaled = _sixteen(_scores(me, G) + VALUE_SCALES), ()
        for i in gl.static_range(16):
            scaled = scaled + (weights[i] * scales[i],)
        shares = scaled
    total, sums, zero = so_far.total * fade, so_far.sums, gl.to_tensor(0)
    left = (sums[0] * fade, sums[1] * fade, gl.to_tensor(0.0), gl.to_tensor(0.0))
    right = (sums[2] * fade, sums[3] * fade, gl.to_tensor(0.0), gl.to_tensor(0.0))
    for i in gl.static_range(0, 16, 4):
        total += (weights[i] + weights[i + 1]) + (weights[i + 2] + weights[i + 3])
        p = (ptx.pack(shares[i], shares[i + 1]), zero, ptx.pack(shares[i + 2], shares[i + 3]), zero)
        left, right = ptx.mma(left, p, values[i], values[i + 1]), ptx.mma(right, p, values[i + 2], values[i + 3])
    return Softmax(top, total, (left[0], left[1], right[0], right[1]))


@gluon.jit
def result(me: Thread, sums: gl.tuple, share: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """This lane's two (place among the warp's eight pairs, pair)s."""
    x, t = [value * share for value in sums], me.lane & 3
    if G.shape.int8_cache:
        return (2 * t, ptx.pack(x[0], x[2])), (2 * t + 1, ptx.pack(x[1], x[3]))
    else:
        return (t, ptx.pack(x[0], x[1])), (t + 4, ptx.pack(x[2], x[3]))

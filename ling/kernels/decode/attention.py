"""Attention over the paged cache.

An item is one split of one row's context for one KV head, and serves all the query heads that share it. Items are
dealt round the programs, from the last, which has the fewest QKV tiles; `merge` then joins each head's splits.

A span of 64 positions arrives as 4 pages of 8 pieces, each holding K and V of 2 positions. The 8 rows of an ldmatrix
come from the 8 pieces of a page, which the padding between pieces puts in different banks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, ring, rows, warp
from ling.kernels.decode.arguments import Model
from ling.kernels.decode.geometry import MATH_WARPS, MOST_SPLITS, PAGE_TOKENS, PIECE_PITCH, SPAN_TOKENS, SUMS_PITCH
from ling.kernels.decode.projections import LOG2_E
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, even_share, math_barrier, stamp


class Pages(NamedTuple):
    """One layer's cache, and the launch's block tables."""

    cache: gl.tensor
    tables: gl.tensor
    table_width: gl.tensor


class Item(NamedTuple):
    column: gl.tensor
    kv_head: gl.tensor
    split: gl.tensor
    first_span: gl.tensor
    end_span: gl.tensor
    position: gl.tensor  # of the token being decoded
    table: gl.tensor  # pointer to the row's blocks


@gluon.jit
def _item(me: Thread, index: gl.tensor, pages: Pages, G: gl.constexpr) -> Item:
    KV_HEADS: gl.constexpr = G.shape.kv_heads
    column = gl.to_tensor(0)
    if G.rows > 1:
        column = warp.count((me.lane < me.live) & (rows.at(me, me.lane, G).items_end <= index))
    row = rows.at(me, column, G)
    spans, splits = rows.spans_and_splits(row.position, G)
    within = index - (row.items_end - splits * KV_HEADS)
    split = within // KV_HEADS
    first, end = even_share(spans, split, G.splits)
    few = spans < G.splits
    table = pages.tables + row.index * pages.table_width
    return Item(
        column,
        within % KV_HEADS,
        split,
        gl.where(few, split, first),
        gl.where(few, split + 1, end),
        row.position,
        table,
    )


@gluon.jit
def _page(pages: Pages, item: Item, page: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """Where the item's KV head starts in one page of its row, or in the last page if that one lies beyond it."""
    block = ptx.load(item.table + gl.minimum(page, item.position // PAGE_TOKENS))
    return pages.cache + (block * G.shape.kv_heads + item.kv_head).to(gl.int64) * (PAGE_TOKENS * 2 * G.shape.head_dim)


@gluon.jit
def load(me: Thread, cursor: Cursor, pages: Pages, G: gl.constexpr) -> Cursor:
    PIECE_BYTES: gl.constexpr = 8 * G.shape.head_dim
    for index in range(G.programs - 1 - me.program, rows.attention_items(me, G), G.programs):
        item = _item(me, index, pages, G)
        for span in range(item.first_span, item.end_span):
            page = span * 4 + (me.lane >> 3)
            source = _page(pages, item, page, G).to(gl.int64) + (me.lane & 7) * PIECE_BYTES
            for half in range(2):
                wanted = (me.lane >> 4 == half) & (page * PAGE_TOKENS <= item.position)
                cursor = ring.fill(
                    me, cursor, source, (me.lane & 15) * PIECE_PITCH, gl.where(wanted, PIECE_BYTES, 0), G
                )
    return cursor


@gluon.jit
def _receive_head(
    me: Thread, model: Model, layer: gl.tensor, item: Item, place: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """The new K (place 0), V (1) or a query (2 on), normed and rotated: this lane's pair of every 64 values."""
    S: gl.constexpr = G.shape
    GROUP: gl.constexpr = S.heads // S.kv_heads
    PARTS: gl.constexpr = S.head_dim // 64
    HALF: gl.constexpr = S.rotary_dim // 4  # pairs in half of the rotated values
    head = gl.where(place < 2, S.heads + place * S.kv_heads + item.kv_head, item.kv_head * GROUP + place - 2)
    angles = model.rope + item.position * S.rotary_dim + (me.lane & (HALF - 1)) * 2
    cos_low, cos_high = ptx.as_float(ptx.load(angles)), ptx.as_float(ptx.load(angles + 1))
    sin_low, sin_high = ptx.as_float(ptx.load(angles + 2 * HALF)), ptx.as_float(ptx.load(angles + 2 * HALF + 1))
    cells, wanted, weights = (), (), ()
    for part in gl.static_range(PARTS):
        cells = cells + (me.mail + G.mail.qkv + item.column * (S.qkv.tiles * 8) + (head * PARTS + part) * 32 + me.lane,)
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
def _query(me: Thread, head: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.queries + head * (2 * G.shape.head_dim + 16)


@gluon.jit
def _prepare(me: Thread, model: Model, layer: gl.tensor, item: Item, G: gl.constexpr) -> gl.tuple:
    """Puts the queries in shared memory, a warp each. Warps 0 and 1 get the new K and V back."""
    PLACES: gl.constexpr = G.shape.heads // G.shape.kv_heads + 2
    heads = ()
    for first in gl.static_range(0, PLACES, MATH_WARPS):
        place = first + me.warp
        pairs = _receive_head(me, model, layer, item, place, G)
        for part in gl.static_range(len(pairs)):
            target = _query(me, place - 2, G) + part * 128 + me.lane * 4
            ptx.store_shared(target, pairs[part], (place >= 2) & (place < PLACES))
        heads = heads + (pairs,)
    return heads[0]


@gluon.jit
def _piece(slots: gl.tuple, page: gl.tensor, piece: gl.tensor) -> gl.tensor:
    return gl.where(page < 2, slots[0], slots[1]) + ((page & 1) * 8 + piece) * PIECE_PITCH


@gluon.jit
def _append(me: Thread, slots: gl.tuple, item: Item, page: gl.tensor, fresh: gl.tuple, G: gl.constexpr) -> None:
    """Warps 0 and 1 put the new K and V in the loaded span, and in the cache."""
    WORDS: gl.constexpr = G.shape.head_dim // 2
    token = item.position & (PAGE_TOKENS - 1)
    loaded = _piece(slots, (item.position >> 4) & 3, token >> 1) + (((token & 1) * 2 + me.warp) * WORDS + me.lane) * 4
    for part in gl.static_range(len(fresh)):
        ptx.store_shared(loaded + part * 128, fresh[part])
        ptx.store(ptx.words(page) + (token * 2 + me.warp) * WORDS + part * 32 + me.lane, fresh[part])


@gluon.jit
def _score(me: Thread, slots: gl.tuple, last: gl.tensor, G: gl.constexpr) -> None:
    """Warp w scores the even or odd positions of page w / 2, up to `last`, in units of log2."""
    D: gl.constexpr = G.shape.head_dim
    chunk = (me.lane >> 3) * 16
    queries = _query(me, gl.minimum(me.lane & 7, G.shape.heads // G.shape.kv_heads - 1), G) + chunk
    keys = _piece(slots, me.warp >> 1, me.lane & 7) + (me.warp & 1) * (4 * D) + chunk
    even, odd = ptx.zero_sums(), ptx.zero_sums()
    zero = gl.to_tensor(0)
    for part in gl.static_range(D // 32):
        q, k = ptx.load_matrices(queries + part * 64), ptx.load_matrices(keys + part * 64)
        even = ptx.mma(even, (q[0], zero, q[1], zero), k[0], k[1])
        odd = ptx.mma(odd, (q[2], zero, q[3], zero), k[2], k[3])
    token = (me.warp >> 1) * PAGE_TOKENS + (me.warp & 1) + (me.lane & 3) * 4
    SCALE: gl.constexpr = G.shape.score_scale * LOG2_E
    first = gl.where(token <= last, (even[0] + odd[0]) * SCALE, -float("inf"))
    second = gl.where(token + 2 <= last, (even[1] + odd[1]) * SCALE, -float("inf"))
    ptx.store_shared2(me.shared + G.shared.sums + me.lane * SUMS_PITCH + me.warp * 8, first, second)


@gluon.jit
def _weigh(
    me: Thread, slots: gl.tuple, last: gl.tensor, top: gl.tensor, total: gl.tensor, sums: gl.tuple, G: gl.constexpr
) -> gl.tuple:
    """One span of the running softmax. Lanes 4g to 4g + 3 hold head g; warp w sums values 16w to 16w + 15."""
    D: gl.constexpr = G.shape.head_dim
    scores = ()
    for page in gl.static_range(4):
        scores = scores + ptx.load_shared4(me.shared + G.shared.sums + me.lane * SUMS_PITCH + page * 16)
    scores = [ptx.as_float(word) for word in scores]
    values = ()
    within = ((me.lane >> 3) & 1) * (4 * D) + 2 * D + (me.warp & (D // 16 - 1)) * 32 + (me.lane >> 4) * 16
    token = (me.lane & 7) * 2 + ((me.lane >> 3) & 1)
    for page in gl.static_range(4):
        # What lies beyond the context may be NaN, which a weight of 0 would not cancel.
        inside = token + page * PAGE_TOKENS <= last
        row = gl.where(inside, _piece(slots, page, me.lane & 7) + within, me.shared + G.shared.zeros)
        values = values + ptx.load_matrices_transposed(row)

    new_top = top
    for page in gl.static_range(4):
        pairs = (
            gl.maximum(scores[4 * page], scores[4 * page + 1]),
            gl.maximum(scores[4 * page + 2], scores[4 * page + 3]),
        )
        new_top = gl.maximum(new_top, gl.maximum(pairs[0], pairs[1]))
    new_top = gl.maximum(new_top, warp.swap(new_top, 1))
    new_top = gl.maximum(new_top, warp.swap(new_top, 2))
    fade = ptx.exp2(top - new_top)
    weights = [ptx.exp2(score - new_top) for score in scores]
    total *= fade
    left = (sums[0] * fade, sums[1] * fade, gl.to_tensor(0.0), gl.to_tensor(0.0))
    right = (sums[2] * fade, sums[3] * fade, gl.to_tensor(0.0), gl.to_tensor(0.0))
    zero = gl.to_tensor(0)
    for i in gl.static_range(0, 16, 4):
        total += (weights[i] + weights[i + 1]) + (weights[i + 2] + weights[i + 3])
        p = (ptx.pack(weights[i], weights[i + 1]), zero, ptx.pack(weights[i + 2], weights[i + 3]), zero)
        left, right = ptx.mma(left, p, values[i], values[i + 1]), ptx.mma(right, p, values[i + 2], values[i + 3])
    return new_top, total, (left[0], left[1], right[0], right[1])


@gluon.jit
def _send_split(me: Thread, item: Item, top: gl.tensor, total: gl.tensor, sums: gl.tuple, G: gl.constexpr) -> None:
    GROUP: gl.constexpr = G.shape.heads // G.shape.kv_heads
    D: gl.constexpr = G.shape.head_dim
    total = warp.sum_float(total, 1, 4)
    share = ptx.reciprocal(total)
    split = (item.column * G.shape.heads + item.kv_head * GROUP + (me.lane >> 2)) * MOST_SPLITS + item.split
    real = (me.lane >> 2 < GROUP) & (me.warp < D // 16)
    cell = me.mail + G.mail.partials + split * (D // 2) + me.warp * 8 + (me.lane & 3)
    mailbox.send(cell, ptx.pack(sums[0] * share, sums[1] * share), me.tag, real)
    mailbox.send(cell + 4, ptx.pack(sums[2] * share, sums[3] * share), me.tag, real)
    first = real & (me.warp == 0) & (me.lane & 3 == 0)
    mailbox.send(me.mail + G.mail.weights + split, top + ptx.log2(total), me.tag, first)


@gluon.jit
def attend(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    for index in range(G.programs - 1 - me.program, rows.attention_items(me, G), G.programs):
        item = _item(me, index, pages, G)
        last_page = _page(pages, item, item.position, G)
        fresh = _prepare(me, model, layer, item, G)
        stamp(me, 2, G)
        top, total, sums = -float("inf"), 0.0, ptx.zero_sums()
        for span in range(item.first_span, item.end_span):
            if span > item.first_span:
                cursor = ring.release(me, ring.release(me, cursor, G), G)
            slots = ring.take(me, cursor, G), ring.take(me, ring.advance(cursor, G), G)
            last = item.position - span * SPAN_TOKENS
            if (last < SPAN_TOKENS) & (me.warp < 2):
                _append(me, slots, item, last_page, fresh, G)
            math_barrier()
            _score(me, slots, last, G)
            math_barrier()
            top, total, sums = _weigh(me, slots, last, top, total, sums, G)
        _send_split(me, item, top, total, sums, G)
        if me.warp < 2:
            ring.order_slot_writes(G)
        cursor = ring.release(me, ring.release(me, cursor, G), G)
    return cursor


@gluon.jit
def merge(me: Thread, G: gl.constexpr) -> None:
    """A warp joins 16 values of one head: lane 8s + p takes pair p of splits s, s + 4, ..."""
    PARTS: gl.constexpr = G.shape.head_dim // 16
    units = me.live * (G.shape.heads * PARTS)
    for unit in range((MATH_WARPS - 1 - me.warp) * G.programs + me.program, units, MATH_WARPS * G.programs):
        head = unit // PARTS  # counted through the rows
        _, splits = rows.spans_and_splits(rows.at(me, head // G.shape.heads, G).position, G)
        first_split = head * MOST_SPLITS + (me.lane >> 3)
        pairs = me.mail + G.mail.partials + (first_split * PARTS + unit % PARTS) * 8 + (me.lane & 7)
        cells, wanted = (me.mail + G.mail.weights + head * MOST_SPLITS + me.lane,), (me.lane < splits,)
        for first in gl.static_range(0, G.splits, 4):
            cells = cells + (pairs + first * PARTS * 8,)
            wanted = wanted + (first + (me.lane >> 3) < splits,)
        words = mailbox.receive(cells, wanted, me.tag)
        weight = gl.where(me.lane < splits, ptx.as_float(words[0]), -float("inf"))
        weight = ptx.exp2(weight - warp.max_float(weight))
        low, high, total = 0.0, 0.0, 0.0
        for i in gl.static_range(1, len(words)):
            share = warp.from_lane(weight, (i - 1) * 4 + (me.lane >> 3))
            part_low, part_high = ptx.unpack(words[i])
            low, high, total = gl.fma(part_low, share, low), gl.fma(part_high, share, high), total + share
        share = ptx.reciprocal(warp.sum_float(total, 8))
        merged = ptx.pack(warp.sum_float(low, 8) * share, warp.sum_float(high, 8) * share)
        mailbox.send(me.mail + G.mail.attended + unit * 8 + me.lane, merged, me.tag, me.lane < 8)

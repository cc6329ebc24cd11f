"""Attention over the paged cache.

A row's context is cut into splits, and a split's attention serves all the query heads that share a KV head. Programs
take even shares of all the spans, by row and then by KV head, and do the splits that start in their share. `merge`
then joins each head's splits.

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


class Run(NamedTuple):
    """Neighbouring splits of one row and KV head."""

    column: gl.tensor
    kv_head: gl.tensor
    first_split: gl.tensor
    end_split: gl.tensor
    position: gl.tensor  # of the token being decoded
    table: gl.tensor  # pointer to the row's blocks


@gluon.jit
def _share(me: Thread, G: gl.constexpr) -> gl.tuple:
    """When there are fewer spans than programs, they go to the last programs, which have the fewest QKV tiles."""
    spans, index = rows.all_spans(me, G), G.programs - 1 - me.program
    first, end = even_share(spans, index, G.programs)
    few = spans < G.programs
    return gl.where(few, index, first), gl.where(few, gl.minimum(index + 1, spans), end)


@gluon.jit
def _run(me: Thread, start: gl.tensor, end: gl.tensor, pages: Pages, G: gl.constexpr) -> gl.tuple:
    """The first run in a share of the spans, which may be empty, and where the rest of the share starts."""
    column = gl.to_tensor(0)
    if G.rows > 1:
        column = warp.count((me.lane < me.live) & (rows.at(me, me.lane, G).spans_end <= start))
    row = rows.at(me, column, G)
    spans, splits = rows.spans_and_splits(row.position, G)
    within = start - (row.spans_end - spans * G.shape.kv_heads)
    kv_head = _quotient(within, spans)
    first = within - kv_head * spans
    stop = gl.minimum(spans, first + end - start)
    first_split, end_split = _quotient(first * splits + spans - 1, spans), _quotient(stop * splits + spans - 1, spans)
    table = pages.tables + row.index * pages.table_width
    return Run(column, kv_head, first_split, end_split, row.position, table), start + stop - first


@gluon.jit
def _quotient(dividend: gl.tensor, divisor: gl.tensor) -> gl.tensor:
    """Exact for dividends below 2^20, in a fifth of the instructions of an integer division."""
    return ((dividend.to(gl.float32) + 0.5) * ptx.reciprocal(divisor.to(gl.float32))).to(gl.int32)


@gluon.jit
def _first_span(run: Run, split: gl.tensor, G: gl.constexpr) -> gl.tensor:
    spans, _ = rows.spans_and_splits(run.position, G)
    return gl.where(spans < G.splits, split, split * spans // G.splits)


@gluon.jit
def _block(run: Run, page: gl.tensor) -> gl.tensor:
    """Pages beyond the context count as the last one."""
    return ptx.load(run.table + gl.minimum(page, run.position // PAGE_TOKENS))


@gluon.jit
def _page(pages: Pages, run: Run, block: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return pages.cache + (block * G.shape.kv_heads + run.kv_head).to(gl.int64) * (PAGE_TOKENS * 2 * G.shape.head_dim)


@gluon.jit
def load(me: Thread, cursor: Cursor, pages: Pages, G: gl.constexpr) -> Cursor:
    PIECE_BYTES: gl.constexpr = 8 * G.shape.head_dim
    start, end = _share(me, G)
    while start < end:
        run, start = _run(me, start, end, pages, G)
        end_page = _first_span(run, run.end_split, G) * 4
        for first in range(_first_span(run, run.first_split, G) * 4, end_page, 32):
            blocks = _block(run, first + me.lane)
            for pair in range(first, gl.minimum(first + 32, end_page), 2):
                page = pair + ((me.lane >> 3) & 1)
                source = _page(pages, run, warp.from_lane(blocks, page - first), G).to(gl.int64)
                size = gl.where((me.lane < 16) & (page * PAGE_TOKENS <= run.position), PIECE_BYTES, 0)
                cursor = ring.fill(me, cursor, source + (me.lane & 7) * PIECE_BYTES, me.lane * PIECE_PITCH, size, G)
    return cursor


@gluon.jit
def _receive_head(me: Thread, model: Model, layer: gl.tensor, run: Run, place: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The new K (place 0), V (1) or a query (2 on), normed and rotated: this lane's pair of every 64 values."""
    S: gl.constexpr = G.shape
    GROUP: gl.constexpr = S.heads // S.kv_heads
    PARTS: gl.constexpr = S.head_dim // 64
    HALF: gl.constexpr = S.rotary_dim // 4  # pairs in half of the rotated values
    head = gl.where(place < 2, S.heads + place * S.kv_heads + run.kv_head, run.kv_head * GROUP + place - 2)
    angles = model.rope + run.position * S.rotary_dim + (me.lane & (HALF - 1)) * 2
    cos_low, cos_high = ptx.as_float(ptx.load(angles)), ptx.as_float(ptx.load(angles + 1))
    sin_low, sin_high = ptx.as_float(ptx.load(angles + 2 * HALF)), ptx.as_float(ptx.load(angles + 2 * HALF + 1))
    cells, wanted, weights = (), (), ()
    for part in gl.static_range(PARTS):
        cells = cells + (me.mail + G.mail.qkv + run.column * (S.qkv.tiles * 8) + (head * PARTS + part) * 32 + me.lane,)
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
def _prepare(me: Thread, model: Model, layer: gl.tensor, run: Run, G: gl.constexpr) -> gl.tuple:
    """Puts the queries in shared memory, a warp each. Warps 0 and 1 get the new K and V back."""
    PLACES: gl.constexpr = G.shape.heads // G.shape.kv_heads + 2
    heads = ()
    for first in gl.static_range(0, PLACES, MATH_WARPS):
        place = first + me.warp
        pairs = _receive_head(me, model, layer, run, place, G)
        for part in gl.static_range(len(pairs)):
            target = _query(me, place - 2, G) + part * 128 + me.lane * 4
            ptx.store_shared(target, pairs[part], (place >= 2) & (place < PLACES))
        heads = heads + (pairs,)
    return heads[0]


@gluon.jit
def _piece(slots: gl.tuple, page: gl.tensor, piece: gl.tensor) -> gl.tensor:
    return gl.where(page < 2, slots[0], slots[1]) + ((page & 1) * 8 + piece) * PIECE_PITCH


@gluon.jit
def _append(me: Thread, slots: gl.tuple, run: Run, page: gl.tensor, fresh: gl.tuple, G: gl.constexpr) -> None:
    """Warps 0 and 1 put the new K and V in the loaded span, and in the cache."""
    WORDS: gl.constexpr = G.shape.head_dim // 2
    token = run.position & (PAGE_TOKENS - 1)
    loaded = _piece(slots, (run.position >> 4) & 3, token >> 1) + (((token & 1) * 2 + me.warp) * WORDS + me.lane) * 4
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
def _send_split(
    me: Thread, run: Run, split: gl.tensor, top: gl.tensor, total: gl.tensor, sums: gl.tuple, G: gl.constexpr
) -> None:
    GROUP: gl.constexpr = G.shape.heads // G.shape.kv_heads
    D: gl.constexpr = G.shape.head_dim
    total = warp.sum_float(total, 1, 4)
    share = ptx.reciprocal(total)
    place = (run.column * G.shape.heads + run.kv_head * GROUP + (me.lane >> 2)) * MOST_SPLITS + split
    real = (me.lane >> 2 < GROUP) & (me.warp < D // 16)
    cell = me.mail + G.mail.partials + place * (D // 2) + me.warp * 8 + (me.lane & 3)
    mailbox.send(cell, ptx.pack(sums[0] * share, sums[1] * share), me.tag, real)
    mailbox.send(cell + 4, ptx.pack(sums[2] * share, sums[3] * share), me.tag, real)
    first = real & (me.warp == 0) & (me.lane & 3 == 0)
    mailbox.send(me.mail + G.mail.weights + place, top + ptx.log2(total), me.tag, first)


@gluon.jit
def _attend_split(
    me: Thread, cursor: Cursor, run: Run, split: gl.tensor, last_page: gl.tensor, fresh: gl.tuple, G: gl.constexpr
) -> Cursor:
    top, total, sums = -float("inf"), 0.0, ptx.zero_sums()
    first = _first_span(run, split, G)
    for span in range(first, _first_span(run, split + 1, G)):
        if span > first:
            cursor = ring.release(me, ring.release(me, cursor, G), G)
        slots = ring.take(me, cursor, G), ring.take(me, ring.advance(cursor, G), G)
        last = run.position - span * SPAN_TOKENS
        if (last < SPAN_TOKENS) & (me.warp < 2):
            _append(me, slots, run, last_page, fresh, G)
        math_barrier()
        _score(me, slots, last, G)
        math_barrier()
        top, total, sums = _weigh(me, slots, last, top, total, sums, G)
    _send_split(me, run, split, top, total, sums, G)
    if (me.warp < 2) & (split + 1 == run.end_split):
        ring.order_slot_writes(G)
    return ring.release(me, ring.release(me, cursor, G), G)


@gluon.jit
def attend(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    start, end = _share(me, G)
    while start < end:
        run, start = _run(me, start, end, pages, G)
        if run.first_split < run.end_split:
            last_block = _block(run, run.position)
            fresh = _prepare(me, model, layer, run, G)
            stamp(me, 2, G)
            for split in range(run.first_split, run.end_split):
                cursor = _attend_split(me, cursor, run, split, _page(pages, run, last_block, G), fresh, G)
    math_barrier()  # the scores lie where the next tile's sums go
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

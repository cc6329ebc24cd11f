"""Attention over the paged cache.

A row's context is cut into splits, and a split's attention serves all the query heads that share a KV head. Programs
take even shares of all the spans, by row and then by KV head, and do the splits that start in their share. `merge`
then joins each head's splits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import heads, mailbox, ptx, ring, rows, spans, warp
from ling.kernels.decode.arguments import Model, row_int
from ling.kernels.decode.geometry import MATH_WARPS, MOST_SPLITS, PAGE_TOKENS, SPAN_TOKENS
from ling.kernels.decode.heads import Token
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.spans import Softmax
from ling.kernels.decode.thread import Thread, even_share, math_barrier, stamp


class Pages(NamedTuple):
    """One layer's cache, and the launch's block tables."""

    cache: gl.tensor
    tables: gl.tensor
    table_width: gl.tensor
    launch: gl.tensor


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
    count, index = rows.all_spans(me, G), G.programs - 1 - me.program
    first, end = even_share(count, index, G.programs)
    few = count < G.programs
    return gl.where(few, index, first), gl.where(few, gl.minimum(index + 1, count), end)


@gluon.jit
def _run(me: Thread, start: gl.tensor, end: gl.tensor, pages: Pages, G: gl.constexpr) -> gl.tuple:
    """The first run in a share of the spans, which may be empty, and where the rest of the share starts."""
    column = gl.to_tensor(0)
    if G.rows > 1:
        column = warp.count((me.lane < me.live) & (rows.at(me, me.lane, G).spans_end <= start))
    row = rows.at(me, column, G)
    count, splits = rows.spans_and_splits(row.position, G)
    within = start - (row.spans_end - count * G.shape.kv_heads)
    kv_head = _quotient(within, count)
    first = within - kv_head * count
    stop = gl.minimum(count, first + end - start)
    first_split, end_split = _quotient(first * splits + count - 1, count), _quotient(stop * splits + count - 1, count)
    table = pages.tables + row.index * pages.table_width
    return Run(column, kv_head, first_split, end_split, row.position, table), start + stop - first


@gluon.jit
def _quotient(dividend: gl.tensor, divisor: gl.tensor) -> gl.tensor:
    """Exact for dividends below 2^20, in a fifth of the instructions of an integer division."""
    return ((dividend.to(gl.float32) + 0.5) * ptx.reciprocal(divisor.to(gl.float32))).to(gl.int32)


@gluon.jit
def _first_span(run: Run, split: gl.tensor, G: gl.constexpr) -> gl.tensor:
    count, _ = rows.spans_and_splits(run.position, G)
    return gl.where(count < G.splits, split, split * count // G.splits)


@gluon.jit
def _block(run: Run, page: gl.tensor) -> gl.tensor:
    """Pages beyond the context count as the last one."""
    return ptx.load(run.table + gl.minimum(page, run.position // PAGE_TOKENS))


@gluon.jit
def _page(pages: Pages, run: Run, block: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """The byte address of the run's KV head in a block."""
    page = (block * G.shape.kv_heads + run.kv_head).to(gl.int64)
    return pages.cache.to(gl.int64) + page * (PAGE_TOKENS * G.shape.entry_bytes)


@gluon.jit
def load(me: Thread, cursor: Cursor, pages: Pages, G: gl.constexpr) -> Cursor:
    start, end = _share(me, G)
    while start < end:
        run, start = _run(me, start, end, pages, G)
        end_page = _first_span(run, run.end_split, G) * 4
        for first in range(_first_span(run, run.first_split, G) * 4, end_page, 32):
            blocks = _block(run, first + me.lane)
            for slot_page in range(first, gl.minimum(first + 32, end_page), 4 if G.shape.int8_cache else 2):
                page, within, offset, size = spans.piece(me, slot_page, G)
                source = _page(pages, run, warp.from_lane(blocks, page - first), G) + within
                cursor = ring.fill(me, cursor, source, offset, gl.where(page * PAGE_TOKENS <= run.position, size, 0), G)
    return cursor


@gluon.jit
def _append(me: Thread, slots: gl.tuple, run: Run, page: gl.tensor, fresh: gl.tuple, G: gl.constexpr) -> None:
    """Warps 0 and 1 put the new K and V in the loaded span, and in the cache."""
    encoded = spans.encode(me, fresh, me.warp, G)
    spans.insert(slots, run.position, encoded, G)
    for i in gl.static_range(len(encoded)):
        offset, word, stored = encoded[i]
        ptx.store(page + ((run.position & (PAGE_TOKENS - 1)) * G.shape.entry_bytes + offset), word, stored)


@gluon.jit
def _insert_drafts(
    me: Thread,
    model: Model,
    pages: Pages,
    layer: gl.tensor,
    slots: gl.tuple,
    run: Run,
    span: gl.tensor,
    G: gl.constexpr,
) -> None:
    """A draft follows positions that this same step computes, in the columns before its own."""
    before = row_int(pages.launch, rows.at(me, run.column, G).index, "drafts_deep")
    for work in range(me.warp, 2 * before, MATH_WARPS):
        back, is_value = (work >> 1) + 1, work & 1
        token = Token(run.column - back, run.kv_head, run.position - back)
        if token.position // SPAN_TOKENS == span:
            pairs = heads.receive(me, model, layer, token, is_value, G)
            spans.insert(slots, token.position, spans.encode(me, pairs, is_value, G), G)


@gluon.jit
def _send_split(me: Thread, run: Run, split: gl.tensor, softmax: Softmax, G: gl.constexpr) -> None:
    GROUP: gl.constexpr = G.shape.heads // G.shape.kv_heads
    D: gl.constexpr = G.shape.head_dim
    total = warp.sum_float(softmax.total, 1, 4)
    place = (run.column * G.shape.heads + run.kv_head * GROUP + (me.lane >> 2)) * MOST_SPLITS + split
    real = (me.lane >> 2 < GROUP) & (me.warp < D // 16)
    cells = me.mail + G.mail.partials + place * (D // 2) + me.warp * 8
    pairs = spans.result(me, softmax.sums, ptx.reciprocal(total), G)
    for i in gl.static_range(2):
        mailbox.send(cells + pairs[i][0], pairs[i][1], me.tag, real)
    first = real & (me.warp == 0) & (me.lane & 3 == 0)
    mailbox.send(me.mail + G.mail.weights + place, softmax.top + ptx.log2(total), me.tag, first)


@gluon.jit
def _attend_run(
    me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, run: Run, G: gl.constexpr
) -> Cursor:
    last_block = _block(run, run.position)
    fresh = heads.prepare(me, model, layer, Token(run.column, run.kv_head, run.position), G)
    stamp(me, 2, G)
    for split in range(run.first_split, run.end_split):
        softmax = Softmax(gl.to_tensor(-float("inf")), gl.to_tensor(0.0), ptx.zero_sums())
        first = _first_span(run, split, G)
        for span in range(first, _first_span(run, split + 1, G)):
            if span > first:
                cursor = spans.release(me, cursor, softmax, G)
            slots = spans.take(me, cursor, G)
            last = run.position - span * SPAN_TOKENS
            if (last < SPAN_TOKENS) & (me.warp < 2):
                _append(me, slots, run, _page(pages, run, last_block, G), fresh, G)
            if G.verifies and last < SPAN_TOKENS + G.rows:
                _insert_drafts(me, model, pages, layer, slots, run, span, G)
                ring.order_slot_writes(G)
            math_barrier()
            spans.score(me, slots, last, G)
            math_barrier()
            softmax = spans.weigh(me, slots, last, softmax, G)
        _send_split(me, run, split, softmax, G)
        if (me.warp < 2) & (split + 1 == run.end_split):
            ring.order_slot_writes(G)
        cursor = spans.release(me, cursor, softmax, G)
    return cursor


@gluon.jit
def attend(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    start, end = _share(me, G)
    while start < end:
        run, start = _run(me, start, end, pages, G)
        if run.first_split < run.end_split:
            cursor = _attend_run(me, cursor, model, pages, layer, run, G)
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

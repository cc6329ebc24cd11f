"""The table of rows that are still decoding. Every program keeps the same copy in its shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, warp
from ling.kernels.decode.arguments import Sampler, header, row_int
from ling.kernels.decode.geometry import SPAN_TOKENS
from ling.kernels.decode.thread import Thread

FINISHED = gl.constexpr(-1)  # in place of a token


class Row(NamedTuple):
    index: gl.tensor  # in the launch
    token: gl.tensor
    position: gl.tensor  # of that token
    spans_end: gl.tensor  # of this row and those before it, counted for every KV head


@gluon.jit
def _entry(me: Thread, column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.table + 16 + column * 16


@gluon.jit
def live(me: Thread, G: gl.constexpr) -> gl.tensor:
    return ptx.load_shared(me.shared + G.shared.table)


@gluon.jit
def all_spans(me: Thread, G: gl.constexpr) -> gl.tensor:
    return ptx.load_shared(me.shared + G.shared.table + 4)


@gluon.jit
def at(me: Thread, column: gl.tensor, G: gl.constexpr) -> Row:
    index, token, position, spans_end = ptx.load_shared4(_entry(me, column & (G.rows - 1), G))
    return Row(index, token, position, spans_end)


@gluon.jit
def spans_and_splits(position: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """They depend on the row alone, so its attention has the same bits beside any neighbours."""
    spans = position // SPAN_TOKENS + 1
    return spans, gl.minimum(spans, G.splits)


@gluon.jit
def _write(
    me: Thread, index: gl.tensor, token: gl.tensor, position: gl.tensor, alive: gl.tensor, G: gl.constexpr
) -> None:
    """Each lane offers one row; the live ones close ranks."""
    survivors = warp.ballot(alive)
    spans, _ = spans_and_splits(position, G)
    spans_end = warp.running_sum(gl.where(alive, spans * G.shape.kv_heads, 0), me.lane)
    entry = _entry(me, warp.bits_below(survivors, me.lane), G)
    ptx.store_shared2(entry, index, token, alive)
    ptx.store_shared2(entry + 8, position, spans_end, alive)
    ptx.store_shared2(me.shared + G.shared.table, ptx.count_bits(survivors), spans_end, me.lane == 31)


@gluon.jit
def begin(me: Thread, launch: gl.tensor, step: gl.tensor, sampler: Sampler, G: gl.constexpr) -> None:
    """By one warp, before a barrier."""
    exists = me.lane < header(launch, "rows")
    index = gl.where(exists, me.lane, 0)
    slot, token = row_int(launch, index, "slot"), row_int(launch, index, "token")
    token = gl.where(token < 0, ptx.load(sampler.last_token + slot), token)
    alive = exists & (row_int(launch, index, "budget") > step) & (ptx.load(sampler.stopped + slot) == 0)
    _write(me, index, token, row_int(launch, index, "position") + step, alive, G)


@gluon.jit
def feed(me: Thread, column: gl.tensor, token: gl.tensor, G: gl.constexpr) -> None:
    ptx.store_shared(_entry(me, column, G) + 4, token, me.lane == 0)


@gluon.jit
def advance(me: Thread, G: gl.constexpr) -> None:
    """By one warp, between barriers, once every row has been fed."""
    row = at(me, me.lane, G)
    warp.synchronize()
    alive = (me.lane < me.live) & (row.token != FINISHED) & (not G.verifies)  # drafts are verified in a single step
    _write(me, row.index, row.token, row.position + 1, alive, G)

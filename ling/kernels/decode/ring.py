"""The ring of shared-memory slots through which the loader warps stream weights and cache to the math warps.

Both sides walk the same schedule. The loaders run ahead, across phases and layers, so most weights are waiting when
their input arrives. Every math warp takes and releases every slot.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, warp
from ling.kernels.decode.geometry import MATH_WARPS, SLOT_BYTES
from ling.kernels.decode.thread import Thread

MOST_TRIES = gl.constexpr(1 << 28)
FULL = gl.constexpr(0)
EMPTY = gl.constexpr(8)


class Cursor(NamedTuple):
    slot: gl.tensor
    lap: gl.tensor  # 0 or 1
    side: gl.tensor  # which of the two buffers of partial sums comes next


@gluon.jit
def start() -> Cursor:
    zero = gl.to_tensor(0)
    return Cursor(zero, zero, zero)


@gluon.jit
def advance(cursor: Cursor, G: gl.constexpr) -> Cursor:
    wraps = cursor.slot == G.slots - 1
    return Cursor(gl.where(wraps, 0, cursor.slot + 1), cursor.lap ^ wraps.to(gl.int32), cursor.side)


@gluon.jit
def address(me: Thread, cursor: Cursor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.ring + cursor.slot * SLOT_BYTES


@gluon.jit
def _barrier(me: Thread, slot: gl.tensor, KIND: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.barriers + slot * 16 + KIND


@gluon.jit
def initialize(me: Thread, G: gl.constexpr) -> None:
    """By one warp, before a barrier."""
    INIT: gl.constexpr = "@$3 mbarrier.init.shared.b64 [$1], $2;"
    mine = me.lane < G.slots
    ptx.ordered(INIT, "=r,r,r,b", (_barrier(me, me.lane, FULL, G), G.loaders * (1 if G.bulk_copy else 32), mine))
    ptx.ordered(INIT, "=r,r,r,b", (_barrier(me, me.lane, EMPTY, G), MATH_WARPS, mine))
    order_before_copies(G)


@gluon.jit
def order_before_copies(G: gl.constexpr) -> None:
    """Orders ordinary accesses before those of the copy engine."""
    if G.bulk_copy:
        ptx.ordered("fence.proxy.async;", "=r", ())


@gluon.jit
def order_slot_writes(G: gl.constexpr) -> None:
    """For a math warp that wrote into a slot, before it releases it."""
    if G.bulk_copy:
        ptx.ordered("fence.proxy.async.shared::cta;", "=r", ())


@gluon.constexpr_function
def _wait_text(bulk_copy: bool) -> str:
    test = "try_wait" if bulk_copy else "test_wait"
    return f"""{{ .reg .pred p; .reg .u32 n; mov.u32 n, 0;
        AGAIN: mbarrier.{test}.parity.shared.b64 p, [$1], $2; @p bra DONE;
        add.u32 n, n, 1; setp.lt.u32 p, n, $3; @p bra AGAIN; trap;
        DONE: }}"""


@gluon.jit
def _wait(barrier: gl.tensor, lap: gl.tensor, G: gl.constexpr) -> None:
    ptx.ordered(_wait_text(G.bulk_copy), "=r,r,r,n", (barrier, lap, MOST_TRIES))


@gluon.jit
def take(me: Thread, cursor: Cursor, G: gl.constexpr) -> gl.tensor:
    """Waits until the slot is full, and gives its address."""
    _wait(_barrier(me, cursor.slot, FULL, G), cursor.lap, G)
    return address(me, cursor, G)


@gluon.jit
def release(me: Thread, cursor: Cursor, result: gl.tensor, G: gl.constexpr) -> Cursor:
    """`result` is a float that all of the warp's reads of the slot feed into.

    An arrival can overtake reads that are still queued, and so can the copy engine's next write. So the barrier's
    address is made to depend on `result`. A fence here would also wait for the mailbox reads that are in flight.
    """
    after_reads = ptx.as_word(result) & me.lane if G.bulk_copy else 0  # 0 in the lane that arrives
    warp.synchronize()
    ptx.ordered(
        "{ .reg .b64 state; @$2 mbarrier.arrive.shared.b64 state, [$1]; }",
        "=r,r,b",
        (_barrier(me, cursor.slot, EMPTY, G) + after_reads, me.lane == 0),
    )
    return advance(cursor, G)


@gluon.jit
def fill(me: Thread, cursor: Cursor, source: gl.tensor, offset: gl.tensor, size: gl.tensor, G: gl.constexpr) -> Cursor:
    """Starts loading the next slot. Each lane names one piece: `size` bytes (or none) from `source` to `offset`."""
    size = gl.where((me.lane - me.warp) & (G.loaders - 1) == 0, size, 0)  # a warp issues one piece at a time
    total = warp.sum_int(size)
    _wait(_barrier(me, cursor.slot, EMPTY, G), cursor.lap ^ 1, G)
    if G.slots_in_flight < G.slots:
        earlier = cursor.slot - G.slots_in_flight
        wraps = earlier < 0
        _wait(_barrier(me, gl.where(wraps, earlier + G.slots, earlier), FULL, G), cursor.lap ^ wraps.to(gl.int32), G)
    full = _barrier(me, cursor.slot, FULL, G)
    target = address(me, cursor, G) + offset
    if G.bulk_copy:
        _copy_in_bulk(me, target, source, size, total, full)
    else:
        _copy_by_lanes(me, target, source, size, full)
    return advance(cursor, G)


@gluon.jit
def _copy_in_bulk(
    me: Thread, target: gl.tensor, source: gl.tensor, size: gl.tensor, total: gl.tensor, full: gl.tensor
) -> None:
    ptx.ordered(
        "{ .reg .b64 state; @$3 mbarrier.arrive.expect_tx.shared.b64 state, [$1], $2; }",
        "=r,r,r,b",
        (full, total, me.lane == 0),
    )
    # Evict-first keeps the stream from pushing mailboxes and norm weights out of L2.
    ptx.ordered(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        " @$5 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [$1], [$2], $3, [$4], policy; }",
        "=r,r,l,r,r,b",
        (target, source, size, full, size > 0),
    )
    warp.synchronize()


@gluon.jit
def _copy_by_lanes(me: Thread, target: gl.tensor, source: gl.tensor, size: gl.tensor, full: gl.tensor) -> None:
    pieces = warp.ballot(size > 0)
    while pieces != 0:
        owner = ptx.count_bits((pieces & -pieces) - 1)
        pieces &= pieces - 1
        low, high = warp.from_lane(source.to(gl.uint32), owner), warp.from_lane((source >> 32).to(gl.int32), owner)
        piece_source = (high.to(gl.int64) << 32) | low.to(gl.int64)
        piece_target, piece_size = warp.from_lane(target, owner), warp.from_lane(size, owner)
        for done in range(0, piece_size, 512):
            byte = done + me.lane * 16
            ptx.ordered(
                "@$3 cp.async.cg.shared.global [$1], [$2], 16;",
                "=r,r,l,b",
                (piece_target + byte, piece_source + byte, byte < piece_size),
            )
    ptx.ordered("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", "=r,r", (full,))

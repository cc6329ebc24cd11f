"""The shared expert's down projection, done while the routed experts' weights are on their way.

The lines hold the routed experts' input then, so its own goes from the mailbox straight into registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, residual, ring, tiles
from ling.kernels.decode.geometry import MATH_WARPS
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread


@gluon.jit
def _cells(me: Thread, G: gl.constexpr) -> gl.tuple:
    """This lane's eight cells, for each of the warp's blocks and each group of rows."""
    T: gl.constexpr = G.shape.shared_down
    owner = residual.first_tile(me, G) < T.tiles
    cells, wanted = (), ()
    for j in gl.static_range(T.lines):
        for group in gl.static_range((G.rows + 7) // 8):
            block, column = j * MATH_WARPS + me.warp, group * 8 + (me.lane >> 2)
            pairs = me.mail + G.mail.dense + (block * 8 * G.rows + column) * 4 + (me.lane & 3)
            for i in gl.static_range(8):
                cells, wanted = (
                    cells + (pairs + i * G.rows * 4,),
                    wanted + (owner & (block < T.blocks) & (column < me.live),),
                )
    return cells, wanted


@gluon.jit
def down(me: Thread, cursor: Cursor, G: gl.constexpr) -> Cursor:
    T: gl.constexpr = G.shape.shared_down
    SLOT_LINES: gl.constexpr = T.slot_blocks // MATH_WARPS
    cells, wanted = _cells(me, G)
    words = mailbox.receive(cells, wanted, me.tag)
    for tile in range(residual.first_tile(me, G), T.tiles, G.programs):
        sums = tiles.zero_sums(G)
        for first in gl.static_range(0, T.lines, SLOT_LINES):
            slot = ring.take(me, cursor, G)
            for j in gl.static_range(first, min(first + SLOT_LINES, T.lines)):
                inputs = ()
                for group in gl.static_range(j * len(sums), (j + 1) * len(sums)):
                    inputs = inputs + (words[group * 8 : group * 8 + 8],)
                if T.blocks % MATH_WARPS == 0 or j * MATH_WARPS + me.warp < T.blocks:
                    sums = tiles.multiply_block(me, sums, slot, (j - first) * MATH_WARPS + me.warp, inputs, T)
            cursor = tiles.release(me, cursor, sums, G)
        cursor = residual.hold(me, cursor, sums, tile, T, G)
    return cursor

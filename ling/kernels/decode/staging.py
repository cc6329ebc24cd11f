"""Brings a phase's input from its mailbox into shared memory, as the B operand of the MMAs.

A warp stages just the blocks that it multiplies, in lines of its own, so no barrier is needed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, warp
from ling.kernels.decode.geometry import LINE_PITCH, MATH_WARPS
from ling.kernels.decode.thread import Thread

CELLS_AT_ONCE = gl.constexpr(16)  # that one lane polls


@gluon.jit
def line(me: Thread, index: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.lines + (me.warp * G.warp_lines + index) * LINE_PITCH


@gluon.jit
def row_cells(
    me: Thread,
    cells: gl.tensor,
    rows: gl.tensor,
    blocks: gl.tensor,
    ROW_BLOCKS: gl.constexpr,
    ROWS: gl.constexpr,
    LINES: gl.constexpr,
) -> gl.tuple:
    """This lane's cell in each of the warp's LINES lines in each of ROWS rows, and whether it exists."""
    mine = cells + me.warp * 32 + me.lane
    addresses, wanted = (), ()
    for row in gl.static_range(ROWS):
        for j in gl.static_range(LINES):
            addresses = addresses + (mine + (row * ROW_BLOCKS + j * MATH_WARPS) * 32,)
            wanted = wanted + ((row < rows) & (j * MATH_WARPS + me.warp < blocks),)
    return addresses, wanted


@gluon.constexpr_function
def _rows_at_once(rows: int, lines: int, k: int) -> int:
    return min(rows, max(1, 1 << ((CELLS_AT_ONCE.value << k) // lines).bit_length() >> 1))


@gluon.jit
def stage(
    me: Thread, cells: gl.tensor, blocks: gl.tensor, ROW_BLOCKS: gl.constexpr, LINES: gl.constexpr, G: gl.constexpr
) -> None:
    """The first `blocks` blocks at `cells` of every live row. Line j of a row is at j * G.rows + row."""
    ROWS: gl.constexpr = _rows_at_once(G.rows, LINES, G.knobs & 1)
    for first in range(0, me.live, ROWS):
        mine, wanted = row_cells(me, cells + first * (ROW_BLOCKS * 32), me.live - first, blocks, ROW_BLOCKS, ROWS, LINES)
        pairs = mailbox.receive(mine, wanted, me.tag)
        for i in gl.static_range(ROWS * LINES):
            ptx.store_shared(line(me, first + (i % LINES * G.rows + i // LINES), G) + me.lane * 4, pairs[i])
    warp.synchronize()


@gluon.jit
def stage_normed(me: Thread, cells: gl.tensor, norm: gl.tensor, G: gl.constexpr) -> None:
    """Hidden states times the norm's weights. The division by their RMS is left to `norm_factor`, after the MMAs."""
    BLOCKS: gl.constexpr = G.shape.qkv.blocks
    LINES: gl.constexpr = G.shape.qkv.lines
    ROWS: gl.constexpr = _rows_at_once(G.rows, LINES, G.knobs & 1)
    weights = ()
    for j in gl.static_range(LINES):
        block = j * MATH_WARPS + me.warp
        weights = weights + (ptx.load(ptx.words(norm) + block * 32 + me.lane, block < BLOCKS),)
    for first in range(0, me.live, ROWS):
        mine, wanted = row_cells(me, cells + first * (BLOCKS * 32), me.live - first, BLOCKS, BLOCKS, ROWS, LINES)
        pairs = mailbox.receive(mine, wanted, me.tag)
        for row in gl.static_range(ROWS):
            squares = 0.0
            for j in gl.static_range(LINES):
                scaled = ptx.multiply_pairs(pairs[row * LINES + j], weights[j])
                ptx.store_shared(line(me, first + (j * G.rows + row), G) + me.lane * 4, scaled)
                low, high = ptx.unpack(pairs[row * LINES + j])
                squares = gl.fma(low, low, gl.fma(high, high, squares))
            target = me.shared + G.shared.squares + ((first + row) * MATH_WARPS + me.warp) * 4
            ptx.store_shared(target, warp.sum_float(squares), me.lane == 0)
    warp.synchronize()


@gluon.jit
def norm_factor(me: Thread, column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """One over the RMS of a row that `stage_normed` staged before the last barrier."""
    squares = me.shared + G.shared.squares + column * (MATH_WARPS * 4)
    total = add_eight([ptx.as_float(word) for word in ptx.load_shared4(squares) + ptx.load_shared4(squares + 16)])
    return ptx.rsqrt(gl.fma(total, 1.0 / G.shape.hidden, G.shape.norm_eps))


@gluon.jit
def add_eight(x: gl.tuple) -> gl.tensor:
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))

"""Brings a phase's input from its mailbox into shared memory, as the B operand of the MMAs.

A warp stages just the blocks that it multiplies, in lines of its own, so no barrier is needed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, warp
from ling.kernels.decode.geometry import CELLS_AT_ONCE, LINE_PITCH, MATH_WARPS
from ling.kernels.decode.thread import Thread


@gluon.jit
def line(me: Thread, index: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return me.shared + G.shared.lines + (me.warp * G.warp_lines + index) * LINE_PITCH


@gluon.jit
def row_cells(
    me: Thread,
    cells: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    blocks: gl.tensor,
    ROW_BLOCKS: gl.constexpr,
    ROWS: gl.constexpr,
    LINES: gl.constexpr,
) -> gl.tuple:
    """This lane's cell in each of the warp's LINES lines in ROWS rows from `first`, and whether it exists."""
    mine = cells + (first * ROW_BLOCKS + me.warp) * 32 + me.lane
    addresses, wanted = (), ()
    for row in gl.static_range(ROWS):
        for j in gl.static_range(LINES):
            addresses = addresses + (mine + (row * ROW_BLOCKS + j * MATH_WARPS) * 32,)
            wanted = wanted + ((row < end - first) & (j * MATH_WARPS + me.warp < blocks),)
    return addresses, wanted


@gluon.constexpr_function
def _rows_at_once(rows: int, lines: int) -> int:
    return min(rows, max(1, 1 << (CELLS_AT_ONCE.value // lines).bit_length() >> 1))


@gluon.jit
def _store_row(
    me: Thread, row: gl.tensor, pairs: gl.tuple, norm: gl.tuple, NORMED: gl.constexpr, G: gl.constexpr
) -> None:
    # Triton 3.6 tells a function's variants apart by their flattened arguments, so `len(norm)` would not do as a flag.
    squares = 0.0
    for j in gl.static_range(len(pairs)):
        pair = pairs[j]
        if NORMED:
            low, high = ptx.unpack(pair)
            squares = gl.fma(low, low, gl.fma(high, high, squares))
            pair = ptx.multiply_pairs(pair, norm[j])
        ptx.store_shared(line(me, row + j * G.rows, G) + me.lane * 4, pair)
    if NORMED:
        target = me.shared + G.shared.squares + (row * MATH_WARPS + me.warp) * 4
        ptx.store_shared(target, warp.sum_float(squares), me.lane == 0)


@gluon.jit
def stage(
    me: Thread,
    cells: gl.tensor,
    blocks: gl.tensor,
    norm: gl.tuple,
    ROW_BLOCKS: gl.constexpr,
    LINES: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """The first `blocks` blocks at `cells` of every live row. Line j of a row is at j * G.rows + row."""
    ROWS: gl.constexpr = _rows_at_once(G.rows, LINES)
    mine, wanted = row_cells(me, cells, 0, me.live, blocks, ROW_BLOCKS, ROWS, LINES)
    if G.rows == ROWS:
        pairs = mailbox.receive(mine, wanted, me.tag)
        for row in gl.static_range(ROWS):
            _store_row(me, row, pairs[row * LINES : (row + 1) * LINES], norm, len(norm) > 0, G)
    else:
        requested = mailbox.request(mine, wanted, me.tag)
        for first in range(0, me.live, ROWS):
            these = row_cells(me, cells, first, me.live, blocks, ROW_BLOCKS, ROWS, LINES)[0]
            pairs = mailbox.collect(these, requested, me.tag)
            coming, exist = row_cells(me, cells, first + ROWS, me.live, blocks, ROW_BLOCKS, ROWS, LINES)
            requested = mailbox.request(coming, exist, me.tag)
            for row in gl.static_range(ROWS):
                _store_row(me, first + row, pairs[row * LINES : (row + 1) * LINES], norm, len(norm) > 0, G)
    warp.synchronize()


@gluon.jit
def stage_normed(me: Thread, cells: gl.tensor, norm: gl.tensor, G: gl.constexpr) -> None:
    """Hidden states times the norm's weights. The division by their RMS is left to `norm_factor`, after the MMAs."""
    T: gl.constexpr = G.shape.qkv
    weights = ()
    for j in gl.static_range(T.lines):
        block = j * MATH_WARPS + me.warp
        weights = weights + (ptx.load(ptx.words(norm) + block * 32 + me.lane, block < T.blocks),)
    stage(me, cells, T.blocks, weights, T.blocks, T.lines, G)


@gluon.jit
def norm_factor(me: Thread, column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """One over the RMS of a row that `stage_normed` staged before the last barrier."""
    squares = me.shared + G.shared.squares + column * (MATH_WARPS * 4)
    total = add_eight([ptx.as_float(word) for word in ptx.load_shared4(squares) + ptx.load_shared4(squares + 16)])
    return ptx.rsqrt(gl.fma(total, 1.0 / G.shape.hidden, G.shape.norm_eps))


@gluon.jit
def add_eight(x: gl.tuple) -> gl.tensor:
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))

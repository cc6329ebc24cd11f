"""One tile of a matrix times the staged rows, on tensor cores, in any weight format.

The weights are the A operand and the rows are its 8 or 16 columns, so a row's result does not depend on its
neighbours. Warps split the tile's blocks, then add their sums in a fixed order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, ring, staging
from ling.kernels.decode.arguments import Packed
from ling.kernels.decode.geometry import LINE_PITCH, MATH_WARPS, SLOT_SCALES, SUMS_PITCH, TILE_ROWS
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, math_barrier
from ling.kernels.dequantize import INT4_SUM_FACTOR, fp8_pair, int4_fragment, int8_pair

EVERY_ROW = gl.constexpr(-1)  # as a bit mask


@gluon.jit
def piece(
    matrix: Packed,
    tile: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    place: gl.tensor,
    part: gl.tensor,
    T: gl.constexpr,
) -> gl.tuple:
    """One part of the copy that puts `count` blocks of a tile, from `first`, at block `place` of a slot.

    The parts are a bf16 tile's 16 rows, or a quantised tile's codes and scales. `tile` counts through the whole stack.
    """
    if T.bits == 16:
        source = matrix.data.to(gl.int64) + ((tile.to(gl.int64) * TILE_ROWS + part) * T.blocks + first) * 128
        return source, part * T.pitch + place * 128, gl.where(part < TILE_ROWS, count * 128, 0)
    else:
        block_bytes = gl.where(part == 0, 128 * T.bits, T.scale_bytes)
        base = gl.where(part == 0, matrix.data.to(gl.int64), matrix.scales.to(gl.int64))
        source = base + (tile.to(gl.int64) * T.blocks + first) * block_bytes
        return source, part * SLOT_SCALES + place * block_bytes, gl.where(part < 2, count * block_bytes, 0)


@gluon.jit
def load(me: Thread, cursor: Cursor, matrix: Packed, tile: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> Cursor:
    for first in range(0, T.blocks, T.slot_blocks):
        source, offset, size = piece(matrix, tile, first, gl.minimum(T.blocks - first, T.slot_blocks), 0, me.lane, T)
        cursor = ring.fill(me, cursor, source, offset, size, G)
    return cursor


@gluon.jit
def _fragments(me: Thread, slot: gl.tensor, block: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """The four 16 x 16 A operands of a block in a slot. FP8's are not scaled yet."""
    fragments = ()
    if T.bits == 16:
        row = slot + (me.lane & 15) * T.pitch + (me.lane >> 4) * 16 + block * 128
        for step in gl.static_range(4):
            fragments = fragments + (ptx.load_matrices(row + step * 32),)
    elif T.floating:
        codes = slot + block * 1024 + me.lane * 16
        words = ptx.load_shared4(codes) + ptx.load_shared4(codes + 512)
        for step in gl.static_range(4):
            left, right = words[2 * step], words[2 * step + 1]
            fragments = fragments + ((fp8_pair(left), fp8_pair(left >> 8), fp8_pair(right), fp8_pair(right >> 8)),)
    elif T.bits == 8:
        scales = ptx.load_shared(slot + SLOT_SCALES + block * 32 + (me.lane >> 2) * 4)
        upper, lower = ptx.both_halves(scales, 0), ptx.both_halves(scales, 1)
        codes = slot + block * 1024 + me.lane * 16
        words = ptx.load_shared4(codes) + ptx.load_shared4(codes + 512)
        for step in gl.static_range(4):
            left = (int8_pair(words[2 * step], upper), int8_pair(words[2 * step] >> 8, lower))
            right = (int8_pair(words[2 * step + 1], upper), int8_pair(words[2 * step + 1] >> 8, lower))
            fragments = fragments + (left + right,)
    else:
        scales = ptx.load_shared2(slot + SLOT_SCALES + block * 64 + (me.lane >> 2) * 8)
        words = ptx.load_shared4(slot + block * 512 + me.lane * 16)
        for step in gl.static_range(4):
            fragments = fragments + (int4_fragment(words[step], scales[step // 2]),)
    return fragments


@gluon.jit
def zero_sums(G: gl.constexpr) -> gl.tuple:
    """Two accumulators for each group of eight rows, since one MMA takes long to feed the next."""
    sums = ()
    for _ in gl.static_range((G.rows + 7) // 8):
        sums = sums + ((ptx.zero_sums(), ptx.zero_sums()),)
    return sums


@gluon.jit
def input_column(me: Thread, GROUP: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """The row whose line this lane names to ldmatrix."""
    return GROUP * 8 + (me.lane & 7 & (G.rows - 1))


@gluon.jit
def staged_input(me: Thread, line: gl.tensor) -> gl.tuple:
    """The B operands of one block for a group of rows. `line` is that of this lane's `input_column`."""
    line += (me.lane >> 3) * 16
    return ptx.load_matrices(line) + ptx.load_matrices(line + 64)


@gluon.jit
def multiply_block(
    me: Thread,
    sums: gl.tuple,
    slot: gl.tensor,
    block: gl.tensor,
    inputs: gl.tuple,
    T: gl.constexpr,
    rows: gl.tensor = EVERY_ROW,
) -> gl.tuple:
    """`inputs` has eight words for each group of rows: lane 4g + t holds pairs t, t + 4, ... of row g.

    Of two groups, one that has no bit in `rows` is left as it is. Most experts are chosen by a single row.
    """
    weights = _fragments(me, slot, block, T)
    result = ()
    for group in gl.static_range(len(sums)):
        even, odd, x = sums[group][0], sums[group][1], inputs[group]
        wanted = True if len(sums) == 1 else (rows >> 8 * group) & 255 != 0
        if T.floating:  # its float32 scales would lose bits in the weights, so they go on the block's sums
            scales, unscaled = ptx.load_shared2(slot + SLOT_SCALES + block * T.scale_bytes), ptx.zero_sums()
            for step in gl.static_range(4):
                unscaled = ptx.mma(unscaled, weights[step], x[2 * step], x[2 * step + 1], wanted)
            scaled = ()
            for i in gl.static_range(4):
                scaled = scaled + (gl.fma(unscaled[i], ptx.as_float(scales[i // 2]), even[i]),)
            result = result + ((scaled, odd),)
        else:
            for step in gl.static_range(0, 4, 2):
                even = ptx.mma(even, weights[step], x[2 * step], x[2 * step + 1], wanted)
                odd = ptx.mma(odd, weights[step + 1], x[2 * step + 2], x[2 * step + 3], wanted)
            result = result + ((even, odd),)
    return result


@gluon.jit
def release(me: Thread, cursor: Cursor, sums: gl.tuple, G: gl.constexpr) -> Cursor:
    """Gives back a slot whose blocks went into `sums`. Every weight that matters feeds one of the accumulators."""
    result = sums[0][0][0] + sums[0][1][0]
    if len(sums) > 1:
        result += sums[1][0][0] + sums[1][1][0]
    return ring.release(me, cursor, result, G)


@gluon.jit
def multiply(
    me: Thread,
    cursor: Cursor,
    sums: gl.tuple,
    blocks: gl.tensor,
    T: gl.constexpr,
    G: gl.constexpr,
    rows: gl.tensor = EVERY_ROW,
) -> gl.tuple:
    """Adds the next `blocks` blocks in the ring times the staged lines."""
    for first in range(0, blocks, T.slot_blocks):
        slot = ring.take(me, cursor, G)
        for j in gl.static_range(min(T.slot_blocks // MATH_WARPS, T.lines)):
            block = j * MATH_WARPS + me.warp
            if T.blocks % T.slot_blocks == 0 or first + block < blocks:
                inputs = ()
                for group in gl.static_range(len(sums)):
                    line = staging.line(me, input_column(me, group, G), G)
                    line += (first + j * MATH_WARPS) * (G.rows * LINE_PITCH // MATH_WARPS)
                    inputs = inputs + (staged_input(me, line),)
                sums = multiply_block(me, sums, slot, block, inputs, T, rows)
        cursor = release(me, cursor, sums, G)
    return cursor, sums


@gluon.jit
def pool(me: Thread, cursor: Cursor, sums: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Puts every warp's sums where `total` finds them. Two buffers alternate, so one barrier a tile is enough."""
    pooled = me.shared + G.shared.sums + cursor.side * (MATH_WARPS * G.rows * SUMS_PITCH)
    for group in gl.static_range(len(sums)):
        for i in gl.static_range(4):
            if i % 2 < G.rows:
                column = group * 8 + (me.lane & 3) * 2 + i % 2
                target = pooled + (me.warp * G.rows + column) * SUMS_PITCH + ((me.lane >> 2) + i // 2 * 8) * 4
                ptx.store_shared(target, sums[group][0][i] + sums[group][1][i], column < G.rows)
    math_barrier()
    return Cursor(cursor.slot, cursor.lap, cursor.side ^ 1), pooled


@gluon.jit
def multiply_whole(
    me: Thread, cursor: Cursor, T: gl.constexpr, G: gl.constexpr, rows: gl.tensor = EVERY_ROW
) -> gl.tuple:
    """The next tile times the staged hidden states, pooled."""
    cursor, sums = multiply(me, cursor, zero_sums(G), T.blocks, T, G, rows)
    return pool(me, cursor, sums, G)


@gluon.jit
def finishes(me: Thread) -> gl.tensor:
    """Whether this warp has outputs of a tile to finish."""
    return me.warp * 4 < me.live


@gluon.jit
def output(me: Thread, G: gl.constexpr) -> gl.tuple:
    """The row and the pair of a tile's outputs that this thread finishes, and whether that row is live."""
    column = me.warp * 4 + (me.lane >> 3)
    return column & (G.rows - 1), me.lane & 7, column < me.live


@gluon.jit
def total(me: Thread, pooled: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    column, pair, _ = output(me, G)
    lows, highs = (), ()
    for other in gl.static_range(MATH_WARPS):
        low, high = ptx.load_shared2(pooled + (other * G.rows + column) * SUMS_PITCH + pair * 8)
        lows, highs = lows + (ptx.as_float(low),), highs + (ptx.as_float(high),)
    low, high = staging.add_eight(lows), staging.add_eight(highs)
    return (low * INT4_SUM_FACTOR, high * INT4_SUM_FACTOR) if T.bits == 4 else (low, high)


@gluon.jit
def normed_total(me: Thread, pooled: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    column, _, _ = output(me, G)
    factor = staging.norm_factor(me, column, G)
    low, high = total(me, pooled, T, G)
    return low * factor, high * factor

"""Carries a tile of weights from global memory, through a ring of shared buffers, to the tensor cores.

Quantised matrices are stored as blocks of 16 rows by 64 columns in the order of the tensor cores' left
operand (see `ling.model.matrix`). They cross shared memory still packed. Each thread reads back the 16 bytes that hold
its own fragments, so the reshapes below only rename registers, which `assert_trivial` has the compiler prove.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.dequantize import fp8_pair, int4_pair, int8_pair, scale_pairs
from ling.kernels.prompt.tensor_cores import copy_async, operand_layout, row_layout


@gluon.constexpr_function
def block_words(bits):
    return 32 * bits


@gluon.constexpr_function
def block_scale_words(shape):
    return 4 if shape.floating else 16 if shape.bits == 4 else 8


@gluon.jit
def allocate_weights(shape: gl.constexpr, tile: gl.constexpr):
    """The rings of values and of scales. Here and below, `shape` gives the matrix's size and format."""
    if shape.bits == 16:
        values = gl.allocate_shared_memory(gl.bfloat16, [tile.stages, tile.outputs, tile.depth], operand_layout())
        return values, values
    else:
        plain: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 1, [1, 0])
        DOWN: gl.constexpr = tile.outputs // 16
        ACROSS: gl.constexpr = tile.depth // 64
        values = gl.allocate_shared_memory(gl.int32, [tile.stages, DOWN, ACROSS * block_words(shape.bits)], plain)
        scales = gl.allocate_shared_memory(gl.int32, [tile.stages, DOWN, ACROSS * block_scale_words(shape)], plain)
        return values, scales


@gluon.jit
def _fetch(buffer, source, row, column, ROWS: gl.constexpr, COLUMNS: gl.constexpr, VECTOR: gl.constexpr):
    """Start to fill `buffer` from (row, column) of a [ROWS, COLUMNS] matrix, with zeros below its last row."""
    layout: gl.constexpr = row_layout(buffer.shape[1], gl.num_warps(), VECTOR)
    rows = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = source + (row.to(gl.int64) * COLUMNS + column) + (rows * COLUMNS + columns)
    if ROWS % buffer.shape[0] == 0:
        copy_async(buffer, pointers)
    else:
        copy_async(buffer, pointers, rows < ROWS - row)


@gluon.jit
def fetch_weights(rings, slot, matrix, down, across, shape: gl.constexpr):
    """Start to copy tile (down, across) of a matrix, given as pointers to its values and scales."""
    OUT: gl.constexpr = shape.outputs
    IN: gl.constexpr = shape.inputs
    values = rings[0].index(slot)
    row = down * values.shape[0]
    if shape.bits == 16:
        _fetch(values, matrix[0], row, across * values.shape[1], OUT, IN, 8)
    else:
        scales = rings[1].index(slot)
        _fetch(values, matrix[0], row, across * values.shape[1], OUT // 16, IN // 64 * block_words(shape.bits), 4)
        _fetch(scales, matrix[1], row, across * scales.shape[1], OUT // 16, IN // 64 * block_scale_words(shape), 4)


@gluon.constexpr_function
def _scale_layout(down, words, warps, groups):
    """Of a tile's scale words: the four lanes that share a row all hold its `groups` scales in each block.

    Without `groups`, every lane holds all of a block's words.
    """

    def doublings(start, stop):
        return [start << shift for shift in range((stop // start).bit_length() - 1)]

    by_row = doublings(groups, 8 * groups) if groups else [0, 0, 0]
    registers = [[0, step] for step in doublings(1, words) if step not in by_row]
    registers += [[step, 0] for step in doublings(warps, down)]
    lanes = [[0, 0], [0, 0]] + [[0, step] for step in by_row]
    return gl.DistributedLinearLayout(registers, lanes, [[step, 0] for step in doublings(1, warps)], [], [down, words])


@gluon.jit
def _byte_pair(word, scale, FLOATING: gl.constexpr):
    """Bytes 0 and 2 of `word`, scaled. For FP8, `scale` has a float32's bits, and only the product is rounded."""
    if FLOATING:
        return gl.inline_asm_elementwise(
            """{
            .reg .b32 low, high;
            shl.b32 low, $1, 16;
            and.b32 high, $1, 0xFFFF0000;
            mul.rn.f32 low, low, $2;
            mul.rn.f32 high, high, $2;
            cvt.rn.bf16x2.f32 $0, high, low;
            }""",
            "=r,r,r",
            [fp8_pair(word), scale],
            gl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        return int8_pair(word, scale)


@gluon.jit
def _dequantize(values, scales, shape: gl.constexpr, layout: gl.constexpr):
    DOWN: gl.constexpr = values.shape[0]
    ACROSS: gl.constexpr = values.shape[1] // block_words(shape.bits)
    GROUPS: gl.constexpr = block_scale_words(shape) // 8
    words = values.load(row_layout(128, gl.num_warps(), 4))
    scale_words = scales.load(_scale_layout(DOWN, scales.shape[1], gl.num_warps(), GROUPS))

    # Axes: block row, block column, lane // 4, lane % 4, k-step // 2, k-step % 2.
    spread: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 2, 2], [1, 1, 8, 4, 1, 1], [gl.num_warps(), 1, 1, 1, 1, 1], [5, 4, 3, 2, 1, 0]
    )
    by_row: gl.constexpr = gl.SliceLayout(3, gl.SliceLayout(5, spread))
    if shape.floating:
        upper, lower = scale_words.reshape(DOWN, ACROSS, 2, 2).split()
        upper = gl.convert_layout(upper, gl.SliceLayout(2, by_row), assert_trivial=True)[:, :, None, None, :, None]
        lower = gl.convert_layout(lower, gl.SliceLayout(2, by_row), assert_trivial=True)[:, :, None, None, :, None]
    else:
        scale_words = gl.convert_layout(scale_words.reshape(DOWN, ACROSS, 8, GROUPS), by_row, assert_trivial=True)
        upper, lower = scale_pairs(scale_words[:, :, :, None, :, None])
    if shape.bits == 4:
        words = gl.convert_layout(words.reshape(DOWN, ACROSS, 8, 4, 2, 2), spread, assert_trivial=True)
        upper_pairs = gl.join(int4_pair(words, upper), int4_pair(words >> 8, upper))
        lower_pairs = gl.join(int4_pair(words >> 4, lower), int4_pair(words >> 12, lower))
    else:
        left, right = words.reshape(DOWN, ACROSS, 2, 8, 4, 2, 2).permute(0, 1, 3, 4, 2, 5, 6).split()
        left = gl.convert_layout(left, spread, assert_trivial=True)
        right = gl.convert_layout(right, spread, assert_trivial=True)
        upper_pairs = gl.join(_byte_pair(left, upper, shape.floating), _byte_pair(right, upper, shape.floating))
        lower_pairs = gl.join(
            _byte_pair(left >> 8, lower, shape.floating), _byte_pair(right >> 8, lower, shape.floating)
        )

    # Three more axes: column // 8 in the k-step, row // 8, column % 2.
    first, second = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [gl.join(upper_pairs, lower_pairs)], (gl.bfloat16, gl.bfloat16), True, 1
    )
    weights = gl.join(first, second).permute(0, 7, 2, 1, 4, 5, 6, 3, 8).reshape(DOWN * 16, ACROSS * 64)
    return gl.convert_layout(weights, layout, assert_trivial=True)


@gluon.jit
def left_operand(rings, slot, shape: gl.constexpr, accumulator: gl.constexpr, WGMMA: gl.constexpr):
    """The tile in `slot`, as `multiply` takes it."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator, 2)
    if shape.bits != 16:
        return _dequantize(rings[0].index(slot), rings[1].index(slot), shape, layout)
    elif WGMMA:
        return rings[0].index(slot)
    else:
        return rings[0].index(slot).load(layout)

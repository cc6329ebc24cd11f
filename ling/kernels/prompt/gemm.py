"""Matrix products for every weight format, for one matrix or for each expert's own tokens.

A program computes out^T = W x^T. Weights are the left operand, so they are dequantised straight into the
tensor cores' registers, and a tile can be as few as 8 tokens wide.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ling.kernels.card import Card
from ling.kernels.prompt.launch import await_inputs, launch
from ling.kernels.prompt.routing import Routes
from ling.kernels.prompt.tensor_cores import (
    accumulator_layout,
    copy_async,
    finished,
    multiply,
    operand_layout,
    row_layout,
    unfinished,
)
from ling.kernels.prompt.weight_tiles import allocate_weights, fetch_weights, left_operand


class Packed(NamedTuple):
    """A matrix, or one for each expert, as it lies in memory."""

    values: Tensor
    scales: Tensor | None
    bits: int
    outputs: int
    inputs: int
    floating: bool = False  # block FP8, where `bits` is 8

    @property
    def pointers(self) -> tuple[Tensor, Tensor]:
        return self.values, self.values if self.scales is None else self.scales


@dataclass(frozen=True)
class GemmTile:
    outputs: int
    tokens: int
    depth: int  # inputs in one step
    stages: int  # steps that shared memory holds
    warps: int
    wgmma: bool
    span: int = 1  # tiles of outputs that one program computes in a row, loading the next behind the last
    splits: int = 1  # programs that share the inputs, each leaving a part for the next kernel to add
    staged: bool = False  # whether the result is transposed all at once, in shared memory of its size
    registers: int | None = None  # a cap for each thread, to fit two programs on a processor
    halvings: int = 0  # narrower forms of the tile, for an expert with few tokens left
    kept: bool = False  # whether the result is small enough to stay in L2 until the next layer's overwrites it

    def halved(self) -> "GemmTile":
        return replace(self, tokens=self.tokens // 2, halvings=self.halvings - 1)


@gluon.jit
def _fetch_tokens(buffer, rows, live, column):
    columns = column + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout))[None, :]
    copy_async(buffer, rows + columns, live)


@gluon.jit
def _row_numbers(members, count, layout: gl.constexpr, TOKENS: gl.constexpr, GATHER: gl.constexpr):
    """A tile's rows, and which of them exist. `members` points to a list of them, or is the first of a run."""
    index = gl.arange(0, TOKENS, gl.SliceLayout(1, layout))[:, None]
    if GATHER:
        return gl.load(members + index, index < count, 0), index < count
    else:
        return members + index, index < count


@gluon.jit
def _store(total, out, members, count, down, shape: gl.constexpr, tile: gl.constexpr):
    if shape.swiglu:
        gate, up = total.reshape(tile.outputs // 16, 2, 8, tile.tokens).permute(0, 2, 3, 1).split()
        total = (gl.fdiv(gate, 1.0 + gl.exp(-gate)) * up).reshape(tile.outputs // 2, tile.tokens)
    WIDTH: gl.constexpr = shape.outputs // 2 if shape.swiglu else shape.outputs
    layout: gl.constexpr = row_layout(total.shape[0], tile.warps, 128 // out.dtype.element_ty.primitive_bitwidth)
    rows, live = _row_numbers(members, count, layout, tile.tokens, shape.experts > 0)
    if shape.scale != 1:
        total *= shape.scale
    result = total.to(out.dtype.element_ty).permute(1, 0)
    if tile.staged:
        staging: gl.constexpr = gl.NVMMASharedLayout.get_default_for(result.shape, result.dtype)
        result = gl.allocate_shared_memory(result.dtype, result.shape, staging, result).load(layout)
    else:
        result = gl.convert_layout(result, layout)
    columns = down * total.shape[0] + gl.arange(0, total.shape[0], gl.SliceLayout(0, layout))[None, :]
    if WIDTH % total.shape[0] != 0:
        live = live & (columns < WIDTH)
    pointers = out + rows.to(gl.int64) * (WIDTH * tile.splits) + columns
    gl.store(pointers, result, live, eviction_policy="evict_last" if tile.kept else "")


@gluon.jit
def _product(
    x, matrix, out, members, count, strip, split, shape: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr
):
    """Up to `tile.tokens` rows of `x` times the `strip`-th run of `tile.span` tiles of the matrix."""
    IN: gl.constexpr = shape.inputs
    STEPS: gl.constexpr = IN // tile.depth // tile.splits
    # With both operands in shared memory, a step's multiplication runs on into the next step.
    OVERLAP: gl.constexpr = tile.wgmma and shape.bits == 16
    AHEAD: gl.constexpr = tile.stages - 1
    layout: gl.constexpr = accumulator_layout(tile.outputs, tile.tokens, tile.warps, tile.wgmma)
    weights = allocate_weights(shape, tile)
    tokens = gl.allocate_shared_memory(gl.bfloat16, [tile.stages, tile.tokens, tile.depth], operand_layout())
    if shape.bits != 16:
        matrix = (matrix[0], matrix[1].to(gl.pointer_type(gl.int32)))
    top = strip * tile.span
    left = split * STEPS

    rows, live = _row_numbers(members, count, row_layout(tile.depth, tile.warps), tile.tokens, shape.experts > 0)
    for early in gl.static_range(min(AHEAD, STEPS * tile.span)):
        fetch_weights(weights, early, matrix, top + early // STEPS, left + early % STEPS, shape)
    await_inputs(CHAINED)
    rows = x + (rows // shape.rows_per_input).to(gl.int64) * IN
    for early in gl.static_range(AHEAD):
        if early < STEPS * tile.span:
            _fetch_tokens(tokens.index(early), rows, live, (left + early % STEPS) * tile.depth)
        async_copy.commit_group()

    slot = 0
    free = AHEAD
    for down in range(tile.span):
        total = unfinished(gl.full([tile.outputs, tile.tokens], 0.0, gl.float32, layout), tile.wgmma)
        for step in range(STEPS):
            async_copy.wait_group(AHEAD - 1)
            tl.debug_barrier()
            operand = left_operand(weights, slot, shape, layout, tile.wgmma)
            total = multiply(operand, tokens.index(slot).permute((1, 0)), total, layout, tile.wgmma)
            if OVERLAP:
                total = unfinished(finished(total, tile.wgmma, 1), tile.wgmma)
                tl.debug_barrier()  # every warp has finished with the previous step's buffers
            coming = (down * STEPS + step + AHEAD).to(gl.uint32)
            if STEPS * tile.span > AHEAD and coming < STEPS * tile.span:
                across = left + (coming % STEPS).to(gl.int32)
                fetch_weights(weights, free, matrix, top + (coming // STEPS).to(gl.int32), across, shape)
                _fetch_tokens(tokens.index(free), rows, live, across * tile.depth)
            async_copy.commit_group()
            if not OVERLAP:
                total = unfinished(finished(total, tile.wgmma), tile.wgmma)
            free = slot
            slot = gl.where(slot == AHEAD, 0, slot + 1)
        result = finished(total, tile.wgmma)
        tl.debug_barrier()  # the transposition may reuse the rings' memory
        _store(result, out, members, count, top + down, shape, tile)


@dataclass(frozen=True)
class _Shape:
    outputs: int
    inputs: int
    bits: int
    floating: bool
    swiglu: bool
    experts: int = 0  # none for a dense matrix
    shared: bool = False
    rows_per_input: int = 1  # rows of the result that read the same row of `x`
    scale: float = 1.0
    addressed: bool = False  # whether a table says where each expert is


@gluon.jit(do_not_specialize=["count"])
def dense_gemm(x, matrix, out, count, shape: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr):
    # Neighbouring programs share weights, so that a matrix larger than the L2 cache is read once.
    first = gl.program_id(0) * tile.tokens
    split = gl.program_id(2)
    _product(
        x, matrix, out + split * shape.outputs, first, count - first, gl.program_id(1), split, shape, tile, CHAINED
    )


@gluon.jit
def _find_tile(counts, index, shape: gl.constexpr, TOKENS: gl.constexpr):
    """The expert of the `index`-th tile of tokens, the tile's start in its list, and the tokens from there on.

    The shared expert's tiles come first: they read little memory, so they go best beside tiles that read much.
    Past the last tile, no tokens are left.
    """
    PADDED: gl.constexpr = max(32, triton.next_power_of_2(shape.experts))
    # Each warp has a whole copy, so none waits for another.
    experts = gl.arange(0, PADDED, gl.BlockedLayout([PADDED // 32], [32], [gl.num_warps()], [0]))
    sizes = gl.load(counts + experts, experts < shape.experts, 0)
    everyone = gl.load(counts + shape.experts)
    tiles = (sizes + TOKENS - 1) // TOKENS
    shared_tiles = (everyone + TOKENS - 1) // TOKENS
    ends = shared_tiles + tl.cumsum(tiles, 0)
    starts = (index - ends + tiles) * TOKENS
    here = (starts >= 0) & (index < ends)
    expert = gl.sum(gl.where(here, experts, 0), 0)
    start = gl.sum(gl.where(here, starts, 0), 0)
    size = gl.sum(gl.where(here, sizes, 0), 0)
    if index < shared_tiles:
        expert, start, size = shape.experts, index * TOKENS, everyone
    return expert, start, size - start


@gluon.constexpr_function
def _halved(tile):
    return tile.halved()


@gluon.jit
def _fitted_product(x, matrix, out, members, count, shape: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr):
    if tile.halvings > 0 and count <= tile.tokens // 2:
        _fitted_product(x, matrix, out, members, count, shape, _halved(tile), CHAINED)
    else:
        _product(x, matrix, out, members, count, gl.program_id(0), 0, shape, tile, CHAINED)


@gluon.jit
def _expert_matrix(routed, shared, expert, shape: gl.constexpr):
    """Pointers to an expert's values and scales. `routed` points to the stacks, or twice to a table of addresses."""
    SIZE: gl.constexpr = shape.outputs * shape.inputs
    if shape.addressed:
        entry = routed[0] + gl.minimum(expert, shape.experts - 1) * 4 + (0 if shape.swiglu else 2)
        values = gl.load(entry).to(gl.pointer_type(gl.bfloat16 if shape.bits == 16 else gl.int32))
        scales = gl.load(entry + 1).to(gl.pointer_type(gl.float32 if shape.floating else gl.bfloat16))
        values, scales = gl.multiple_of(values, 16), gl.multiple_of(scales, 16)
    else:
        values = routed[0] + expert.to(gl.int64) * (SIZE if shape.bits == 16 else SIZE * shape.bits // 32)
        scales = routed[1] + expert.to(gl.int64) * (SIZE // (256 if shape.floating else 8 * shape.bits))
    if shape.shared:
        values = gl.where(expert == shape.experts, shared[0], values)
        scales = gl.where(expert == shape.experts, shared[1], scales)
    return values, scales


@gluon.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["counts"])
def expert_gemm(
    x, routed, shared, out, counts, members, capacity, shape: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr
):
    # The routes come from the kernel just before the first product, but are old news to the second.
    await_inputs(CHAINED and shape.swiglu)
    expert, start, count = _find_tile(counts, gl.program_id(1), shape, tile.tokens)
    if count > 0:
        matrix = _expert_matrix(routed, shared, expert, shape)
        members += expert * capacity + start
        _fitted_product(x, matrix, out, members, count, shape, tile, CHAINED and not shape.swiglu)


def dense(
    card: Card, tile: GemmTile, x: Tensor, matrix: Packed, out: Tensor, swiglu: bool = False, scale: float = 1.0
) -> Tensor:
    """Fill `out` [tokens, tile.splits, outputs] with parts of x @ matrix.T, or with silu(gate) * up."""
    shape = _Shape(matrix.outputs, matrix.inputs, matrix.bits, matrix.floating, swiglu, scale=scale)
    grid = (triton.cdiv(len(x), tile.tokens), triton.cdiv(shape.outputs, tile.outputs * tile.span), tile.splits)
    arguments = (x, matrix.pointers, out, len(x), shape, tile)
    launch(card, dense_gemm, grid, *arguments, num_warps=tile.warps, maxnreg=tile.registers)
    return out


def grouped(
    card: Card, tile: GemmTile, x: Tensor, routed: Packed, shared: Packed | None, routes: Routes, swiglu: bool,
    addresses: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """One of an MLP's two products for every chosen expert, as [tokens, choices, width].

    The first (`swiglu`) takes [tokens, hidden], and the second the first's result, in the very next launch.
    Rows of padding, and of choices that lie on another rank, are left unwritten.
    With `addresses` [experts, 4], of the values and scales of both products, `routed` gives only the format.
    """
    tokens, choices = routes.weights.shape
    experts = len(routed.values)
    shape = _Shape(
        routed.outputs, routed.inputs, routed.bits, routed.floating, swiglu, experts, shared is not None,
        rows_per_input=choices if swiglu else 1, addressed=addresses is not None,
    )  # fmt: skip
    out = torch.empty(tokens, choices, shape.outputs // (1 + swiglu), dtype=x.dtype, device=x.device)
    lists = min(experts + shape.shared, tokens * choices)
    most_tiles = (tokens * choices + lists * (tile.tokens - 1)) // tile.tokens
    grid = (triton.cdiv(shape.outputs, tile.outputs * tile.span), most_tiles)
    pointers = routed.pointers if addresses is None else (addresses, addresses)
    arguments = (x, pointers, shared.pointers if shared else pointers, out, routes.counts, routes.members, tokens)
    launch(card, expert_gemm, grid, *arguments, shape, tile, num_warps=tile.warps, maxnreg=tile.registers)
    return out

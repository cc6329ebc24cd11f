"""Causal flash attention over the paged cache.

A program takes one KV head and one piece of work (see `ling.kernels.prompt.attention_work`): a run of tokens, with all
the query heads that share the KV head as its rows, against a range of positions. When a run's positions are split
into several pieces, the program that finishes last merges them, in their own order.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ling.kernels.card import Card
from ling.kernels.prompt.attention_work import FIELDS, AttentionTile
from ling.kernels.prompt.launch import await_inputs, launch
from ling.kernels.prompt.rope import SCALE_BYTES
from ling.kernels.prompt.tensor_cores import (
    accumulator_layout,
    copy_async,
    finished,
    multiply,
    operand_layout,
    publish_stores,
    row_layout,
)

BLOCK = gl.constexpr(16)  # positions in a block of the cache
PIECE_WORDS = gl.constexpr(len(FIELDS))
LOWEST = gl.constexpr(-1e30)  # finite, so that a row that sees nothing of a piece subtracts no infinities


@dataclass(frozen=True)
class _Heads:
    queries: int
    kv: int
    dim: int
    log2_scale: float


@gluon.constexpr_function
def _page_layout(positions, dim, warps):
    """Of [blocks, 16, dim]. A thread's positions are neighbours, so it looks up as few blocks as it can."""
    lanes = 32 // (dim // 8)
    run = min(16, max(1, positions // (lanes * warps)))
    lanes_within = min(lanes, 16 // run)
    warps_within = min(warps, 16 // run // lanes_within)
    return gl.BlockedLayout(
        [1, run, 8],
        [lanes // lanes_within, lanes_within, dim // 8],
        [warps // warps_within, warps_within, 1],
        [2, 1, 0],
    )


@gluon.constexpr_function
def _flat_page_layout(positions, dim, warps, vector=8):
    lanes = 32 // (dim // 8)
    run = min(16, max(1, positions // (lanes * warps)))
    return gl.BlockedLayout([run, vector], [lanes, dim // 8], [warps, 1], [1, 0])


@gluon.jit
def _look_up(table, start, end, DIM: gl.constexpr, tile: gl.constexpr):
    """The cache blocks of a step's positions."""
    layout: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, _page_layout(tile.positions, DIM, tile.warps)))
    index = gl.arange(0, tile.positions // BLOCK, layout)
    return gl.load(table + start // BLOCK + index, start + index * BLOCK < end, 0)


@gluon.jit
def _each_position(blocks, layout: gl.constexpr):
    """From `_look_up`'s blocks, each position's, as a column."""
    within = gl.arange(0, BLOCK, gl.SliceLayout(0, blocks.type.layout.parent))
    blocks = gl.broadcast(blocks[:, None], within[None, :])[0].reshape(blocks.shape[0] * BLOCK)
    return gl.convert_layout(blocks, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]


@gluon.jit
def _fetch(buffer, cache, blocks, start, end, heads: gl.constexpr, tile: gl.constexpr):
    """Start to copy a step's keys or values. Past `end` the cache may hold anything, so those become zeros."""
    layout: gl.constexpr = _flat_page_layout(tile.positions, heads.dim, tile.warps)
    blocks = _each_position(blocks, layout)
    index = gl.arange(0, tile.positions, gl.SliceLayout(1, layout))[:, None]
    dims = gl.arange(0, heads.dim, gl.SliceLayout(0, layout))[None, :]
    pointers = cache + blocks.to(gl.int64) * (heads.kv * BLOCK * 2 * heads.dim) + ((index & 15) * 2 * heads.dim + dims)
    copy_async(buffer, pointers, index < end - start)


@gluon.jit
def _query_rows(first_token, tokens, layout: gl.constexpr, heads: gl.constexpr, tile: gl.constexpr):
    """Offsets of a program's rows in [tokens, heads, dim], and which of them exist."""
    GROUP: gl.constexpr = heads.queries // heads.kv
    rows = gl.arange(0, tile.rows, gl.SliceLayout(1, layout))[:, None]
    dims = gl.arange(0, heads.dim, gl.SliceLayout(0, layout))[None, :]
    head = gl.program_id(0) * GROUP + rows % GROUP
    return ((first_token + rows // GROUP) * heads.queries + head) * heads.dim + dims, rows < tokens * GROUP


@gluon.jit
def _softmax_step(scores, peak, mass, start, position, heads: gl.constexpr, tile: gl.constexpr):
    """Fold a step's scores into each row's running peak (in powers of two) and mass. Also gives the old sums' decay."""
    if start + tile.positions - 1 > position:
        rows = gl.arange(0, tile.rows, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, tile.positions, gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(columns <= position - start + rows // (heads.queries // heads.kv), scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * heads.log2_scale)
    weights = gl.exp2(scores * heads.log2_scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, mass * decay + gl.sum(weights, 1), decay


@gluon.jit
def _end_basic_block(natural):
    """A loop that never repeats, as `natural` is not negative. It stops ptxas hoisting a wait above the softmax."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; again: setp.lt.s32 p, $1, 0; @p nanosleep.u32 1; @p bra.uni again; mov.b32 $0, 0; }",
        "=r,r",
        [natural],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _attend(queries, cache, table, piece, heads: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr):
    """Unnormalised attention over [begin, end), with each row's peak and mass.

    A step multiplies one tile of keys and the tile of values before it, so that with wgmma the tensor cores
    work on the values while the other units do the softmax.
    """
    first_token, tokens, position, begin, end = piece
    STEP: gl.constexpr = tile.positions
    AHEAD: gl.constexpr = tile.stages - 1
    by_position: gl.constexpr = accumulator_layout(tile.rows, STEP, tile.warps, tile.wgmma)
    by_dim: gl.constexpr = accumulator_layout(tile.rows, heads.dim, tile.warps, tile.wgmma)
    keys = gl.allocate_shared_memory(gl.bfloat16, [tile.stages, STEP, heads.dim], operand_layout())
    values = gl.allocate_shared_memory(gl.bfloat16, [tile.stages, STEP, heads.dim], operand_layout())
    upcoming = _look_up(table, begin, end, heads.dim, tile)
    blocks = upcoming
    # A decoding row's older positions were written by earlier passes, so they can be on their way already.
    if not tile.decoding or begin + tile.stages * STEP > position:
        await_inputs(CHAINED)
    for early in gl.static_range(AHEAD + 1):
        if early > 0:
            _fetch(values.index(early), cache + heads.dim, blocks, begin + (early - 1) * STEP, end, heads, tile)
        blocks = upcoming
        upcoming = _look_up(table, begin + (early + 1) * STEP, end, heads.dim, tile)
        _fetch(keys.index(early), cache, blocks, begin + early * STEP, end, heads, tile)
        async_copy.commit_group()
    await_inputs(CHAINED)
    offsets, live = _query_rows(first_token, tokens, row_layout(heads.dim, tile.warps), heads, tile)
    queries = gl.convert_layout(gl.load(queries + offsets, live, 0.0), gl.DotOperandLayout(0, by_position, 2))

    zeros = gl.full([tile.rows, STEP], 0.0, gl.float32, by_position)
    total = gl.full([tile.rows, heads.dim], 0.0, gl.float32, by_dim)
    peak = gl.full([tile.rows], LOWEST, gl.float32, gl.SliceLayout(1, by_position))
    async_copy.wait_group(AHEAD)
    tl.debug_barrier()
    pending_scores = multiply(queries, keys.index(0).permute((1, 0)), zeros, by_position, tile.wgmma, False)
    scores = finished(pending_scores, tile.wgmma)
    weights, peak, mass, _ = _softmax_step(scores, peak, gl.zeros_like(peak), begin, position, heads, tile)
    left = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, by_dim, 2))

    free = 0
    slot = 1
    for start in range(begin + STEP, end, STEP):
        async_copy.wait_group(AHEAD - 1)
        tl.debug_barrier()
        _fetch(values.index(free), cache + heads.dim, blocks, start + (AHEAD - 1) * STEP, end, heads, tile)
        _fetch(keys.index(free), cache, upcoming, start + AHEAD * STEP, end, heads, tile)
        pending_scores = multiply(queries, keys.index(slot).permute((1, 0)), zeros, by_position, tile.wgmma, False)
        pending_total = multiply(left, values.index(slot), total, by_dim, tile.wgmma)
        async_copy.commit_group()
        blocks = upcoming
        upcoming = _look_up(table, start + tile.stages * STEP, end, heads.dim, tile)
        scores = finished(pending_scores, tile.wgmma, 1)
        weights, peak, mass, decay = _softmax_step(scores, peak, mass, start, position, heads, tile)
        if tile.wgmma:
            _end_basic_block(start)
        total = finished(pending_total, tile.wgmma) * gl.convert_layout(decay, gl.SliceLayout(1, by_dim))[:, None]
        left = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, by_dim, 2))
        free = slot
        slot = gl.where(slot == AHEAD, 0, slot + 1)

    async_copy.wait_group(0)
    tl.debug_barrier()
    total = finished(multiply(left, values.index(slot), total, by_dim, tile.wgmma), tile.wgmma)
    tl.debug_barrier()  # what follows may reuse the rings' memory
    by_row: gl.constexpr = gl.SliceLayout(1, by_dim)
    return total, gl.convert_layout(peak, by_row), gl.convert_layout(mass, by_row)


@gluon.jit
def _look_up_codes(table, start, end, DIM: gl.constexpr, tile: gl.constexpr):
    """A step's blocks twice: as the threads share out its codes, and as they share out its scales."""
    position = start + gl.arange(0, tile.positions, gl.BlockedLayout([1], [32], [tile.warps], [0]))
    return _look_up(table, start, end, DIM, tile), gl.load(table + (position >> 4), position < end, 0)


@gluon.jit
def _load_codes(words, blocks, count, HALF: gl.constexpr, heads: gl.constexpr, tile: gl.constexpr):
    """A step's keys (`HALF` 0) or values (1), four codes to a word, and their scales. Zeros after the first `count`."""
    ENTRY: gl.constexpr = (2 * heads.dim + SCALE_BYTES) // 4
    layout: gl.constexpr = _flat_page_layout(tile.positions, heads.dim, tile.warps, 2)
    index = gl.arange(0, tile.positions, gl.SliceLayout(1, layout))[:, None]
    columns = HALF * (heads.dim // 4) + gl.arange(0, heads.dim // 4, gl.SliceLayout(0, layout))[None, :]
    pages = words + _each_position(blocks[0], layout).to(gl.int64) * (heads.kv * BLOCK * ENTRY)
    codes = gl.load(pages + ((index & 15) * ENTRY + columns), index < count, 0)
    place = gl.arange(0, tile.positions, blocks[1].type.layout)
    entries = words + blocks[1].to(gl.int64) * (heads.kv * BLOCK * ENTRY) + (place & 15) * ENTRY
    return codes, gl.load(entries + (heads.dim // 2 + HALF), place < count, 0).to(gl.float32, bitcast=True)


@gluon.jit
def _widen(buffer, scale_buffer, loaded):
    """Store codes as bfloat16, which holds them exactly: 128 + the low seven bits, less 128 or 256 by the sign."""
    first, second, third, fourth = gl.inline_asm_elementwise(
        """{
        .reg .b32 one, low, high, bias;
        mov.b32 one, 0x3F803F80;
        prmt.b32 low, $4, $4, 0x1100;
        prmt.b32 high, $4, $4, 0x3322;
        lop3.b32 bias, low, 0x00800080, 0xC300C300, 0xEA;
        lop3.b32 low, low, 0x007F007F, 0x43004300, 0xEA;
        fma.rn.bf16x2 low, low, one, bias;
        lop3.b32 bias, high, 0x00800080, 0xC300C300, 0xEA;
        lop3.b32 high, high, 0x007F007F, 0x43004300, 0xEA;
        fma.rn.bf16x2 high, high, one, bias;
        mov.b32 {$0, $1}, low;
        mov.b32 {$2, $3}, high;
        }""",
        "=h,=h,=h,=h,r",
        [loaded[0]],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        is_pure=True,
        pack=1,
    )
    buffer.store(gl.join(gl.join(first, third), gl.join(second, fourth)).reshape(buffer.shape))
    scale_buffer.store(loaded[1])


@gluon.jit
def _attend_codes(queries, cache, table, piece, heads: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr):
    """`_attend` for an 8-bit cache. The tensor cores multiply codes, and the scales go on the scores and the weights.

    Codes wait a step in registers. Values are widened during the keys' product, and the next keys during theirs.
    """
    first_token, tokens, position, begin, end = piece
    STEP: gl.constexpr = tile.positions
    by_position: gl.constexpr = accumulator_layout(tile.rows, STEP, tile.warps, tile.wgmma)
    by_dim: gl.constexpr = accumulator_layout(tile.rows, heads.dim, tile.warps, tile.wgmma)
    keys = gl.allocate_shared_memory(gl.bfloat16, [STEP, heads.dim], operand_layout())
    values = gl.allocate_shared_memory(gl.bfloat16, [STEP, heads.dim], operand_layout())
    key_scales = gl.allocate_shared_memory(gl.float32, [STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    value_scales = gl.allocate_shared_memory(gl.float32, [STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    words = cache.to(gl.pointer_type(gl.int32)) + gl.program_id(0) * (BLOCK * (2 * heads.dim + SCALE_BYTES) // 4)
    first_blocks = _look_up_codes(table, begin, end, heads.dim, tile)
    blocks = _look_up_codes(table, begin + STEP, end, heads.dim, tile)
    await_inputs(CHAINED)
    next_keys = _load_codes(words, first_blocks, end - begin, 0, heads, tile)
    next_values = _load_codes(words, first_blocks, end - begin, 1, heads, tile)
    offsets, live = _query_rows(first_token, tokens, row_layout(heads.dim, tile.warps), heads, tile)
    queries = gl.load(queries + offsets, live, 0.0)
    if tile.wgmma:  # the codes need the registers
        queries = gl.allocate_shared_memory(gl.bfloat16, queries.shape, operand_layout(), queries)
    else:
        queries = gl.convert_layout(queries, gl.DotOperandLayout(0, by_position, 2))
    _widen(keys, key_scales, next_keys)
    next_keys = _load_codes(words, blocks, end - begin - STEP, 0, heads, tile)

    zeros = gl.full([tile.rows, STEP], 0.0, gl.float32, by_position)
    total = gl.full([tile.rows, heads.dim], 0.0, gl.float32, by_dim)
    peak = gl.full([tile.rows], LOWEST, gl.float32, gl.SliceLayout(1, by_position))
    mass = gl.zeros_like(peak)
    for start in range(begin, end, STEP):
        publish_stores(tile.wgmma)
        pending_scores = multiply(queries, keys.permute((1, 0)), zeros, by_position, tile.wgmma, False)
        _widen(values, value_scales, next_values)
        next_values = _load_codes(words, blocks, end - start - STEP, 1, heads, tile)
        blocks = _look_up_codes(table, start + 2 * STEP, end, heads.dim, tile)
        scores = finished(pending_scores, tile.wgmma) * key_scales.load(gl.SliceLayout(0, by_position))[None, :]
        weights, peak, mass, decay = _softmax_step(scores, peak, mass, start, position, heads, tile)
        total *= gl.convert_layout(decay, gl.SliceLayout(1, by_dim))[:, None]
        publish_stores(tile.wgmma)
        weights *= value_scales.load(gl.SliceLayout(0, by_position))[None, :]
        left = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, by_dim, 2))
        pending_total = multiply(left, values, total, by_dim, tile.wgmma)
        _widen(keys, key_scales, next_keys)
        next_keys = _load_codes(words, blocks, end - start - 2 * STEP, 0, heads, tile)
        total = finished(pending_total, tile.wgmma)
    tl.debug_barrier()  # what follows may reuse the buffers' memory
    by_row: gl.constexpr = gl.SliceLayout(1, by_dim)
    return total, gl.convert_layout(peak, by_row), gl.convert_layout(mass, by_row)


@gluon.jit
def _partial(partials, piece, layout: gl.constexpr, heads: gl.constexpr, tile: gl.constexpr):
    """Pointers to a piece's result for this KV head, and to the log of each row's mass."""
    base = partials + (piece * heads.kv + gl.program_id(0)) * (tile.rows * (heads.dim + 1))
    rows = gl.arange(0, tile.rows, gl.SliceLayout(1, layout))[:, None]
    dims = gl.arange(0, heads.dim, gl.SliceLayout(0, layout))[None, :]
    return base + rows * heads.dim + dims, base + tile.rows * heads.dim + rows, rows


@gluon.jit
def _merge(partials, first_piece, pieces, tokens, layout: gl.constexpr, heads: gl.constexpr, tile: gl.constexpr):
    total = gl.full([tile.rows, heads.dim], 0.0, gl.float32, layout)
    peak = gl.full([tile.rows, 1], LOWEST, gl.float32, layout)
    mass = gl.zeros_like(peak)
    for piece in range(first_piece, first_piece + pieces):
        results, log_masses, rows = _partial(partials, piece, layout, heads, tile)
        live = rows < tokens * (heads.queries // heads.kv)
        log_mass = gl.load(log_masses, live, 0.0, cache_modifier=".cg")
        result = gl.load(results, live, 0.0, cache_modifier=".cg")
        new_peak = gl.maximum(peak, log_mass)
        decay, weight = gl.exp2(peak - new_peak), gl.exp2(log_mass - new_peak)
        total, mass, peak = total * decay + result * weight, mass * decay + weight, new_peak
    return total * (1.0 / mass)


@gluon.jit
def paged_attention(
    queries, cache, work, tables, partials, arrivals, out,
    heads: gl.constexpr, tile: gl.constexpr, CHAINED: gl.constexpr,
):  # fmt: skip
    piece = gl.program_id(1)
    work += piece * PIECE_WORDS
    first_token, tokens, position = gl.load(work), gl.load(work + 1), gl.load(work + 2)
    table, begin, end = tables + gl.load(work + 3), gl.load(work + 4), gl.load(work + 5)
    first_piece, pieces = gl.load(work + 6), gl.load(work + 7)
    if tokens > 0:
        layout: gl.constexpr = row_layout(heads.dim, tile.warps)
        extent = (first_token, tokens, position, begin, end)
        if cache.dtype.element_ty == gl.int8:
            total, peak, mass = _attend_codes(queries, cache, table, extent, heads, tile, CHAINED)
        else:
            cache += gl.program_id(0) * (BLOCK * 2 * heads.dim)
            total, peak, mass = _attend(queries, cache, table, extent, heads, tile, CHAINED)
        mass = gl.maximum(mass, 1e-30)
        total *= (1.0 / mass)[:, None]
        if pieces == 1:
            offsets, live = _query_rows(first_token, tokens, layout, heads, tile)
            gl.store(out + offsets, gl.convert_layout(total.to(gl.bfloat16), layout), live)
        else:
            by_dim: gl.constexpr = total.type.layout
            results, log_masses, index = _partial(partials, piece, by_dim, heads, tile)
            wanted = index < tokens * (heads.queries // heads.kv)
            gl.store(results, total, wanted)
            gl.store(log_masses, (peak + gl.log2(mass))[:, None], wanted)
            tl.debug_barrier()  # one thread then releases the whole program's stores, and acquires the others'
            counter = arrivals + first_piece * heads.kv + gl.program_id(0)
            if gl.atomic_add(counter, 1, sem="acq_rel") == pieces - 1:
                gl.store(counter, 0)
                merged = _merge(partials, first_piece, pieces, tokens, layout, heads, tile)
                offsets, live = _query_rows(first_token, tokens, layout, heads, tile)
                gl.store(out + offsets, merged.to(gl.bfloat16), live)


def attend(
    card: Card,
    tile: AttentionTile,
    queries: Tensor,
    cache: Tensor,
    work: Tensor,
    tables: Tensor,
    arrivals: Tensor,
    scale: float,
) -> Tensor:
    """Attention of `queries` [tokens, heads, dim] over one layer's `cache`, in bfloat16 or in 8 bits.

    `arrivals` [pieces that may be split, kv heads] holds zeros, and is left so. Rows of padding are left unwritten.
    """
    heads = _Heads(queries.shape[1], cache.shape[1], queries.shape[2], scale * math.log2(math.e))
    partials = torch.empty(arrivals.numel(), tile.rows, heads.dim + 1, dtype=torch.float32, device=queries.device)
    out = torch.empty_like(queries)
    arguments = (queries, cache, work, tables, partials, arrivals, out, heads, tile)
    launch(card, paged_attention, (heads.kv, len(work)), *arguments, num_warps=tile.warps)
    return out

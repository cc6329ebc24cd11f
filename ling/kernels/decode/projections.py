"""The phases that are one dense matrix each. Every `load_` function is the loader's side of the phase below it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import exchange, mailbox, ptx, residual, rows, staging, tiles, warp
from ling.kernels.decode.arguments import Model, Packed
from ling.kernels.decode.geometry import MATH_WARPS, TILE_ROWS, WINDOW_BLOCKS
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, even_share, stamp

LOG2_E = gl.constexpr(1.4426950408889634)


@gluon.jit
def dealt(me: Thread, BEFORE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """This program's first tile, when tiles are dealt round the programs and BEFORE have been dealt in this layer."""
    tile = me.program - BEFORE % G.programs
    return gl.where(tile < 0, tile + G.programs, tile)


@gluon.jit
def load_dealt(
    me: Thread, cursor: Cursor, matrix: Packed, layer: gl.tensor, first: gl.tensor, T: gl.constexpr, G: gl.constexpr
) -> Cursor:
    for tile in range(first, T.tiles, G.programs):
        cursor = tiles.load(me, cursor, matrix, layer * T.tiles + tile, T, G)
    return cursor


@gluon.jit
def qkv(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    T: gl.constexpr = G.shape.qkv
    if T.tiles >= G.programs or me.program < T.tiles:
        staging.stage_normed(me, me.mail + G.mail.hidden, model.attention_norm + layer * G.shape.hidden, G)
    stamp(me, 0, G)
    for tile in range(me.program, T.tiles, G.programs):
        cursor, pooled = tiles.multiply_whole(me, cursor, T, G)
        if tiles.finishes(me):
            column, pair, live = tiles.output(me, G)
            low, high = tiles.normed_total(me, pooled, T, G)
            cell = me.mail + G.mail.qkv + (column * T.tiles + tile) * 8 + pair
            mailbox.send(cell, ptx.pack(low, high), me.tag, live)
    return cursor


@gluon.jit
def into_residual(
    me: Thread, cursor: Cursor, BOX: gl.constexpr, LAST: gl.constexpr, T: gl.constexpr, G: gl.constexpr
) -> Cursor:
    """Attention's output projection or a dense MLP's down projection, of the rows in BOX, a window at a time."""
    LINES: gl.constexpr = min(T.lines, WINDOW_BLOCKS // MATH_WARPS)
    for tile in range(residual.first_tile(me, G), T.tiles, G.programs):
        sums = tiles.zero_sums(G)
        for first in range(0, T.blocks, WINDOW_BLOCKS):
            blocks = gl.minimum(T.blocks - first, WINDOW_BLOCKS)
            staging.stage(me, me.mail + BOX + first * 32, blocks, (), T.blocks, LINES, G)
            cursor, sums = tiles.multiply(me, cursor, sums, blocks, T, G)
        cursor = residual.add(me, cursor, sums, tile, False, LAST, T, G)
    return cursor


@gluon.jit
def sigmoid(x: gl.tensor) -> gl.tensor:
    return ptx.reciprocal(1.0 + ptx.exp2(x * -LOG2_E))


@gluon.jit
def activation(me: Thread, pooled: gl.tensor, weight: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """A tile is 8 gate rows and their 8 up rows, so the threads of its first four pairs get an activation."""
    low, high = tiles.normed_total(me, pooled, T, G)
    up_low, up_high = warp.swap(low * weight, 4), warp.swap(high * weight, 4)
    return ptx.pack(low * sigmoid(low) * up_low, high * sigmoid(high) * up_high)


@gluon.jit
def gate_up(me: Thread, cursor: Cursor, first: gl.tensor, SHARED: gl.constexpr, G: gl.constexpr) -> Cursor:
    """The first half of the dense or the shared MLP, on the staged hidden states."""
    T: gl.constexpr = G.shape.shared_up if SHARED else G.shape.dense_up
    for tile in range(first, T.tiles, G.programs):
        cursor, pooled = tiles.multiply_whole(me, cursor, T, G)
        if tiles.finishes(me):
            column, pair, live = tiles.output(me, G)
            place = tile * G.rows + column if SHARED else column * T.tiles + tile  # as their readers' lanes lie
            cell = me.mail + G.mail.dense + place * 4 + pair
            mailbox.send(cell, activation(me, pooled, 1.0, T, G), me.tag, live & (pair < 4))
    return cursor


@gluon.jit
def load_head(me: Thread, cursor: Cursor, model: Model, G: gl.constexpr) -> Cursor:
    first, end = even_share(G.shape.head.tiles, me.program, G.programs)
    for tile in range(first, end):
        cursor = tiles.load(me, cursor, model.head, tile, G.shape.head, G)
    return cursor


@gluon.jit
def head(me: Thread, cursor: Cursor, model: Model, logits: gl.tensor, G: gl.constexpr) -> Cursor:
    """Writes the part of `logits` [rows of the launch, padded vocabulary] that this program then samples from."""
    T: gl.constexpr = G.shape.head
    staging.stage_normed(me, me.mail + G.mail.hidden, model.final_norm, G)
    stamp(me, 0, G)
    column, pair, live = tiles.output(me, G)
    target = logits + rows.at(me, column, G).index * (T.tiles * TILE_ROWS) + pair * 2
    first, end = even_share(T.tiles, me.program, G.programs)
    routes = exchange.routes(me, G)
    for tile in range(first, end):
        cursor, pooled = tiles.multiply_whole(me, cursor, T, G)
        if tiles.finishes(me):
            low, high = tiles.normed_total(me, pooled, T, G)
            low, high = low * G.shape.logit_scale, high * G.shape.logit_scale
            if G.shape.ranks > 1:
                exchange.share_logits(me, routes, tile, low, high, G)
            else:
                ptx.store(target + tile * TILE_ROWS, low, live)
                ptx.store(target + tile * TILE_ROWS + 1, high, live)
    if G.shape.ranks > 1:
        exchange.gather_logits(me, logits, G)
    return cursor

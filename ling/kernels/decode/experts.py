"""The routed experts. Each chosen expert is read once, however many rows chose it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, residual, ring, routing, staging, tiles, warp
from ling.kernels.decode.arguments import Model
from ling.kernels.decode.geometry import MATH_WARPS
from ling.kernels.decode.projections import activation
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, even_share, stamp


@gluon.jit
def _stacked_tile(layer: gl.tensor, expert: gl.tensor, tile: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return (layer * G.shape.experts + expert) * T.tiles + tile


@gluon.jit
def _up_share(me: Thread, G: gl.constexpr) -> gl.tuple:
    """This program's run of the chosen experts' gate and up tiles."""
    experts, _ = routing.totals(me, G)
    return even_share(experts * G.shape.experts_up.tiles, me.program, G.programs)


@gluon.jit
def load_up(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    T: gl.constexpr = G.shape.experts_up
    first, end = _up_share(me, G)
    for work in range(first, end):
        tile = _stacked_tile(layer, routing.choice(me, work // T.tiles, G).expert, work % T.tiles, T, G)
        cursor = tiles.load(me, cursor, model.experts_up, tile, T, G)
    return cursor


@gluon.jit
def up(me: Thread, cursor: Cursor, G: gl.constexpr) -> Cursor:
    """Sends each pair's activations, already times the expert's weight."""
    T: gl.constexpr = G.shape.experts_up
    column, pair, live = tiles.output(me, G)
    first, end = _up_share(me, G)
    for work in range(first, end):
        chosen = routing.choice(me, work // T.tiles, G)
        number, used = routing.pair_of(chosen, column)
        used &= live
        finishes = warp.ballot(used) != 0
        weight = 0.0
        if finishes:
            weight = routing.expert_weight(me, column, chosen.expert, G)
        cursor, pooled = tiles.multiply_whole(me, cursor, T, G)
        if finishes:
            cell = me.mail + G.mail.activations + (number * T.tiles + work % T.tiles) * 4 + pair
            mailbox.send(cell, activation(me, pooled, weight, G), me.tag, used & (pair < 4))
    return cursor


@gluon.constexpr_function
def _experts_in_slot(T: gl.constexpr) -> int:
    """Quantised down tiles are small, so several experts' share a slot."""
    return 1 if T.bits == 16 else max(1, min(16, T.slot_blocks // T.blocks))


@gluon.jit
def load_down(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    T: gl.constexpr = G.shape.experts_down
    SHARED: gl.constexpr = G.shape.shared_down
    TOGETHER: gl.constexpr = _experts_in_slot(T)
    experts, _ = routing.totals(me, G)
    for tile in range(residual.first_tile(me, G), T.tiles, G.programs):
        if SHARED.tiles > 0:
            cursor = tiles.load(me, cursor, model.shared_down, layer * SHARED.tiles + tile, SHARED, G)
        for first in range(0, experts, TOGETHER):
            if TOGETHER == 1:
                stacked = _stacked_tile(layer, routing.choice(me, first, G).expert, tile, T, G)
                cursor = tiles.load(me, cursor, model.experts_down, stacked, T, G)
            else:
                place = me.lane >> 1
                exists = (place < TOGETHER) & (first + place < experts)
                expert = routing.choice(me, gl.where(exists, first + place, 0), G).expert
                source, offset, size = tiles.piece(
                    model.experts_down,
                    _stacked_tile(layer, expert, tile, T, G),
                    0,
                    gl.where(exists, T.blocks, 0),
                    place * T.blocks,
                    me.lane & 1,
                    T,
                )
                cursor = ring.fill(me, cursor, source, offset, size, G)
    return cursor


@gluon.jit
def _pair_line(me: Thread, number: gl.tensor, j: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return staging.line(me, j * G.pair_lines + (number & (G.pair_lines - 1)), G)


@gluon.jit
def _stage_pairs(me: Thread, first: gl.tensor, pairs: gl.tensor, G: gl.constexpr) -> None:
    T: gl.constexpr = G.shape.experts_down
    cells = me.mail + G.mail.activations + first * (T.blocks * 32)
    words = staging.receive_rows(me, cells, pairs - first, T.blocks, T.blocks, G.pairs_at_once, T.lines)
    for i in gl.static_range(len(words)):
        ptx.store_shared(_pair_line(me, first + i // T.lines, i % T.lines, G) + me.lane * 4, words[i])
    warp.synchronize()


@gluon.jit
def _multiply_down(me: Thread, cursor: Cursor, sums: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Adds one tile of every chosen expert.

    A row that did not choose an expert multiplies it by zeros, so each row's sum runs over its own experts in rising
    order, whatever its neighbours chose.
    """
    T: gl.constexpr = G.shape.experts_down
    TOGETHER: gl.constexpr = _experts_in_slot(T)
    SLOT_LINES: gl.constexpr = T.slot_blocks // MATH_WARPS
    experts, pairs = routing.totals(me, G)
    staged = 0
    for index in range(experts):
        chosen = routing.choice(me, index, G)
        while staged < chosen.first_pair + ptx.count_bits(chosen.rows):
            _stage_pairs(me, staged, pairs, G)
            stamp(me, 12, G)
            staged += G.pairs_at_once
        place = index % TOGETHER
        for j in gl.static_range(T.lines):
            if j % SLOT_LINES == 0 and (TOGETHER == 1 or place == 0):
                ring.take(me, cursor, G)
            lines = ()
            for group in gl.static_range(len(sums)):
                number, used = routing.pair_of(chosen, tiles.input_column(me, group, G))
                lines = lines + (gl.where(used, _pair_line(me, number, j, G), me.shared + G.shared.zeros),)
            if T.blocks % MATH_WARPS == 0 or j * MATH_WARPS + me.warp < T.blocks:
                block = place * T.blocks + j % SLOT_LINES * MATH_WARPS + me.warp
                sums = tiles.multiply_block(me, sums, ring.address(me, cursor, G), block, lines, T.bits)
            if j % SLOT_LINES == SLOT_LINES - 1 or j == T.lines - 1:
                if (place == TOGETHER - 1) | (index == experts - 1):
                    cursor = ring.release(me, cursor, G)
    return cursor, sums


@gluon.jit
def down(me: Thread, cursor: Cursor, G: gl.constexpr) -> Cursor:
    """The shared expert comes first: its activations are ready while the others' are on their way."""
    for tile in range(residual.first_tile(me, G), G.shape.experts_down.tiles, G.programs):
        sums = tiles.zero_sums(G)
        if G.shape.shared_down.tiles > 0:
            cursor, sums = residual.multiply_from(me, cursor, sums, G.mail.dense, G.shape.shared_down, G)
        stamp(me, 11, G)
        cursor, sums = _multiply_down(me, cursor, sums, G)
        cursor = residual.add(me, cursor, sums, tile, G.mail.hidden, me.tag + 1, G)
    return cursor

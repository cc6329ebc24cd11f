"""The routed experts. Each chosen expert is read once, however many rows chose it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import exchange, mailbox, ptx, residual, ring, routing, staging, tiles, warp
from ling.kernels.decode.arguments import Model, Packed
from ling.kernels.decode.geometry import LINE_PITCH, MATH_WARPS
from ling.kernels.decode.projections import activation
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.routing import Choice
from ling.kernels.decode.thread import Thread, even_share, stamp


@gluon.jit
def _find(
    model: Model, layer: gl.tensor, expert: gl.tensor, tile: gl.tensor, DOWN: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """A stack that holds a tile of an expert's up or DOWN matrix, and the tile's number in it."""
    index = layer * G.shape.own_experts + expert
    if G.shape.expert_table:  # the expert may be in a slot on the GPU, or in the host's memory
        addresses = model.expert_addresses + index * 4 + (2 if DOWN else 0)
        return Packed(gl.load(addresses), gl.load(addresses + 1)), tile
    elif DOWN:
        return model.experts_down, index * G.shape.experts_down.tiles + tile
    else:
        return model.experts_up, index * G.shape.experts_up.tiles + tile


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
        stack, tile = _find(model, layer, routing.choice(me, work // T.tiles, G).expert, work % T.tiles, False, G)
        cursor = tiles.load(me, cursor, stack, tile, T, G)
    return cursor


@gluon.jit
def count_uses(me: Thread, model: Model, layer: gl.tensor, G: gl.constexpr) -> None:
    """Tells the host which experts are worth keeping on the GPU."""
    if G.shape.expert_table and (me.program == 0) & (me.warp == MATH_WARPS - 1):
        experts, _ = routing.totals(me, G)
        for first in range(0, experts, 32):
            expert = routing.choice(me, gl.minimum(first + me.lane, experts - 1), G).expert
            ptx.count(model.expert_uses + layer * G.shape.own_experts + expert, first + me.lane < experts)


@gluon.jit
def up(me: Thread, cursor: Cursor, G: gl.constexpr) -> Cursor:
    """Sends each pair's activations, already times the expert's weight."""
    T: gl.constexpr = G.shape.experts_up
    column, pair, live = tiles.output(me, G)
    first, end = _up_share(me, G)
    while first < end:
        index = first // T.tiles
        stop = gl.minimum(end, (index + 1) * T.tiles)
        chosen = routing.choice(me, index, G)
        number, used = routing.pair_of(chosen, column)
        used &= live
        finishes = warp.ballot(used) != 0
        weight = routing.weight_parts(me, column, exchange.first_expert(me, G) + chosen.expert, finishes, G)
        cells = me.mail + G.mail.activations + (number - index) * (T.tiles * 4) + pair
        for work in range(first, stop):
            cursor, pooled = tiles.multiply_whole(me, cursor, T, G, chosen.rows)
            if finishes:
                result = activation(me, pooled, routing.weight(weight, G), T, G)
                mailbox.send(cells + work * 4, result, me.tag, used & (pair < 4))
        first = stop
    return cursor


@gluon.constexpr_function
def _experts_in_slot(T: gl.constexpr) -> int:
    """Quantised down tiles are small, so several experts' share a slot."""
    return 1 if T.bits == 16 else max(1, min(4, T.slot_blocks // T.blocks))


@gluon.jit
def _next_group(me: Thread, first: gl.tensor, experts: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The experts from `first` on that share a slot: their choices (of no rows, where there is room to spare), how
    many they are, and where their pairs end."""
    leader = routing.choice(me, first, G)
    choices, count, pairs_end = (leader,), 1, leader.first_pair + ptx.count_bits(leader.rows)
    for place in gl.static_range(1, _experts_in_slot(G.shape.experts_down)):
        chosen = routing.choice(me, first + place, G)
        end = chosen.first_pair + ptx.count_bits(chosen.rows)
        joins = (first + place < experts) & (end - leader.first_pair <= G.pairs_in_slot)
        choices = choices + (Choice(chosen.expert, chosen.first_pair, gl.where(joins, chosen.rows, 0)),)
        count, pairs_end = count + joins.to(gl.int32), gl.where(joins, end, pairs_end)
    return choices, count, pairs_end


@gluon.jit
def load_down(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    T: gl.constexpr = G.shape.experts_down
    experts, _ = routing.totals(me, G)
    for tile in range(residual.first_tile(me, G), T.tiles, G.programs):
        first = 0
        while first < experts:
            choices, count, _pairs_end = _next_group(me, first, experts, G)
            if len(choices) == 1:
                stack, stacked = _find(model, layer, choices[0].expert, tile, True, G)
                cursor = tiles.load(me, cursor, stack, stacked, T, G)
            else:
                place = gl.minimum(me.lane >> 1, count - 1)
                stack, stacked = _find(model, layer, routing.choice(me, first + place, G).expert, tile, True, G)
                blocks = gl.where(me.lane < 2 * count, T.blocks, 0)
                source, offset, size = tiles.piece(stack, stacked, 0, blocks, place * T.blocks, me.lane & 1, T)
                cursor = ring.fill(me, cursor, source, offset, size, G)
            first += count
    return cursor


@gluon.jit
def _pair_line(me: Thread, number: gl.tensor, j: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return staging.line(me, j * G.pair_lines + (number & (G.pair_lines - 1)), G)


@gluon.jit
def _pair_cells(me: Thread, first: gl.tensor, pairs: gl.tensor, G: gl.constexpr) -> gl.tuple:
    T: gl.constexpr = G.shape.experts_down
    return staging.row_cells(
        me, me.mail + G.mail.activations, first, pairs, T.blocks, T.blocks, G.pairs_at_once, T.lines
    )


@gluon.jit
def _request_pairs(me: Thread, first: gl.tensor, pairs: gl.tensor, G: gl.constexpr) -> gl.tuple:
    cells, wanted = _pair_cells(me, first, pairs, G)
    return mailbox.request(cells, wanted, me.tag)


@gluon.jit
def _stage_pairs(me: Thread, first: gl.tensor, pairs: gl.tensor, requested: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Stages the activations that were requested, and requests the next."""
    LINES: gl.constexpr = G.shape.experts_down.lines
    words = mailbox.collect(_pair_cells(me, first, pairs, G)[0], requested, me.tag)
    for i in gl.static_range(len(words)):
        ptx.store_shared(_pair_line(me, first, i % LINES, G) + i // LINES * LINE_PITCH + me.lane * 4, words[i])
    warp.synchronize()
    if G.pairs_at_once < G.rows * G.shape.experts_per_token:
        requested = _request_pairs(me, first + G.pairs_at_once, pairs, G)
    return requested


@gluon.jit
def _multiply_group(
    me: Thread, cursor: Cursor, sums: gl.tuple, choices: gl.tuple, count: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A row that did not choose an expert multiplies it by zeros, so each row's sum runs over its own experts in
    rising order, whatever its neighbours chose."""
    T: gl.constexpr = G.shape.experts_down
    SLOT_LINES: gl.constexpr = T.slot_blocks // MATH_WARPS
    for first in gl.static_range(0, T.lines, SLOT_LINES):
        slot = ring.take(me, cursor, G)
        for place in gl.static_range(len(choices)):
            _expert, _first_pair, rows = choices[place]
            for j in gl.static_range(first, min(first + SLOT_LINES, T.lines)):
                if T.blocks % MATH_WARPS == 0 or j * MATH_WARPS + me.warp < T.blocks:
                    inputs = ()
                    for group in gl.static_range(len(sums)):
                        number, used = routing.pair_of(choices[place], tiles.input_column(me, group, G))
                        line = gl.where(used, _pair_line(me, number, j, G), me.shared + G.shared.zeros)
                        inputs = inputs + (tiles.staged_input(me, line),)
                    # A spare place holds stale bytes, perhaps NaN, so the first place is read instead.
                    block = gl.where(place < count, place * T.blocks, 0) + (j - first) * MATH_WARPS + me.warp
                    sums = tiles.multiply_block(me, sums, slot, block, inputs, T, rows)
        cursor = tiles.release(me, cursor, sums, G)
    return cursor, sums


@gluon.jit
def down(me: Thread, cursor: Cursor, G: gl.constexpr) -> Cursor:
    experts, pairs = routing.totals(me, G)
    for tile in range(residual.first_tile(me, G), G.shape.experts_down.tiles, G.programs):
        sums, first, staged = tiles.zero_sums(G), 0, 0
        requested = _request_pairs(me, 0, pairs, G)
        while first < experts:
            choices, count, pairs_end = _next_group(me, first, experts, G)
            while staged < pairs_end:
                requested = _stage_pairs(me, staged, pairs, requested, G)
                if staged == 0:
                    stamp(me, 12, G)
                staged += G.pairs_at_once
            cursor, sums = _multiply_group(me, cursor, sums, choices, count, G)
            first += count
        cursor = residual.add(me, cursor, sums, tile, G.shape.shared_down.tiles > 0, True, G.shape.experts_down, G)
    return cursor

"""The router, and the choice of experts.

Every program repeats the choice, which saves a hand-over, and ends with the same plan: its rank's chosen experts in
rising order, each with a mask of the rows that chose it. A (row, expert) pair's number is its place in that order.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import exchange, mailbox, ptx, tiles, warp
from ling.kernels.decode.arguments import Model
from ling.kernels.decode.geometry import MATH_WARPS, TILE_ROWS
from ling.kernels.decode.projections import LOG2_E, sigmoid
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, loader_barrier, math_barrier, stamp
from ling.kernels.decode.warp import LOWEST


class Choice(NamedTuple):
    expert: gl.tensor  # among this rank's
    first_pair: gl.tensor
    rows: gl.tensor  # bit mask


@gluon.jit
def _plan(me: Thread, G: gl.constexpr) -> gl.tensor:
    """Layers alternate between two plans, as the loader may still be reading the one before."""
    return me.shared + G.shared.plans + (me.tag & 1) * G.plan_bytes


@gluon.jit
def totals(me: Thread, G: gl.constexpr) -> gl.tuple:
    """How many experts, and how many pairs."""
    return ptx.load_shared2(_plan(me, G))


@gluon.jit
def choice(me: Thread, index: gl.tensor, G: gl.constexpr) -> Choice:
    packed, rows = ptx.load_shared2(_plan(me, G) + 8 + index * 8)
    return Choice(packed & 0xFFFF, packed >> 16, rows)


@gluon.jit
def pair_of(chosen: Choice, column: gl.tensor) -> gl.tuple:
    """The number of a row's pair with this expert, and whether there is one."""
    return chosen.first_pair + warp.bits_below(chosen.rows, column), (chosen.rows >> column) & 1 != 0


@gluon.jit
def _score_cell(me: Thread, column: gl.tensor, expert: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """Laid out so that lanes read neighbouring cells and each gets a run of experts."""
    RUN: gl.constexpr = G.shape.experts // 32
    expert = expert.to(gl.uint32)
    return me.mail + G.mail.scores + column * G.shape.experts + (expert % RUN * 32 + expert // RUN).to(gl.int32)


@gluon.jit
def score(me: Thread, cursor: Cursor, first: gl.tensor, G: gl.constexpr) -> Cursor:
    for tile in range(first, G.shape.router.tiles, G.programs):
        cursor, pooled = tiles.multiply_whole(me, cursor, G.shape.router, G)
        if tiles.finishes(me):
            column, pair, live = tiles.output(me, G)
            logits = tiles.normed_total(me, pooled, G.shape.router, G)
            for i in gl.static_range(2):
                value = logits[i] if G.shape.softmax_router else sigmoid(logits[i])
                mailbox.send(_score_cell(me, column, tile * TILE_ROWS + pair * 2 + i, G), value, me.tag, live)
    return cursor


@gluon.jit
def _share(value: gl.tensor, largest: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return ptx.exp2((value - largest) * LOG2_E) if G.shape.softmax_router else value


@gluon.jit
def weight_parts(me: Thread, column: gl.tensor, expert: gl.tensor, wanted: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Starts fetching what `weight` needs, which takes a microsecond while weights are streaming."""
    largest, factor = ptx.load_shared2(me.shared + G.shared.gates + column * 8)
    return mailbox.reread(_score_cell(me, column, expert, G), wanted), largest, factor


@gluon.jit
def weight(parts: gl.tuple, G: gl.constexpr) -> gl.tensor:
    value, largest, factor = [ptx.as_float(ptx.opaque(word)) for word in parts]
    return _share(value, largest, G) * factor


@gluon.jit
def _descending(keys: gl.tuple) -> gl.tuple:
    """Sorts one lane's keys, and adds LOWEST at the end."""
    ordered = ()
    for i in gl.static_range(len(keys)):
        key, merged = keys[i], ()
        for j in gl.static_range(i):
            merged = merged + (gl.maximum(ordered[j], key),)
            key = gl.minimum(ordered[j], key)
        ordered = merged + (key,)
    return ordered + (gl.to_tensor(LOWEST),)


@gluon.jit
def _in_kept_group(me: Thread, first: gl.tensor, second: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """A group is scored by the sum of its best two; `first` and `second` are this lane's."""
    LANES: gl.constexpr = 32 // G.shape.expert_groups
    for bit in gl.static_range(5):
        if (1 << bit) < LANES:
            other_first, other_second = warp.swap(first, 1 << bit), warp.swap(second, 1 << bit)
            second = gl.maximum(gl.minimum(first, other_first), gl.maximum(second, other_second))
            first = gl.maximum(first, other_first)
    mine = warp.sort_key(warp.key_value(first) + warp.key_value(second))
    better = 0
    for leader in gl.static_range(0, 32, LANES):
        other = warp.from_lane(mine, leader)
        better += ((other > mine) | ((other == mine) & (leader + LANES <= me.lane))).to(gl.int32)
    return better < G.shape.kept_groups


@gluon.jit
def _top(me: Thread, keys: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Whether each of this lane's experts is chosen. Ties go to the lower id."""
    COUNT: gl.constexpr = G.shape.experts_per_token
    queue = _descending(keys)
    kept = True
    if G.shape.kept_groups < G.shape.expert_groups:
        kept = _in_kept_group(me, queue[0], queue[1], G)
        queue = [gl.where(kept, key, LOWEST) for key in queue]
    taken, threshold = 0, 0
    for _ in gl.static_range(COUNT):
        best = warp.max_int(queue[0])
        mine = queue[0] == best
        threshold = gl.where(taken < COUNT, best, threshold)
        taken += warp.count(mine)
        rest = ()
        for i in gl.static_range(len(keys)):
            rest = rest + (gl.where(mine, queue[i + 1], queue[i]),)
        queue = rest + (queue[len(keys)],)
    chosen = [kept & (key >= threshold) for key in keys]
    if (taken > COUNT) | (warp.ballot(queue[0] == threshold) != 0):
        above, tied = 0, 0
        for i in gl.static_range(len(keys)):
            above += (kept & (keys[i] > threshold)).to(gl.int32)
            tied += (kept & (keys[i] == threshold)).to(gl.int32)
        room = COUNT - warp.sum_int(above) - (warp.running_sum(tied, me.lane) - tied)
        exact = ()
        for i in gl.static_range(len(keys)):
            exact = exact + (chosen[i] & ((keys[i] > threshold) | (room > 0)),)
            room -= (keys[i] == threshold).to(gl.int32)
        chosen = exact
    return chosen


@gluon.jit
def _choose_for_row(me: Thread, column: gl.tensor, bias: gl.tuple, G: gl.constexpr) -> None:
    RUN: gl.constexpr = G.shape.experts // 32
    cells, wanted = (), ()
    for i in gl.static_range(RUN):
        cells, wanted = cells + (_score_cell(me, column, me.lane * RUN + i, G),), wanted + (gl.to_tensor(True),)
    values = [ptx.as_float(word) for word in mailbox.receive(cells, wanted, me.tag)]
    stamp(me, 8, G)
    keys, largest = (), values[0]
    for i in gl.static_range(RUN):
        keys = keys + (warp.sort_key(values[i] + bias[i]),)
        largest = gl.maximum(largest, values[i])
    if G.shape.softmax_router:
        largest = warp.max_float(largest)
    chosen = _top(me, keys, G)
    total = 0.0
    for i in gl.static_range(RUN):
        ptx.or_shared(me.shared + G.shared.choosers + (me.lane * RUN + i) * 4, 1 << column, chosen[i])
        total += gl.where(chosen[i], _share(values[i], largest, G), 0.0)
    factor = G.shape.routed_scale * ptx.reciprocal(warp.sum_float(total) + 1e-20)
    ptx.store_shared2(me.shared + G.shared.gates + column * 8, largest, factor, me.lane == 0)


@gluon.jit
def clear_choosers(me: Thread, G: gl.constexpr) -> None:
    for i in gl.static_range(G.shape.experts // 32):
        ptx.store_shared(me.shared + G.shared.choosers + (i * 32 + me.lane) * 4, 0)


@gluon.jit
def _write_plan(me: Thread, first_expert: gl.tensor, G: gl.constexpr) -> None:
    RUN: gl.constexpr = G.shape.experts // 32
    expert = me.lane * RUN - first_expert
    masks, counts, mine = (), (), 0  # experts in the low half of a count, pairs in the high half
    for i in gl.static_range(RUN):
        mask = ptx.load_shared(me.shared + G.shared.choosers + (me.lane * RUN + i) * 4)
        masks = masks + (gl.where((expert + i >= 0) & (expert + i < G.shape.own_experts), mask, 0),)
        counts = counts + (mine,)
        mine += (masks[i] != 0).to(gl.int32) + (ptx.count_bits(masks[i]) << 16)
    end = warp.running_sum(mine, me.lane)
    for i in gl.static_range(RUN):
        before = end - mine + counts[i]
        entry = _plan(me, G) + 8 + (before & 0xFFFF) * 8
        ptx.store_shared2(entry, (before & -65536) | (expert + i), masks[i], masks[i] != 0)
    ptx.store_shared2(_plan(me, G), end & 0xFFFF, end >> 16, me.lane == 31)
    warp.synchronize()
    clear_choosers(me, G)


@gluon.jit
def choose(me: Thread, model: Model, layer: gl.tensor, G: gl.constexpr) -> None:
    """Makes the plan, and lets the loaders see it. `layer` counts the layers that have experts."""
    RUN: gl.constexpr = G.shape.experts // 32
    first_expert = exchange.first_expert(me, G)
    if me.warp < me.live:
        bias = ()
        for i in gl.static_range(RUN):
            source = model.router_bias + layer * G.shape.experts + me.lane * RUN + i
            bias = bias + (gl.load(source) if G.shape.router_bias else gl.to_tensor(0.0),)
        for column in range(me.warp, me.live, MATH_WARPS):
            _choose_for_row(me, column, bias, G)
    if G.rows > 1:
        math_barrier()
    if me.warp == 0:
        _write_plan(me, first_expert, G)
    loader_barrier(G)

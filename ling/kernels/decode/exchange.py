"""Hand-overs between ranks, over peer memory. A rank pushes cells into every peer's inbox and polls only its own.

An inbox has a region for each sender: its part of attention's sum, its part of the MLP's, and its share of the logits.
A sender cannot reach the next use of a box before it has received the sum in between, which the reader sent after
reading, so nothing is overwritten early.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, rows, tiles
from ling.kernels.decode.arguments import FIRST_EXPERT, INBOX, OUTBOXES, RANK
from ling.kernels.decode.geometry import MATH_WARPS, MOST_ROWS, TILE_ROWS
from ling.kernels.decode.thread import Thread, even_share

LOGITS_AT_ONCE = gl.constexpr(5)  # that one thread polls


@gluon.jit
def own_rank(me: Thread) -> gl.tensor:
    return gl.load(me.peers + RANK).to(gl.int32)


@gluon.jit
def first_expert(me: Thread, G: gl.constexpr) -> gl.tensor:
    if G.shape.own_experts == G.shape.experts:
        return 0
    else:
        return gl.load(me.peers + FIRST_EXPERT).to(gl.int32)


@gluon.jit
def _box(me: Thread, entry: gl.tensor) -> gl.tensor:
    return gl.load(me.peers + entry).to(gl.pointer_type(gl.int64))


@gluon.jit
def routes(me: Thread, G: gl.constexpr) -> gl.tuple:
    """This rank's number, its inbox, and its region in each rank's inbox. Fetched before they are needed."""
    boxes = (gl.to_tensor(0),)
    if G.shape.ranks > 1:
        boxes = (own_rank(me), _box(me, INBOX))
        for rank in gl.static_range(G.shape.ranks):
            boxes = boxes + (_box(me, OUTBOXES + rank),)
    return boxes


@gluon.jit
def sum_ranks(
    me: Thread, routes: gl.tuple, tile: gl.tensor, low: gl.tensor, high: gl.tensor, LAST: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """A pair of a tile's outputs, summed in the order of the ranks, so that all get the same bits."""
    column, pair, live = tiles.output(me, G)
    cell = (column + (MOST_ROWS if LAST else 0)) * G.shape.hidden + tile * TILE_ROWS + pair * 2
    cells, wanted = (), ()
    for rank in gl.static_range(G.shape.ranks):
        other = live & (routes[0] != rank)
        mailbox.send_to_peer(routes[2 + rank] + cell, low, high, me.tag, other)
        received = routes[1] + cell + rank * G.shape.region
        cells, wanted = cells + (received, received + 1), wanted + (other, other)
    words = mailbox.receive(cells, wanted, me.tag, True)
    total_low, total_high = 0.0, 0.0
    for rank in gl.static_range(G.shape.ranks):
        total_low += gl.where(routes[0] == rank, low, ptx.as_float(words[2 * rank]))
        total_high += gl.where(routes[0] == rank, high, ptx.as_float(words[2 * rank + 1]))
    return total_low, total_high


@gluon.jit
def _logits_row(column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return 2 * MOST_ROWS * G.shape.hidden + column * (G.shape.head.tiles * TILE_ROWS)


@gluon.jit
def share_logits(
    me: Thread, routes: gl.tuple, tile: gl.tensor, low: gl.tensor, high: gl.tensor, G: gl.constexpr
) -> None:
    column, pair, live = tiles.output(me, G)
    cell = _logits_row(column, G) + tile * TILE_ROWS + pair * 2
    for rank in gl.static_range(G.shape.ranks):
        mailbox.send_to_peer(routes[2 + rank] + cell, low, high, me.tag, live)


@gluon.jit
def gather_logits(me: Thread, logits: gl.tensor, G: gl.constexpr) -> None:
    """Collects the part of every row's logits that this program samples from. Every rank then picks the same token."""
    SHARE: gl.constexpr = G.shape.head.tiles * TILE_ROWS
    THREADS: gl.constexpr = MATH_WARPS * 32
    first, end = even_share(G.vocabulary.tiles, me.program, G.programs)
    inbox = _box(me, INBOX)
    for column in range(me.live):
        target = logits + rows.at(me, column, G).index * (G.vocabulary.tiles * TILE_ROWS)
        for start in range(first * TILE_ROWS, end * TILE_ROWS, THREADS * LOGITS_AT_ONCE):
            mine = start + me.warp * 32 + me.lane
            cells, wanted = (), ()
            for i in gl.static_range(LOGITS_AT_ONCE):
                token = mine + i * THREADS
                cells = cells + (inbox + (_logits_row(column, G) + token + token // SHARE * (G.shape.region - SHARE)),)
                wanted = wanted + (token < end * TILE_ROWS,)
            words = mailbox.receive(cells, wanted, me.tag, True)
            for i in gl.static_range(LOGITS_AT_ONCE):
                ptx.store(target + mine + i * THREADS, words[i], wanted[i])

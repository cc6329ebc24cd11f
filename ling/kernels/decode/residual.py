"""The residual stream. Each tile of it stays, in float32, with one program, which sends it on after every branch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import exchange, mailbox, ptx, rows, tiles
from ling.kernels.decode.geometry import TILE_ROWS
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread


@gluon.jit
def first_tile(me: Thread, G: gl.constexpr) -> gl.tensor:
    """A program owns this tile and every `G.programs`-th after it. The last programs have the least other work."""
    return G.programs - 1 - me.program


@gluon.jit
def _address(me: Thread, tile: gl.tensor, G: gl.constexpr) -> gl.tensor:
    column, pair, _ = tiles.output(me, G)
    owned = 0 if G.shape.output.tiles <= G.programs else tile // G.programs
    return me.shared + G.shared.residual + ((owned * G.rows + column) * 8 + pair) * 16


@gluon.jit
def _keep_and_send(
    me: Thread, tile: gl.tensor, low: gl.tensor, high: gl.tensor, box: gl.tensor, tag: gl.tensor, G: gl.constexpr
) -> None:
    column, pair, live = tiles.output(me, G)
    mailbox.send(me.mail + box + column * (G.shape.hidden // 2) + tile * 8 + pair, ptx.pack(low, high), tag, live)
    ptx.store_shared2(_address(me, tile, G), low, high, live)


@gluon.jit
def embed(me: Thread, embedding: gl.tensor, G: gl.constexpr) -> None:
    if tiles.finishes(me):
        column, pair, live = tiles.output(me, G)
        source = ptx.words(embedding) + rows.at(me, column, G).token.to(gl.int64) * (G.shape.hidden // 2) + pair
        for tile in range(first_tile(me, G), G.shape.output.tiles, G.programs):
            low, high = ptx.unpack(ptx.load(source + tile * 8, live))
            SCALE: gl.constexpr = G.shape.embedding_scale
            _keep_and_send(me, tile, low * SCALE, high * SCALE, G.mail.hidden, me.tag, G)


@gluon.jit
def _in_stream(me: Thread, stream: gl.tensor, G: gl.constexpr) -> gl.tensor:
    column, pair, _ = tiles.output(me, G)
    return ptx.words(stream) + rows.at(me, column, G).index * G.shape.hidden + pair * 2


@gluon.jit
def resume(me: Thread, stream: gl.tensor, box: gl.tensor, G: gl.constexpr) -> None:
    """Starts from `stream`, float32 [rows of the launch, hidden].

    Every rank but the first keeps zeros, so that what the ranks `suspend` after a branch adds up to the new stream.
    """
    if tiles.finishes(me):
        live, source, keeps = tiles.output(me, G)[2], _in_stream(me, stream, G), exchange.own_rank(me) == 0
        for tile in range(first_tile(me, G), G.shape.output.tiles, G.programs):
            low, high = [ptx.as_float(ptx.load(source + tile * TILE_ROWS + i, live)) for i in (0, 1)]
            _keep_and_send(me, tile, low, high, box, me.tag, G)
            ptx.store_shared2(_address(me, tile, G), 0, 0, live & ~keeps)


@gluon.jit
def suspend(me: Thread, stream: gl.tensor, G: gl.constexpr) -> None:
    if tiles.finishes(me):
        live, target = tiles.output(me, G)[2], _in_stream(me, stream, G)
        for tile in range(first_tile(me, G), G.shape.output.tiles, G.programs):
            low, high = ptx.load_shared2(_address(me, tile, G))
            ptx.store(target + tile * TILE_ROWS, low, live)
            ptx.store(target + tile * TILE_ROWS + 1, high, live)


@gluon.jit
def hold(me: Thread, cursor: Cursor, sums: gl.tuple, tile: gl.tensor, T: gl.constexpr, G: gl.constexpr) -> Cursor:
    """Keeps the first part of a branch for `add`."""
    cursor, pooled = tiles.pool(me, cursor, sums, G)
    if tiles.finishes(me):
        low, high = tiles.total(me, pooled, T, G)
        ptx.store_shared2(_address(me, tile, G) + 8, low, high, tiles.output(me, G)[2])
    return cursor


@gluon.jit
def add(
    me: Thread,
    cursor: Cursor,
    sums: gl.tuple,
    tile: gl.tensor,
    HELD: gl.constexpr,
    LAST: gl.constexpr,
    T: gl.constexpr,
    G: gl.constexpr,
) -> Cursor:
    """Ends a branch, the LAST of its layer or not: adds its sums to an owned tile, and sends the result."""
    routes = exchange.routes(me, G)
    cursor, pooled = tiles.pool(me, cursor, sums, G)
    if tiles.finishes(me):
        kept = [ptx.as_float(word) for word in ptx.load_shared4(_address(me, tile, G))]
        low, high = tiles.total(me, pooled, T, G)
        if HELD:
            low, high = low + kept[2], high + kept[3]
        if G.shape.ranks > 1:
            low, high = exchange.sum_ranks(me, routes, tile, low, high, LAST, G)
        low, high = gl.fma(low, G.shape.branch_scale, kept[0]), gl.fma(high, G.shape.branch_scale, kept[1])
        if LAST:
            _keep_and_send(me, tile, low, high, G.mail.hidden, me.tag + 1, G)
        else:
            _keep_and_send(me, tile, low, high, G.mail.middle, me.tag, G)
    return cursor

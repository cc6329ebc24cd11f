"""The residual stream. Each tile of it stays, in float32, with one program, which sends it on after every branch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, ring, rows, staging, tiles
from ling.kernels.decode.geometry import MATH_WARPS, WINDOW_BLOCKS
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
    return me.shared + G.shared.residual + ((owned * G.rows + column) * 8 + pair) * 8


@gluon.jit
def _keep_and_send(
    me: Thread, tile: gl.tensor, low: gl.tensor, high: gl.tensor, BOX: gl.constexpr, tag: gl.tensor, G: gl.constexpr
) -> None:
    column, pair, live = tiles.output(me, G)
    mailbox.send(me.mail + BOX + column * (G.shape.hidden // 2) + tile * 8 + pair, ptx.pack(low, high), tag, live)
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
def multiply_from(
    me: Thread, cursor: Cursor, sums: gl.tuple, BOX: gl.constexpr, T: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Adds the next tile times the rows in a mailbox, which are staged a window at a time."""
    for first in range(0, T.blocks, WINDOW_BLOCKS):
        blocks = gl.minimum(T.blocks - first, WINDOW_BLOCKS)
        staging.stage(me, me.mail + BOX + first * 32, blocks, T.blocks, min(T.lines, WINDOW_BLOCKS // MATH_WARPS), G)
        cursor, sums = tiles.multiply(me, cursor, sums, blocks, T, G)
    return cursor, sums


@gluon.jit
def add(
    me: Thread, cursor: ring.Cursor, sums: gl.tuple, tile: gl.tensor, BOX: gl.constexpr, tag: gl.tensor, G: gl.constexpr
) -> Cursor:
    """Ends a branch: adds its sums to an owned tile, and sends the result."""
    cursor, pooled = tiles.pool(me, cursor, sums, G)
    if tiles.finishes(me):
        old_low, old_high = ptx.load_shared2(_address(me, tile, G))
        low, high = tiles.total(me, pooled, G)
        low = gl.fma(low, G.shape.branch_scale, ptx.as_float(old_low))
        high = gl.fma(high, G.shape.branch_scale, ptx.as_float(old_high))
        _keep_and_send(me, tile, low, high, BOX, tag, G)
    return cursor

"""Composes the phases into a layer's two branches, once for the loader and once for the math warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import (
    attention,
    experts,
    mailbox,
    projections,
    residual,
    routing,
    shared_expert,
    staging,
    thread,
)
from ling.kernels.decode.arguments import Model
from ling.kernels.decode.attention import Pages
from ling.kernels.decode.projections import dealt, load_dealt
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, loader_barrier, math_barrier, stamp

# What has just happened at each stamp of a layer.
LAYER_MOMENTS = (
    "hidden arrived",
    "qkv",
    "queries arrived",
    "attention",
    "merge",
    "output",
    "hidden arrived again",
    "router and shared up",
    "scores arrived",
    "top-k",
    "shared down",
    "experts up",
    "activations arrived",
    "experts down",
)


@gluon.jit
def _roll_call(me: Thread, G: gl.constexpr) -> None:
    """Keeps mailboxes from being overwritten while a program that has fallen a layer behind still waits on them.

    Attention needs every program that has a QKV tile. Program 0 waits for the others before it does its own.
    """
    TILES: gl.constexpr = G.shape.qkv.tiles
    if G.programs > TILES:
        present = me.mail + G.mail.present
        math_barrier()
        mailbox.send(present + me.program, 0, me.tag, (me.warp == 0) & (me.lane == 0))
        if (me.program == 0) & (me.warp == 0):
            cells, wanted = (), ()
            for first in gl.static_range(TILES, G.programs, 32):
                cells, wanted = cells + (present + first + me.lane,), wanted + (first + me.lane < G.programs,)
            mailbox.receive(cells, wanted, me.tag)


@gluon.jit
def load_attention(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    S: gl.constexpr = G.shape
    cursor = load_dealt(me, cursor, model.qkv, layer, me.program, S.qkv, G)
    cursor = attention.load(me, cursor, pages, G)
    return load_dealt(me, cursor, model.output, layer, residual.first_tile(me, G), S.output, G)


@gluon.jit
def load_mlp(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    S: gl.constexpr = G.shape
    owned = residual.first_tile(me, G)
    if S.dense_layers > 0 and layer < S.dense_layers:
        cursor = load_dealt(me, cursor, model.dense_up, layer, dealt(me, S.qkv.tiles, G), S.dense_up, G)
        cursor = load_dealt(me, cursor, model.dense_down, layer, owned, S.dense_down, G)
    elif S.experts > 0:
        sparse = layer - S.dense_layers
        cursor = load_dealt(me, cursor, model.router, sparse, dealt(me, S.qkv.tiles, G), S.router, G)
        if S.shared_up.tiles > 0:
            first = dealt(me, S.qkv.tiles + S.router.tiles, G)
            cursor = load_dealt(me, cursor, model.shared_up, sparse, first, S.shared_up, G)
        # The shared expert's down tiles are used after the plan, so they can come before it only if they all fit.
        SLOTS: gl.constexpr = (S.shared_down.blocks + S.shared_down.slot_blocks - 1) // S.shared_down.slot_blocks
        EARLY: gl.constexpr = (S.shared_down.tiles + G.programs - 1) // G.programs * SLOTS <= G.slots
        if not EARLY:
            loader_barrier(G)
        if S.shared_down.tiles > 0:
            cursor = load_dealt(me, cursor, model.shared_down, sparse, owned, S.shared_down, G)
        if EARLY:
            loader_barrier(G)
        cursor = experts.load_up(me, cursor, model, sparse, G)
        cursor = experts.load_down(me, cursor, model, sparse, G)
    return cursor


@gluon.jit
def run_attention(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    _roll_call(me, G)
    cursor = projections.qkv(me, cursor, model, layer, G)
    stamp(me, 1, G)
    cursor = attention.attend(thread.afresh(me), cursor, model, pages, layer, G)
    stamp(me, 3, G)
    attention.merge(thread.afresh(me), G)
    stamp(me, 4, G)
    cursor = projections.into_residual(thread.afresh(me), cursor, G.mail.attended, False, G.shape.output, G)
    stamp(me, 5, G)
    return cursor


@gluon.jit
def run_mlp(me: Thread, cursor: Cursor, model: Model, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    S: gl.constexpr = G.shape
    staging.stage_normed(me, me.mail + G.mail.middle, model.mlp_norm + layer * S.hidden, G)
    stamp(me, 6, G)
    if S.dense_layers > 0 and layer < S.dense_layers:
        cursor = projections.gate_up(me, cursor, dealt(me, S.qkv.tiles, G), False, G)
        cursor = projections.into_residual(me, cursor, G.mail.dense, True, S.dense_down, G)
    elif S.experts > 0:
        cursor = routing.score(me, cursor, dealt(me, S.qkv.tiles, G), G)
        if S.shared_up.tiles > 0:
            cursor = projections.gate_up(me, cursor, dealt(me, S.qkv.tiles + S.router.tiles, G), True, G)
        stamp(me, 7, G)
        me = thread.afresh(me)
        routing.choose(me, model, layer - S.dense_layers, G)
        stamp(me, 9, G)
        experts.count_uses(me, model, layer - S.dense_layers, G)
        if S.shared_down.tiles > 0:
            cursor = shared_expert.down(me, cursor, G)
        stamp(me, 10, G)
        cursor = experts.up(me, cursor, G)
        stamp(me, 11, G)
        cursor = experts.down(thread.afresh(me), cursor, G)
    stamp(me, 13, G)
    return cursor

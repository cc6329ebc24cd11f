"""The megakernel: whole decode steps, once for the math warps and once for the loader."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import (
    branches,
    program,
    projections,
    ptx,
    residual,
    ring,
    routing,
    rows,
    sampling,
    thread,
    warp,
)
from ling.kernels.decode.arguments import Model, Sampler, header, header_field, row_int
from ling.kernels.decode.attention import Pages
from ling.kernels.decode.geometry import MATH_WARPS, TAGS_PER_STEP, TILE_ROWS
from ling.kernels.decode.thread import Thread, loader_barrier, math_barrier, stamp

HEAD_MOMENTS = ("last hidden arrived", "head", "sampling")  # what has just happened at each stamp


@gluon.jit
def _sample(
    me: Thread,
    launch: gl.tensor,
    sampler: Sampler,
    logits: gl.tensor,
    column: gl.tensor,
    step: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    row = rows.at(me, column, G).index
    logits += row * (G.vocabulary.tiles * TILE_ROWS)
    return sampling.sample(me.lane, me.program, launch, sampler, logits, row, step, G.vocabulary)


@gluon.jit
def _verify(
    me: Thread, launch: gl.tensor, sampler: Sampler, logits: gl.tensor, column: gl.tensor, G: gl.constexpr
) -> None:
    """From a sequence's first column, samples one after another while each sample is the next column's draft."""
    goes_on = row_int(launch, rows.at(me, column, G).index, "drafts_deep") == 0
    while goes_on:
        token, goes_on = _sample(me, launch, sampler, logits, column, 0, G)
        warp.synchronize()  # the next column's penalties count this token
        column += 1
        goes_on &= token == rows.at(me, column, G).token


@gluon.jit
def _load_steps(me: Thread, model: Model, pages: Pages, layer_stride: gl.tensor, G: gl.constexpr) -> None:
    cursor = ring.start()
    live = rows.live(me, G)
    while live > 0:
        live = 1 if G.rows == 1 else live
        for layer in range(G.shape.layers):
            now = thread.at(me, live, me.tag + layer)  # the loader needs only the tag's parity
            cache = program.layer_pages(pages, layer, layer_stride)
            cursor = branches.load_attention(now, cursor, model, cache, layer, G)
            cursor = branches.load_mlp(now, cursor, model, layer, G)
        cursor = projections.load_head(me, cursor, model, G)
        loader_barrier(G)
        loader_barrier(G)  # the rows of the next step
        # Every program fenced its cache writes before it sampled, and the math warps have heard from them all.
        ptx.fence()
        ring.order_before_copies(G)
        live = rows.live(me, G)


@gluon.jit
def _run_steps(
    me: Thread,
    model: Model,
    pages: Pages,
    layer_stride: gl.tensor,
    launch: gl.tensor,
    sampler: Sampler,
    logits: gl.tensor,
    G: gl.constexpr,
) -> None:
    PADDED: gl.constexpr = G.vocabulary.tiles * TILE_ROWS
    cursor = ring.start()
    step = 0
    live = rows.live(me, G)
    while live > 0:
        live = 1 if G.rows == 1 else live
        tag = me.tag + step * TAGS_PER_STEP
        residual.embed(thread.at(thread.afresh(me), live, tag), model.embedding, G)
        expert_reads = 0
        for layer in range(G.shape.layers):
            now = thread.at(thread.afresh(me), live, tag + layer)
            cache = program.layer_pages(pages, layer, layer_stride)
            cursor = branches.run_attention(now, cursor, model, cache, layer, G)
            cursor = branches.run_mlp(thread.afresh(now), cursor, model, layer, G)
            if G.shape.experts > 0 and layer >= G.shape.dense_layers:
                expert_reads += routing.totals(now, G)[0]
        ptx.store(header_field(launch, "expert_reads"), expert_reads, (me.program | me.warp | me.lane) == 0)
        if me.warp < 2:  # they wrote to the cache
            ptx.fence()
        now = thread.at(thread.afresh(me), live, tag + G.shape.layers)
        step_logits = logits + step * header(launch, "rows") * PADDED
        cursor = projections.head(now, cursor, model, step_logits, G)
        loader_barrier(G)
        stamp(now, 1, G)
        now = thread.afresh(now)
        for column in range(now.warp, live, MATH_WARPS):
            if G.verifies:
                _verify(now, launch, sampler, step_logits, column, G)
            else:
                token, goes_on = _sample(now, launch, sampler, step_logits, column, step, G)
                rows.feed(me, column, gl.where(goes_on, token, rows.FINISHED), G)
        math_barrier()
        if me.warp == 0:
            rows.advance(now, G)
        loader_barrier(G)
        stamp(now, 2, G)
        step += 1
        live = rows.live(me, G)


@gluon.jit
def run_program(
    number: gl.tensor,
    launch: gl.tensor,
    model: Model,
    cache: gl.tensor,
    layer_stride: gl.tensor,
    sampler: Sampler,
    logits: gl.tensor,
    mail: gl.tensor,
    peers: gl.tensor,
    G: gl.constexpr,
) -> None:
    """Decodes until every row has stopped or spent its budget. `logits` is [steps, rows, padded vocabulary]."""
    me = program.begin(number, launch, 0, sampler, mail, peers, G)
    if me.warp < MATH_WARPS:
        program.take_registers(G)
        _run_steps(me, model, program.pages(launch, cache), layer_stride, launch, sampler, logits, G)
    else:
        program.give_registers(G)
        if me.warp < MATH_WARPS + G.loaders:
            _load_steps(me, model, program.pages(launch, cache), layer_stride, G)


@gluon.jit(do_not_specialize=["layer_stride"])
def decode_steps(
    launch: gl.tensor,
    model: Model,
    cache: gl.tensor,
    layer_stride: gl.int64,
    sampler: Sampler,
    logits: gl.tensor,
    mail: gl.tensor,
    peers: gl.tensor,
    G: gl.constexpr,
) -> None:
    run_program(program.own_number(G), launch, model, cache, layer_stride, sampler, logits, mail, peers, G)

"""Composes the phases into decode steps, once for the math warps and once for the loader."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import (
    attention,
    experts,
    mailbox,
    projections,
    ptx,
    residual,
    ring,
    routing,
    rows,
    sampling,
    shared_expert,
    staging,
    thread,
    warp,
)
from ling.kernels.decode.arguments import Model, Sampler, header, header_field, row_int
from ling.kernels.decode.attention import Pages
from ling.kernels.decode.geometry import LAUNCH_REGISTERS, MATH_WARPS, TAGS_PER_STEP, TILE_ROWS
from ling.kernels.decode.projections import dealt, load_dealt
from ling.kernels.decode.ring import Cursor
from ling.kernels.decode.thread import Thread, loader_barrier, math_barrier, stamp

# What has just happened at each stamp of a layer, and of the head.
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
HEAD_MOMENTS = ("last hidden arrived", "head", "sampling")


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
def _load_layer(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    S: gl.constexpr = G.shape
    owned = residual.first_tile(me, G)
    cursor = load_dealt(me, cursor, model.qkv, layer, me.program, S.qkv, G)
    cursor = attention.load(me, cursor, pages, G)
    cursor = load_dealt(me, cursor, model.output, layer, owned, S.output, G)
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
def _run_layer(me: Thread, cursor: Cursor, model: Model, pages: Pages, layer: gl.tensor, G: gl.constexpr) -> Cursor:
    S: gl.constexpr = G.shape
    _roll_call(me, G)
    cursor = projections.qkv(me, cursor, model, layer, G)
    stamp(me, 1, G)
    cursor = attention.attend(thread.afresh(me), cursor, model, pages, layer, G)
    stamp(me, 3, G)
    attention.merge(thread.afresh(me), G)
    stamp(me, 4, G)
    me = thread.afresh(me)
    cursor = projections.into_residual(me, cursor, G.mail.attended, False, S.output, G)
    stamp(me, 5, G)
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
def _pages(launch: gl.tensor, cache: gl.tensor) -> Pages:
    return Pages(cache, launch + header(launch, "tables"), header(launch, "table_width"), launch)


@gluon.jit
def _layer_pages(pages: Pages, layer: gl.tensor, layer_stride: gl.tensor) -> Pages:
    return Pages(pages.cache + layer.to(gl.int64) * layer_stride, pages.tables, pages.table_width, pages.launch)


@gluon.jit
def _load_steps(me: Thread, model: Model, pages: Pages, layer_stride: gl.tensor, G: gl.constexpr) -> None:
    cursor = ring.start()
    live = rows.live(me, G)
    while live > 0:
        live = 1 if G.rows == 1 else live
        for layer in range(G.shape.layers):
            now = thread.at(me, live, me.tag + layer)  # the loader needs only the tag's parity
            cursor = _load_layer(now, cursor, model, _layer_pages(pages, layer, layer_stride), layer, G)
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
            cursor = _run_layer(now, cursor, model, _layer_pages(pages, layer, layer_stride), layer, G)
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
def _claim_shared_memory(G: gl.constexpr) -> gl.tensor:
    """The kernel's one allocation, which therefore starts where shared memory does."""
    memory = gl.allocate_shared_memory(
        gl.int32, [(G.shared_bytes + 127) // 128, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    memory.index(G.shared.ring // 128).store(gl.zeros([32], gl.int32, layout))  # keeps the allocation alive
    return warp.from_lane(ptx.ordered("mov.u32 $0, global_smem;", "=r", ()), 0)


@gluon.jit
def run_program(
    program: gl.tensor,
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
    lane, warp_index = thread.lane_and_warp()
    me = Thread(lane, warp_index, program, _claim_shared_memory(G), mail, peers, gl.to_tensor(0), header(launch, "tag"))
    if me.warp == 0:
        rows.begin(me, launch, sampler, G)
    elif me.warp == 1:
        routing.clear_choosers(me, G)
        ptx.store_shared(me.shared + G.shared.zeros + me.lane * 4, 0)
    elif me.warp == MATH_WARPS:
        ring.initialize(me, G)
    ptx.barrier(0, gl.num_warps() * 32)
    if me.warp < MATH_WARPS:
        thread.keep_registers(G.math_registers)
        _run_steps(me, model, _pages(launch, cache), layer_stride, launch, sampler, logits, G)
    else:
        thread.keep_registers(2 * LAUNCH_REGISTERS - G.math_registers)
        if me.warp < MATH_WARPS + G.loaders:
            _load_steps(me, model, _pages(launch, cache), layer_stride, G)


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
    program = gl.minimum(gl.program_id(0), G.programs - 1)  # tells the compiler how few tiles a program has
    run_program(program, launch, model, cache, layer_stride, sampler, logits, mail, peers, G)

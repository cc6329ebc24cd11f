"""Some branches of one step, launched alone, so that NCCL can pass the residual stream on between them.

Branch 2n is layer n's attention, and 2n + 1 its MLP. A pipeline stage of one rank runs all of its own in one launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import branches, program, ptx, residual, ring, routing, rows, thread
from ling.kernels.decode.arguments import Model, Sampler, header_field
from ling.kernels.decode.attention import Pages
from ling.kernels.decode.geometry import MATH_WARPS, TAGS_PER_STEP
from ling.kernels.decode.thread import Thread


@gluon.jit
def _at_branch(me: Thread, branch: gl.tensor, first: gl.tensor, G: gl.constexpr) -> Thread:
    """The launch before left its own part of a sum in the first mailbox, so launches use two ranges of tags in turn."""
    tag = me.tag + first % 2 * (TAGS_PER_STEP // 2) + branch // 2
    return thread.at(me, 1 if G.rows == 1 else rows.live(me, G), tag)


@gluon.jit
def _load_part(
    me: Thread, model: Model, pages: Pages, layer_stride: gl.tensor, first: gl.tensor, end: gl.tensor, G: gl.constexpr
) -> None:
    cursor = ring.start()
    for branch in range(first, end):
        now, layer = _at_branch(me, branch, first, G), branch // 2
        if branch % 2 == 0:
            cache = program.layer_pages(pages, layer, layer_stride)
            cursor = branches.load_attention(now, cursor, model, cache, layer, G)
        else:
            cursor = branches.load_mlp(now, cursor, model, layer, G)


@gluon.jit
def _run_part(
    me: Thread,
    model: Model,
    pages: Pages,
    layer_stride: gl.tensor,
    stream: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    G: gl.constexpr,
) -> gl.tensor:
    """Returns the distinct experts that were read, summed over the layers."""
    box = gl.where(first % 2 == 0, G.mail.hidden, G.mail.middle)
    residual.resume(_at_branch(thread.afresh(me), first, first, G), stream, box, G)
    cursor, expert_reads = ring.start(), 0
    for branch in range(first, end):
        now, layer = _at_branch(thread.afresh(me), branch, first, G), branch // 2
        if branch % 2 == 0:
            cache = program.layer_pages(pages, layer, layer_stride)
            cursor = branches.run_attention(now, cursor, model, cache, layer, G)
        else:
            cursor = branches.run_mlp(now, cursor, model, layer, G)
            if G.shape.experts > 0 and layer >= G.shape.dense_layers:
                expert_reads += routing.totals(now, G)[0]
    residual.suspend(_at_branch(thread.afresh(me), end, first, G), stream, G)
    return expert_reads


@gluon.jit(do_not_specialize=["layer_stride", "first", "end"])
def decode_part(
    launch: gl.tensor,
    model: Model,
    cache: gl.tensor,
    layer_stride: gl.int64,
    sampler: Sampler,
    stream: gl.tensor,
    mail: gl.tensor,
    peers: gl.tensor,
    G: gl.constexpr,
    step: gl.tensor,
    first: gl.int32,
    end: gl.int32,
) -> None:
    """`step` points to the step's number, so that one graph serves every step of a launch."""
    me = program.begin(program.own_number(G), launch, gl.load(step), sampler, mail, peers, G)
    if me.warp < MATH_WARPS:
        program.take_registers(G)
        if rows.live(me, G) > 0:
            reads = _run_part(me, model, program.pages(launch, cache), layer_stride, stream, first, end, G)
            total, now = header_field(launch, "expert_reads"), thread.afresh(me)
            ptx.store(total, ptx.load(total) + reads, (gl.load(step) | now.program | now.warp | now.lane) == 0)
    else:
        program.give_registers(G)
        if (me.warp < MATH_WARPS + G.loaders) & (rows.live(me, G) > 0):
            _load_part(me, model, program.pages(launch, cache), layer_stride, first, end, G)

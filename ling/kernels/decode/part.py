"""Some branches of one step, launched alone, so that NCCL can pass the residual stream on between them.

Branch 2n is layer n's attention, and 2n + 1 its MLP. A pipeline stage of one rank runs all of its own in one launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import branches, program, ptx, residual, ring, routing, rows, thread
from ling.kernels.decode.arguments import Model, Sampler, header_field
from ling.kernels.decode.geometry import MATH_WARPS, TAGS_PER_STEP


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
    step = gl.load(step)
    me = program.begin(program.own_number(G), launch, step, sampler, mail, peers, G)
    live, cursor, pages = rows.live(me, G), ring.start(), program.pages(launch, cache)
    if live == 0:
        return
    live = 1 if G.rows == 1 else live
    # The launch before left its own part of a sum in the first mailbox, so launches use two ranges of tags in turn.
    tag = me.tag + first % 2 * (TAGS_PER_STEP // 2)
    if me.warp < MATH_WARPS:
        program.take_registers(G)
        box = gl.where(first % 2 == 0, G.mail.hidden, G.mail.middle)
        residual.resume(thread.at(me, live, tag + first // 2), stream, box, G)
        expert_reads = 0
        for branch in range(first, end):
            layer = branch // 2
            now = thread.at(thread.afresh(me), live, tag + layer)
            if branch % 2 == 0:
                layer_pages = program.layer_pages(pages, layer, layer_stride)
                cursor = branches.run_attention(now, cursor, model, layer_pages, layer, G)
            else:
                cursor = branches.run_mlp(now, cursor, model, layer, G)
                if G.shape.experts > 0 and layer >= G.shape.dense_layers:
                    expert_reads += routing.totals(now, G)[0]
        residual.suspend(thread.at(thread.afresh(me), live, tag), stream, G)
        if (step | me.program | me.warp | me.lane) == 0:
            reads = header_field(launch, "expert_reads")
            ptx.store(reads, ptx.load(reads) + expert_reads)
    else:
        program.give_registers(G)
        if me.warp < MATH_WARPS + G.loaders:
            for branch in range(first, end):
                layer = branch // 2
                now = thread.at(me, live, tag + layer)
                if branch % 2 == 0:
                    layer_pages = program.layer_pages(pages, layer, layer_stride)
                    cursor = branches.load_attention(now, cursor, model, layer_pages, layer, G)
                else:
                    cursor = branches.load_mlp(now, cursor, model, layer, G)

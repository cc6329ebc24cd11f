"""How a program of the megakernel starts: its shared memory, its table of rows, and its warps' registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, ring, routing, rows, thread, warp
from ling.kernels.decode.arguments import Sampler, header
from ling.kernels.decode.attention import Pages
from ling.kernels.decode.geometry import LAUNCH_REGISTERS, MATH_WARPS, TAGS_PER_STEP
from ling.kernels.decode.thread import Thread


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
def own_number(G: gl.constexpr) -> gl.tensor:
    return gl.minimum(gl.program_id(0), G.programs - 1)  # tells the compiler how few tiles a program has


@gluon.jit
def begin(
    number: gl.tensor,
    launch: gl.tensor,
    step: gl.tensor,
    sampler: Sampler,
    mail: gl.tensor,
    peers: gl.tensor,
    G: gl.constexpr,
) -> Thread:
    """By every warp, before `step` of the launch."""
    lane, warp_index = thread.lane_and_warp()
    tag = header(launch, "tag") + step * TAGS_PER_STEP
    me = Thread(lane, warp_index, number, _claim_shared_memory(G), mail, peers, gl.to_tensor(0), tag)
    if me.warp == 0:
        rows.begin(me, launch, step, sampler, G)
    elif me.warp == 1:
        routing.clear_choosers(me, G)
        ptx.store_shared(me.shared + G.shared.zeros + me.lane * 4, 0)
    elif me.warp == MATH_WARPS:
        ring.initialize(me, G)
    ptx.barrier(0, gl.num_warps() * 32)
    return me


@gluon.jit
def take_registers(G: gl.constexpr) -> None:
    """By the math warps, which wait here until the other half of the warps have given theirs."""
    if G.math_registers > LAUNCH_REGISTERS:
        ptx.ordered("setmaxnreg.inc.sync.aligned.u32 $1;", "=r,n", (G.math_registers,))


@gluon.jit
def give_registers(G: gl.constexpr) -> None:
    if G.math_registers > LAUNCH_REGISTERS:
        ptx.ordered("setmaxnreg.dec.sync.aligned.u32 $1;", "=r,n", (2 * LAUNCH_REGISTERS - G.math_registers,))


@gluon.jit
def pages(launch: gl.tensor, cache: gl.tensor) -> Pages:
    return Pages(cache, launch + header(launch, "tables"), header(launch, "table_width"), launch)


@gluon.jit
def layer_pages(pages: Pages, layer: gl.tensor, layer_stride: gl.tensor) -> Pages:
    return Pages(pages.cache + layer.to(gl.int64) * layer_stride, pages.tables, pages.table_width, pages.launch)

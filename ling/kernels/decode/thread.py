"""What a thread knows of itself, and the barriers of its program."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, warp
from ling.kernels.decode.geometry import MATH_WARPS, STAMPS, TAGS_PER_STEP


class Thread(NamedTuple):
    lane: gl.tensor
    warp: gl.tensor
    program: gl.tensor
    shared: gl.tensor  # where the program's shared memory starts
    mail: gl.tensor  # pointer to the cells
    peers: gl.tensor  # pointer to the table of the other ranks
    live: gl.tensor  # rows in this step; they fill the first columns of every MMA
    tag: gl.tensor  # marks the cells of this step and layer


@gluon.jit
def lane_and_warp() -> gl.tuple:
    thread = ptx.ordered("mov.u32 $0, %tid.x;", "=r", ())
    return thread & 31, warp.from_lane(thread >> 5, 0) & 15  # the shuffle tells the compiler that lanes agree


@gluon.jit
def at(me: Thread, live: gl.tensor, tag: gl.tensor) -> Thread:
    return Thread(me.lane, me.warp, me.program, me.shared, me.mail, me.peers, live, tag)


@gluon.jit
def afresh(me: Thread) -> Thread:
    """The same math thread. What is derived from this copy cannot be computed early, and so hold a register."""
    lane, index = lane_and_warp()
    return Thread(lane, index & (MATH_WARPS - 1), me.program, me.shared, me.mail, me.peers, me.live, me.tag)


@gluon.jit
def math_barrier() -> None:
    ptx.barrier(1, MATH_WARPS * 32)


@gluon.jit
def loader_barrier(G: gl.constexpr) -> None:
    """The math warps and the loaders."""
    ptx.barrier(2, (MATH_WARPS + G.loaders) * 32)


@gluon.jit
def even_share(total: gl.tensor, index: gl.tensor, parts: gl.tensor) -> gl.tuple:
    """The range of `total` things that falls to one of `parts`."""
    return total * index // parts, total * (index + 1) // parts


@gluon.jit
def stamp(me: Thread, MOMENT: gl.constexpr, G: gl.constexpr) -> None:
    """Between phases. In a profile, notes the nanosecond at which the program's first thread got here."""
    if G.probe == "delays":
        noise = warp.from_lane(ptx.ordered("mov.u32 $0, %clock;", "=r", ()), 0) * 0x2545F491
        ptx.ordered("@$2 nanosleep.u32 $1;", "=r,r,b", ((noise >> 8) & 0x7FFF, noise >> 26 == 0))
    elif G.probe == "profile":
        layer = me.program * (G.shape.layers + 1) + (me.tag & (TAGS_PER_STEP - 1))
        cell = (me.mail + G.mail.stamps + layer * STAMPS + MOMENT).to(gl.int64)
        TEXT: gl.constexpr = "{ .reg .b64 t; mov.u64 t, %globaltimer; @$2 st.global.b64 [$1], t; }"
        ptx.ordered(TEXT, "=r,l,b", (cell, (me.lane == 0) & (me.warp == 0)))

"""Hand-overs between programs.

A cell is 32 bits of data and a 32-bit tag, written by one store. A reader polls the data itself until it bears the
tag that it expects, so a hand-over is one trip through L2, with no fence, counter or reset.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx, warp

MOST_POLLS = gl.constexpr(1 << 25)  # about ten seconds


@gluon.jit
def send(cell: gl.tensor, value: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> None:
    ptx.ordered(
        "{ .reg .b64 c; mov.b64 c, {$2, $3}; @$4 st.relaxed.gpu.global.b64 [$1], c; }",
        "=r,l,r,r,b",
        (cell.to(gl.int64), ptx.as_word(value), tag, mask),
    )


@gluon.jit
def send_to_peer(cells: gl.tensor, first: gl.tensor, second: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> None:
    """Two neighbouring cells, in another GPU's memory."""
    ptx.ordered(
        "{ .reg .b64 c, d; mov.b64 c, {$2, $4}; mov.b64 d, {$3, $4}; @$5 st.relaxed.sys.global.v2.b64 [$1], {c, d}; }",
        "=r,l,r,r,r,b",
        (cells.to(gl.int64), ptx.as_word(first), ptx.as_word(second), tag, mask),
    )


@gluon.constexpr_function
def _poll_text(from_peers: bool) -> str:
    scope = "sys" if from_peers else "gpu"
    return f"""{{ .reg .pred p; .reg .b32 v, t; mov.b64 {{v, t}}, $0; setp.ne.u32 p, t, $3;
        @p ld.relaxed.{scope}.global.b64 $0, [$1]; }}"""


@gluon.jit
def _poll(cell: gl.tensor, held: gl.tensor, tag: gl.tensor, FROM_PEERS: gl.constexpr) -> gl.tensor:
    """Reads a cell again, unless what is held of it has the tag already."""
    return gl.inline_asm_elementwise(
        _poll_text(FROM_PEERS), "=l,l,0,r", [cell.to(gl.int64), held, tag], gl.int64, False, 1
    )


@gluon.jit
def _or_difference(bits: gl.tensor, left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """bits | (left ^ right), in the one instruction that LLVM would make several of."""
    return ptx.ordered("lop3.b32 $0, $1, $2, $3, 0xF6;", "=r,r,r,r", (bits, left, right))


@gluon.jit
def _poll_all(cells: gl.tuple, held: gl.tuple, tag: gl.tensor, FROM_PEERS: gl.constexpr) -> gl.tuple:
    polled = ()
    for i in gl.static_range(len(cells)):
        polled = polled + (_poll(cells[i], held[i], tag, FROM_PEERS),)
    return polled


@gluon.jit
def _nothing_held(wanted: gl.tuple, tag: gl.tensor) -> gl.tuple:
    return [gl.where(want, ~tag, tag).to(gl.int64) << 32 for want in wanted]


@gluon.jit
def _any_stale(held: gl.tuple, tag: gl.tensor) -> gl.tensor:
    stale = 0
    for i in gl.static_range(len(held)):
        stale = _or_difference(stale, (held[i] >> 32).to(gl.int32), tag)
    return warp.ballot(stale != 0) != 0


@gluon.jit
def _await(cells: gl.tuple, held: gl.tuple, waiting: gl.tensor, tag: gl.tensor, FROM_PEERS: gl.constexpr) -> gl.tuple:
    polls = 0
    while waiting:
        held = _poll_all(cells, held, tag, FROM_PEERS)
        waiting = _any_stale(held, tag)
        polls += 1
        ptx.give_up_if(polls > MOST_POLLS)
    return [cell.to(gl.int32) for cell in held]


@gluon.jit
def receive(cells: gl.tuple, wanted: gl.tuple, tag: gl.tensor, FROM_PEERS: gl.constexpr = False) -> gl.tuple:
    """Waits until the whole warp has its cells. Gives their words, and 0 for each that is not wanted."""
    return _await(cells, _nothing_held(wanted, tag), gl.to_tensor(True), tag, FROM_PEERS)


@gluon.jit
def request(cells: gl.tuple, wanted: gl.tuple, tag: gl.tensor) -> gl.tuple:
    """`receive` in two parts, with other work between this and `collect`."""
    return _poll_all(cells, _nothing_held(wanted, tag), tag, False)


@gluon.jit
def collect(cells: gl.tuple, requested: gl.tuple, tag: gl.tensor) -> gl.tuple:
    return _await(cells, requested, _any_stale(requested, tag), tag, False)


@gluon.jit
def reread(cell: gl.tensor, mask: gl.tensor) -> gl.tensor:
    """The word of a cell that this program has received already."""
    return ptx.ordered("mov.b32 $0, 0; @$2 ld.relaxed.gpu.global.b32 $0, [$1];", "=&r,l,b", (cell.to(gl.int64), mask))

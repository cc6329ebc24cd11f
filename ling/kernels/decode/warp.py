"""Collectives over the 32 lanes of a warp. Float sums have a fixed order, and every lane gets the same bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import ptx

LOWEST = gl.constexpr(-(2**31))
HIGHEST = gl.constexpr(2**31 - 1)


@gluon.jit
def synchronize() -> None:
    ptx.ordered("bar.warp.sync -1;", "=r", ())


@gluon.jit
def _shuffle(TEXT: gl.constexpr, value: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    return ptx.ordered(TEXT, "=r,r,r", (ptx.as_word(value), lanes)).to(value.dtype, bitcast=True)


@gluon.jit
def from_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return _shuffle("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", value, lane)


@gluon.jit
def swap(value: gl.tensor, DISTANCE: gl.constexpr) -> gl.tensor:
    """The value of lane ^ DISTANCE."""
    return _shuffle("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", value, DISTANCE)


@gluon.jit
def ballot(flag: gl.tensor) -> gl.tensor:
    return ptx.ordered("vote.sync.ballot.b32 $0, $1, -1;", "=r,b", (flag,))


@gluon.jit
def count(flag: gl.tensor) -> gl.tensor:
    return ptx.count_bits(ballot(flag))


@gluon.jit
def bits_below(bits: gl.tensor, place: gl.tensor) -> gl.tensor:
    return ptx.count_bits(bits & ~(-1 << place))


@gluon.jit
def max_int(value: gl.tensor) -> gl.tensor:
    return ptx.ordered("redux.sync.max.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def min_int(value: gl.tensor) -> gl.tensor:
    return ptx.ordered("redux.sync.min.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def sum_int(value: gl.tensor) -> gl.tensor:
    return ptx.ordered("redux.sync.add.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def _flip(word: gl.tensor) -> gl.tensor:
    return word ^ ((word >> 31) & HIGHEST)


@gluon.jit
def sort_key(value: gl.tensor) -> gl.tensor:
    """An integer that orders as the float does."""
    return _flip(ptx.as_word(value))


@gluon.jit
def key_value(key: gl.tensor) -> gl.tensor:
    return ptx.as_float(_flip(key))


@gluon.jit
def max_float(value: gl.tensor) -> gl.tensor:
    return key_value(max_int(sort_key(value)))


@gluon.jit
def sum_float(value: gl.tensor, FIRST: gl.constexpr = 1, END: gl.constexpr = 32) -> gl.tensor:
    """The sum over lanes whose numbers differ in the bits from FIRST up to END."""
    for bit in gl.static_range(5):
        if (1 << bit) >= FIRST and (1 << bit) < END:
            value += swap(value, 1 << bit)
    return value


@gluon.jit
def running_sum(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """The sum of an integer over this lane and those before it."""
    for bit in gl.static_range(5):
        before = _shuffle("shfl.sync.up.b32 $0, $1, $2, 0, -1;", value, 1 << bit)
        value += gl.where(lane >= (1 << bit), before, 0)
    return value

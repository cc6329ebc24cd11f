"""The single instructions that Gluon has no per-thread form of. Shared addresses are 32-bit byte addresses."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _pure(TEXT: gl.constexpr, OPERANDS: gl.constexpr, values: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, OPERANDS, values, gl.int32, True, 1)


@gluon.jit
def _approximate(TEXT: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def ordered(TEXT: gl.constexpr, OPERANDS: gl.constexpr, values: gl.tuple) -> gl.tensor:
    """An instruction that keeps its place among the other ordered ones. `$0` is its 32-bit result, if any."""
    return gl.inline_asm_elementwise(TEXT, OPERANDS, values, gl.int32, False, 1)


@gluon.jit
def _four(TEXT: gl.constexpr, address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,r", [address], (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.jit
def opaque(word: gl.tensor) -> gl.tensor:
    """The word itself, but what is computed from it cannot be moved to before this point."""
    return ordered("mov.b32 $0, $1;", "=r,r", (word,))


@gluon.jit
def as_float(word: gl.tensor) -> gl.tensor:
    return word.to(gl.float32, bitcast=True)


@gluon.jit
def as_word(value: gl.tensor) -> gl.tensor:
    return gl.to_tensor(value).to(gl.int32, bitcast=True)


@gluon.jit
def unpack(pair: gl.tensor) -> gl.tuple:
    """Two bf16 in a word, as floats."""
    return as_float(pair << 16), as_float(pair & -65536)


@gluon.jit
def pack(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return _pure("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", (low, high))


@gluon.jit
def multiply_pairs(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return _pure("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", (left, right, -0x7FFF8000))  # adds -0


@gluon.jit
def both_halves(pair: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """One bf16 of a word, twice."""
    if HALF == 0:
        return _pure("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {l, l}; }", "=r,r", (pair,))
    else:
        return _pure("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, h}; }", "=r,r", (pair,))


@gluon.jit
def count_bits(word: gl.tensor) -> gl.tensor:
    return _pure("popc.b32 $0, $1;", "=r,r", (word,))


@gluon.jit
def round(x: gl.tensor) -> gl.tensor:
    return _pure("cvt.rni.s32.f32 $0, $1;", "=r,f", (x,))


@gluon.jit
def exp2(x: gl.tensor) -> gl.tensor:
    return _approximate("ex2.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    return _approximate("lg2.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return _approximate("rcp.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def rsqrt(x: gl.tensor) -> gl.tensor:
    return _approximate("rsqrt.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def mma(sums: gl.tuple, a: gl.tuple, b0: gl.tensor, b1: gl.tensor, mask: gl.tensor = True) -> gl.tuple:
    """sums[16 x 8] += a[16 x 16] b[16 x 8]. Lane 4g + t holds columns 2t and 2t + 1 of row g, then of row g + 8.

    `mask` must be the same in every lane.
    """
    return gl.inline_asm_elementwise(
        "@$14 mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$0,$1,$2,$3};",
        "=f,=f,=f,=f,r,r,r,r,r,r,0,1,2,3,b",
        [a[0], a[1], a[2], a[3], b0, b1, sums[0], sums[1], sums[2], sums[3], mask],
        (gl.float32, gl.float32, gl.float32, gl.float32),
        False,
        1,
    )


@gluon.jit
def zero_sums() -> gl.tuple:
    zero = gl.to_tensor(0.0)
    return zero, zero, zero, zero


@gluon.jit
def load_matrices(address: gl.tensor) -> gl.tuple:
    """Four 8 x 8 bf16 matrices; lane 8m + r names row r of matrix m."""
    return _four("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];", address)


@gluon.jit
def load_matrices_transposed(address: gl.tensor) -> gl.tuple:
    return _four("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0,$1,$2,$3}, [$4];", address)


@gluon.jit
def load_shared(address: gl.tensor) -> gl.tensor:
    return ordered("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@gluon.jit
def load_shared2(address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(
        "ld.shared.v2.b32 {$0,$1}, [$2];", "=r,=r,r", [address], (gl.int32, gl.int32), False, 1
    )


@gluon.jit
def load_shared4(address: gl.tensor) -> gl.tuple:
    return _four("ld.shared.v4.b32 {$0,$1,$2,$3}, [$4];", address)


@gluon.jit
def store_shared(address: gl.tensor, value: gl.tensor, mask: gl.tensor = True) -> None:
    ordered("@$3 st.shared.b32 [$1], $2;", "=r,r,r,b", (address, as_word(value), mask))


@gluon.jit
def store_shared2(address: gl.tensor, first: gl.tensor, second: gl.tensor, mask: gl.tensor = True) -> None:
    ordered("@$4 st.shared.v2.b32 [$1], {$2,$3};", "=r,r,r,r,b", (address, as_word(first), as_word(second), mask))


@gluon.jit
def or_shared(address: gl.tensor, bits: gl.tensor, mask: gl.tensor) -> None:
    ordered("@$3 red.shared.or.b32 [$1], $2;", "=r,r,r,b", (address, bits, mask))


@gluon.jit
def load(pointer: gl.tensor, mask: gl.tensor = True) -> gl.tensor:
    """A word that this program may have written, or 0 where masked. (`gl.load` serves for constants.)"""
    return ordered("mov.b32 $0, 0; @$2 ld.global.b32 $0, [$1];", "=&r,l,b", (pointer.to(gl.int64), mask))


@gluon.jit
def prefetch(pointer: gl.tensor, mask: gl.tensor) -> None:
    ordered("@$2 prefetch.global.L2 [$1];", "=r,l,b", (pointer.to(gl.int64), mask))


@gluon.jit
def store(pointer: gl.tensor, value: gl.tensor, mask: gl.tensor = True) -> None:
    """A word from every lane; `gl.store` would take a scalar from one thread alone."""
    ordered("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", (pointer.to(gl.int64), as_word(value), mask))


@gluon.jit
def count(pointer: gl.tensor, mask: gl.tensor) -> None:
    ordered("@$2 red.global.add.s32 [$1], 1;", "=r,l,b", (pointer.to(gl.int64), mask))


@gluon.jit
def words(pointer: gl.tensor) -> gl.tensor:
    return pointer.to(gl.pointer_type(gl.int32))


@gluon.jit
def barrier(NAME: gl.constexpr, THREADS: gl.constexpr) -> None:
    ordered("bar.sync $1, $2;", "=r,n,n", (NAME, THREADS))


@gluon.jit
def fence() -> None:
    ordered("fence.acq_rel.gpu;", "=r", ())


@gluon.jit
def give_up_if(condition: gl.tensor) -> None:
    """Ends the launch with an error that the host sees, so no wait can hang the GPU."""
    ordered("@$1 trap;", "=r,b", (condition,))

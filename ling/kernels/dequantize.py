"""Turns packed integers into pairs of bfloat16 weights, in Triton and Gluon kernels alike.

A pair is one 32-bit register, as the tensor cores take it. Or-ing up to seven bits into the mantissa of
128.0 (0x4300) gives 128 + bits exactly, so only the last multiplication rounds: the weight is bf16(q * scale).
Everything is an fma, because sm_80 has no other bfloat16 arithmetic.
"""

import triton
import triton.language as tl


@triton.jit
def int4_pair(word, scale_pair):
    """Bits 0-3 and 16-19 of `word`, each q + 8, times the two halves of `scale_pair`. All are int32."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 pair, one, bias, zero;
        mov.b32 one, 0x3F803F80;
        mov.b32 bias, 0xC308C308;
        mov.b32 zero, 0x80008000;
        lop3.b32 pair, $1, 0x000F000F, 0x43004300, 0xEA;
        fma.rn.bf16x2 pair, pair, one, bias;
        fma.rn.bf16x2 $0, pair, $2, zero;
        }""",
        "=r,r,r",
        [word, scale_pair],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def int8_pair(word, scale_pair):
    """Bytes 0 and 2 of `word`, in two's complement, times the two halves of `scale_pair`. All are int32."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 pair, one, bias, zero;
        mov.b32 one, 0x3F803F80;
        mov.b32 zero, 0x80008000;
        lop3.b32 pair, $1, 0x007F007F, 0x43004300, 0xEA;
        lop3.b32 bias, $1, 0x00800080, 0xC300C300, 0xEA;
        fma.rn.bf16x2 pair, pair, one, bias;
        fma.rn.bf16x2 $0, pair, $2, zero;
        }""",
        "=r,r,r",
        [word, scale_pair],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def scale_pairs(word):
    """The two bfloat16 scales in `word` (of rows g and g + 8), each repeated in both halves of an int32."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $2, 0x1010; prmt.b32 $1, $2, $2, 0x3232;",
        "=&r,=r,r",
        [word],
        dtype=(tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )


INT4_SUM_FACTOR = tl.constexpr(2.0**32)


@triton.jit
def int4_fragment(word, scale_word):
    """A word's four pairs, each bf16(q * scale) / INT4_SUM_FACTOR, in two thirds of the instructions of `int4_pair`.

    `scale_word` has the scales of rows g and g + 8. A masked nibble is the subnormal (q + 8) 2^-133, or 16 times that,
    so one fma with a huge multiple of the scale gives the weight. The caller multiplies its sums by the factor.
    """
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 zero, powers, slopes, offsets, slope, offset, high, nibbles;
        .reg .b16 slope0, slope1, offset0, offset1;
        mov.b32 zero, 0x80008000;
        mov.b32 powers, 0x70007200; // 2^97, 2^101
        fma.rn.bf16x2 slopes, $5, powers, zero;
        mov.b32 powers, 0xB100B100; // -8 * 2^-32
        fma.rn.bf16x2 offsets, $5, powers, zero;
        mov.b32 {slope0, slope1}, slopes;
        mov.b32 {offset0, offset1}, offsets;
        shr.u32 high, $4, 8;
        mov.b32 slope, {slope0, slope0};
        mov.b32 offset, {offset0, offset0};
        and.b32 nibbles, $4, 0x000F000F;
        fma.rn.bf16x2 $0, nibbles, slope, offset;
        and.b32 nibbles, high, 0x000F000F;
        fma.rn.bf16x2 $2, nibbles, slope, offset;
        mov.b32 slope, {slope1, slope1};
        mov.b32 offset, {offset1, offset1};
        and.b32 nibbles, $4, 0x00F000F0;
        fma.rn.bf16x2 $1, nibbles, slope, offset;
        and.b32 nibbles, high, 0x00F000F0;
        fma.rn.bf16x2 $3, nibbles, slope, offset;
        }""",
        "=&r,=&r,=&r,=&r,r,r",
        [word, scale_word],
        dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def fp8_pair(word):
    """Bytes 0 and 2 of `word`, in e4m3, exactly and unscaled: their bits are a bfloat16 that is 2^120 too small."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 power, zero; mov.b32 power, 0x7B807B80; mov.b32 zero, 0x80008000;"
        " fma.rn.bf16x2 $0, $1, power, zero; }",
        "=r,r",
        [((word & 0x007F007F) << 4) | ((word & 0x00800080) << 8)],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )

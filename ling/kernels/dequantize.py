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

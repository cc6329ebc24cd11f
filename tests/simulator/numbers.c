// Roundings and bit operations that C has no operator for.
#include "state.h"

typedef union { u16 bits; _Float16 value; } Half;
f32 from_f16(u16 bits) { return (Half){.bits = bits}.value; }
u16 to_f16(f32 x) { return (Half){.value = x}.bits; }
u16 to_bf16(f32 x) { return x != x ? 0x7fff : (BITS(x) + 0x7fff + (BITS(x) >> 16 & 1)) >> 16; }
f32 to_tf32(f32 x) { return isfinite(x) ? F32((BITS(x) + 0x1000) & ~0x1fff) : x; }
f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
f32 round_rm(f64 x) { return (f32)x > x ? nextafterf(x, -INFINITY) : (f32)x; }
f32 round_rp(f64 x) { return -round_rm(-x); }
f32 round_rz(f64 x) { return x < 0 ? round_rp(x) : round_rm(x); }
f64 clamped(f64 x, f64 low, f64 high) { return x != x ? 0 : x < low ? low : x > high ? high : x; }

u32 prmt(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        s8 byte = ((u64)b << 32 | a) >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

u32 lop3(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int i = 0; i < 8; i++)
        if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return result;
}

static u64 low_bits(u32 count) { return count > 63 ? -1ULL : (1ULL << count) - 1; }

u64 bfe(u64 a, u32 start, u32 length, int bits, int is_signed) {
    start &= 255, length &= 255;
    u32 end = start + length < bits ? start + length : bits;
    u64 kept = low_bits(end > start ? end - start : 0);
    return (a >> (start & 63) & kept) | (is_signed && length && a >> (end - 1) & 1 ? ~kept : 0);
}

u64 bfi(u64 a, u64 b, u32 start, u32 length) {
    start &= 255;
    return start > 63 ? b : (b & ~(low_bits(length & 255) << start)) | (a & low_bits(length & 255)) << start;
}

u64 brev(u64 a, int bits) {
    u64 result = 0;
    for (int i = 0; i < bits; i++) result = result << 1 | (a >> i & 1);
    return result;
}

u32 bfind(u64 a) { return a ? 63 - __builtin_clzll(a) : -1; }

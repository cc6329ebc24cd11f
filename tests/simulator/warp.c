// Instructions that a warp carries out together. Each lane leaves its operands in `in` and finds results in `out`.
#include "state.h"

#define IN(lane) lanes[lane].self.in
#define OUT(lane) lanes[lane].self.out
#define OPERANDS(first, ...) memcpy(card.thread->self.in + first, (u32[]){__VA_ARGS__}, sizeof((u32[]){__VA_ARGS__}))

static void shuffle_lanes(Thread *lanes, u32 mask) {
    LANES(lane, mask) {
        int mode = IN(lane)[1], b = IN(lane)[2] & 31, segment = IN(lane)[3] >> 8 & 31, self = lane;
        int limit = (self & segment) | (IN(lane)[3] & 31 & ~segment);
        int source = (int[]){(self & segment) | (b & ~segment), self - b, self + b, self ^ b}[mode];
        OUT(lane)[1] = mode == SHFL_UP ? source >= limit : source <= limit;
        if (!OUT(lane)[1]) source = self;
        OUT(lane)[0] = mask >> source & 1 ? IN(source)[0] : -1;
    }
}

void shuffle(int line, int mode, u32 value, u32 lane, u32 clamp, u32 mask) {
    OPERANDS(0, value, mode, lane, clamp);
    collective(line, shuffle_lanes, mask);
}

static void reduce_lanes(Thread *lanes, u32 mask) {
    u32 *first = IN(__builtin_ctz(mask)), a = first[0], sign = first[2] << 31;
    LANES(lane, mask & (mask - 1)) {
        u32 b = IN(lane)[0], less = (a ^ sign) < (b ^ sign);
        a = (u32[]){a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b}[first[1]];
    }
    LANES(lane, mask) OUT(lane)[0] = a;
}

u32 redux(int line, int operation, int is_signed, u32 value, u32 mask) {
    OPERANDS(0, value, operation, is_signed);
    collective(line, reduce_lanes, mask);
    return card.thread->self.out[0];
}

u32 ballot(int line, u32 vote, u32 mask) { return redux(line, REDUX_OR, 0, vote << card.thread->self.laneid, mask); }

static void require_whole_warp(u32 mask) {
    if (~mask) fail(card.thread->line, "part of the warp has exited");
}

static void move_lanes(Thread *lanes, u32 mask) {
    u32 count = IN(0)[5], transposed = IN(0)[6], store = IN(0)[7];
    require_whole_warp(mask);
    for (u32 matrix = 0; matrix < count; matrix++)
        for (u32 row = 0; row < 8; row++) {
            u16 *memory = shared_at(lanes->line, IN(matrix * 8 + row)[4], 16);
            for (u32 column = 0; column < 8; column++) {
                u32 at = transposed ? column * 8 + row : row * 8 + column;
                if (store) memory[column] = ((u16 *)&IN(at / 2)[matrix])[at % 2];
                else ((u16 *)&OUT(at / 2)[matrix])[at % 2] = memory[column];
            }
        }
}

void move_matrices(int line, u32 row, int count, int transposed, int store) {
    OPERANDS(4, row, count, transposed, store);
    collective(line, move_lanes, -1);
}

static inline int per_word(int type) { return type == TF32 ? 1 : type >= S8 ? 4 : 2; }

static inline f32 element(int type, u32 word, int i) {
    switch (type) {
        case BF16: return from_bf16(word >> 16 * i);
        case F16: return from_f16(word >> 16 * i);
        case TF32: return F32(word & ~0x1fff);
        case S8: return (s8)(word >> 8 * i);
        default: return (u8)(word >> 8 * i);
    }
}

static inline void gather_a(Thread *lanes, int type, int registers, f32 a[16][32]) {
    for (int lane = 0, n = per_word(type); lane < 32; lane++)
        for (int i = 0; i < registers; i++)
            for (int j = 0; j < n; j++) a[lane / 4 + i % 2 * 8][(i / 2 * 4 + lane % 4) * n + j] = element(type, IN(lane)[i], j);
}

static void multiply_lanes(Thread *lanes, u32 mask) {
    int type = IN(0)[10], registers = IN(0)[11], n = per_word(type);
    f32 a[16][32], b[32][8];
    require_whole_warp(mask);
    gather_a(lanes, type, 2 * registers, a);
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < registers; i++)
            for (int j = 0; j < n; j++) b[(i * 4 + lane % 4) * n + j][lane / 4] = element(type, IN(lane)[4 + i], j);
    for (int row = 0; row < 16; row++) {
        f64 sums[8] = {0};
        for (int k = 0; k < 4 * n * registers; k++)
            for (int column = 0; column < 8; column++) sums[column] += (f64)a[row][k] * b[k][column];
        for (int column = 0; column < 8; column++) {
            int lane = row % 8 * 4 + column / 2, i = row / 8 * 2 + column % 2;
            OUT(lane)[i] = type >= S8 ? IN(lane)[6 + i] + (s32)sums[column] : BITS(F32(IN(lane)[6 + i]) + sums[column]);
        }
    }
}

void mma(int line, int type, int b_registers) {
    OPERANDS(10, type, b_registers);
    collective(line, multiply_lanes, -1);
}

// Element (row, k) of the 16-bit matrix that a wgmma descriptor names; `turned` when rows, not k, are contiguous.
static f32 described(int line, int type, u64 descriptor, int turned, u32 row, u32 k) {
    u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    u32 width = (u32[]){16, 128, 64, 32}[descriptor >> 62], at;  // bytes in a swizzled row
    if (!turned) at = row / 8 * stride + row % 8 * width + (width == 16 ? k / 8 * leading + k % 8 * 2 : k * 2);
    else if (width == 16) at = row / 8 * stride + row % 8 * 2 + k / 8 * leading + k % 8 * 16;
    else at = row * 2 / width * leading + row * 2 % width + k / 8 * stride + k % 8 * width;
    at += start;
    return element(type, *(u16 *)shared_at(line, at ^ (at >> 3 & (width - 16)), 2), 0);
}

typedef struct { int type, n; u32 *d; int a_in_registers; u64 a, b; int add, a_turned, b_turned; } Wgmma;

// A warp's 16 rows of the product. It is done at once, so a missing wgmma.wait_group goes unnoticed.
static void multiply_group_lanes(Thread *lanes, u32 mask) {
    Wgmma *of[32];
    f32 a[16][32], b[16];
    require_whole_warp(mask);
    LANES(lane, mask) memcpy(&of[lane], IN(lane) + 4, 8);
    Wgmma w = *of[0];
    if (w.a_in_registers) gather_a(lanes, w.type, 4, a);
    else for (int i = 0; i < 256; i++)
        a[i / 16][i % 16] = described(lanes->line, w.type, w.a, w.a_turned, lanes->self.warpid % 4 * 16 + i / 16, i % 16);
    for (int column = 0; column < w.n; column++) {
        for (int k = 0; k < 16; k++) b[k] = described(lanes->line, w.type, w.b, w.b_turned, column, k);
        for (int row = 0; row < 16; row++) {
            u32 *d = &of[row % 8 * 4 + column % 8 / 2]->d[column / 8 * 4 + row / 8 * 2 + column % 2];
            f64 sum = w.add ? F32(*d) : 0;
            for (int k = 0; k < 16; k++) sum += (f64)a[row][k] * b[k];
            *d = BITS(sum);
        }
    }
}

void wgmma(int line, int type, int n, u32 *d, int a_in_registers, u64 a, u64 b, int add, int a_turned, int b_turned) {
    Wgmma operands = {type, n, d, a_in_registers, a, b, add, a_turned, b_turned}, *pointer = &operands;
    memcpy(card.thread->self.in + 4, &pointer, 8);
    collective(line, multiply_group_lanes, -1);
}

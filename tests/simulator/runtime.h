// What a translated kernel may call. `line` is always the PTX line, for error reports.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef float f32;
typedef double f64;
typedef union { u8 u8; u16 u16; u32 u32; s8 s8; s16 s16; s32 s32; f32 f32; } Reg32;
typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; } Reg64;
#define F32(bits) ((Reg32){.u32 = (bits)}).f32
#define F64(bits) ((Reg64){.u64 = (bits)}).f64
#define BITS(value) ((Reg32){.f32 = (value)}).u32
#define SHARED_WINDOW 0x7e00000000000000ULL  // where shared memory lies among generic addresses
#define SHARED_START 1024                    // as on the card, whose first kilobyte is reserved

// A thread's special registers, and the operands and results of its warp-wide instruction.
typedef struct { u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid, warpid, smid, in[12], out[4]; } Self;

enum { BF16, F16, TF32, S8, U8 };
enum { SHFL_IDX, SHFL_UP, SHFL_DOWN, SHFL_BFLY };
enum { REDUX_ADD, REDUX_MIN, REDUX_MAX, REDUX_AND, REDUX_OR, REDUX_XOR };

// Threads (scheduler.c)
void fail(int line, const char *format, ...) __attribute__((noreturn));
void exit_thread(void);
void poll_memory(int line);
u64 nanoseconds(void);
void warp_sync(int line, u32 mask);
void barrier(int line, u32 id, u32 threads, int wait, u32 vote);  // out: true votes, all votes

// Memory (memory.c)
void *global_at(int line, u64 address, u32 bytes);
void *shared_at(int line, u64 address, u32 bytes);
void *generic_at(int line, u64 address, u32 bytes);
void progress(void);
void copy_async(int line, u32 to, u64 from, u32 bytes, u32 source_bytes);
void copy_commit(void);
void copy_wait(u32 groups_left);
void copy_arrive(int line, u32 mbarrier, int increment);
void copy_bulk(int line, u32 to, u64 from, u32 bytes, u32 mbarrier);
void mbarrier_init(int line, u32 at, u32 count);
u64 mbarrier_update(int line, u32 at, s32 arrivals, s32 bytes);
u32 mbarrier_test(int line, u32 at, u32 parity);

// Warp-wide instructions (warp.c)
void shuffle(int line, int mode, u32 value, u32 lane, u32 clamp, u32 mask);  // out: value, in range
u32 ballot(int line, u32 vote, u32 mask);
u32 redux(int line, int operation, int is_signed, u32 value, u32 mask);
void move_matrices(int line, u32 row, int count, int transposed, int store);
void mma(int line, int type, int b_registers);  // in: A at 0, B at 4, C at 6
void wgmma(int line, int type, int n, u32 *d, int a_in_registers, u64 a, u64 b, int add, int a_turned, int b_turned);

// Arithmetic (numbers.c)
f32 from_f16(u16 bits), flushed(f32 x), round_rz(f64 x), round_rm(f64 x), round_rp(f64 x), to_tf32(f32 x);
u16 to_f16(f32 x), to_bf16(f32 x);
#define from_bf16(bits) F32((u32)(u16)(bits) << 16)
f64 clamped(f64 x, f64 low, f64 high);
u32 prmt(u32 a, u32 b, u32 selector), lop3(u32 a, u32 b, u32 c, u32 table);
u64 bfe(u64 a, u32 start, u32 length, int bits, int is_signed), bfi(u64 a, u64 b, u32 start, u32 length);
u64 brev(u64 a, int bits);
u32 bfind(u64 a);

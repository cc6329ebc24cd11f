// The simulated card, as the files of the runtime share it.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#define LANES(lane, mask) for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

typedef struct Thread Thread;
typedef void Collective(Thread *lanes, u32 mask);

typedef struct { enum { COPY, COMMIT, ARRIVE } kind; int line; u32 bytes, source_bytes, mbarrier; u8 *to, *from; u64 due; } Copy;
typedef struct { Copy *items; u32 first, end, capacity; } Copies;

typedef struct {
    u32 alive, waiting;    // lanes; those waiting are in a warp-wide instruction
    int barrier;           // the one it is held at, or -1
    u64 wakes, polls, progress_seen;
    Thread *lanes;
} Warp;

typedef struct {
    u8 *shared;
    Warp warps[32];
    u32 live_warps;
    struct { u32 arrived, expected, votes; } barriers[16];
    Copies bulk;
} Block;

struct Thread {
    Self self;
    void *context[5];
    Block *block;
    Warp *warp;
    Collective *collective;
    u32 mask, groups;  // of its collective; committed copy groups in flight
    int line, started;
    Copies copies;
};

typedef struct {  // filled by launch.py
    void (*kernel)(Self *, u8 **);
    u8 **parameters;
    u64 *ranges;  // pairs of start and end, outside which no global access may fall
    u64 range_count, grid[3], threads, shared_bytes, stack_bytes, resident, seed, patience;
    u64 line, block, thread;  // of the error
    char error[1024];
} Launch;

typedef struct { Launch *launch; Thread *thread; u64 random, round, time, progress; } Card;
extern __thread Card card;

u32 random_below(u32 limit);
void collective(int line, Collective *operation, u32 mask);
void land_copies(Thread *thread, u32 groups_left, int everything);
void land_bulk_copies(Block *block);

// Runs every thread as a coroutine, warp by warp in a seeded random order.
#define _GNU_SOURCE
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "state.h"

enum { STALLED_POLLS = 1000, STALLED_ROUNDS = 2000 };

__thread Card card;
static __thread struct { void *context[5]; Thread *threads; u8 *stacks; int polled; } scheduler;

static __attribute__((noinline, noreturn)) void jump(void **context) { __builtin_longjmp(context, 1); }

static __attribute__((noinline)) void yield(void) {
    if (!__builtin_setjmp(card.thread->context)) jump(scheduler.context);
}

u32 random_below(u32 limit) {
    card.random = card.random * 6364136223846793005ULL + 1442695040888963407ULL;
    return (card.random >> 32) * limit >> 32;
}

static void blame(Thread *t, int line) {
    u32 *at = t->self.ctaid, *size = t->self.nctaid;
    card.launch->line = line, card.launch->thread = t->self.tid[0];
    card.launch->block = at[0] + size[0] * (at[1] + size[1] * at[2]);
}

void fail(int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(card.launch->error, sizeof card.launch->error, format, arguments);
    blame(card.thread, line);
    jump(scheduler.context);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    if (!card.launch) { signal(number, SIG_DFL); return; }  // another thread's fault
    if (number == SIGFPE) fail(card.thread->line, "integer division overflow after this line");
    fail(card.thread->line, "bad global address %p", info->si_addr);
}

void progress(void) { card.progress++; }
u64 nanoseconds(void) { return card.time; }

void poll_memory(int line) {
    card.thread->line = line, scheduler.polled = 1;
    yield();
}

// Carries out the instruction that `t` waits in, if all its members have come.
static void try_collective(Thread *t) {
    Warp *warp = t->warp;
    u32 members = t->mask & warp->alive;
    if ((warp->waiting & members) != members) return;
    LANES(lane, members) if (warp->lanes[lane].collective != t->collective || warp->lanes[lane].mask != t->mask) return;
    warp->waiting &= ~members;
    t->collective(warp->lanes, members);
}

void collective(int line, Collective *operation, u32 mask) {
    Thread *t = card.thread;
    if (!(mask >> t->self.laneid & 1)) fail(line, "the lane is not in its own member mask %#x", mask);
    t->line = line, t->collective = operation, t->mask = mask;
    t->warp->waiting |= 1u << t->self.laneid;
    try_collective(t);
    yield();
}

static void nothing(Thread *lanes, u32 mask) {}
void warp_sync(int line, u32 mask) { collective(line, nothing, mask); }

static void try_barrier(Block *block, int id) {
    typeof(block->barriers[0]) *b = &block->barriers[id];
    if (!b->arrived || b->arrived < (b->expected ? b->expected : 32 * block->live_warps)) return;
    for (Warp *warp = block->warps; warp < block->warps + 32; warp++) {
        if (!warp->alive || warp->barrier != id) continue;
        warp->barrier = -1;
        LANES(lane, warp->alive) warp->lanes[lane].self.out[0] = b->votes, warp->lanes[lane].self.out[1] = b->arrived;
    }
    b->arrived = b->votes = 0;
}

static void arrive(Thread *lanes, u32 mask) {
    Thread *t = &lanes[__builtin_ctz(mask)];
    u32 id = t->self.in[0], threads = t->self.in[1];
    typeof(t->block->barriers[0]) *b = &t->block->barriers[id];
    if (b->arrived && b->expected != threads) fail(t->line, "barrier %u is in use for %u threads", id, b->expected);
    LANES(lane, mask) {
        if (lanes[lane].self.in[0] != id) fail(t->line, "the lanes of a warp are at different barriers");
        b->votes += lanes[lane].self.in[3];
    }
    b->arrived += 32, b->expected = threads;
    if (t->self.in[2]) t->warp->barrier = id;
    try_barrier(t->block, id);
}

void barrier(int line, u32 id, u32 threads, int wait, u32 vote) {
    if (id > 15 || threads % 32) fail(line, "there is no barrier %u of %u threads", id, threads);
    memcpy(card.thread->self.in, (u32[]){id, threads, wait, vote}, 16);
    collective(line, arrive, -1);
}

void exit_thread(void) {
    Thread *t = card.thread;
    land_copies(t, 0, 1);
    progress();
    t->warp->alive &= ~(1u << t->self.laneid);
    LANES(lane, t->warp->waiting) if (t->warp->waiting >> lane & 1) try_collective(&t->warp->lanes[lane]);
    if (!t->warp->alive) {
        t->block->live_warps--;
        for (int id = 0; id < 16; id++) try_barrier(t->block, id);
        for (u32 i = 0; !t->block->live_warps && i < t->block->bulk.end; i++)
            fail(t->block->bulk.items[i].line, "the block ended with this bulk copy in flight");
    }
    jump(scheduler.context);
}

static void thread_main(void) {
    card.launch->kernel(&card.thread->self, card.launch->parameters);
    exit_thread();
}

static __attribute__((noinline)) void start(Thread *t) {
    ucontext_t context;
    t->started = 1;
    getcontext(&context);
    context.uc_stack.ss_size = card.launch->stack_bytes;
    context.uc_stack.ss_sp = scheduler.stacks + (t - scheduler.threads) * card.launch->stack_bytes;
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

static __attribute__((noinline)) void resume(Thread *t) {
    card.thread = t;
    if (__builtin_setjmp(scheduler.context)) return;
    if (t->started) jump(t->context);
    start(t);
}

static u32 runnable(Warp *warp) { return warp->barrier < 0 && !card.launch->error[0] ? warp->alive & ~warp->waiting : 0; }

// Gives a warp a burst of turns, and now and then a rest.
static void run_warp(Warp *warp) {
    if (!random_below(4)) LANES(lane, warp->alive) land_copies(&warp->lanes[lane], 0, 1);
    if (warp->wakes > card.round) return;
    scheduler.polled = 0;
    for (u32 turns = 1 << random_below(8); turns-- && runnable(warp) && !scheduler.polled;) {
        u32 order = random_below(32);
        for (u32 i = 0; i < 32; i++) if (runnable(warp) >> (i ^ order) & 1) resume(&warp->lanes[i ^ order]);
    }
    if (warp->progress_seen != card.progress) warp->progress_seen = card.progress, warp->polls = 0;
    warp->polls += scheduler.polled;
    if (warp->polls < 8 && !random_below(16)) warp->wakes = card.round + random_below(32);
}

static void start_block(Block *block, Thread *threads, u64 index) {
    Launch *l = card.launch;
    memset(block->shared, 0xff, l->shared_bytes);  // NaN in every float type
    memset(block->barriers, 0, sizeof block->barriers);
    block->live_warps = l->threads / 32;
    for (u32 i = 0; i < l->threads; i++) {
        u32 x = l->grid[0], y = l->grid[1], z = l->grid[2];
        Self self = {{i}, {l->threads, 1, 1}, {index % x, index / x % y, index / x / y}, {x, y, z}, i % 32, i / 32, index};
        threads[i] = (Thread){self, .block = block, .warp = &block->warps[i / 32], .copies = threads[i].copies};
        if (i % 32 == 0) block->warps[i / 32] = (Warp){.alive = -1, .barrier = -1, .lanes = &threads[i]};
    }
}

static void report_deadlock(u64 threads) {
    char *text = card.launch->error, *end = text + sizeof card.launch->error - 80;
    int last = -1;
    text += sprintf(text, "deadlock:");
    for (Thread *t = scheduler.threads; t < scheduler.threads + threads && text < end; t++) {
        if (!(t->warp->alive >> t->self.laneid & 1) || t->line == last) continue;
        if (last < 0) blame(t, t->line);
        text += sprintf(text, "\n  block %u from thread %u waits at PTX line %d", t->self.smid, t->self.tid[0], last = t->line);
    }
}

// Runs the resident blocks to their end. Once all warps only poll, time races ahead so that bounded waits end.
static void run_blocks(Block *blocks, u64 count) {
    Launch *l = card.launch;
    u64 warps = l->threads / 32, stalled = 0, live = 1;
    for (time_t moved = time(0); live && !l->error[0]; card.round++, card.time += 20) {
        u64 before = card.progress, hope = 0, first = random_below(count * warps), step = random_below(2) ? 1 : count * warps - 1;
        for (u64 i = 0; i < count * warps; i++) {
            u64 at = (first + i * step) % (count * warps);
            if (blocks[at / warps].warps[at % warps].alive) run_warp(&blocks[at / warps].warps[at % warps]);
        }
        live = 0;
        for (Block *block = blocks; block < blocks + count; block++) {
            land_bulk_copies(block);
            live += block->live_warps, hope |= block->bulk.end;
            for (Warp *w = block->warps; w < block->warps + warps; w++) hope |= runnable(w) && w->polls < STALLED_POLLS;
        }
        if (hope || card.progress != before) stalled = 0, moved = l->patience ? time(0) : 0;
        else if (time(0) < moved + l->patience) usleep(1000);  // another process may yet write
        else if (++stalled < STALLED_ROUNDS) card.time += 500000000;
        else report_deadlock(count * l->threads);
    }
}

void run(Launch *l) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE};
    struct sigaction catch = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER}, previous[3];
    u64 total = l->grid[0] * l->grid[1] * l->grid[2], threads = l->resident * l->threads;
    Block *blocks = calloc(l->resident, sizeof(Block));
    card = (Card){l, .random = l->seed, .time = card.time + 1000};
    scheduler.threads = calloc(threads, sizeof(Thread));
    scheduler.stacks = mmap(0, threads * l->stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (u64 i = 0; i < l->resident; i++) blocks[i].shared = aligned_alloc(1024, (l->shared_bytes | 1023) + 1);
    for (int i = 0; i < 3; i++) sigaction(faults[i], &catch, &previous[i]);
    for (u64 first = 0; first < total && !l->error[0]; first += l->resident) {
        u64 count = total - first < l->resident ? total - first : l->resident;
        for (u64 i = 0; i < count; i++) start_block(&blocks[i], scheduler.threads + i * l->threads, first + i);
        run_blocks(blocks, count);
    }
    for (int i = 0; i < 3; i++) if (previous[i].sa_sigaction != on_fault) sigaction(faults[i], &previous[i], 0);
    for (u64 i = 0; i < l->resident; i++) free(blocks[i].shared), free(blocks[i].bulk.items);
    for (u64 i = 0; i < threads; i++) free(scheduler.threads[i].copies.items);
    munmap(scheduler.stacks, threads * l->stack_bytes);
    free(scheduler.threads), free(blocks);
    card.launch = 0;
}

// Checked addresses, copies that land late, and mbarriers.
#include "state.h"

static void *shared_range(int line, u64 address, u32 bytes, u32 alignment) {
    address = (u32)address;
    if (address % alignment) fail(line, "shared address %llu is not aligned to %u bytes", address, alignment);
    if (address < SHARED_START || address + bytes > SHARED_START + card.launch->shared_bytes)
        fail(line, "shared offset %lld is out of range (%llu bytes)", address - SHARED_START, card.launch->shared_bytes);
    return card.thread->block->shared + address - SHARED_START;
}

static void *global_range(int line, u64 address, u32 bytes, u32 alignment) {
    u64 *range = card.launch->ranges, *end = range + 2 * card.launch->range_count;
    card.thread->line = line;
    if (address & (alignment - 1)) fail(line, "global address %#llx is not aligned to %u bytes", address, alignment);
    while (range < end && (address < range[0] || address + bytes > range[1])) range += 2;
    if (card.launch->range_count && range == end) fail(line, "global address %#llx is outside every argument", address);
    return (void *)address;
}

void *shared_at(int line, u64 address, u32 bytes) { return shared_range(line, address, bytes, bytes); }
void *global_at(int line, u64 address, u32 bytes) { return global_range(line, address, bytes, bytes); }
void *generic_at(int line, u64 address, u32 bytes) {
    return (address >> 32 == SHARED_WINDOW >> 32 ? shared_at : global_at)(line, address, bytes);
}

typedef struct { u64 phase : 1, garbage : 1, expected : 20; s64 pending : 21, bytes : 21; } Mbarrier;

static Mbarrier *mbarrier_at(int line, u32 at) {
    Mbarrier *m = shared_at(line, at, 8);
    if (m->garbage) fail(line, "the mbarrier was not initialised");
    return m;
}

static u64 settle(Mbarrier *m, s32 arrivals, s32 bytes) {
    u64 phase = m->phase;
    m->pending -= arrivals, m->bytes += bytes;
    if (!m->pending && !m->bytes) m->phase ^= 1, m->pending = m->expected;
    progress();
    return phase;
}

void mbarrier_init(int line, u32 at, u32 count) { *(Mbarrier *)shared_at(line, at, 8) = (Mbarrier){0, 0, count, count}; }

u64 mbarrier_update(int line, u32 at, s32 arrivals, s32 bytes) {
    Mbarrier *m = mbarrier_at(line, at);
    if (m->pending < arrivals) fail(line, "more arrivals than the mbarrier expects in this phase");
    return settle(m, arrivals, bytes);
}

u32 mbarrier_test(int line, u32 at, u32 parity) {
    if (mbarrier_at(line, at)->phase == (parity & 1)) poll_memory(line);
    return mbarrier_at(line, at)->phase != (parity & 1);
}

// Until a copy lands its target holds NaN, which shows both a read too early and a slot reused too soon.
static void enqueue(Copies *queue, Copy copy) {
    if (queue->end == queue->capacity) queue->items = realloc(queue->items, (queue->capacity += 32) * sizeof(Copy));
    if (copy.source_bytes) (void)*(volatile u8 *)copy.from, (void)*(volatile u8 *)(copy.from + copy.source_bytes - 1);
    if (copy.bytes) memset(copy.to, 0xff, copy.bytes);
    queue->items[queue->end++] = copy;
}

static void land(Block *block, Copy *copy) {
    if (copy->source_bytes) memcpy(copy->to, copy->from, copy->source_bytes);
    if (copy->bytes) memset(copy->to + copy->source_bytes, 0, copy->bytes - copy->source_bytes);
    if (copy->mbarrier) settle((Mbarrier *)(block->shared + copy->mbarrier - SHARED_START), copy->kind == ARRIVE, -copy->bytes);
}

void land_copies(Thread *t, u32 groups_left, int everything) {
    Copies *queue = &t->copies;
    while (queue->first < queue->end && (everything || t->groups > groups_left)) {
        Copy *copy = &queue->items[queue->first++];
        t->groups -= copy->kind == COMMIT;
        land(t->block, copy);
    }
    if (queue->first == queue->end) queue->first = queue->end = 0;
}

void land_bulk_copies(Block *block) {
    Copies *queue = &block->bulk;
    for (u32 i = queue->end; i--;)
        if (queue->items[i].due <= card.round) land(block, &queue->items[i]), queue->items[i] = queue->items[--queue->end];
}

void copy_async(int line, u32 to, u64 from, u32 bytes, u32 source_bytes) {
    if (source_bytes > bytes) fail(line, "a copy of %u bytes cannot read %u", bytes, source_bytes);
    u8 *source = source_bytes ? global_range(line, from, source_bytes, bytes) : 0;
    enqueue(&card.thread->copies, (Copy){COPY, line, bytes, source_bytes, 0, shared_at(line, to, bytes), source});
}

void copy_commit(void) { enqueue(&card.thread->copies, (Copy){COMMIT}), card.thread->groups++; }
void copy_wait(u32 groups_left) { land_copies(card.thread, groups_left, 0); }

void copy_arrive(int line, u32 mbarrier, int increment) {
    mbarrier_at(line, mbarrier)->pending += increment;
    enqueue(&card.thread->copies, (Copy){ARRIVE, line, .mbarrier = mbarrier});
}

void copy_bulk(int line, u32 to, u64 from, u32 bytes, u32 mbarrier) {
    if (!bytes || bytes % 16) fail(line, "a bulk copy of %u bytes is not a positive multiple of 16", bytes);
    mbarrier_at(line, mbarrier);
    u8 *target = shared_range(line, to, bytes, 16), *source = global_range(line, from, bytes, 16);
    u64 due = card.round + random_below(1 << random_below(6));
    enqueue(&card.thread->block->bulk, (Copy){COPY, line, bytes, bytes, mbarrier, target, source, due});
}

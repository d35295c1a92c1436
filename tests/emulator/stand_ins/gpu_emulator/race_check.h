// Finds accesses to one byte, by two threads, that no barrier separates. Part of scheduler.cpp.
//
// Time moves on when a block starts, at each barrier and at each __syncwarp.

enum Kind : unsigned { READ = 0, WRITE = 1, ATOMIC = 2 };

constexpr uint32_t END_OF_TIME = 1 << 22;
struct Access {
    uint32_t time : 22;  // 0: never
    uint32_t thread : 10;
};
// For each Kind, two earlier accesses: whichever thread comes next, one of them is not its own.
struct History {
    Access of_kind[4][2];
    bool operator==(const History& other) const { return !memcmp(this, &other, sizeof other); }
};

uint32_t now, block_began, last_barrier;
// For each thread: what a lane of its warp did before this time is ordered before it.
uint32_t synchronised_with[MAX_THREADS][WARP];

// The lanes in `mask` meet, and pass on what they know of the others.
void synchronise_warp(unsigned first_thread, uint32_t mask) {
    uint32_t known[WARP] = {};
    for (unsigned other = 0; other < WARP; ++other) {
        if (mask >> other & 1) known[other] = now;
        for (unsigned lane = 0; lane < WARP && known[other] != now; ++lane)
            if (mask >> lane & 1)
                known[other] = std::max(known[other], synchronised_with[first_thread + lane][other]);
    }
    for (unsigned lane = 0; lane < WARP; ++lane)
        if (mask >> lane & 1) memcpy(synchronised_with[first_thread + lane], known, sizeof known);
}

// How far it takes to order an earlier access before what `thread` does now.
enum Gap { ORDERED, WITHIN_WARP, WITHIN_BLOCK, BETWEEN_BLOCKS };

INLINED Gap gap(Access earlier, unsigned thread) {
    if (!earlier.time) return ORDERED;
    if (earlier.time < block_began) return BETWEEN_BLOCKS;
    if (earlier.thread == thread || earlier.time < last_barrier) return ORDERED;
    if (earlier.thread / WARP != thread / WARP) return WITHIN_BLOCK;
    return earlier.time < synchronised_with[thread][earlier.thread % WARP] ? ORDERED : WITHIN_WARP;
}

struct Race {
    const Access* with;  // null: none
    bool wrote;
};

INLINED Race record_access(History& history, unsigned kind, unsigned thread) {
#pragma GCC unroll 4
    for (unsigned other = 0; other < 4; ++other) {
        if (!((kind | other) & WRITE) || kind & other & ATOMIC) continue;
        for (const Access& earlier : history.of_kind[other])
            if (gap(earlier, thread)) return {&earlier, bool(other & WRITE)};
    }
    // Keep the accesses that are hardest to order: they are the ones a later thread may race with.
    auto& [first, second] = history.of_kind[kind];
    if (!gap(first, thread)) first = {now, thread};
    else if (gap(second, first.thread) < WITHIN_BLOCK) second = {now, thread};
    return {};
}

// Runs a kernel's threads as fibres, one block at a time, and vets every memory access.
//
// Kernels are compiled with -fsanitize=thread and -fsanitize=undefined but linked against the
// hooks at the end of this file instead of the sanitizers' own libraries. So each load and
// store arrives here, with its address and size.
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10, SHARED_ARENA_BYTES = 4 << 20, RED_ZONE = 64 << 10;

// Into each hook, where the size and kind of the access are constants.
#define INLINED inline __attribute__((always_inline))

#include "race_check.h"

// Memory that the kernel may touch. `written` and `history` have an entry per byte.
struct Region {
    char* start;
    size_t size;
    uint8_t* written;
    History* history;  // null if nothing writes here during the launch
    size_t writable;
};
struct Launch {
    void (*entry)(void**);
    void** arguments;
    uint32_t grid[3], block[3];
    size_t dynamic_shared_bytes;
    Region* regions;
    size_t n_regions;
    char *image_start, *image_end;  // the module's own constants
    size_t descending;
    uint64_t n_accesses;
    void* fault_address;
    char fault[512];
};

// Where a fibre stopped. The C library's jumps take several times as long as the compiler's.
using Place = void* [5];
// Or g++ would let callers keep values in registers that another fibre overwrites.
#define SWITCHES __attribute__((noipa))
[[noreturn]] SWITCHES void jump(Place& place) { __builtin_longjmp(place, 1); }

enum State { READY, AT_BARRIER, AT_WARP_OPERATION, DONE };
struct Thread {
    Place start, resume;
    bool started;
    State state;
    int site;
    uint32_t mask;
    uint64_t* received;
    void* waiting_at;
    uint32_t index[3];
};

Launch* launch;
Thread threads[MAX_THREADS];
uint64_t offers[MAX_THREADS];
char* stacks;
Place scheduler;
unsigned n_fibres, n_threads, current, n_at_barrier, barrier_votes, barrier_result;
uint32_t block_index[3];

alignas(256) char shared_arena[SHARED_ARENA_BYTES];
uint8_t shared_written[SHARED_ARENA_BYTES];
History shared_history[SHARED_ARENA_BYTES];
std::vector<Region> shared_regions;
std::map<std::pair<int, size_t>, char*> static_shared;
size_t shared_used;

SWITCHES void yield() {
    if (!__builtin_setjmp(threads[current].resume)) jump(scheduler);
}

[[noreturn, gnu::cold]] void fail(void* code, const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = vsnprintf(launch->fault, 400, format, values);
    va_end(values);
    snprintf(launch->fault + (length < 400 ? length : 399), 100, " in thread %u of block (%u, %u, %u)",
             current, block_index[0], block_index[1], block_index[2]);
    launch->fault_address = code;
    jump(scheduler);
}

// ucontext only starts a fibre. Switching with it would cost a system call each time.
void fibre_main() {
    if (!__builtin_setjmp(threads[n_fibres].start)) jump(scheduler);
    launch->entry(launch->arguments);
    threads[current].state = DONE;
    jump(scheduler);
}

SWITCHES void create_fibres() {
    if (!stacks) stacks = static_cast<char*>(malloc(MAX_THREADS * STACK_BYTES));
    for (; n_fibres < n_threads; ++n_fibres) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks + n_fibres * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&context, fibre_main, 0);
        if (!__builtin_setjmp(scheduler)) setcontext(&context);
    }
}

SWITCHES void run_current_thread() {
    if (__builtin_setjmp(scheduler)) return;
    Thread& thread = threads[current];
    if (thread.started) jump(thread.resume);
    thread.started = true;
    jump(thread.start);
}

char* add_shared_region(size_t size) {
    const size_t offset = (shared_used + RED_ZONE) / 256 * 256;
    shared_used = offset + size;
    if (shared_used > SHARED_ARENA_BYTES) fail(nullptr, "too many shared arrays for the emulator");
    shared_regions.push_back(
        {shared_arena + offset, size, shared_written + offset, shared_history + offset, 1});
    return shared_arena + offset;
}

void clear_shared_memory() {
    for (const Region& region : shared_regions) {
        memset(region.written, 0, region.size);
        memset(region.history, 0, region.size * sizeof(History));
    }
}

void run_block() {
    block_began = last_barrier = ++now;
    n_at_barrier = barrier_votes = 0;
    for (unsigned t = 0; t < n_threads; ++t) {
        threads[t].started = false;
        threads[t].state = READY;
    }
    for (bool ran = true; ran && !launch->fault[0];) {
        ran = false;
        for (unsigned turn = 0; turn < n_threads && !launch->fault[0]; ++turn) {
            current = launch->descending ? n_threads - 1 - turn : turn;
            if (threads[current].state != READY) continue;
            run_current_thread();
            ran = true;
        }
    }
    for (unsigned t = 0; t < n_threads && !launch->fault[0]; ++t) {
        if (threads[t].state == DONE) continue;
        snprintf(launch->fault, sizeof launch->fault,
                 "not all threads reach the %s that thread %u waits at",
                 threads[t].state == AT_BARRIER ? "barrier" : "warp intrinsic", t);
        launch->fault_address = threads[t].waiting_at;
    }
    clear_shared_memory();
}

INLINED const Region* find_region(const char* address, size_t size, unsigned kind) {
    const auto holds = [&](const Region& region) {
        return address >= region.start && address + size <= region.start + region.size &&
               (region.writable || !(kind & WRITE));
    };
    for (const Region& region : shared_regions)
        if (holds(region)) return &region;
    for (size_t i = 0; i < launch->n_regions; ++i)
        if (holds(launch->regions[i])) return &launch->regions[i];
    return nullptr;
}

INLINED void check_access(const void* pointer, size_t size, size_t alignment, unsigned kind,
                          void* code, bool updates = false) {
    const bool needs_value = updates || !(kind & WRITE);
    const char* address = static_cast<const char*>(pointer);
    if (size_t(address - (stacks + current * STACK_BYTES)) < STACK_BYTES) return;
    if (address >= launch->image_start && address < launch->image_end && !(kind & WRITE)) return;
    if (now >= END_OF_TIME) fail(code, "too many blocks and barriers for the emulator");
    ++launch->n_accesses;
    const char* verb = kind & WRITE ? "write" : "read";
    const Region* region = find_region(address, size, kind);
    if (!region) fail(code, "out-of-bounds %s of %zu bytes", verb, size);
    if (uintptr_t(address) % alignment) fail(code, "misaligned %s of %zu bytes", verb, size);
    uint8_t* const written = region->written + (address - region->start);
    uint8_t all_written = 1;
    for (size_t byte = 0; byte < size; ++byte) all_written &= written[byte];
    if (needs_value && !all_written) fail(code, "read of memory never written");
    if (!all_written) memset(written, 1, size);
    if (!region->history) return;
    History* const history = region->history + (address - region->start);
    for (size_t byte = 0, next; byte < size; byte = next) {
        // The bytes of a number nearly always share their past, and so their outcome.
        for (next = byte + 1; next < size && history[next] == history[byte];) ++next;
        const Race race = record_access(history[byte], kind, current);
        if (race.with)
            fail(code, "data race with a %s by thread %u of %s block", race.wrote ? "write" : "read",
                 race.with->thread, race.with->time < block_began ? "another" : "the same");
        for (size_t other = byte + 1; other < next; ++other)
            memcpy(history[other].of_kind[kind], history[byte].of_kind[kind], 2 * sizeof(Access));
    }
}

}  // namespace

#define CALLER __builtin_return_address(0)

extern "C" {

void emu_run(Launch* requested) {
    launch = requested;
    n_threads = launch->block[0] * launch->block[1] * launch->block[2];
    create_fibres();
    const uint32_t width = launch->block[0], height = launch->block[1];
    for (unsigned t = 0; t < n_threads; ++t) {
        const uint32_t index[] = {t % width, t / width % height, t / width / height};
        std::copy(index, index + 3, threads[t].index);
    }
    // Time only moves on, so what one block leaves here orders nothing in the next.
    memset(synchronised_with, 0, n_threads * sizeof synchronised_with[0]);
    now = shared_used = 0;
    shared_regions.clear();
    static_shared.clear();
    add_shared_region(launch->dynamic_shared_bytes);
#if defined(__x86_64__)
    const unsigned float_mode = _mm_getcsr();
    _mm_setcsr(float_mode | 0x8040);  // flush denormals, as CuPy's -ftz=true does
#endif
    const uint64_t n_blocks = uint64_t(launch->grid[0]) * launch->grid[1] * launch->grid[2];
    for (uint64_t turn = 0; turn < n_blocks && !launch->fault[0]; ++turn) {
        const uint64_t block = launch->descending ? n_blocks - 1 - turn : turn;
        block_index[0] = block % launch->grid[0];
        block_index[1] = block / launch->grid[0] % launch->grid[1];
        block_index[2] = block / launch->grid[0] / launch->grid[1];
        run_block();
    }
#if defined(__x86_64__)
    _mm_setcsr(float_mode);
#endif
}

// `which` is threadIdx, blockIdx, blockDim or gridDim.
unsigned emu_coordinate(int which, int axis) {
    const uint32_t* const all[] = {threads[current].index, block_index, launch->block, launch->grid};
    return all[which][axis];
}

unsigned emu_lane() { return current % WARP; }

void* emu_dynamic_shared() { return shared_regions[0].start; }

void* emu_static_shared(int declaration, size_t size) {
    char*& start = static_shared[{declaration, size}];
    return start ? start : start = add_shared_region(size);
}

// Returns how many threads voted.
unsigned emu_barrier(int site, bool vote) {
    static int awaited_site;
    if (n_at_barrier && site != awaited_site)
        fail(CALLER, "not all threads reach the same barrier");
    awaited_site = site;
    threads[current].state = AT_BARRIER;
    threads[current].waiting_at = CALLER;
    barrier_votes += vote;
    if (++n_at_barrier == n_threads) {
        for (unsigned t = 0; t < n_threads; ++t) threads[t].state = READY;
        barrier_result = barrier_votes;
        n_at_barrier = barrier_votes = 0;
        last_barrier = ++now;
    }
    yield();
    return barrier_result;
}

// Every lane in `mask` offers a value and receives all the others'. Operation 0 is __syncwarp,
// the only one that also orders memory.
void emu_warp_exchange(int operation, uint32_t mask, uint64_t offered, uint64_t* received) {
    if (!(mask >> current % WARP & 1)) fail(CALLER, "warp intrinsic whose mask omits its caller");
    Thread& self = threads[current];
    self.state = AT_WARP_OPERATION;
    self.waiting_at = CALLER;
    self.site = operation;
    self.mask = mask;
    offers[current] = offered;
    self.received = received;
    const unsigned first = current - current % WARP;
    Thread* const warp = threads + first;
    bool complete = true;
    for (unsigned turn = 0; turn < WARP && complete; ++turn) {
        const unsigned lane = launch->descending ? turn : WARP - 1 - turn;  // the latest first
        complete = !(mask >> lane & 1) ||
                   (first + lane < n_threads && warp[lane].state == AT_WARP_OPERATION &&
                    warp[lane].site == operation && warp[lane].mask == mask);
    }
    if (complete && !operation) {
        ++now;
        synchronise_warp(first, mask);
    }
    for (unsigned lane = 0; lane < WARP && complete; ++lane) {
        if (!(mask >> lane & 1)) continue;
        warp[lane].state = READY;
        if (operation) memcpy(warp[lane].received, &offers[first], WARP * sizeof offered);
    }
    yield();
}

void emu_fail(const char* message) { fail(CALLER, "%s", message); }

void emu_atomic(void* address, size_t size) {
    check_access(address, size, size, WRITE | ATOMIC, CALLER, true);
}

void* emu_memcpy(void* target, const void* source, size_t size) {
    if (size) check_access(source, size, 1, READ, CALLER);
    if (size) check_access(target, size, 1, WRITE, CALLER);
    return memcpy(target, source, size);
}

void* emu_memset(void* target, int value, size_t size) {
    if (size) check_access(target, size, 1, WRITE, CALLER);
    return memset(target, value, size);
}

// 16 bytes may be two doubles. A 16-byte vector's alignment is checked by its type, below.
#define HOOK(name, size, kind)                                    \
    void __tsan_##name##size(void* address) {                     \
        check_access(address, size, std::min(size, 8), kind, CALLER); \
    }
// A volatile access declares its race intended, so it is treated like an atomic.
#define HOOKS(size)                                                        \
    HOOK(read, size, READ) HOOK(write, size, WRITE)                        \
    HOOK(volatile_read, size, READ | ATOMIC) HOOK(volatile_write, size, WRITE | ATOMIC)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check_access(address, size, 1, READ, CALLER); }
void __tsan_write_range(void* address, size_t size) { check_access(address, size, 1, WRITE, CALLER); }
void __tsan_init() {}

#define UNDEFINED(name, what) void __ubsan_handle_##name() { fail(CALLER, what); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "out-of-bounds array index")
UNDEFINED(float_cast_overflow, "conversion of NaN or an out-of-range float to an integer")
UNDEFINED(shift_out_of_bounds, "shift by too many bits")
UNDEFINED(divrem_overflow, "integer division by zero")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")

}  // extern "C"

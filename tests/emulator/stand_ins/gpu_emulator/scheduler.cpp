// Runs a kernel's threads as fibres, one block at a time, and vets every memory access.
//
// Kernels are compiled with -fsanitize=thread and -fsanitize=undefined but linked against the
// hooks at the end of this file instead of the sanitizers' own libraries. So each load and
// store arrives here, with its address and size.
#include <setjmp.h>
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

enum State { READY, AT_BARRIER, AT_WARP_OPERATION, DONE };
struct Thread {
    jmp_buf start, resume;
    bool started;
    State state;
    int site;
    uint32_t mask;
    uint64_t offered, *received;
    void* waiting_at;
};

Launch* launch;
Thread threads[MAX_THREADS];
char* stacks;
jmp_buf scheduler;
unsigned n_fibres, n_threads, current, n_at_barrier, barrier_votes, barrier_result;
uint32_t block_index[3];

alignas(256) char shared_arena[SHARED_ARENA_BYTES];
uint8_t shared_written[SHARED_ARENA_BYTES];
History shared_history[SHARED_ARENA_BYTES];
std::vector<Region> shared_regions;
std::map<std::pair<int, size_t>, char*> static_shared;
size_t shared_used;

void yield() {
    if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(void* code, const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = vsnprintf(launch->fault, 400, format, values);
    va_end(values);
    snprintf(launch->fault + (length < 400 ? length : 399), 100, " in thread %u of block (%u, %u, %u)",
             current, block_index[0], block_index[1], block_index[2]);
    launch->fault_address = code;
    _longjmp(scheduler, 1);
}

// ucontext only starts a fibre. Switching with it would cost a system call each time.
void fibre_main() {
    if (!_setjmp(threads[n_fibres].start)) _longjmp(scheduler, 1);
    launch->entry(launch->arguments);
    threads[current].state = DONE;
    _longjmp(scheduler, 1);
}

void create_fibres() {
    if (!stacks) stacks = static_cast<char*>(malloc(MAX_THREADS * STACK_BYTES));
    for (; n_fibres < n_threads; ++n_fibres) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks + n_fibres * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&context, fibre_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

__attribute__((noinline)) void run_current_thread() {
    if (_setjmp(scheduler)) return;
    Thread& thread = threads[current];
    if (thread.started) _longjmp(thread.resume, 1);
    thread.started = true;
    _longjmp(thread.start, 1);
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
        memset(synchronised_with[t], 0, sizeof synchronised_with[t]);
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

const Region* find_region(const char* address, size_t size, unsigned kind) {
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

void check_access(const void* pointer, size_t size, size_t alignment, unsigned kind, void* code,
                  bool updates = false) {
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
    History before;
    for (size_t first = address - region->start, byte = first; byte < first + size; ++byte) {
        if (needs_value && !region->written[byte]) fail(code, "read of memory never written");
        region->written[byte] = 1;
        if (!region->history) continue;
        // The bytes of a number nearly always share their past, and so their outcome.
        if (byte > first && !memcmp(&region->history[byte], &before, sizeof before)) {
            region->history[byte] = region->history[byte - 1];
            continue;
        }
        before = region->history[byte];
        const Race race = record_access(region->history[byte], kind, current);
        if (race.with)
            fail(code, "data race with a %s by thread %u of %s block", race.wrote ? "write" : "read",
                 race.with->thread, race.with->time < block_began ? "another" : "the same");
    }
}

}  // namespace

#define CALLER __builtin_return_address(0)

extern "C" {

void emu_run(Launch* requested) {
    launch = requested;
    n_threads = launch->block[0] * launch->block[1] * launch->block[2];
    create_fibres();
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
    const uint32_t* size = launch->block;
    const uint32_t thread[] = {current % size[0], current / size[0] % size[1],
                               current / size[0] / size[1]};
    const uint32_t* const all[] = {thread, block_index, size, launch->grid};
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
    self.offered = offered;
    self.received = received;
    const unsigned first = current - current % WARP;
    Thread* const warp = threads + first;
    bool complete = true;
    for (unsigned lane = 0; lane < WARP && complete; ++lane)
        complete = !(mask >> lane & 1) ||
                   (first + lane < n_threads && warp[lane].state == AT_WARP_OPERATION &&
                    warp[lane].site == operation && warp[lane].mask == mask);
    if (complete && !operation) {
        ++now;
        synchronise_warp(first, mask);
    }
    for (unsigned lane = 0; lane < WARP && complete; ++lane) {
        if (!(mask >> lane & 1)) continue;
        warp[lane].state = READY;
        for (unsigned other = 0; other < WARP && operation; ++other)
            if (mask >> other & 1) warp[lane].received[other] = warp[other].offered;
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

// Runs a kernel's threads as fibres, one block at a time, and vets every memory access.
//
// Kernels are compiled with -fsanitize=thread and -fsanitize=undefined but linked against the
// hooks at the end of this file instead of the sanitizers' own libraries. So each load and
// store arrives here, with its address and size.
#include <setjmp.h>
#include <ucontext.h>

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
constexpr size_t STACK_BYTES = 128 << 10, SHARED_ARENA_BYTES = 4 << 20, RED_ZONE = 4096;
enum Kind : unsigned { READ = 1, WRITE = 2, ATOMIC = 4 };

struct Access {
    uint32_t time;  // 0: never
    uint16_t thread, atomic;
};
struct History {
    Access write, read;
};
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
    uint32_t synchronised_with[WARP];  // when it last met each lane of its warp at __syncwarp
};

Launch* launch;
Thread threads[MAX_THREADS];
char* stacks;
jmp_buf scheduler;
unsigned n_fibres, n_threads, current, n_at_barrier, barrier_votes, barrier_result;
uint32_t block_index[3], now, block_began, last_barrier;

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
        memset(threads[t].synchronised_with, 0, sizeof threads[t].synchronised_with);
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
    }
    clear_shared_memory();
}

// Whether nothing orders an earlier access before what the current thread does now.
bool concurrent(const Access& earlier) {
    if (!earlier.time) return false;
    if (earlier.time < block_began) return true;
    if (earlier.thread == current || earlier.time < last_barrier) return false;
    const bool same_warp = earlier.thread / WARP == current / WARP;
    return !same_warp || earlier.time >= threads[current].synchronised_with[earlier.thread % WARP];
}

void check_for_race(History& history, unsigned kind, void* code) {
    const bool atomic = kind & ATOMIC;
    const auto conflicts = [&](const Access& other) {
        return concurrent(other) && !(atomic && other.atomic);
    };
    for (const Access* other : {&history.write, kind & WRITE ? &history.read : nullptr}) {
        if (!other || !conflicts(*other)) continue;
        fail(code, "data race with a %s by thread %u of %s block",
             other == &history.write ? "write" : "read", other->thread,
             other->time < block_began ? "another" : "the same");
    }
    // Keep a concurrent access rather than our own: only that one can conflict with our next.
    Access& record = kind & WRITE ? history.write : history.read;
    if (!concurrent(record) || (record.atomic && !atomic)) record = {now, uint16_t(current), atomic};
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

void check_access(const void* pointer, size_t size, size_t alignment, unsigned kind, void* code) {
    const char* address = static_cast<const char*>(pointer);
    if (size_t(address - (stacks + current * STACK_BYTES)) < STACK_BYTES) return;
    if (address >= launch->image_start && address < launch->image_end && !(kind & WRITE)) return;
    ++launch->n_accesses;
    const char* verb = kind & WRITE ? "write" : "read";
    const Region* region = find_region(address, size, kind);
    if (!region) fail(code, "out-of-bounds %s of %zu bytes", verb, size);
    if (uintptr_t(address) % alignment) fail(code, "misaligned %s of %zu bytes", verb, size);
    for (size_t byte = address - region->start, end = byte + size; byte < end; ++byte) {
        if (kind & READ && !region->written[byte]) fail(code, "read of memory never written");
        if (kind & WRITE) region->written[byte] = 1;
        if (region->history) check_for_race(region->history[byte], kind, code);
    }
}

struct SourceLocation {
    const char* file;
    uint32_t line;
};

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
    now += complete;
    for (unsigned lane = 0; lane < WARP && complete; ++lane) {
        if (!(mask >> lane & 1)) continue;
        warp[lane].state = READY;
        for (unsigned other = 0; other < WARP; ++other) {
            if (!(mask >> other & 1)) continue;
            if (operation) warp[lane].received[other] = warp[other].offered;
            else warp[lane].synchronised_with[other] = now;
        }
    }
    yield();
}

void emu_fail(const char* message) { fail(CALLER, "%s", message); }

void emu_atomic(void* address, size_t size) {
    check_access(address, size, size, READ | WRITE | ATOMIC, CALLER);
}

#define HOOK(name, size, kind) \
    void __tsan_##name##size(void* address) { check_access(address, size, size, kind, CALLER); }
// A volatile access declares its race intended, so it is treated like an atomic.
#define HOOKS(size)                                                        \
    HOOK(read, size, READ) HOOK(write, size, WRITE)                        \
    HOOK(volatile_read, size, READ | ATOMIC) HOOK(volatile_write, size, WRITE | ATOMIC)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check_access(address, size, 1, READ, CALLER); }
void __tsan_write_range(void* address, size_t size) { check_access(address, size, 1, WRITE, CALLER); }
void __tsan_init() {}

#define UNDEFINED(name, what) \
    void __ubsan_handle_##name(SourceLocation* at) { fail(nullptr, what " at %s:%u", at->file, at->line); }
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

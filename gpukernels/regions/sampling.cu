// Sampling a guide under masks, both given as runs. tables.py describes the arrays.
// Only integers are summed, so the order of the atomics changes nothing.
//
// Floors, reasoned and not measured:
//   sample_requests: 12 B per mask run, and 16 B per overlap twice; a bisection of its row. Limit:
//       latency: a request has one block. Host waits: one per batch, for the records.
#include "../device/collectives.cuh"

constexpr i32 UNDECIDED = 4;
constexpr u32 N_FIELDS = 9;

struct Request {
    i64 first_run, last_run, dy, dx, ignore, require, by_label;
};

struct GuideRun {
    i32 stop, value, label, flags;
};

struct Guide {
    const i32* row_starts;
    const int4* runs;
    i32 rows, cols;

    // Calls visit(guide run, y, x, length) for each piece of a shifted mask run, left to right.
    template <typename Visit>
    __device__ __forceinline__ void overlap(const i32* span, i64 dy, i64 dx, Visit visit) const {
        const i64 y = span[0] + dy;
        const i64 start = max(span[1] + dx, i64(0)), end = min(span[2] + dx, i64(cols));
        if (y < 0 || y >= rows || start >= end) return;
        i32 x = i32(start), run = __ldg(row_starts + y), last = __ldg(row_starts + y + 1) - 1;
        while (run < last) {
            const i32 middle = run + (last - run) / 2;
            if (__ldg(&runs[middle].x) > x) last = middle;
            else run = middle + 1;
        }
        for (; x < i32(end); ++run) {
            const int4 loaded = __ldg(runs + run);
            const i32 stop = min(loaded.x, i32(end));
            visit(GuideRun{loaded.x, loaded.y, loaded.z, loaded.w}, i32(y), x, u32(stop - x));
            x = stop;
        }
    }
};

// One block per request, from the votes to the finished record. Each thread takes a contiguous
// span of the mask's runs, so one prefix sum finds the thread that holds the middle pixel.
//
// The table has n_bins counters: first the votes, then a mark for each label already counted.
// It is in shared memory where that fits, and otherwise this block's row of `tables`.
template <bool SHARED>
__global__ void __launch_bounds__(256, 4) sample_requests(
    const i32* __restrict__ row_starts, const i32* __restrict__ guide_runs,
    const i64* __restrict__ areas, i32 rows, i32 cols, const i32* __restrict__ runs,
    const i64* __restrict__ requests, const i32* __restrict__ shifts, bool has_shifts,
    u32 n_bins, u32* tables, i64* __restrict__ records
) {
    extern __shared__ u32 shared_table[];
    __shared__ u64 best;
    __shared__ u32 inside, usable, area;
    u32* const table = SHARED ? shared_table : tables + u64(blockIdx.x) * n_bins;
    const Guide guide{row_starts, reinterpret_cast<const int4*>(guide_runs), rows, cols};
    const Request request = reinterpret_cast<const Request*>(requests)[blockIdx.x];
    const i64 dy = request.dy + (has_shifts ? shifts[2 * u64(blockIdx.x)] : 0);
    const i64 dx = request.dx + (has_shifts ? shifts[2 * u64(blockIdx.x) + 1] : 0);
    const i64 span = (request.last_run - request.first_run + blockDim.x - 1) / blockDim.x;
    const i64 first = request.first_run + threadIdx.x * span;
    const i64 last = min(first + span, request.last_run);
    const i32 tested = i32(request.ignore | request.require), wanted = i32(request.require);
    const bool impossible = request.ignore & request.require, by_label = request.by_label;

    const auto is_usable = [&](GuideRun run) {
        return !impossible && (run.flags & tested) == wanted;
    };
    const auto choice = [&](GuideRun run) { return u32(by_label ? run.label : run.value); };
    const auto for_each_piece = [&](auto visit) {
        for (i64 run = first; run < last; ++run) guide.overlap(runs + 3 * run, dy, dx, visit);
    };
    const auto add_up = [&](u32* total, u32 mine) {
        mine = warp_sum(mine);
        if (lane_index() == 0 && mine) atomicAdd(total, mine);
    };

    for (u32 bin = threadIdx.x; bin < n_bins; bin += blockDim.x) table[bin] = 0;
    if (threadIdx.x == 0) best = inside = usable = area = 0;
    __syncthreads();

    u32 my_inside = 0, my_usable = 0;
    i32 flags = 0;
    for_each_piece([&](GuideRun run, i32, i32, u32 length) {
        my_inside += length;
        if (!is_usable(run)) return;
        my_usable += length;
        flags |= run.flags;
        atomicAdd(table + choice(run), length);
    });
    add_up(&inside, my_inside);
    add_up(&usable, my_usable);
    const bool any_undecided = __syncthreads_or(flags & UNDECIDED);

    // The complement makes the smallest choice win a tie.
    u64 my_best = 0;
    for (u32 bin = threadIdx.x; bin < n_bins; bin += blockDim.x) {
        if (table[bin]) my_best = max(my_best, u64(table[bin]) << 32 | ~bin);
        table[bin] = 0;
    }
    my_best = warp_max(my_best);
    if (lane_index() == 0) atomicMax(&best, my_best);
    __syncthreads();
    const u32 count = u32(best >> 32), winner = ~u32(best);

    u32 my_matched = 0, my_area = 0, all_matched;
    flags = 0;
    for_each_piece([&](GuideRun run, i32, i32, u32 length) {
        if (!is_usable(run) || choice(run) != winner) return;
        my_matched += length;
        flags |= run.flags;
        if (!atomicExch(table + run.label, 1u)) my_area += u32(areas[run.label]);
    });
    add_up(&area, my_area);
    const bool undecided = __syncthreads_or(flags & UNDECIDED);

    i64* const record = records + u64(blockIdx.x) * N_FIELDS;
    i64 to_middle = i64(count / 2) - block_sum_before(my_matched, all_matched);
    if (0 <= to_middle && to_middle < my_matched) {
        for_each_piece([&](GuideRun run, i32 y, i32 x, u32 length) {
            if (!is_usable(run) || choice(run) != winner) return;
            if (0 <= to_middle && to_middle < length) record[7] = y, record[8] = x + to_middle;
            to_middle -= length;
        });
    }
    if (threadIdx.x == 0) {
        record[0] = inside;
        record[1] = usable;
        record[2] = count ? i64(winner) : -1;
        record[3] = count;
        record[4] = area;
        record[5] = undecided;
        record[6] = any_undecided;
        if (!count) record[7] = record[8] = 0;
    }
}

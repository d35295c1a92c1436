// Where a square fits between walls, and how labels spread from there. Images are (rows, cols),
// with fewer than 2^31 pixels.
//
//   steps   (rows, cols)  0 under a label, WAITING, the steps by which a pixel was reached, or
//                         CLOSED, which the search neither starts from nor enters
//   queue   the pixels that were reached, in the order of their steps
//   counts  how many of them took each number of steps
//
// A pixel takes the least steps and then the largest label that it is offered, so the order in
// which threads run changes nothing but the order within the queue.
//
// Floors, reasoned and not measured:
//   mark_walls, widen: 5 B per pixel; 2 B and a cached load for each pixel of the square's side,
//       twice. Limit: memory bandwidth, or L1 for wide squares; coalesced. Host waits: those of
//       labelling the cores, and one for each of their four tables.
//   fill_runs, mark_waiting: 4 B and 9 B per pixel. Limit: memory bandwidth; a warp writes a run.
//   advance (8 times): 4 B per pixel in the first step; about 5 atomics per pixel reached. Limit:
//       launches: a front is a few percent of a drawing.
//   finish: the atomics of advance, and two barriers per step. Limit: latency of one block. Lines
//       are crossed before it, but it is slow to fill a large blank area. Host waits: one for the
//       territories.
#include "../device/types.cuh"

constexpr i32 CLOSED = -1, WAITING = 0x7fffffff;

// One thread per pixel: whether the 2 x 2 block that starts there is not within one area.
__global__ void __launch_bounds__(256) mark_walls(
    const i32* __restrict__ areas, u32 rows, u32 cols, u8* __restrict__ walls
) {
    if (global_thread_index() >= u64(rows) * cols) return;
    const u32 pixel = u32(global_thread_index());
    const u32 right = pixel % cols + 1 < cols, down = pixel / cols + 1 < rows ? cols : 0;
    const i32 here = areas[pixel];
    walls[pixel] = !here || here != areas[pixel + right] || here != areas[pixel + down] ||
                   here != areas[pixel + down + right];
}

// One thread per pixel, so that each load coalesces and neighbours share it in cache. The pass
// down the columns marks the pixels near a wall, and that along the rows those near none.
__global__ void __launch_bounds__(256) widen(
    const u8* __restrict__ walls, u32 rows, u32 cols, u32 before, u32 after, bool downwards,
    u8* __restrict__ out
) {
    if (global_thread_index() >= u64(rows) * cols) return;
    const u32 pixel = u32(global_thread_index()), stride = downwards ? cols : 1;
    const u32 at = downwards ? pixel / cols : pixel % cols, last = (downwards ? rows : cols) - 1;
    const u32 stop = pixel + min(after, last - at) * stride;
    u32 found = 0;
    for (u32 near = pixel - min(before, at) * stride; near <= stop; near += stride)
        found |= walls[near];
    out[pixel] = (found != 0) == downwards;
}

// One warp per run (y, x0, x1), so that its stores are contiguous.
__global__ void __launch_bounds__(256) fill_runs(
    const i32* __restrict__ runs, const i32* __restrict__ values, u32 n_runs, u32 cols,
    i32* __restrict__ labels
) {
    const u64 run = global_thread_index() / WARP_SIZE;
    if (run >= n_runs) return;
    i32* const row = labels + u64(runs[3 * run]) * cols;
    const u32 stop = runs[3 * run + 2];
    const i32 value = values[run];
    for (u32 x = runs[3 * run + 1] + threadIdx.x % WARP_SIZE; x < stop; x += WARP_SIZE)
        row[x] = value;
}

// One thread per pixel.
__global__ void __launch_bounds__(256) mark_waiting(
    const i32* __restrict__ labels, u32 size, i32 blank, const u8* __restrict__ kinds, u8 low,
    u8 high, i32* __restrict__ steps
) {
    const u64 pixel = global_thread_index();
    if (pixel >= size) return;
    const i32 label = labels[pixel];
    const bool is_waiting = label == blank && low <= kinds[pixel] && kinds[pixel] <= high;
    steps[pixel] = label > blank ? 0 : is_waiting ? WAITING : CLOSED;
}

struct Search {
    i32* labels;
    u32 rows, cols;
    const i32* zones;
    bool has_zones;
    i32* steps;

    // Offers the label of a pixel that took `step` steps to its neighbours. Whoever reaches one
    // first appends it to `next`. A stale read of `steps` is too high, and the atomic decides.
    __device__ __forceinline__ void offer(u32 pixel, i32 step, u32* next, u32* n_next) const {
        const volatile i32* const current = steps;
        const auto visit = [&](u32 near) {
            if (current[near] <= step || (has_zones && zones[near] != zones[pixel])) return;
            atomicMax(labels + near, labels[pixel]);
            if (atomicMin(steps + near, step + 1) == WAITING) next[atomicAdd(n_next, 1u)] = near;
        };
        const u32 y = pixel / cols, x = pixel % cols;
        if (x) visit(pixel - 1);
        if (x + 1 < cols) visit(pixel + 1);
        if (y) visit(pixel - cols);
        if (y + 1 < rows) visit(pixel + cols);
    }
};

__device__ __forceinline__ u32 queued_before(const u32* counts, i32 step) {
    u32 sum = 0;
    for (i32 earlier = 1; earlier < step; ++earlier) sum += counts[earlier];
    return sum;
}

// One step of the search. The first has a thread per pixel, and the others stride over the front.
__global__ void __launch_bounds__(256) advance(
    i32* labels, u32 rows, u32 cols, const i32* zones, bool has_zones, i32* steps, u32* queue,
    u32* counts, i32 step
) {
    const Search search{labels, rows, cols, zones, has_zones, steps};
    const u64 thread = global_thread_index();
    if (step == 0) {
        const volatile i32* const current = steps;
        if (thread < u64(rows) * cols && current[thread] == 0)
            search.offer(u32(thread), 0, queue, counts + 1);
        return;
    }
    const u32 n = counts[step];
    if (thread >= n) return;
    u32* const front = queue + queued_before(counts, step);
    for (u64 place = thread; place < n; place += u64(gridDim.x) * blockDim.x)
        search.offer(front[place], step, front + n, counts + step + 1);
}

// One block takes all remaining steps, with two barriers for each in place of a launch and a
// wait. By now the front is only the tips of narrow passages.
__global__ void __launch_bounds__(1024) finish(
    i32* labels, u32 rows, u32 cols, const i32* zones, bool has_zones, i32* steps, u32* queue,
    const u32* counts, i32 step
) {
    __shared__ u32 n_queued;
    const Search search{labels, rows, cols, zones, has_zones, steps};
    u32 start = queued_before(counts, step), stop = start + counts[step];
    if (threadIdx.x == 0) n_queued = stop;
    for (; start < stop; ++step) {
        __syncthreads();
        for (u32 place = start + threadIdx.x; place < stop; place += blockDim.x)
            search.offer(queue[place], step, queue, &n_queued);
        __syncthreads();
        start = stop;
        stop = n_queued;
    }
}

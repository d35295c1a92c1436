// Steps across flats. The window within its halo of 2 is cut into patches of 32 x 32 cells. An item
// of work is one patch of one of the two rasters in `steps`: 2 * patch + raster.
//
// Floors for each cell and launch, reasoned and not measured:
//   mark_flats: 2 to 8 B, and up to 9 cached loads. Limit: L1 load rate.
//   start_steps, count_steps: 9 B; then 9 B for a patch of 32 x 32 cells whenever a count reaches
//       it, and at least two sweeps each way in shared memory. Limit: launch latency: a launch for
//       each patch along the longest way across a flat. Host waits: one each time the launches have
//       doubled, and then per 256.
#include "cells.cuh"

constexpr i32 HALO = 2, PATCH = WARP_SIZE;
constexpr u32 UNREACHED = 0x7fffffffu;

struct Patches {
    Worklist work;
    u32* listed_in;  // for each item, the last turn that it was listed for
    i32 across;

    __device__ Patches(Worklist list, u32* turns, i32 n_cols)
        : work(list), listed_in(turns), across((n_cols - 2 * HALO + PATCH - 1) / PATCH) {}

    __device__ void wake(i32 row, i32 col, i32 raster) const {
        const i32 item = 2 * ((row - HALO) / PATCH * across + (col - HALO) / PATCH) + raster;
        const u32 next = work.turn + 1;
        if (*static_cast<volatile u32*>(listed_in + item) == next) return;
        if (atomicExch(listed_in + item, next) != next) work.add(item);
    }
};

// One thread per cell: 0, or IS_FLAT and what it borders.
__global__ void mark_flats(const float* __restrict__ heights, const u8* __restrict__ direction,
                           i32 n_rows, i32 n_cols, u8* marks) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    u32 found = 0;
    if (cell.is_within(HALO) && direction[cell.place] == FLAT) {
        const float height = heights[cell.place];
        found = IS_FLAT;
#pragma unroll
        for (i32 code = 0; code < 8; ++code) {
            const i32 other = cell.beside(code);
            if (heights[other] > height) found |= BESIDE_RIM;
            if (heights[other] == height && direction[other] != FLAT) found |= BESIDE_OUTLET;
        }
    }
    marks[cell.place] = found;
}

// One thread per cell: 1 where a count starts. Patches with other flat cells are listed.
__global__ void start_steps(const u8* marks, i32 n_rows, i32 n_cols, i32* steps, u32* listed_in,
                            i32* items, u32* counts, u32 capacity) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const Patches patches({items, counts, capacity, 0}, listed_in, n_cols);
    const u32 mark = marks[cell.place];
    for (i32 raster = 0; raster < 2; ++raster) {
        const bool starts = mark & (raster ? BESIDE_RIM : BESIDE_OUTLET);
        steps[raster * i64(n_rows) * n_cols + cell.place] = starts;
        if (mark && !starts) patches.wake(cell.row, cell.col, raster);
    }
}

// Less 1, the 0 of a cell that is not flat becomes the largest number, and loses every minimum.
__device__ __forceinline__ u32 one_beyond(u32 a, u32 b, u32 c) {
    return min(min(a - 1, b - 1), min(c - 1, UNREACHED)) + 2;
}

// One block per item at a time, in shared memory. Its four warps sweep down, up, right and left at
// once, a lane for each cell of the front, until nothing changes. One sweep carries a count across
// the whole patch, where relaxing all cells together would move it by one.
// Counts only fall, so a neighbour's rim may be read early or late: if it falls, this one is woken.
__global__ void __launch_bounds__(4 * PATCH)
count_steps(const u8* __restrict__ marks, i32 n_rows, i32 n_cols, i32* steps, u32* listed_in,
            i32* items, u32* counts, u32 capacity, u32 turn) {
    constexpr i32 SIDE = PATCH + 2, PITCH = SIDE + 1;  // odd, so columns have no bank conflicts
    __shared__ u32 patch[SIDE * PITCH];
    volatile u32* racing = patch;
    const Patches patches({items, counts, capacity, turn}, listed_in, n_cols);
    const i32 warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    const u32 n_items = patches.work.begin();
    for (u32 index = blockIdx.x; index < n_items; index += gridDim.x) {
        const i32 item = patches.work[index], raster = item % 2;
        volatile i32* counted = steps + raster * i64(n_rows) * n_cols;
        // The corner of the ring of cells around the patch.
        const i32 top = item / 2 / patches.across * PATCH + HALO - 1;
        const i32 left = item / 2 % patches.across * PATCH + HALO - 1;
        const i32 height = min(PATCH, n_rows - HALO - 1 - top);
        const i32 width = min(PATCH, n_cols - HALO - 1 - left);
        for (i32 at = threadIdx.x; at < (height + 2) * SIDE; at += blockDim.x) {
            const i32 row = at / SIDE, col = at % SIDE, place = (top + row) * n_cols + left + col;
            if (col > width + 1) continue;
            const u32 count = counted[place], unknown = marks[place] ? UNREACHED : 0;
            patch[row * PITCH + col] = count ? count : unknown;
        }
        __syncthreads();

        const bool by_rows = warp < 2, is_backwards = warp % 2;
        const i32 length = by_rows ? height : width, breadth = by_rows ? width : height;
        const i32 stride = by_rows ? PITCH : 1, aside = by_rows ? 1 : PITCH;
        const i32 ahead = is_backwards ? -stride : stride;
        bool has_changed;
        do {
            has_changed = false;
            i32 at = (is_backwards ? length : 1) * stride + (lane + 1) * aside;
            for (i32 step = 0; step < length; ++step, at += ahead) {
                if (lane < breadth) {
                    const i32 from = at - ahead;
                    const u32 count =
                        one_beyond(racing[from - aside], racing[from], racing[from + aside]);
                    if (count < racing[at]) {
                        atomicMin(patch + at, count);
                        has_changed = true;
                    }
                }
                __syncwarp();
            }
        } while (__syncthreads_or(has_changed));

        for (i32 at = threadIdx.x; at < (height + 2) * SIDE; at += blockDim.x) {
            const i32 row = at / SIDE, col = at % SIDE, place = (top + row) * n_cols + left + col;
            if (col > width + 1 || !marks[place]) continue;
            const u32 count = patch[row * PITCH + col];
            if (row >= 1 && row <= height && col >= 1 && col <= width) {
                if (count != UNREACHED) counted[place] = count;
                continue;
            }
            // A cell of the ring touches up to three of the patch, in a row or in a column.
            const auto near = [&](i32 by) {
                const i32 r = row == 0 || row > height ? row : row + by;
                const i32 c = col == 0 || col > width ? col : col + by;
                return patch[min(max(r, 1), height) * PITCH + min(max(c, 1), width)];
            };
            if (one_beyond(near(-1), near(0), near(1)) < count)
                patches.wake(top + row, left + col, raster);
        }
        __syncthreads();
    }
}

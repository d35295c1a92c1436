// The line shift search, in integers, so that ties fall the same way on every device.
//
//   points   (rows + 2 reach + ROWS_PER_THREAD, cols + 2 reach)  what a line pixel scores at each
//            place of the guide, inside a frame of zeros
//   windows  (n, 4)  x0, y0, x1, y1
//   best     (n)     merit, nearness and place of the best shift, packed so that the largest wins
//
// Floors, reasoned and not measured:
//   search_windows: a byte load and an add per line pixel and shift (9,409 shifts). Limit: L1 load
//       rate. A window as large as the frame has only 5 blocks.
//   map_points, unpack_shifts: 2 B per pixel; 28 B per window. Limit: memory bandwidth.
#include "../device/collectives.cuh"

constexpr u32 POINTS_ON = 5, POINTS_BESIDE = 4, GAIN_PER_POINT = 200, COST_PER_PIXEL = 3;
constexpr u32 BLOCK = 256, ROWS_PER_THREAD = 8, PIXELS_PER_THREAD = 8;
constexpr u32 PLACE_BITS = 16, NEARNESS_BITS = 8;

// One thread per entry of `points`.
__global__ void __launch_bounds__(BLOCK) map_points(
    const u8* __restrict__ lines, i32 rows, i32 cols, i32 reach, u8* __restrict__ points
) {
    const u64 index = global_thread_index(), pitch = cols + 2 * reach;
    if (index >= pitch * (rows + 2 * reach + ROWS_PER_THREAD)) return;
    const i32 y = i32(index / pitch) - reach, x = i32(index % pitch) - reach;
    u32 earned = 0;
    if (0 <= y && y < rows && 0 <= x && x < cols) {
        for (i32 near_y = max(y - 1, 0); near_y < min(y + 2, rows); ++near_y)
            for (i32 near_x = max(x - 1, 0); near_x < min(x + 2, cols); ++near_x)
                if (lines[i64(near_y) * cols + near_x]) earned = POINTS_BESIDE;
        if (lines[i64(y) * cols + x]) earned = POINTS_ON;
    }
    points[index] = u8(earned);
}

// Blocks along x are windows, and those along y share out the shifts. A thread owns one dx and
// ROWS_PER_THREAD dy, so a warp reads neighbouring bytes of `points`. The block lists the
// window's line pixels in shared memory, a piece at a time: lines are thin, so this does far less
// work than AND and popcount over mostly empty words.
__global__ void __launch_bounds__(BLOCK, 4) search_windows(
    const u8* __restrict__ lines, const u8* __restrict__ points, i32 cols, i32 reach,
    const i32* __restrict__ windows, u64* best, u32* __restrict__ line_pixels
) {
    __shared__ u32 corners[BLOCK * PIXELS_PER_THREAD];
    __shared__ u32 n_listed;
    const int4 window = __ldg(reinterpret_cast<const int4*>(windows) + blockIdx.x);
    const u32 width = window.z - window.x, size = width * (window.w - window.y);
    const u32 side = 2 * reach + 1, pitch = cols + 2 * reach;
    const u32 task = blockIdx.y * BLOCK + threadIdx.x;
    const u32 first_row = task / side * ROWS_PER_THREAD, column = task % side;

    u32 totals[ROWS_PER_THREAD] = {}, n = 0;
    for (u32 first = 0; first < size; first += BLOCK * PIXELS_PER_THREAD) {
        if (threadIdx.x == 0) n_listed = 0;
        __syncthreads();
        const u32 stop = min(size, first + BLOCK * PIXELS_PER_THREAD);
        for (u32 pixel = first + threadIdx.x; pixel < stop; pixel += BLOCK) {
            const u32 y = window.y + pixel / width, x = window.x + pixel % width;
            if (lines[y * cols + x]) corners[atomicAdd(&n_listed, 1u)] = y * pitch + x;
        }
        __syncthreads();
        const u32 listed = n_listed;
        n += listed;
        for (u32 k = 0; first_row < side && k < listed; ++k) {
            const u8* const at = points + corners[k] + first_row * pitch + column;
#pragma unroll
            for (u32 row = 0; row < ROWS_PER_THREAD; ++row) totals[row] += __ldg(at + row * pitch);
        }
        __syncthreads();
    }

    u64 my_best = 0;
#pragma unroll
    for (u32 k = 0; k < ROWS_PER_THREAD; ++k) {
        const i32 row = first_row + k;
        if (row >= i32(side)) break;
        const u32 nearness = 2 * reach - abs(row - reach) - abs(i32(column) - reach);
        const u64 merit = u64(GAIN_PER_POINT) * totals[k] + u64(COST_PER_PIXEL) * n * nearness;
        const u32 earliness = (1u << PLACE_BITS) - 1 - (row * side + column);
        my_best = max(my_best, (merit << NEARNESS_BITS | nearness) << PLACE_BITS | earliness);
    }
    my_best = warp_max(my_best);
    if (lane_index() == 0) atomicMax(best + blockIdx.x, my_best);
    if (task == 0) line_pixels[blockIdx.x] = n;
}

// One thread per window.
__global__ void __launch_bounds__(BLOCK) unpack_shifts(
    const u64* __restrict__ best, const u32* __restrict__ line_pixels, u32 n_windows, i32 reach,
    i32* __restrict__ shifts, double* __restrict__ scores
) {
    const u64 window = global_thread_index();
    if (window >= n_windows) return;
    const u64 packed = best[window], n = line_pixels[window];
    const i32 place = i32(~packed % (1u << PLACE_BITS)), side = 2 * reach + 1;
    const u64 nearness = (packed >> PLACE_BITS) % (1u << NEARNESS_BITS);
    const u64 merit = packed >> (PLACE_BITS + NEARNESS_BITS);
    shifts[2 * window] = place / side - reach;
    shifts[2 * window + 1] = place % side - reach;
    const u64 total = (merit - COST_PER_PIXEL * n * nearness) / GAIN_PER_POINT;
    scores[window] = double(total) / double(POINTS_ON * max(n, u64(1)));
}

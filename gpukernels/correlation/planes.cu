// Cleaning, binning, blurring and whitening, for a batch of planes. cpu_planes.py has the reasons.
//
// Floors for a pixel of the level at work, reasoned and not measured:
//   measure_frames: five radix searches of 4,096 to about 16,000 samples; one of the whole frame if
//       those are nearly all equal. Limit: latency: a frame has one block.
//   clean_frames: the pixel in and 4 B out; a float64 division and about 50 operations. Limit:
//       arithmetic. Neighbours come from shared memory.
//   halve, blur: 4 B in, and 1 or 4 B out. A blur takes 7.5 cached loads and 25 multiply-adds.
//       Limit: memory bandwidth; coalesced.
//   sum_cells, mean_cells, take_detail, find_gains, level_rows, level_columns: 32 B together, at
//       the searched and scored levels only. Limit: L2 bandwidth; launch overhead at coarse levels.
#include "tiles.cuh"
#include "../sift/statistics.cuh"

constexpr double FARTHEST_SPREADS = 1e12, DEVIATIONS_IN_A_SPREAD = 6;
constexpr float SPIKE_RANGES = 4, SPIKE_SPREADS = 0.25f, LONE_SPIKE_SPREADS = 2;
constexpr i32 NEIGHBOURS_OF_A_HOLE = 6;

// A frame as grey values less the ground.
struct Grey {
    const u8* frames;
    u32 kind, channels;
    u64 first;
    const float* ground;
    bool has_ground;

    __device__ double operator()(i32 pixel) const {
        const double value = read_grey(frames, kind, channels, first + pixel);
        if (!is_finite(value)) return not_a_number();
        return has_ground ? value - ground[pixel] : value;
    }
};

// A block for each frame finds its centre and spread from every `step`-th pixel each way. Only a
// frame whose sample is nearly all equal is read whole.
__global__ void __launch_bounds__(512, 1)
measure_frames(const u8* frames, u32 kind, u32 channels, const float* ground, bool has_ground,
               i32 rows, i32 cols, i32 step, double* samples, double* scales, bool* blank) {
    const u64 frame = blockIdx.x;
    const Grey grey{frames, kind, channels, frame * rows * cols, ground, has_ground};
    const i32 across = ceil_div(cols, step), n_samples = across * ceil_div(rows, step);
    samples += frame * n_samples;
    double count[1] = {};
    for (i32 k = threadIdx.x; k < n_samples; k += blockDim.x) {
        const double value = samples[k] = grey((k / across * cols + k % across) * step);
        count[0] += value == value;
    }
    block_sums(count, n_samples);

    // The median, and the ends without 5% and without 0.2%.
    __shared__ double ranked[5];
    const u32 n = u32(count[0]);
#pragma unroll 1
    for (u32 k = 0; n && k < 5; ++k) {
        const u32 skipped = u32((k < 3 ? 0.05 : 0.002) * n);
        const u32 rank = k == 0 ? n / 2 : k % 2 ? skipped : n - 1 - skipped;
        const double value = at_rank(rank, [&](auto visit) {
            for (i32 at = threadIdx.x; at < n_samples; at += blockDim.x)
                if (samples[at] == samples[at]) visit(samples[at]);
        }).value;
        if (threadIdx.x == 0) ranked[k] = value;
    }
    __syncthreads();

    double centre = 0, spread = 0;
    if (n && ranked[2] > ranked[1]) {
        centre = ranked[0];
        spread = max(ranked[2] - ranked[1], 1e-3 * (ranked[4] - ranked[3]));
    } else {
        const auto each_pixel = [&](auto visit) {
            for (i32 at = threadIdx.x; at < rows * cols; at += blockDim.x)
                if (const double value = grey(at); value == value) visit(value);
        };
        count[0] = 0;
        each_pixel([&](double) { ++count[0]; });
        block_sums(count, rows * cols);
        if (count[0]) {
            centre = at_rank(u32(count[0]) / 2, each_pixel).value;
            double moments[2] = {};
            each_pixel([&](double value) {
                moments[0] += value - centre;
                moments[1] += (value - centre) * (value - centre);
            });
            block_sums(moments, rows * cols);
            const double mean = moments[0] / count[0];
            spread = DEVIATIONS_IN_A_SPREAD * sqrt(max(moments[1] / count[0] - mean * mean, 0.0));
        }
    }
    if (threadIdx.x == 0) {
        scales[2 * frame] = centre;
        scales[2 * frame + 1] = spread;
        blank[frame] = spread == 0;
    }
}

// A block scales its tile and a rim into shared memory, and then mends hot pixels and small holes.
__global__ void __launch_bounds__(TILE_THREADS)
clean_frames(const u8* frames, u32 kind, u32 channels, const float* ground, bool has_ground,
             i32 rows, i32 cols, const double* scales, float* out) {
    constexpr i32 SIDE = TILE + 2;
    __shared__ float scaled[SIDE][SIDE];
    const Tile tile = this_tile(rows, cols);
    const Grey grey{frames, kind, channels, tile.plane * rows * cols, ground, has_ground};
    const double centre = scales[2 * tile.plane], spread = scales[2 * tile.plane + 1];
    for (i32 k = threadIdx.x; k < SIDE * SIDE; k += TILE_THREADS) {
        const i32 y = tile.top + k / SIDE - 1, x = tile.left + k % SIDE - 1;
        double value = not_a_number();
        if (spread > 0 && y >= 0 && y < rows && x >= 0 && x < cols)
            value = (grey(y * cols + x) - centre) / spread;
        if (fabs(value) > FARTHEST_SPREADS) value = copysign(FARTHEST_SPREADS, value);
        scaled[k / SIDE][k % SIDE] = value;
    }
    __syncthreads();
    if (tile.x >= cols) return;
    for (i32 y = tile.y; y < min(tile.y + STRIP, rows); ++y) {
        const i32 row = y - tile.top, col = tile.x - tile.left;
        float lowest = infinity(), low = lowest, highest = -lowest, high = highest;
        i32 count = 0;
#pragma unroll
        for (i32 k = 0; k < 9; ++k) {
            const float value = scaled[row + k / 3][col + k % 3];
            if (k == 4 || !is_there(value)) continue;
            high = fmaxf(high, fminf(highest, value));
            low = fminf(low, fmaxf(lowest, value));
            highest = fmaxf(highest, value);
            lowest = fminf(lowest, value);
            ++count;
        }
        const float own = scaled[row + 1][col + 1];
        const float least = high > low ? SPIKE_SPREADS : LONE_SPIKE_SPREADS;
        const float slack = SPIKE_RANGES * (high - low) + least;
        const bool is_spike = high >= low && (own > high + slack || own < low - slack);
        const bool is_hole = !is_there(own) && count >= NEIGHBOURS_OF_A_HOLE;
        out[grey.first + y * cols + tile.x] = is_spike || is_hole ? 0.5f * (low + high) : own;
    }
}

// The tiles are those of the next level.
__global__ void __launch_bounds__(TILE_THREADS)
halve(const float* __restrict__ planes, i32 rows, i32 cols, float* __restrict__ out) {
    const i32 out_rows = rows / 2, out_cols = cols / 2;
    const Tile tile = this_tile(out_rows, out_cols);
    if (tile.x >= out_cols) return;
    planes += tile.plane * rows * cols;
    for (i32 y = tile.y; y < min(tile.y + STRIP, out_rows); ++y) {
        float total = 0, count = 0;
#pragma unroll
        for (i32 k = 0; k < 4; ++k) {
            const float value = planes[(2 * y + k / 2) * cols + 2 * tile.x + k % 2];
            if (is_there(value)) total += value, ++count;
        }
        out[(tile.plane * out_rows + y) * out_cols + tile.x] = total / count;
    }
}

// Calls `emit(y, total, weight)` down a strip, with the sums of what there is under five taps each
// way. The sums along rows stay in registers, so that a pixel costs 7.5 loads and not 25.
template <typename Emit>
__device__ __forceinline__ void blur_strip(const float* __restrict__ plane, i32 rows, i32 cols,
                                           Tile tile, float middle, float near, float far,
                                           Emit emit) {
    if (tile.x >= cols || tile.y >= rows) return;
    const float taps[5] = {far, near, middle, near, far};
    float totals[STRIP + 4], weights[STRIP + 4];
#pragma unroll
    for (i32 line = 0; line < STRIP + 4; ++line) {
        const i32 y = tile.y + line - 2;
        totals[line] = weights[line] = 0;
#pragma unroll
        for (i32 k = 0; k < 5; ++k) {
            const i32 x = tile.x + k - 2;
            const bool is_inside = y >= 0 && y < rows && x >= 0 && x < cols;
            const float value = is_inside ? plane[y * cols + x] : not_a_number();
            if (is_there(value)) totals[line] += taps[k] * value, weights[line] += taps[k];
        }
    }
#pragma unroll
    for (i32 line = 0; line < STRIP; ++line) {
        float total = 0, weight = 0;
#pragma unroll
        for (i32 k = 0; k < 5; ++k) {
            total += taps[k] * totals[line + k];
            weight += taps[k] * weights[line + k];
        }
        if (tile.y + line < rows) emit(tile.y + line, total, weight);
    }
}

// NaN where the pixels that count have no more than the weight `least`.
__global__ void __launch_bounds__(TILE_THREADS)
blur(const float* __restrict__ planes, i32 rows, i32 cols, float middle, float near, float far,
     float least, float* __restrict__ out) {
    const Tile tile = this_tile(rows, cols);
    const u64 first = tile.plane * rows * cols;
    blur_strip(planes + first, rows, cols, tile, middle, near, far,
               [&](i32 y, float total, float weight) {
        out[first + y * cols + tile.x] = weight > least ? total / weight : not_a_number();
    });
}

// A thread for each cell: the sum of what there is, or of its squares, and the count.
__global__ void sum_cells(const float* __restrict__ planes, u64 n_cells, i32 rows, i32 cols,
                          i32 cell, bool squared, float* __restrict__ sums) {
    const u64 index = global_thread_index();
    if (index >= n_cells) return;
    const i32 across = ceil_div(cols, cell), each = across * ceil_div(rows, cell);
    const i32 own = index % each, top = own / across * cell, left = own % across * cell;
    planes += index / each * rows * cols;
    float total = 0, count = 0;
    for (i32 y = top; y < min(top + cell, rows); ++y) {
        for (i32 x = left; x < min(left + cell, cols); ++x) {
            const float value = planes[y * cols + x];
            if (is_there(value)) total += squared ? value * value : value, ++count;
        }
    }
    reinterpret_cast<float2*>(sums)[index] = make_float2(total, count);
}

// A thread for each cell of (rows, cols) grids: the mean around it, or 0 if there is nothing.
__global__ void mean_cells(const float* __restrict__ sums, u64 n_cells, i32 rows, i32 cols,
                           float* __restrict__ means) {
    const u64 index = global_thread_index();
    if (index >= n_cells) return;
    const i32 own = index % (rows * cols);
    const float2* grid = reinterpret_cast<const float2*>(sums) + (index - own);
    float total = 0, count = 0;
    under_bell(own / cols, own % cols, rows, cols, [&](i32 at, float weight) {
        const float2 both = grid[at];
        total += weight * both.x;
        count += weight * both.y;
    });
    means[index] = count > 0 ? total / count : 0;
}

// A plane's grid of cells at a pixel.
__device__ __forceinline__ float spread_at(const float* grids, u64 plane, i32 rows, i32 cols,
                                           i32 cell, i32 y, i32 x) {
    const i32 down = ceil_div(rows, cell), across = ceil_div(cols, cell);
    const float* grid = grids + plane * down * across;
    return bilinear(among_cells(y, cell, down), among_cells(x, cell, across),
                    [&](i32 row, i32 col) { return grid[row * across + col]; });
}

// The blurred plane less its local means.
__global__ void __launch_bounds__(TILE_THREADS)
take_detail(const float* __restrict__ planes, i32 rows, i32 cols, const float* __restrict__ means,
            i32 cell, float* __restrict__ out) {
    const Tile tile = this_tile(rows, cols);
    const u64 first = tile.plane * rows * cols;
    blur_strip(planes + first, rows, cols, tile, binomial(0), binomial(1), binomial(2),
               [&](i32 y, float total, float weight) {
        const u64 at = first + y * cols + tile.x;
        const float mean = spread_at(means, tile.plane, rows, cols, cell, y, tile.x);
        out[at] = is_there(planes[at]) ? total / weight - mean : not_a_number();
    });
}

// A block for each plane turns the energies of its cells into the gains that even them out.
__global__ void __launch_bounds__(512, 1) find_gains(float* energies, i32 n_cells) {
    energies += u64(blockIdx.x) * n_cells;
    const auto each_present = [&](auto visit) {
        for (i32 at = threadIdx.x; at < n_cells; at += blockDim.x)
            if (energies[at] > 0) visit(energies[at]);
    };
    double sums[2] = {};
    each_present([&](double energy) { ++sums[0], sums[1] += energy; });
    block_sums(sums, n_cells);
    float least = infinity();
    if (sums[0]) least = at_rank(u32(sums[0]) / 2, each_present).value + 0.01 * sums[1] / sums[0];
    for (i32 at = threadIdx.x; at < n_cells; at += blockDim.x)
        energies[at] = 1 / sqrtf(energies[at] + least);
}

// A warp for each row applies the gains, and takes off the row's mean.
__global__ void level_rows(float* planes, u64 n_lines, i32 rows, i32 cols,
                           const float* __restrict__ gains, i32 cell) {
    const u64 line = global_thread_index() / WARP_SIZE, plane = line / rows;
    if (line >= n_lines) return;
    const i32 y = line % rows;
    float* row = planes + line * cols;
    float total = 0, count = 0;
    for (i32 x = lane_index(); x < cols; x += WARP_SIZE) {
        const float value = row[x] *= spread_at(gains, plane, rows, cols, cell, y, x);
        if (is_there(value)) total += value, ++count;
    }
    const float mean = warp_sum(total) / warp_sum(count);
    for (i32 x = lane_index(); x < cols; x += WARP_SIZE) row[x] -= mean;
}

// A block for each 32 columns takes off their means, and turns NaN into 0. Its warps share rows.
__global__ void __launch_bounds__(TILE_THREADS) level_columns(float* planes, i32 rows, i32 cols) {
    constexpr i32 WARPS = TILE_THREADS / TILE;
    __shared__ float totals[WARPS][TILE], counts[WARPS][TILE];
    const Tile tile = this_tile(1, cols);
    const i32 warp = threadIdx.x / TILE, lane = lane_index(), stop = tile.x < cols ? rows : 0;
    planes += tile.plane * rows * cols;
    float total = 0, count = 0;
    for (i32 y = warp; y < stop; y += WARPS)
        if (const float value = planes[y * cols + tile.x]; is_there(value)) total += value, ++count;
    totals[warp][lane] = total;
    counts[warp][lane] = count;
    __syncthreads();
    total = count = 0;
    for (i32 k = 0; k < WARPS; ++k) total += totals[k][lane], count += counts[k][lane];
    for (i32 y = warp; y < stop; y += WARPS) {
        float& value = planes[y * cols + tile.x];
        value = is_there(value) ? value - total / count : 0;
    }
}

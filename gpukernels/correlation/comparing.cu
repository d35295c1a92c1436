// The two passes over the pixels that each Gauss-Newton step begins with.
//
// Floors for a pixel of the level at work, reasoned and not measured:
//   resample_frames: per step: 8 B in and 5 B out; 16 cached loads and about 70 operations. Limit:
//       L1 loads.
//   sum_products: per step: 9 B in and 0.6 B out; 18 loads from shared memory and about 70
//       operations. Limit: shared memory.
//   begin_fits (with step_matrices): per step and cell of 8 x 8: 150 cached loads, a median and
//       about 200 float64 operations. One thread solves up to 8 equations. Limit: latency: a frame
//       has one block. All 30 steps of each level are queued, and a frame that has settled skips
//       the rest.
#include "cells.cuh"

static_assert(CELL == STRIP && TILE % BACKGROUND_CELL == 0);

// A thread for each frame.
__global__ void begin_fits(const bool* our_blank, u32 n_ours, const bool* their_blank, u32 n_frames,
                           i32 level, i32* due) {
    const u64 frame = global_thread_index();
    if (frame >= n_frames) return;
    due[frame] = our_blank[frame % n_ours] || their_blank[frame] ? FINISHED : level;
}

// A block resamples a tile of a frame, which is NaN where the reference is too. For each background
// cell it then sums the reference, the frame and the pixels of their overlap. Without nodes,
// `fields` is not read.
__global__ void __launch_bounds__(TILE_THREADS)
resample_frames(const i32* due, i32 level, const float* __restrict__ fixed, u32 n_fixed,
                const float* __restrict__ moving, i32 rows, i32 cols, const double* matrices,
                const float* __restrict__ fields, i32 node_rows, i32 node_cols, float node_step,
                float node_start, float* __restrict__ moved, float* __restrict__ backgrounds) {
    __shared__ float ours[TILE][TILE + 1], theirs[TILE][TILE + 1];
    const Tile tile = this_tile(rows, cols);
    if (due[tile.plane] != level) return;
    const Mapping mapping = mapping_at(matrices + 9 * tile.plane, level);
    fixed += u64(u32(tile.plane) % n_fixed) * rows * cols;
    moving += tile.plane * rows * cols;
    moved += tile.plane * rows * cols;
    fields += tile.plane * node_rows * node_cols * 2;
    for (i32 y = tile.y; y < min(tile.y + STRIP, rows) && tile.x < cols; ++y) {
        float u = tile.x, v = y;
        if (node_rows) {
            const Between down = between(node_step * v + node_start, node_rows);
            const Between across = between(node_step * u + node_start, node_cols);
            const auto shift = [&](i32 axis) {
                return bilinear(down, across, [&](i32 row, i32 col) {
                    return fields[2 * (row * node_cols + col) + axis];
                }) / (1 << level);
            };
            u += shift(0), v += shift(1);
        }
        const float t = fixed[y * cols + tile.x];
        const float a = is_there(t) ? sample<BSpline>(moving, rows, cols, mapping, u, v) : t;
        ours[y - tile.top][tile.x - tile.left] = t;
        theirs[y - tile.top][tile.x - tile.left] = moved[y * cols + tile.x] = a;
    }
    __syncthreads();

    constexpr i32 SIDE = BACKGROUND_CELL, EACH_WAY = TILE / SIDE;
    const i32 grid_rows = ceil_div(rows, SIDE), grid_cols = ceil_div(cols, SIDE);
    for (i32 k = threadIdx.x; k < EACH_WAY * EACH_WAY; k += TILE_THREADS) {
        const i32 top = k / EACH_WAY * SIDE, left = k % EACH_WAY * SIDE;
        const i32 row = (tile.top + top) / SIDE, col = (tile.left + left) / SIDE;
        if (row >= grid_rows || col >= grid_cols) continue;
        float4 sums = make_float4(0, 0, 0, 0);
        for (i32 y = top; y < min(top + SIDE, rows - tile.top); ++y) {
            for (i32 x = left; x < min(left + SIDE, cols - tile.left); ++x)
                if (is_there(theirs[y][x])) sums.x += ours[y][x], sums.y += theirs[y][x], ++sums.z;
        }
        reinterpret_cast<float4*>(backgrounds)[(tile.plane * grid_rows + row) * grid_cols + col] =
            sums;
    }
}

// A block takes the backgrounds off a tile and its rim, in shared memory. Each thread then sums
// down one column of a cell, and a cell's columns are added from left to right.
__global__ void __launch_bounds__(TILE_THREADS)
sum_products(const i32* due, i32 level, const float* __restrict__ fixed, u32 n_fixed,
             const float* __restrict__ moved, const float* __restrict__ backgrounds, i32 rows,
             i32 cols, float* __restrict__ out) {
    constexpr i32 SIDE = TILE + 2, MEANS = TILE / BACKGROUND_CELL + 2, EACH_WAY = TILE / CELL;
    __shared__ float our_means[MEANS][MEANS], their_means[MEANS][MEANS];
    __shared__ float ours[SIDE][SIDE], theirs[SIDE][SIDE];
    __shared__ float columns[N_SUMS][TILE_THREADS + 1];
    const Tile tile = this_tile(rows, cols);
    if (due[tile.plane] != level) return;
    fixed += u64(u32(tile.plane) % n_fixed) * rows * cols;
    moved += tile.plane * rows * cols;

    const i32 grid_rows = ceil_div(rows, BACKGROUND_CELL);
    const i32 grid_cols = ceil_div(cols, BACKGROUND_CELL);
    const i32 first_row = tile.top / BACKGROUND_CELL - 1;
    const i32 first_col = tile.left / BACKGROUND_CELL - 1;
    const float4* grid =
        reinterpret_cast<const float4*>(backgrounds) + tile.plane * grid_rows * grid_cols;
    for (i32 k = threadIdx.x; k < MEANS * MEANS; k += TILE_THREADS) {
        float t = 0, a = 0, count = 0;
        under_bell(first_row + k / MEANS, first_col + k % MEANS, grid_rows, grid_cols,
                   [&](i32 at, float weight) {
            const float4 sums = grid[at];
            t += weight * sums.x, a += weight * sums.y, count += weight * sums.z;
        });
        our_means[k / MEANS][k % MEANS] = count > 0 ? t / count : 0;
        their_means[k / MEANS][k % MEANS] = count > 0 ? a / count : 0;
    }
    __syncthreads();

    for (i32 k = threadIdx.x; k < SIDE * SIDE; k += TILE_THREADS) {
        const i32 y = tile.top + k / SIDE - 1, x = tile.left + k % SIDE - 1;
        float t = not_a_number(), a = t;
        if (y >= 0 && y < rows && x >= 0 && x < cols) {
            const Between down = among_cells(y, BACKGROUND_CELL, grid_rows);
            const Between across = among_cells(x, BACKGROUND_CELL, grid_cols);
            t = fixed[y * cols + x] - bilinear(down, across, [&](i32 row, i32 col) {
                return our_means[row - first_row][col - first_col];
            });
            a = moved[y * cols + x] - bilinear(down, across, [&](i32 row, i32 col) {
                return their_means[row - first_row][col - first_col];
            });
        }
        ours[k / SIDE][k % SIDE] = t;
        theirs[k / SIDE][k % SIDE] = a;
    }
    __syncthreads();

    float sums[N_SUMS] = {};
    const i32 x = tile.x - tile.left + 1, top = tile.y - tile.top + 1;
#pragma unroll
    for (i32 y = top; y < top + STRIP; ++y) {
        const float t = ours[y][x], a = theirs[y][x];
        const float tx = ours[y][x + 1] - ours[y][x - 1], ty = ours[y + 1][x] - ours[y - 1][x];
        const float ax = theirs[y][x + 1] - theirs[y][x - 1];
        const float ay = theirs[y + 1][x] - theirs[y - 1][x];
        if (!is_there(a + ax + ay)) continue;
        sums[PULL_X] += a * tx - t * ax, sums[PULL_Y] += a * ty - t * ay;
        sums[CROSS_XX] += tx * ax, sums[CROSS_XY] += tx * ay + ty * ax, sums[CROSS_YY] += ty * ay;
        sums[OWN_XX] += tx * tx, sums[OWN_XY] += tx * ty, sums[OWN_YY] += ty * ty;
        sums[THEIRS] += ax * ax + ay * ay;
        ++sums[PIXELS];
    }
#pragma unroll
    for (i32 k = 0; k < N_SUMS; ++k) columns[k][threadIdx.x] = sums[k];
    __syncthreads();

    const i32 cell_rows = ceil_div(rows, CELL), cell_cols = ceil_div(cols, CELL);
    for (i32 k = threadIdx.x; k < N_SUMS * EACH_WAY * EACH_WAY; k += TILE_THREADS) {
        const i32 which = k / (EACH_WAY * EACH_WAY), cell = k % (EACH_WAY * EACH_WAY);
        const i32 row = tile.top / CELL + cell / EACH_WAY, col = tile.left / CELL + cell % EACH_WAY;
        if (row >= cell_rows || col >= cell_cols) continue;
        float total = 0;
        for (i32 column = 0; column < CELL; ++column) total += columns[which][cell * CELL + column];
        // The differences span two pixels.
        const float scale = which == PIXELS ? 1 : which == CROSS_XY ? 0.125f : 0.25f;
        out[((tile.plane * N_SUMS + which) * cell_rows + row) * cell_cols + col] = scale * total;
    }
}

// The fill, by Boruvka's method on the raster itself. Reading it again in each round costs less
// than listing its passes would, and the memory does not depend on the terrain.
// `labels` holds ~group, as pointer jumping leaves it. The first groups are drains.
//
// Floors for each cell and launch, reasoned and not measured:
//   clean, measure_rises: 8 B; 12 B. Limit: memory bandwidth; coalesced. Host waits: one each, for
//       the counts.
//   point_down: 2 to 8 B, and up to 9 cached loads. Limit: L1 load rate.
//   find_ways_out, link_groups, join_groups: about 25 B for a round of Boruvka's method, and an
//       atomic for a cell on a group's edge. Each round at least halves the pits. Limit: memory
//       bandwidth and L1 loads. Host waits: one per round.
#include "../device/collectives.cuh"
#include "cells.cuh"

constexpr u64 NO_WAY_OUT = ~0ull;

// Bits that sort as the heights do.
__device__ __forceinline__ u32 sortable(float height) {
    const u32 bits = __float_as_uint(height);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ float height_of(u64 way_out) {
    const u32 bits = way_out >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// One thread per cell. `counts` gets the cells that are NaN, and those at sea level.
__global__ void clean(const float* heights, i32 n, float sea_level, float* out, u32* counts) {
    const i32 place = thread_number();
    bool is_void = false, is_level = false;
    if (place < n) {
        float height = heights[place];
        if (fabsf(height) < float(NEGLIGIBLE)) height = 0;
        is_void = !(fabsf(height) < infinity());
        is_level = height == sea_level;
        out[place] = is_void ? not_a_number() : height;
    }
    const u32 n_void = __syncthreads_count(is_void), n_level = __syncthreads_count(is_level);
    if (threadIdx.x == 0 && n_void) atomicAdd(counts, n_void);
    if (threadIdx.x == 0 && n_level) atomicAdd(counts + 1, n_level);
}

// One thread per cell, which it links to its lowest neighbour. Pits that touch are level, so each
// can take the number of its square of 2 x 2 cells. With several drains, each cell of the border
// is its own.
__global__ void point_down(const float* __restrict__ heights, i32 n_rows, i32 n_cols, i32 n_drains,
                           i32* labels) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    float lowest = heights[cell.place];
    bool is_outside = lowest != lowest;
    if (!cell.is_within(1)) {
        i32 drain = 1 + n_cols + 2 * (cell.row - 1) + (cell.col > 0);
        if (cell.row == 0) drain = 1 + cell.col;
        if (cell.row == n_rows - 1) drain = n_drains - n_cols + cell.col;
        labels[cell.place] = ~(is_outside || n_drains == 1 ? 0 : drain);
        return;
    }
    i32 best = cell.place;
#pragma unroll
    for (i32 code = 0; code < 8; ++code) {
        const i32 other = cell.beside(code);
        const float height = heights[other];
        is_outside |= height != height;
        if (height < lowest) {
            lowest = height;
            best = other;
        }
    }
    const i32 pit = n_drains + (cell.row - 1) / 2 * ((n_cols - 1) / 2) + (cell.col - 1) / 2;
    labels[cell.place] = is_outside ? ~0 : best == cell.place ? ~pit : best;
}

// One thread per cell. A group's way out is its lowest pass, above the group beyond it. Ties thus
// go to the earliest group, which rules out loops of more than two.
__global__ void find_ways_out(const float* __restrict__ heights, const i32* __restrict__ labels,
                              i32 n_rows, i32 n_cols, i32 n_drains, u64* ways_out) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const i32 group = ~labels[cell.place];
    if (group < n_drains) return;
    u64 lowest = NO_WAY_OUT;
#pragma unroll
    for (i32 code = 0; code < 8; ++code) {
        if (u32(cell.row + row_step(code)) >= n_rows || u32(cell.col + col_step(code)) >= n_cols)
            continue;
        const i32 other = ~labels[cell.beside(code)];
        if (other == group) continue;
        const float pass = fmaxf(heights[cell.place], heights[cell.beside(code)]);
        lowest = min(lowest, u64(sortable(pass)) << 32 | u32(other));
    }
    // Looking first spares a large group most of its atomics.
    if (lowest != NO_WAY_OUT && lowest < *static_cast<volatile u64*>(ways_out + group))
        atomicMin(ways_out + group, lowest);
}

// One thread per group, which it links to the one beyond its way out. Of two that choose each
// other, the earlier stays.
__global__ void link_groups(const u64* ways_out, i32 n_groups, i32* links, u32* any_linked) {
    const i32 group = thread_number();
    if (group >= n_groups) return;
    const i32 other = i32(ways_out[group]);
    const bool stays = other < 0 || (i32(ways_out[other]) == group && group < other);
    links[group] = stays ? ~group : other;
    if (!stays) *static_cast<volatile u32*>(any_linked) = 1;
}

// One thread per cell. Raising it to its group's way out changes no pass, since none is lower.
__global__ void join_groups(const u64* __restrict__ ways_out, const i32* __restrict__ joined, i32 n,
                            bool raises, float* heights, i32* labels) {
    const i32 place = thread_number();
    if (place >= n) return;
    const i32 group = ~labels[place];
    const u64 way_out = ways_out[group];
    if (way_out == NO_WAY_OUT) return;
    labels[place] = joined[group];
    if (raises && height_of(way_out) > heights[place]) heights[place] = height_of(way_out);
}

// One warp per run of a row. `sums` has four for each row: the valid cells, the raised ones, their
// depths, and the greatest depth above its inverted column.
__global__ void measure_rises(const float* filled, const float* heights, i32 n_rows, i32 n_cols,
                              i32 run, float* depths, u64* sums) {
    const u32 warp = global_thread_index() / WARP_SIZE, runs_per_row = (n_cols + run - 1) / run;
    const i32 row = warp / runs_per_row, start = warp % runs_per_row * run;
    if (row >= n_rows) return;
    u32 n_valid = 0, n_raised = 0;
    u64 total = 0, deepest = 0;
    for (i32 col = start + lane_index(); col < min(n_cols, start + run); col += WARP_SIZE) {
        const i32 place = row * n_cols + col;
        const float top = filled[place], bottom = heights[place];
        const bool is_valid = top == top, has_depth = is_valid && fabsf(bottom) < infinity();
        const float depth = has_depth ? fmaxf(top - bottom, 0.f) : not_a_number();
        depths[place] = depth;
        n_valid += is_valid;
        if (depth > 0) {
            ++n_raised;
            total += u64(rint(fmin(double(depth), MOST_DEPTH) * (1 << DEPTH_BITS)));
            deepest = max(deepest, u64(__float_as_uint(depth)) << 32 | ~u32(col));
        }
    }
    u64* of_row = sums + 4 * i64(row);
    n_valid = warp_sum(n_valid);
    if (lane_index() == 0) atomicAdd(of_row, u64(n_valid));
    if (!__any_sync(WHOLE_WARP, n_raised)) return;
    n_raised = warp_sum(n_raised);
    total = warp_sum(total);
    deepest = warp_max(deepest);
    if (lane_index() == 0) {
        atomicAdd(of_row + 1, u64(n_raised));
        atomicAdd(of_row + 2, total);
        atomicMax(of_row + 3, deepest);
    }
}

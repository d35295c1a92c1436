// Where each cell's water goes. One thread per cell. The arithmetic is that of
// numba_kernels/routing.py, operation for operation, and is compiled without fused multiply-adds.
//
// Floors for each cell and launch, reasoned and not measured:
//   descend: 2 to 8 B, and up to 9 cached loads. Limit: L1 load rate.
//   finish_routes: 1 B, and 12 B on flats. Shares add 5 B and about 30 float64 operations. Limit:
//       memory bandwidth, or float64 on consumer cards.
#include "cells.cuh"

__global__ void descend(const float* __restrict__ heights, const float* __restrict__ per_step,
                        i32 n_rows, i32 n_cols, u8* direction) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const float height = heights[cell.place];
    i32 best = NOWHERE;
    if (cell.is_within(1) && height == height) {
        bool is_at_edge = false;
        float steepest = 0;
        best = FLAT;
#pragma unroll
        for (i32 code = 0; code < 8; ++code) {
            const float other = heights[cell.beside(code)];
            const float slope = (height - other) * per_step[3 * i64(cell.row) + step_kind(code)];
            is_at_edge |= other != other;
            if (slope > steepest) {
                steepest = slope;
                best = code;
            }
        }
        if (best == FLAT && is_at_edge) best = LEAVES;
    }
    direction[cell.place] = best;
}

// The steeper of the two facets beside `code` decides. `drop_to` gives the fall in a direction.
template <typename Drops>
__device__ __forceinline__ i32 share_of(i32 code, const Drops& drop_to, const double* sides) {
    constexpr i32 WHOLE = 1 << SHARE_BITS;
    const double drop = drop_to(code);
    double steepest = 0;
    i32 share = 0;
#pragma unroll
    for (i32 turn = -1; turn <= 1; turn += 2) {
        const double other = drop_to((code + turn) & 7);
        const i32 kind = step_kind(code & 1 ? (code + turn) & 7 : code);
        const double straight = code & 1 ? other : drop, diagonal = code & 1 ? drop : other;
        const double along = sides[kind] * sides[kind], across = sides[1 - kind] * sides[1 - kind];
        const double forward = straight * across, sideways = (diagonal - straight) * along;
        const double slope = straight * forward + (diagonal - straight) * sideways;
        if (sideways > 0 && forward > sideways && slope > steepest) {
            const i32 part = i32(rint(sideways / forward * WHOLE));
            steepest = slope;
            share = turn * min(code & 1 ? WHOLE - part : part, WHOLE - 1);
        }
    }
    return share;
}

// Routes the flat cells, and gives every cell its share if that is wanted.
__global__ void finish_routes(const float* __restrict__ heights, const i32* __restrict__ to_outlet,
                              const i32* __restrict__ from_rim, const double* __restrict__ steps,
                              const double* __restrict__ per_step, i32 n_rows, i32 n_cols,
                              u8* direction, bool with_shares, i8* shares) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const double* sides = steps + 3 * i64(cell.row);
    const i32 code = cell.is_within(2) ? direction[cell.place] : NOWHERE;
    i32 share = 0;
    if (code < LEAVES && with_shares) {
        const double height = heights[cell.place];
        share = share_of(code, [&](i32 to) { return height - heights[cell.beside(to)]; }, sides);
    } else if (code == FLAT) {
        const auto level = [&](i32 place) { return 2 * i64(to_outlet[place]) - from_rim[place]; };
        const auto drop_to = [&](i32 to) -> double {
            const i32 other = cell.beside(to);
            if (to_outlet[cell.place] == 1)
                return to_outlet[other] == 0 && heights[other] == heights[cell.place];
            return to_outlet[other] ? double(level(cell.place) - level(other)) : not_a_number();
        };
        double steepest = 0;
        i32 best = FLAT;
#pragma unroll
        for (i32 to = 0; to < 8; ++to) {
            const double slope = drop_to(to) * per_step[3 * i64(cell.row) + step_kind(to)];
            if (slope > steepest) {
                steepest = slope;
                best = to;
            }
        }
        direction[cell.place] = best;
        if (best < LEAVES && with_shares) share = share_of(best, drop_to, sides);
    }
    if (with_shares) shares[cell.place] = share;
}

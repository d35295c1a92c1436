// From each pit, the path of least digging to lower ground. Keys and ties are those of
// numba_kernels/breaching.py. Only keys below the cut's own decide it, and any search that runs
// until those are final finds the same.
//
// Floors for each cell and launch, reasoned and not measured:
//   breach: 8 B, and for each spot that a pit's search reaches, 8 loads and atomics on its keys.
//       Limit: latency: a block of 64 threads has a barrier for each cell of distance from its pit.
#include "cells.cuh"

constexpr u64 UNSEEN = ~0ull, LENGTH_MASK = (1ull << BREACH_LENGTH_BITS) - 1;
constexpr i32 BLOCK = 64;

// Of a level floor, only the cells at its walls are pits.
__device__ __forceinline__ bool is_pit(const float* heights, const Cell& cell) {
    const float height = heights[cell.place];
    bool has_wall = false, is_lowest = height > -infinity();
#pragma unroll
    for (i32 code = 0; code < 8; ++code) {
        const float other = heights[cell.beside(code)];
        is_lowest &= other >= height;
        has_wall |= other > height;
    }
    return is_lowest && has_wall;
}

// The bits of floats sort as integers do, but backwards below zero.
__device__ __forceinline__ void lower(float* height, float to) {
    if (__float_as_int(to) >= 0) atomicMin(reinterpret_cast<i32*>(height), __float_as_int(to));
    else atomicMax(reinterpret_cast<u32*>(height), __float_as_uint(to));
}

// The square around a pit, whose spots are numbered by rows.
struct Square {
    const float* heights;
    const u32* lengths;
    i32 corner, n_cols, side;
    double floor;

    __device__ i32 place(i32 spot) const { return corner + spot / side * n_cols + spot % side; }

    // Or -1 beyond the square.
    __device__ i32 beside(i32 spot, i32 code) const {
        const u32 row = spot / side + row_step(code), col = spot % side + col_step(code);
        return row < side && col < side ? i32(row * side + col) : -1;
    }

    __device__ u64 cost(float height, i32 code) const {
        const u64 dig = u64(ceil(fmin(fmax(0.0, height - floor) * DIGS_PER_HEIGHT, MOST_DIG)));
        const u64 length = lengths[step_kind(code)];
        return (dig * length << BREACH_LENGTH_BITS) + length;
    }

    __device__ void lower_path(const u64* keys, i32 spot, float* out) const {
        const double fall = (heights[place(spot)] - floor) / double(keys[spot] & LENGTH_MASK);
        while (keys[spot]) {
            for (i32 code = 0; code < 8; ++code) {
                const i32 other = beside(spot, code);
                if (other < 0 || keys[other] == UNSEEN) continue;
                if (keys[other] + cost(heights[place(spot)], code) != keys[spot]) continue;
                spot = other;
                break;
            }
            lower(out + place(spot), float(floor + fall * double(keys[spot] & LENGTH_MASK)));
        }
    }
};

// Blocks draw runs of cells from `next_run`, and search from each pit there in turn: a thread for
// each direction from each spot of the front, which holds the spots whose key has just fallen.
// A block has a square in `all_keys` and three in `all_lists`, which hold all ones between pits.
__global__ void __launch_bounds__(BLOCK, 8)
breach(const float* __restrict__ heights, const double* __restrict__ steps, i32 n_rows, i32 n_cols,
       double reach, i32 margin, u64* all_keys, i32* all_lists, u32* next_run, float* out) {
    __shared__ i32 pits[BLOCK], first_place, end;
    __shared__ u32 n_pits, n_in_front[3], lengths[3];
    __shared__ u64 best;
    const i32 side = 2 * margin + 1, n_spots = side * side, middle = n_spots / 2;
    u64* keys = all_keys + i64(blockIdx.x) * n_spots;
    i32* listed_in = all_lists + i64(blockIdx.x) * 3 * n_spots;
    i32* fronts = listed_in + n_spots;
    while (true) {
        __syncthreads();
        if (threadIdx.x == 0) {
            first_place = atomicAdd(next_run, 1u) * BLOCK;
            n_pits = 0;
        }
        __syncthreads();
        if (first_place >= n_rows * n_cols) return;
        const Cell cell(first_place + threadIdx.x, n_rows, n_cols);
        if (cell.is_within(margin + 1) && is_pit(heights, cell))
            pits[atomicAdd(&n_pits, 1u)] = cell.place;
        __syncthreads();

        for (u32 index = 0; index < n_pits; ++index) {
            const i32 pit = pits[index];
            const double* sides = steps + 3 * i64(pit / n_cols);
            const double longer = fmax(sides[0], sides[1]), radius = reach + longer;
            const i32 corner = pit - margin * n_cols - margin;
            const Square square{heights, lengths, corner, n_cols, side, heights[pit]};
            if (threadIdx.x < 3) {
                const double length = sides[threadIdx.x] / longer * BREACH_STEPS_PER_SIDE;
                lengths[threadIdx.x] = u32(fmax(1.0, rint(length)));
                n_in_front[threadIdx.x] = threadIdx.x == 0;
            }
            if (threadIdx.x == 0) {
                keys[middle] = 0;
                fronts[0] = middle;
                best = UNSEEN;
                end = n_spots;
            }
            __syncthreads();

            i32 turn = 0;
            for (; n_in_front[turn % 3]; ++turn) {
                if (threadIdx.x == 0) n_in_front[(turn + 2) % 3] = 0;
                for (u32 task = threadIdx.x; task < 8 * n_in_front[turn % 3]; task += BLOCK) {
                    const i32 from = fronts[turn % 2 * n_spots + task / 8], code = task % 8;
                    const i32 spot = square.beside(from, code);
                    if (spot < 0) continue;
                    const float height = heights[square.place(spot)];
                    const double x = (spot % side - margin) * sides[0];
                    const double y = (spot / side - margin) * sides[1];
                    if (!(height > -infinity() && x * x + y * y <= radius * radius)) continue;
                    const u64 so_far = *static_cast<volatile u64*>(keys + from);
                    const u64 key = so_far + square.cost(height, code);
                    if (key > *static_cast<volatile u64*>(&best)) continue;
                    if (key >= atomicMin(keys + spot, key)) continue;
                    if (height < square.floor) {
                        atomicMin(&best, key);
                    } else if (atomicExch(listed_in + spot, turn) != turn) {
                        const u32 slot = atomicAdd(n_in_front + (turn + 1) % 3, 1u);
                        fronts[(turn + 1) % 2 * n_spots + slot] = spot;
                    }
                }
                __syncthreads();
            }

            // The search has gone no further than a spot in each turn.
            const i32 furthest = min(turn, margin), side_seen = 2 * furthest + 1;
            const auto seen = [&](i32 at) {
                return middle + (at / side_seen - furthest) * side + at % side_seen - furthest;
            };
            if (best != UNSEEN && best > LENGTH_MASK) {
                for (i32 at = threadIdx.x; at < side_seen * side_seen; at += BLOCK)
                    if (keys[seen(at)] == best && heights[square.place(seen(at))] < square.floor)
                        atomicMin(&end, seen(at));
                __syncthreads();
                if (threadIdx.x == 0) square.lower_path(keys, end, out);
                __syncthreads();
            }
            for (i32 at = threadIdx.x; at < side_seen * side_seen; at += BLOCK) {
                keys[seen(at)] = UNSEEN;
                listed_in[seen(at)] = -1;
            }
            __syncthreads();
        }
    }
}

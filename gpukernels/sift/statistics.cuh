// Sums and order statistics over a block of whole warps. Every thread of the block must call them,
// and every thread gets the answer.
#ifndef GPUKERNELS_SIFT_STATISTICS_CUH
#define GPUKERNELS_SIFT_STATISTICS_CUH
#include "samples.cuh"
#include "../device/collectives.cuh"

constexpr u32 MOST_SUMS = 24;

// Replaces each value by its sum, added in a fixed order. Threads from `n_items` on hold zeros.
template <u32 COUNT>
__device__ __forceinline__ void block_sums(double (&values)[COUNT], u32 n_items) {
    static_assert(COUNT <= MOST_SUMS);
    __shared__ double of_warps[WARP_SIZE][MOST_SUMS];
    const u32 warp = threadIdx.x / WARP_SIZE;
    const u32 n_warps = (min(n_items, blockDim.x) + WARP_SIZE - 1) / WARP_SIZE;
    if (warp < n_warps) {
#pragma unroll
        for (u32 k = 0; k < COUNT; ++k) {
            const double sum = warp_sum(values[k]);
            if (lane_index() == 0) of_warps[warp][k] = sum;
        }
    }
    __syncthreads();
#pragma unroll
    for (u32 k = 0; k < COUNT; ++k) values[k] = 0;
#pragma unroll 1
    for (u32 other = 0; other < n_warps; ++other) {
#pragma unroll
        for (u32 k = 0; k < COUNT; ++k) values[k] += of_warps[other][k];
    }
    __syncthreads();
}

// Keys sort as their numbers do.
__device__ __forceinline__ u64 key_of(double value) {
    const u64 bits = bit_cast<u64>(value);
    return bits >> 63 ? ~bits : bits | 1ull << 63;
}

__device__ __forceinline__ double value_of(u64 key) {
    return bit_cast<double>(key >> 63 ? key ^ 1ull << 63 : ~key);
}

struct Ranked {
    double value, next;
};

// The value with `rank` others before it in order, and the next (NaN after the last), by a radix
// search. `for_each(visit)` calls `visit` with each of this thread's values, none of them NaN.
template <typename ForEach>
__device__ __forceinline__ Ranked at_rank(u32 rank, ForEach for_each) {
    constexpr u32 DIGITS = 256, PER_LANE = DIGITS / WARP_SIZE;
    __shared__ u32 counts[DIGITS];
    __shared__ u32 chosen[3];
    __shared__ u64 least[2];
    u64 low = 0, span = ~0ull;  // `alike` keys lie from low to low + span, and one is the answer.
    u32 alike = 0;
    for (i32 shift = 56; shift >= 0 && alike != 1; shift -= 8) {
        for (u32 digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) counts[digit] = 0;
        __syncthreads();
        for_each([&](double value) {
            const u64 key = key_of(value);
            if ((key & ~span) == low) atomicAdd(&counts[key >> shift & 255], 1u);
        });
        __syncthreads();
        if (threadIdx.x < WARP_SIZE) {
            const u32 first = threadIdx.x * PER_LANE;
            u32 own = 0;
            for (u32 k = 0; k < PER_LANE; ++k) own += counts[first + k];
            u32 before = warp_running_sum(own) - own;
            for (u32 digit = first; digit < first + PER_LANE; before += counts[digit++]) {
                if (before <= rank && rank < before + counts[digit])
                    chosen[0] = digit, chosen[1] = before, chosen[2] = counts[digit];
            }
            if (threadIdx.x < 2) least[threadIdx.x] = ~0ull;
        }
        __syncthreads();
        const u64 digit = chosen[0];
        low |= digit << shift;
        span >>= 8;
        rank -= chosen[1];
        alike = chosen[2];
    }
    u64 within = ~0ull, above = ~0ull;
    for_each([&](double value) {
        const u64 key = key_of(value);
        if (key >= low) within = min(within, key);
        if (key > low + span) above = min(above, key);
    });
    if (within <= low + span) atomicMin(&least[0], within);
    if (above != ~0ull) atomicMin(&least[1], above);
    __syncthreads();
    return {value_of(least[0]), value_of(least[rank + 1 < alike ? 0 : 1])};
}

#endif

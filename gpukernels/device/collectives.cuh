// Sums and maxima over a warp or a block. Every thread of the warp or block must call them.
#ifndef GPUKERNELS_COLLECTIVES_CUH
#define GPUKERNELS_COLLECTIVES_CUH
#include "types.cuh"

constexpr u32 WHOLE_WARP = 0xffffffffu;

__device__ __forceinline__ u32 lane_index() {
    return threadIdx.x % WARP_SIZE;
}

// The sum over this lane and those before it.
__device__ __forceinline__ u32 warp_running_sum(u32 value) {
#pragma unroll
    for (u32 step = 1; step < WARP_SIZE; step *= 2) {
        const u32 earlier = __shfl_up_sync(WHOLE_WARP, value, step);
        if (lane_index() >= step) value += earlier;
    }
    return value;
}

// Every lane gets the sum, added in the same order.
template <typename Number>
__device__ __forceinline__ Number warp_sum(Number value) {
#pragma unroll
    for (u32 step = 1; step < WARP_SIZE; step *= 2)
        value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
}

__device__ __forceinline__ u64 warp_max(u64 value) {
#pragma unroll
    for (u32 step = 1; step < WARP_SIZE; step *= 2)
        value = max(value, __shfl_xor_sync(WHOLE_WARP, value, step));
    return value;
}

// The sum over the threads before this one; `total` gets that over the block.
__device__ __forceinline__ u32 block_sum_before(u32 value, u32& total) {
    __shared__ u32 warp_totals[WARP_SIZE];
    const u32 warp = threadIdx.x / WARP_SIZE, n_warps = blockDim.x / WARP_SIZE;
    u32 before = warp_running_sum(value);
    if (lane_index() == WARP_SIZE - 1) warp_totals[warp] = before;
    __syncthreads();
    total = 0;
    for (u32 other = 0; other < n_warps; ++other) {
        if (other < warp) before += warp_totals[other];
        total += warp_totals[other];
    }
    __syncthreads();
    return before - value;
}

#endif

// Sums over a warp or a block, in an order that never varies. All threads must call them.
#ifndef GPUKERNELS_SIFT_SUMS_CUH
#define GPUKERNELS_SIFT_SUMS_CUH
#include "../device/types.cuh"

constexpr u32 ALL_LANES = ~0u;

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
    for (int flip = 16; flip; flip /= 2) value += __shfl_xor_sync(ALL_LANES, value, flip);
    return value;
}

// The sum over this lane and the lower ones.
template <typename T>
__device__ __forceinline__ T warp_running_sum(T value) {
#pragma unroll
    for (u32 step = 1; step < WARP_SIZE; step *= 2) {
        const T lower = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP_SIZE >= step) value += lower;
    }
    return value;
}

// The sum over the lower threads of the block, added to `total`, which then grows by the sum over
// all.
__device__ __forceinline__ u32 claim_in_order(u32 count, u32& total) {
    __shared__ u32 warp_totals[WARP_SIZE];
    const u32 warp = threadIdx.x / WARP_SIZE, running = warp_running_sum(count);
    if (threadIdx.x % WARP_SIZE == WARP_SIZE - 1) warp_totals[warp] = running;
    __syncthreads();
    u32 first = total + running - count;
    for (u32 other = 0; other < blockDim.x / WARP_SIZE; ++other) {
        if (other < warp) first += warp_totals[other];
        total += warp_totals[other];
    }
    __syncthreads();
    return first;
}

#endif

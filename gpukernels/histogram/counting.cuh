// What the plain and the corrected counting kernels share.
//
//   counts   (n_pixels, n_bins)    counters that stop at their maximum
//   outside  (3, n_pixels)         underflow, overflow, invalid
//
// A sample is first sorted into a slot: 0 for underflow, 1 to n_bins for the bins, then overflow
// and invalid. axis.py builds `edges` and `scale`, and shows why they are exact.
#include "samples.cuh"

struct Axis {
    const double* edges;
    double xmin;
    double scale;
    u32 n_bins;

    __device__ __forceinline__ u32 slot_by_nearest_edge(double value) const {
        if (value != value) return n_bins + 2;
        const double position = fmin(fmax((value - xmin) * scale, 0.0), double(n_bins));
        const u32 nearest = u32(position + 0.5);
        return nearest + (value >= __ldg(edges + nearest));
    }

    __device__ __forceinline__ u32 slot_by_bisection(double value) const {
        if (value != value) return n_bins + 2;
        u32 low = 0, high = n_bins + 1;
        while (low < high) {
            const u32 middle = (low + high) / 2;
            if (value >= __ldg(edges + middle)) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    __device__ __forceinline__ u32 slot(double value) const {
        return scale == 0 ? slot_by_bisection(value) : slot_by_nearest_edge(value);
    }
};

template <typename Count, typename Increment>
__device__ __forceinline__ Count add_saturating(Count count, Increment increment) {
    const Count room = Count(~count);
    return count + (increment < room ? Count(increment) : room);
}

// Adds one to a counter that only this thread uses.
template <typename Count>
__device__ __forceinline__ void increment(Count* counter, bool may_saturate) {
    if constexpr (sizeof(Count) >= 4) {
        // Nothing contends. The atomic is faster because the thread need not wait for a load.
        if (!may_saturate) {
            atomicAdd(counter, Count(1));
            return;
        }
    }
    *counter = add_saturating(*counter, 1u);
}

// One thread's tally of the samples in no bin.
struct Rejects {
    u32 underflow = 0, overflow = 0, invalid = 0;

    // Returns false for a slot that is a bin.
    __device__ __forceinline__ bool take(u32 slot, u32 n_bins) {
        if (slot - 1 < n_bins) return false;  // underflow wraps to beyond the bins
        underflow += slot == 0;
        overflow += slot == n_bins + 1;
        invalid += slot == n_bins + 2;
        return true;
    }

    __device__ __forceinline__ void add_to(u64* outside, u64 pixel, u64 n_pixels) const {
        if (underflow) outside[pixel] += underflow;
        if (overflow) outside[n_pixels + pixel] += overflow;
        if (invalid) outside[2 * n_pixels + pixel] += invalid;
    }
};

// The counters of a block's 32 pixels, in shared memory.
//
// Row r has a word per pixel, with 16-bit counters for slots 2r and 2r + 1, so a launch takes at
// most 65,535 frames and (n_bins + 4) / 2 * 128 bytes of shared memory. While counting,
// lane = pixel and warps take different frames: each lane keeps to its own bank, whatever the
// data. The block must be whole warps.
struct Tile {
    u32* words;
    u32 n_bins, lane, warp, n_warps, width;
    u64 first_pixel;

    __device__ __forceinline__ Tile(u32* shared, u32 bins, u64 n_pixels)
        : words(shared), n_bins(bins), lane(threadIdx.x % WARP_SIZE), warp(threadIdx.x / WARP_SIZE),
          n_warps(blockDim.x / WARP_SIZE), first_pixel(u64(blockIdx.x) * WARP_SIZE) {
        width = u32(min(u64(WARP_SIZE), n_pixels - first_pixel));
        for (u32 at = threadIdx.x; at < n_rows() * WARP_SIZE; at += blockDim.x) words[at] = 0;
        __syncthreads();
    }

    __device__ __forceinline__ u32 n_rows() const { return (n_bins + 4) / 2; }

    __device__ __forceinline__ void count(u32 slot) {
        atomicAdd(&words[slot / 2 * WARP_SIZE + lane], 1u << (slot % 2 * 16));
    }

    // Writing out needs lane = bin to coalesce, which would read one bank 32 times. Rotating
    // row r by r places spreads each pixel over all banks.
    __device__ __forceinline__ void finish_counting() {
        __syncthreads();
        for (u32 row = warp; row < n_rows(); row += n_warps) {
            const u32 word = words[row * WARP_SIZE + lane];
            __syncwarp();
            words[row * WARP_SIZE + (lane + row) % WARP_SIZE] = word;
        }
        __syncthreads();
    }

    __device__ __forceinline__ u32 counted(u32 column, u32 slot) const {
        const u32 row = slot / 2;
        return words[row * WARP_SIZE + (column + row) % WARP_SIZE] >> (slot % 2 * 16) & 0xffffu;
    }

    // A warp per pixel. Empty bins are skipped, so a narrow spectrum costs little traffic.
    template <typename Count>
    __device__ __forceinline__ void add_bins_to(Count* counts) const {
        constexpr u32 BINS_IN_FLIGHT = 4;
        for (u32 column = warp; column < width; column += n_warps) {
            Count* const bins = counts + (first_pixel + column) * n_bins;
            for (u32 base = lane; base < n_bins; base += BINS_IN_FLIGHT * WARP_SIZE) {
                u32 added[BINS_IN_FLIGHT];
                Count before[BINS_IN_FLIGHT];
#pragma unroll
                for (u32 k = 0; k < BINS_IN_FLIGHT; ++k) {
                    const u32 bin = base + k * WARP_SIZE;
                    added[k] = bin < n_bins ? counted(column, bin + 1) : 0;
                    before[k] = added[k] ? bins[bin] : Count(0);
                }
#pragma unroll
                for (u32 k = 0; k < BINS_IN_FLIGHT; ++k) {
                    const u32 bin = base + k * WARP_SIZE;
                    if (added[k]) bins[bin] = add_saturating(before[k], added[k]);
                }
            }
        }
    }

    __device__ __forceinline__ void add_rejects_to(u64* outside, u64 n_pixels) const {
        for (u32 kind = warp; kind < 3 && lane < width; kind += n_warps) {
            const u32 added = counted(lane, kind ? n_bins + kind : 0);
            if (added) outside[kind * n_pixels + first_pixel + lane] += added;
        }
    }
};

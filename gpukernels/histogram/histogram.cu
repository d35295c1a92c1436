// Per-pixel histograms.
//
//   frames   (n_frames, n_pixels)  samples; 8- and 16-bit ones arrive as unsigned bits
//   counts   (n_pixels, n_bins)    counters that stop at their maximum
//   outside  (3, n_pixels)         underflow, overflow, invalid
//
// A sample is first sorted into a slot: 0 for underflow, 1 to n_bins for the bins, then overflow
// and invalid. axis.py builds `table`, `edges` and `scale`, and shows why they are exact.
//
// The launch bounds name a block count, which allows 64 registers. Without one, ptxas aims for
// 32 and spills.
#include "../device/types.cuh"

// Loads that a thread issues before it uses the first, to hide memory latency.
constexpr u32 LOADS_IN_FLIGHT = 8;

template <typename Sample>
__device__ __forceinline__ double widen(Sample sample) {
    return double(sample);
}

// CuPy compiles with flush-to-zero, which would move a tiny negative sample into a bin at 0.
template <>
__device__ __forceinline__ double widen(float sample) {
    const u32 bits = __float_as_uint(sample);
    if (bits & 0x7f800000u) return double(sample);
    const double magnitude = double(bits & 0x007fffffu) * 0x1p-149;
    return bits >> 31 ? -magnitude : magnitude;
}

struct Axis {
    const u32* table;
    const double* edges;
    double xmin;
    double scale;
    u32 n_bins;

    template <typename Sample>
    __device__ __forceinline__ u32 slot_by_shortcut(Sample sample) const {
        if constexpr (sizeof(Sample) <= 2) {
            return __ldg(table + sample);
        } else {
            const double value = widen(sample);
            if (value != value) return n_bins + 2;
            const double position = fmin(fmax((value - xmin) * scale, 0.0), double(n_bins));
            const u32 nearest = u32(position + 0.5);
            return nearest + (value >= __ldg(edges + nearest));
        }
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
};

template <typename Count, typename Increment>
__device__ __forceinline__ Count add_saturating(Count count, Increment increment) {
    const Count room = Count(~count);
    return count + (increment < room ? Count(increment) : room);
}

// Calls visit(slot) for frames first, first + step, ... of one pixel.
template <typename Sample, typename Visit>
__device__ __forceinline__ void for_each_slot(
    const Axis& axis, const Sample* __restrict__ pixel, u64 n_pixels,
    u32 first, u32 step, u32 n_frames, Visit visit
) {
    // Bisection is rare. Kept out of the unrolled loop, it costs that loop no registers.
    const bool bisect = sizeof(Sample) > 2 && axis.scale == 0;
    const u64 stride = step * n_pixels;
    u64 offset = first * n_pixels;
    u32 frame = first;
    const u32 span = LOADS_IN_FLIGHT * step;
#pragma unroll 1
    for (; !bisect && frame + span - step < n_frames; frame += span) {
        Sample samples[LOADS_IN_FLIGHT];
#pragma unroll
        for (u32 k = 0; k < LOADS_IN_FLIGHT; ++k, offset += stride) samples[k] = pixel[offset];
#pragma unroll
        for (u32 k = 0; k < LOADS_IN_FLIGHT; ++k) visit(axis.slot_by_shortcut(samples[k]));
    }
#pragma unroll 1
    for (; frame < n_frames; frame += step, offset += stride) {
        const Sample sample = pixel[offset];
        visit(bisect ? axis.slot_by_bisection(widen(sample)) : axis.slot_by_shortcut(sample));
    }
}

// One thread per pixel, looping over frames: reads coalesce and no two threads share a counter.
// It takes any number of bins, and wins on short batches since it touches only the bins it hits.
template <typename Sample, typename Count>
__global__ void __launch_bounds__(256, 4) count_in_place(
    const Sample* __restrict__ frames, u32 n_frames, u64 n_pixels,
    const u32* __restrict__ table, const double* __restrict__ edges, double scale, u32 n_bins,
    Count* __restrict__ counts, u64* __restrict__ outside, bool may_saturate
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Axis axis{table, edges, edges[0], scale, n_bins};
    Count* const bins = counts + pixel * n_bins;
    u32 underflow = 0, overflow = 0, invalid = 0;

    for_each_slot(axis, frames + pixel, n_pixels, 0, 1, n_frames, [&](u32 slot) {
        const u32 bin = slot - 1;  // underflow wraps to beyond the bins
        if (bin >= n_bins) {
            underflow += slot == 0;
            overflow += slot == n_bins + 1;
            invalid += slot == n_bins + 2;
            return;
        }
        if constexpr (sizeof(Count) >= 4) {
            // Nothing contends. The atomic is faster because the thread need not wait for a load.
            if (!may_saturate) {
                atomicAdd(bins + bin, Count(1));
                return;
            }
        }
        bins[bin] = add_saturating(bins[bin], 1u);
    });

    if (underflow) outside[pixel] += underflow;
    if (overflow) outside[n_pixels + pixel] += overflow;
    if (invalid) outside[2 * n_pixels + pixel] += invalid;
}

// A block owns 32 pixels and counts them in shared memory, then adds to `counts` once.
//
// Row r of the tile has a word per pixel, with 16-bit counters for slots 2r and 2r + 1, so a
// launch takes at most 65,535 frames and (n_bins + 4) / 2 * 128 bytes of shared memory. While
// counting, lane = pixel and warps take different frames: each lane keeps to its own bank,
// whatever the data. The block must be whole warps.
template <typename Sample, typename Count>
__global__ void __launch_bounds__(1024, 1) count_in_tiles(
    const Sample* __restrict__ frames, u32 n_frames, u64 n_pixels,
    const u32* __restrict__ table, const double* __restrict__ edges, double scale, u32 n_bins,
    Count* __restrict__ counts, u64* __restrict__ outside
) {
    extern __shared__ u32 tile[];
    const u32 lane = threadIdx.x % WARP_SIZE;
    const u32 warp = threadIdx.x / WARP_SIZE;
    const u32 n_warps = blockDim.x / WARP_SIZE;
    const u32 n_rows = (n_bins + 4) / 2;
    const u64 first_pixel = u64(blockIdx.x) * WARP_SIZE;
    const u32 width = u32(min(u64(WARP_SIZE), n_pixels - first_pixel));

    for (u32 word = threadIdx.x; word < n_rows * WARP_SIZE; word += blockDim.x) tile[word] = 0;
    __syncthreads();

    if (lane < width) {
        const Axis axis{table, edges, edges[0], scale, n_bins};
        const Sample* const pixel = frames + first_pixel + lane;
        for_each_slot(axis, pixel, n_pixels, warp, n_warps, n_frames, [&](u32 slot) {
            atomicAdd(&tile[slot / 2 * WARP_SIZE + lane], 1u << (slot % 2 * 16));
        });
    }
    __syncthreads();

    // Writing out needs lane = bin to coalesce, which would read one bank 32 times. Rotating
    // row r by r places spreads each pixel over all banks.
    for (u32 row = warp; row < n_rows; row += n_warps) {
        const u32 word = tile[row * WARP_SIZE + lane];
        __syncwarp();
        tile[row * WARP_SIZE + (lane + row) % WARP_SIZE] = word;
    }
    __syncthreads();

    const auto counted = [&](u32 column, u32 slot) {
        const u32 row = slot / 2;
        return tile[row * WARP_SIZE + (column + row) % WARP_SIZE] >> (slot % 2 * 16) & 0xffffu;
    };

    // A warp per pixel. Empty bins are skipped, so a narrow spectrum costs little traffic.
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
                if (added[k]) bins[base + k * WARP_SIZE] = add_saturating(before[k], added[k]);
            }
        }
    }

    for (u32 kind = warp; kind < 3 && lane < width; kind += n_warps) {
        const u32 added = counted(lane, kind ? n_bins + kind : 0);
        if (added) outside[kind * n_pixels + first_pixel + lane] += added;
    }
}

// One thread per counter. The arrays may be the same.
template <typename Count>
__global__ void add_counts(Count* counts, const Count* others, u64 n_counters) {
    const u64 index = global_thread_index();
    if (index < n_counters) counts[index] = add_saturating(counts[index], others[index]);
}

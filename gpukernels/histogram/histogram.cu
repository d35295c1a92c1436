// Per-pixel histograms of samples as they are. counting.cuh describes the arrays.
//
// 8- and 16-bit samples arrive as unsigned bits, and `table` holds the slot of each. Wider ones
// are invalid if they equal `invalid`.
//
// The launch bounds name a block count, which allows 64 registers. Without one, ptxas aims for
// 32 and spills.
//
// Floors for uint16 samples and uint32 counts, reasoned and not measured:
//   count_in_tiles: 2 B and a shared atomic per sample; 8 B per bin and batch. Corrections add a
//       float64 subtraction and division. Limit: memory bandwidth, in coalesced 64-byte rows with
//       no bank conflicts; with corrections, float64 on consumer cards. Host waits: for pinned
//       frames, one per call, so that the caller may reuse them. Copies overlap the kernel.
//   count_in_place: 2 B per sample, and up to 64 B for its counter's sector. Limit: scattered
//       counter traffic. Used for short batches, many bins and drift tracking. Host waits: for
//       pinned frames, one per call, so that the caller may reuse them. Copies overlap the kernel.
#include "counting.cuh"

constexpr u32 LOADS_IN_FLIGHT = 8;

template <typename Sample, typename Visit>
__device__ __forceinline__ void for_each_slot(
    const Axis& axis, const u32* __restrict__ table, double invalid,
    const Sample* __restrict__ pixel, u64 n_pixels, u32 first, u32 step, u32 n_frames, Visit visit
) {
    if constexpr (sizeof(Sample) <= 2) {
        const auto look_up = [&](Sample sample) { visit(__ldg(table + sample)); };
        for_each_sample<LOADS_IN_FLIGHT>(pixel, n_pixels, first, step, n_frames, look_up);
    } else if (axis.scale != 0) {
        const auto place = [&](Sample sample) {
            visit(axis.slot_by_nearest_edge(value_or_nan(sample, invalid)));
        };
        for_each_sample<LOADS_IN_FLIGHT>(pixel, n_pixels, first, step, n_frames, place);
    } else {  // Bisection is rare. Kept out of the unrolled loop, it costs that loop no registers.
        for_each_sample<1>(pixel, n_pixels, first, step, n_frames, [&](Sample sample) {
            visit(axis.slot_by_bisection(value_or_nan(sample, invalid)));
        });
    }
}

// One thread per pixel, looping over frames: reads coalesce and no two threads share a counter.
// It takes any number of bins, and wins on short batches since it touches only the bins it hits.
template <typename Sample, typename Count>
__global__ void __launch_bounds__(256, 4) count_in_place(
    const Sample* __restrict__ frames, u32 n_frames, u64 n_pixels, const u32* __restrict__ table,
    double invalid, const double* __restrict__ edges, double scale, u32 n_bins,
    Count* __restrict__ counts, u64* __restrict__ outside, bool may_saturate
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Axis axis{edges, edges[0], scale, n_bins};
    Count* const bins = counts + pixel * n_bins;
    Rejects rejects;
    const auto count = [&](u32 slot) {
        if (!rejects.take(slot, n_bins)) increment(bins + (slot - 1), may_saturate);
    };
    for_each_slot(axis, table, invalid, frames + pixel, n_pixels, 0, 1, n_frames, count);
    rejects.add_to(outside, pixel, n_pixels);
}

// A block owns 32 pixels and counts them in a Tile, then adds to `counts` once.
template <typename Sample, typename Count>
__global__ void __launch_bounds__(1024, 1) count_in_tiles(
    const Sample* __restrict__ frames, u32 n_frames, u64 n_pixels, const u32* __restrict__ table,
    double invalid, const double* __restrict__ edges, double scale, u32 n_bins,
    Count* __restrict__ counts, u64* __restrict__ outside
) {
    extern __shared__ u32 shared[];
    Tile tile(shared, n_bins, n_pixels);
    if (tile.lane < tile.width) {
        const Axis axis{edges, edges[0], scale, n_bins};
        for_each_slot(
            axis, table, invalid, frames + tile.first_pixel + tile.lane, n_pixels,
            tile.warp, tile.n_warps, n_frames, [&](u32 slot) { tile.count(slot); }
        );
    }
    tile.finish_counting();
    tile.add_bins_to(counts);
    tile.add_rejects_to(outside, n_pixels);
}

// One thread per counter. The arrays may be the same.
template <typename Count>
__global__ void add_counts(Count* counts, const Count* others, u64 n_counters) {
    const u64 index = global_thread_index();
    if (index < n_counters) counts[index] = add_saturating(counts[index], others[index]);
}

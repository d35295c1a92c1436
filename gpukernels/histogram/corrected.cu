// Per-pixel histograms of (sample - pedestal) / gain. counting.cuh describes the output, and
// `Maps` in corrections.py the maps. A launch has the maps of one key, and takes every `step`-th
// of the frames.
//
// The width of a counter is an argument, not a template parameter: the branch is uniform and
// cheap beside the arithmetic, and it saves three quarters of the instances.
//
// Floors for uint16 samples and uint32 counts, reasoned and not measured:
//   correct_in_tiles: 2 B and a shared atomic per sample; 8 B per bin and batch. Corrections add a
//       float64 subtraction and division. Limit: memory bandwidth, in coalesced 64-byte rows with
//       no bank conflicts; with corrections, float64 on consumer cards. Host waits: for pinned
//       frames, one per call, so that the caller may reuse them. Copies overlap the kernel.
//   correct_in_place: 2 B per sample, and up to 64 B for its counter's sector. Limit: scattered
//       counter traffic. Used for short batches, many bins and drift tracking. Host waits: for
//       pinned frames, one per call, so that the caller may reuse them. Copies overlap the kernel.
#include "counting.cuh"

constexpr u32 LOADS_IN_FLIGHT = 8;

// The nearest float32, denormals included, which CuPy's flush-to-zero would lose.
__device__ __forceinline__ double rounded_to_float(double value) {
    return fabs(value) < 0x1p-126 ? rint(value * 0x1p149) * 0x1p-149 : double(float(value));
}

// One pixel's corrections. Stage 0 is in registers; the other stages are rare, and read as needed.
struct Corrector {
    const double* pedestals;
    const double* gains;
    u64 n_pixels;
    StageBits bits;
    bool has_gain;
    double invalid, gain;

    template <typename Sample, typename Subtract>
    __device__ __forceinline__ double operator()(Sample sample, Subtract less_pedestal) const {
        const double raw = value_or_nan(sample, invalid);
        double signal, divisor = gain;
        const u32 offset = bits.offset(sample);
        if (offset == 0) {
            signal = less_pedestal(raw);
        } else {
            const u32 stage = bits.stage(offset);
            if (stage > 2) return not_a_number();
            const u64 plane = stage * n_pixels;
            signal = raw - double(offset) - pedestals[plane];
            divisor = gains[plane];
        }
        return has_gain ? signal / divisor : signal;
    }
};

// Returns the residual, and moves `total` on if the sample looks dark.
__device__ __forceinline__ double track(double raw, double& total, double weight, double gate) {
    const double mean = __dmul_rn(total, weight);  // never fused, so that the back ends agree
    // A pixel stuck at zero takes its pedestal down to where denormals matter.
    const double residual = fabs(mean) < 0x1p-100
        ? rounded_to_float(rounded_to_float(raw) - rounded_to_float(mean))
        : double(float(raw) - float(mean));
    if (fabs(residual) < gate) total += raw - mean;
    return residual;
}

template <typename Use>
__device__ __forceinline__ void as_counters(u8* counts, u32 counter_bytes, Use use) {
    if (counter_bytes == 4) use(reinterpret_cast<u32*>(counts));
    else if (counter_bytes == 2) use(reinterpret_cast<u16*>(counts));
    else if (counter_bytes == 8) use(reinterpret_cast<u64*>(counts));
    else use(counts);
}

// One thread per pixel, taking the frames in order, with a tracked pedestal in registers.
template <typename Sample>
__global__ void __launch_bounds__(128, 6) correct_in_place(
    const Sample* __restrict__ frames, u32 n_frames, u32 step, u64 n_pixels,
    double* __restrict__ pedestals, const double* __restrict__ gains,
    u32 adc_range, u32 top_code, bool has_gain,
    double invalid, const double* __restrict__ edges, double scale, u32 n_bins,
    u8* __restrict__ counts, u32 counter_bytes, u64* __restrict__ outside, bool may_saturate,
    const double* __restrict__ gates, double weight
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Axis axis{edges, edges[0], scale, n_bins};
    const Corrector correct{pedestals + pixel, gains + pixel, n_pixels, {adc_range, top_code},
                            has_gain, invalid, gains[pixel]};
    const bool tracking = weight != 0;
    const double gate = tracking ? gates[pixel] : 0;
    double pedestal = pedestals[pixel];
    Rejects rejects;

    const auto less_pedestal = [&](double raw) {
        return tracking ? track(raw, pedestal, weight, gate) : raw - pedestal;
    };
    const auto count = [&](Sample sample) {
        const u32 slot = axis.slot(correct(sample, less_pedestal));
        if (rejects.take(slot, n_bins)) return;
        as_counters(counts, counter_bytes, [&](auto* counters) {
            increment(counters + (pixel * n_bins + (slot - 1)), may_saturate);
        });
    };
    for_each_sample_rolled<LOADS_IN_FLIGHT>(frames + pixel, n_pixels, 0, step, n_frames, count);
    rejects.add_to(outside, pixel, n_pixels);
    if (tracking) pedestals[pixel] = pedestal;
}

// A block owns 32 pixels and counts them in a Tile. Only for a fixed pedestal.
template <typename Sample>
__global__ void __launch_bounds__(1024, 1) correct_in_tiles(
    const Sample* __restrict__ frames, u32 n_frames, u32 step, u64 n_pixels,
    const double* __restrict__ pedestals, const double* __restrict__ gains,
    u32 adc_range, u32 top_code, bool has_gain,
    double invalid, const double* __restrict__ edges, double scale, u32 n_bins,
    u8* __restrict__ counts, u32 counter_bytes, u64* __restrict__ outside
) {
    extern __shared__ u32 shared[];
    Tile tile(shared, n_bins, n_pixels);
    if (tile.lane < tile.width) {
        const u64 pixel = tile.first_pixel + tile.lane;
        const Axis axis{edges, edges[0], scale, n_bins};
        const Corrector correct{pedestals + pixel, gains + pixel, n_pixels, {adc_range, top_code},
                                has_gain, invalid, gains[pixel]};
        const double pedestal = pedestals[pixel];
        const auto count = [&](Sample sample) {
            tile.count(axis.slot(correct(sample, [&](double raw) { return raw - pedestal; })));
        };
        for_each_sample_rolled<LOADS_IN_FLIGHT>(
            frames + pixel, n_pixels, tile.warp * step, tile.n_warps * step, n_frames, count
        );
    }
    tile.finish_counting();
    as_counters(counts, counter_bytes, [&](auto* counters) { tile.add_bins_to(counters); });
    tile.add_rejects_to(outside, n_pixels);
}

// Raw frames as energy, as photon counts, or as the planes in which clusters.cu searches.
//
// Floors for uint16 samples, reasoned and not measured:
//   calibrate_frames, hand_out: 2 B in and a division per sample, and 4 B out per sum. Sums and
//       photon counts add float64 operations. Limit: memory bandwidth; coalesced. For single frames
//       to the host, the way back, which carries twice the input. Host waits: one per batch for the
//       signs, and one for results that go to the host.
//   fill_planes: 2 B in and 4 B out per sample; three votes a warp. Limit: memory bandwidth;
//       coalesced. With drift, float64 on consumer cards.
#include "signals.cuh"

constexpr double MAX_COUNT = 2147483647.0;
constexpr u32 INVALID_COUNT = 0x80000000u;

// NaN stays.
__device__ __forceinline__ double bounded(double count) {
    return count > MAX_COUNT ? MAX_COUNT : count < -MAX_COUNT ? -MAX_COUNT : count;
}

// The bits of an int32 count, or without a `photon_energy`, of a float32.
__device__ __forceinline__ u32 handed_out(double sum, float photon_energy) {
    if (photon_energy == 0) return bits_with_plain_nan(float(sum));
    return sum == sum ? u32(i32(bounded(sum))) : INVALID_COUNT;
}

// One thread per pixel, taking the frames in order: reads and writes coalesce, and its sum stays
// in a register. `sums` carries that between launches, with `pending` frames in it.
template <typename Sample, typename Real>
__global__ void __launch_bounds__(128, 6) calibrate_frames(
    const Sample* __restrict__ frames, u32 n_frames, const i32* __restrict__ keys, bool has_keys,
    u64 n_pixels, const Real* __restrict__ pedestals, const float* __restrict__ gains,
    double* __restrict__ totals, const float* __restrict__ gates, double weight, double invalid,
    u32 adc_range, u32 top_code, u32 n_stages, bool has_gain, u32* __restrict__ signs,
    u32 n_summed, float photon_energy, u32 pending, double* __restrict__ sums,
    u64* __restrict__ n_invalid, u32* __restrict__ out
) {
    const u64 pixel = global_thread_index();
    const bool exists = pixel < n_pixels, is_direct = n_summed == 1 && photon_energy == 0;
    const Maps<Real> maps{pedestals, gains, totals, gates, weight, invalid,
                          {adc_range, top_code}, n_stages, has_gain};
    SignCounter counter{signs, n_frames, {}};
    double sum = exists && pending ? sums[pixel] : 0;
    u64 next = pixel;
    u32 invalids = 0;
    for_each_signal(frames, n_frames, n_pixels, keys, has_keys, maps, [&](u32 frame, float signal) {
        counter.count(frame, signal, exists);
        if (!exists) return;
        invalids += signal != signal;
        if (is_direct) {  // Float64 is slow on consumer cards.
            out[next] = bits_with_plain_nan(signal);
            next += n_pixels;
            return;
        }
        const double term = photon_energy ? bounded(floorf(signal / photon_energy + 0.5f)) : signal;
        sum = pending ? sum + term : term;
        if (++pending < n_summed) return;
        out[next] = handed_out(sum, photon_energy);
        next += n_pixels;
        pending = 0;
    });
    if (exists && pending) sums[pixel] = sum;
    if (invalids) n_invalid[pixel] += invalids;
}

// One thread per pixel.
__global__ void hand_out(
    const double* __restrict__ sums, u64 n_pixels, float photon_energy, u32* __restrict__ out
) {
    const u64 pixel = global_thread_index();
    if (pixel < n_pixels) out[pixel] = handed_out(sums[pixel], photon_energy);
}

// As calibrate_frames. In `planes`, -0.0 marks the invalid, and a valid zero is +0.0.
// Signs are counted for the pixels from `own_start` to below `own_stop`.
template <typename Sample, typename Real>
__global__ void __launch_bounds__(128, 6) fill_planes(
    const Sample* __restrict__ frames, u32 n_frames, const i32* __restrict__ keys, bool has_keys,
    u64 n_pixels, const Real* __restrict__ pedestals, const float* __restrict__ gains,
    double* __restrict__ totals, const float* __restrict__ gates, double weight, double invalid,
    u32 adc_range, u32 top_code, u32 n_stages, bool has_gain, u32* __restrict__ signs,
    u64 own_start, u64 own_stop, u32* __restrict__ planes
) {
    const u64 pixel = global_thread_index();
    const Maps<Real> maps{pedestals, gains, totals, gates, weight, invalid,
                          {adc_range, top_code}, n_stages, has_gain};
    SignCounter counter{signs, n_frames, {}};
    for_each_signal(frames, n_frames, n_pixels, keys, has_keys, maps, [&](u32 frame, float signal) {
        counter.count(frame, signal, own_start <= pixel && pixel < own_stop);
        const u32 bits = signal != signal ? MINUS_ZERO : signal == 0 ? 0 : __float_as_uint(signal);
        if (pixel < n_pixels) planes[frame * n_pixels + pixel] = bits;
    });
}

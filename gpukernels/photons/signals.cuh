// One pixel's signals, frame after frame. `SignalMaps` in signals.py describes the maps.
#include "../device/collectives.cuh"
#include "../histogram/samples.cuh"
#include "floats.cuh"

constexpr u32 LOADS_IN_FLIGHT = 8;
enum Sign { NEGATIVE, POSITIVE, VALID, N_SIGNS };

template <typename Real>
struct Maps {
    const Real* pedestals;
    const float* gains;
    double* totals;
    const float* gates;
    double weight, invalid;
    StageBits bits;
    u32 n_stages;
    bool has_gain;
};

// Adds each frame's signs to `signs` (frames, N_SIGNS). Lane k keeps those of every 32nd frame
// from k, so that a warp's atomics go out 32 at a time, and to different addresses.
struct SignCounter {
    u32* signs;
    u32 n_frames, kept[N_SIGNS];

    // The whole warp calls this, for each frame in turn.
    __device__ __forceinline__ void count(u32 frame, float signal, bool is_counted) {
        const u32 turn = frame % WARP_SIZE;
        const bool holds[N_SIGNS] = {signal < 0, signal > 0, signal == signal};
#pragma unroll
        for (u32 sign = 0; sign < N_SIGNS; ++sign) {
            const u32 votes = __ballot_sync(WHOLE_WARP, is_counted && holds[sign]);
            if (lane_index() == turn) kept[sign] = __popc(votes);
        }
        if ((turn < WARP_SIZE - 1 && frame < n_frames - 1) || lane_index() > turn) return;
        u32* const own = signs + u64(frame - turn + lane_index()) * N_SIGNS;
#pragma unroll
        for (u32 sign = 0; sign < N_SIGNS; ++sign)
            if (kept[sign]) atomicAdd(own + sign, kept[sign]);
    }
};

// Calls visit(frame, signal) for each frame in order, with NaN for the invalid. Stage 0's maps and
// a tracked pedestal are in registers. The other stages are rare, and read as needed.
// Threads beyond the last pixel take part too, for the warp's votes, and see only NaN.
template <typename Sample, typename Real, typename Visit>
__device__ __forceinline__ void for_each_signal(
    const Sample* __restrict__ frames, u32 n_frames, u64 n_pixels, const i32* __restrict__ keys,
    bool has_keys, const Maps<Real>& maps, Visit visit
) {
    const bool exists = global_thread_index() < n_pixels, is_tracked = exists && maps.weight != 0;
    const u64 pixel = exists ? global_thread_index() : n_pixels - 1;
    double total = is_tracked ? maps.totals[pixel] : 0;
    const float gate = is_tracked ? maps.gates[pixel] : 0;
    u64 entry = pixel;
    Real pedestal = maps.pedestals[entry];
    float gain = maps.gains[entry];
    u32 frame = 0;

    const auto convert = [&](Sample sample) {
        if (has_keys) {
            entry = u64(keys[frame]) * maps.n_stages * n_pixels + pixel;
            pedestal = maps.pedestals[entry];
            gain = maps.gains[entry];
        }
        Real value;
        if constexpr (sizeof(Sample) > 2) value = value_or_nan(sample, maps.invalid);
        else value = float(sample) == float(maps.invalid) ? not_a_number() : float(sample);
        float difference = not_a_number(), divisor = gain;
        if (const u32 offset = maps.bits.offset(sample)) {
            if (const u32 stage = maps.bits.stage(offset); stage < 3) {
                difference = float(value - Real(offset) - maps.pedestals[entry + stage * n_pixels]);
                divisor = maps.gains[entry + stage * n_pixels];
            }
        } else if (is_tracked) {
            const double mean = __dmul_rn(total, maps.weight);  // never fused
            if (fabsf(significant(float(value) - float(mean))) < gate) total += value - mean;
            difference = float(value - Real(mean));
        } else {
            difference = float(value - pedestal);
        }
        float signal = significant(difference);
        if (maps.has_gain) {
            signal /= divisor;
            if (fabsf(signal) < NEGLIGIBLE) signal *= 0.0f;  // which keeps its sign
        }
        visit(frame++, exists ? signal : not_a_number());
    };
    for_each_sample_rolled<LOADS_IN_FLIGHT>(frames + pixel, n_pixels, 0, 1, n_frames, convert);
    if (is_tracked) maps.totals[pixel] = total;
}

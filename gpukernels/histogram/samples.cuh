// Reading one pixel's samples from frames (n_frames, n_pixels).
#include "../device/types.cuh"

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

template <typename Sample>
constexpr bool IS_FLOAT = Sample(0.5) != Sample(0);
template <typename Sample>
constexpr Sample LARGEST = Sample(~u64(0) >> (64 - 8 * sizeof(Sample) + (Sample(-1) < Sample(0))));

// The integer that `invalid`, which is not NaN, stands for. The largest of 64 bits is no double.
template <typename Sample>
__device__ __forceinline__ Sample as_sample(double invalid) {
    return invalid >= double(LARGEST<Sample>) ? LARGEST<Sample> : Sample(invalid);
}

template <typename Sample>
__device__ __forceinline__ double value_or_nan(Sample sample, double invalid) {
    const double value = widen(sample);
    if constexpr (sizeof(Sample) == 8 && !IS_FLOAT<Sample>) {
        if (value == invalid && sample == as_sample<Sample>(invalid)) return not_a_number();
        // Rounding down keeps the sample on its own side of every edge.
        const bool is_above = value >= double(LARGEST<Sample>) || Sample(value) > sample;
        return is_above ? nextafter(value, -0x1p64) : value;
    } else {
        return value == invalid ? not_a_number() : value;
    }
}

// `StageBits` in stages.py. Only 16-bit samples have any, and without them `adc_range` is 0.
struct StageBits {
    u32 adc_range, top_code;

    // The sample's code times `adc_range`, which is a power of two.
    template <typename Sample>
    __device__ __forceinline__ u32 offset(Sample sample) const {
        if constexpr (sizeof(Sample) == 2) return u16(sample) & (0u - adc_range);
        else return 0;
    }

    // 3 for an invalid code.
    __device__ __forceinline__ u32 stage(u32 offset) const {
        if (offset <= adc_range) return offset != 0;
        return offset >= top_code * adc_range && offset <= 3 * adc_range ? 2 : 3;
    }
};

// Calls visit(sample) for frames first, first + step, ... of one pixel, in that order. A thread
// issues IN_FLIGHT loads before it uses the first, to hide memory latency.
template <u32 IN_FLIGHT, typename Sample, typename Visit>
__device__ __forceinline__ void for_each_sample(
    const Sample* __restrict__ pixel, u64 n_pixels, u32 first, u32 step, u32 n_frames, Visit visit
) {
    const u64 stride = step * n_pixels;
    u64 offset = first * n_pixels;
    u32 frame = first;
    if constexpr (IN_FLIGHT > 1) {
#pragma unroll 1
        for (; frame + (IN_FLIGHT - 1) * step < n_frames; frame += IN_FLIGHT * step) {
            Sample samples[IN_FLIGHT];
#pragma unroll
            for (u32 k = 0; k < IN_FLIGHT; ++k, offset += stride) samples[k] = pixel[offset];
#pragma unroll
            for (u32 k = 0; k < IN_FLIGHT; ++k) visit(samples[k]);
        }
    }
#pragma unroll 1
    for (; frame < n_frames; frame += step, offset += stride) visit(pixel[offset]);
}

// The same for a long `visit`, of which there is then one copy. The loaded samples queue up in
// registers, and moving them costs little beside the visit.
template <u32 IN_FLIGHT, typename Sample, typename Visit>
__device__ __forceinline__ void for_each_sample_rolled(
    const Sample* __restrict__ pixel, u64 n_pixels, u32 first, u32 step, u32 n_frames, Visit visit
) {
    const u64 stride = step * n_pixels;
    u64 offset = first * n_pixels;
#pragma unroll 1
    for (u32 frame = first; frame < n_frames;) {
        Sample queue[IN_FLIGHT];
#pragma unroll
        for (u32 k = 0; k < IN_FLIGHT; ++k, offset += stride)
            queue[k] = frame + k * step < n_frames ? pixel[offset] : Sample(0);
        const u32 stop = min(n_frames, frame + IN_FLIGHT * step);
#pragma unroll 1
        for (; frame < stop; frame += step) {
            visit(queue[0]);
#pragma unroll
            for (u32 k = 1; k < IN_FLIGHT; ++k) queue[k - 1] = queue[k];
        }
    }
}

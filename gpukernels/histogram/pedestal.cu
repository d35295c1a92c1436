// Sums over dark frames. dark_sums.py describes digits, terms and levels.
//
//   frames  (n_frames, n_pixels), of which every `step`-th is taken
//   terms   (STAGES, terms, n_pixels)
//   levels  (n_pixels)
//
// Floors for uint16 samples and uint32 counts, reasoned and not measured:
//   sum_darks: 2 B and two integer sums per sample. Limit: memory bandwidth; coalesced. Host waits:
//       one per call for pinned frames.
#include "samples.cuh"

constexpr u32 LOADS_IN_FLIGHT = 8;
constexpr i32 DIGIT_BITS = 16;
constexpr i32 BASE = 1 << DIGIT_BITS;

template <typename Sample>
constexpr i32 N_DIGITS = (sizeof(Sample) + 1) / 2 + IS_FLOAT<Sample>;

// The term for the product of digits i <= j.
template <i32 DIGITS>
__device__ __forceinline__ i32 pair_term(i32 i, i32 j) {
    return 1 + DIGITS + j * (j + 1) / 2 + i;
}

// Makes room in one pixel's terms for samples up to `largest`, and returns its level.
template <i32 DIGITS>
__device__ __forceinline__ i32 raise_level(i64* terms, u64 n_pixels, i32 level, double largest) {
    static_assert(DIGIT_BITS == 1 << 4, "the shift is a division that rounds down");
    const i32 steps = largest == 0 ? 0 : (ilogb(largest) >> 4) - level;
    if (steps <= 0) return level;
#pragma unroll 1
    for (i32 j = DIGITS - 1; j >= 0; --j) {
        terms[(1 + j) * n_pixels] = j >= steps ? terms[(1 + j - steps) * n_pixels] : 0;
#pragma unroll 1
        for (i32 i = 0; i <= j; ++i) {
            terms[pair_term<DIGITS>(i, j) * n_pixels] =
                i >= steps ? terms[pair_term<DIGITS>(i - steps, j - steps) * n_pixels] : 0;
        }
    }
    return level + steps;
}

// One thread per pixel, looping over frames with its sums in registers: reads coalesce, and
// integer samples need no floating point.
template <typename Sample, u32 STAGES>
__global__ void __launch_bounds__(128, 4) sum_darks(
    const Sample* __restrict__ frames, u32 n_frames, u32 step, u64 n_pixels, double invalid,
    u32 adc_range, u32 top_code, i64* __restrict__ terms, i32* __restrict__ levels
) {
    constexpr i32 DIGITS = N_DIGITS<Sample>;
    constexpr i32 TERMS = 1 + DIGITS + DIGITS * (DIGITS + 1) / 2;
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Sample* const samples = frames + pixel;
    i64 sums[STAGES][TERMS] = {};

    const auto add = [&](u32 stage, bool is_valid, const i32(&digits)[DIGITS]) {
        if (!is_valid) return;
        ++sums[stage][0];
#pragma unroll
        for (i32 j = 0; j < DIGITS; ++j) {
            sums[stage][1 + j] += digits[j];
#pragma unroll
            for (i32 i = 0; i <= j; ++i)
                sums[stage][pair_term<DIGITS>(i, j)] += i64(digits[i]) * digits[j];
        }
    };
    const auto each_sample = [&](auto visit) {
        if constexpr (DIGITS > 2)
            for_each_sample_rolled<LOADS_IN_FLIGHT>(samples, n_pixels, 0, step, n_frames, visit);
        else
            for_each_sample<LOADS_IN_FLIGHT>(samples, n_pixels, 0, step, n_frames, visit);
    };

    if constexpr (IS_FLOAT<Sample>) {
        double largest = 0;
        each_sample([&](Sample sample) {
            const double value = value_or_nan(sample, invalid);
            if (is_finite(value)) largest = fmax(largest, fabs(value));
        });
        const i32 level = raise_level<DIGITS>(terms + pixel, n_pixels, levels[pixel], largest);
        levels[pixel] = level;
        const double scale = ldexp(1.0, -DIGIT_BITS * level);
        each_sample([&](Sample sample) {
            const double value = value_or_nan(sample, invalid);
            double rest = is_finite(value) ? value * scale : 0.0;
            i32 digits[DIGITS];
#pragma unroll
            for (i32 j = 0; j < DIGITS; ++j) {
                digits[j] = i32(rest);
                rest = (rest - digits[j]) * BASE;
            }
            add(0, is_finite(value), digits);
        });
    } else {
        const bool has_invalid = invalid == invalid;
        const Sample invalid_sample = as_sample<Sample>(has_invalid ? invalid : 0.0);
        each_sample([&](Sample sample) {
            const bool is_valid = !has_invalid || sample != invalid_sample;
            if constexpr (STAGES > 1) {
                const StageBits bits{adc_range, top_code};
                const u32 offset = bits.offset(sample), found = bits.stage(offset);
#pragma unroll
                for (u32 stage = 0; stage < STAGES; ++stage)
                    add(stage, is_valid && found == stage, {i32(sample - offset)});
            } else if constexpr (DIGITS == 1) {
                // Given stage bits, a single stage is stage 0.
                const bool is_first = !StageBits{adc_range, top_code}.offset(sample);
                add(0, is_valid && is_first, {i32(sample)});
            } else if constexpr (DIGITS == 2) {
                add(0, is_valid, {i32(sample / BASE), i32(sample % BASE)});
            } else {
                const auto digit = [&](i32 place) { return i32(u16(sample >> DIGIT_BITS * place)); };
                add(0, is_valid, {i32(sample >> DIGIT_BITS * 3), digit(2), digit(1), digit(0)});
            }
        });
    }

#pragma unroll
    for (u32 stage = 0; stage < STAGES; ++stage) {
        if (!sums[stage][0]) continue;
#pragma unroll
        for (i32 term = 0; term < TERMS; ++term)
            terms[(stage * TERMS + term) * n_pixels + pixel] += sums[stage][term];
    }
}

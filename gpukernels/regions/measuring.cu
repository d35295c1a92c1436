// Choosing, comparing and summing the pixels of many frames, whose rows are simply stacked.
// numba_kernels/measuring.py gives the same bits, so this is compiled with --fmad=false.
//
//   bytes      (n_rows, cols, channels) samples of `kind` and `size`
//   links      (n_rows, cols / 32 + 1, 4)   see tables.py
//   sums       (n_slots, 5)   x, y, and the intensity in three parts, each 2^31 of the next
//   exponents  (n_slots)      the largest among a region's floats, biased as a double stores it
//
// Floats are scaled so that the largest of their region just fits the first part. All sums are
// then of integers, and the order of the atomics changes nothing.
//
// Floors, reasoned and not measured:
//   select_pixels, link_pixels: the samples in, and 1 B or 0.5 B out. Limit: memory bandwidth, or
//       float64; L1 loads.
//   find_exponents, sum_pixels, finish_regions: the samples and a 4 B label, twice; up to 5 atomics
//       per region and stretch; 76 B per region. Limit: memory bandwidth, and atomics on large
//       regions.
#include "labelling.cuh"

constexpr u32 BOOLEAN = 0, SIGNED = 2, REAL = 3;
constexpr u32 SUM_X = 0, SUM_Y = 1, HIGH = 2, MIDDLE = 3, LOW = 4, N_SUMS = 5;
constexpr u32 LIMB = 31;
constexpr i64 LIMB_MASK = (1ll << LIMB) - 1;
constexpr double LIMB_SIZE = 0x1p31;
constexpr i32 BIAS = 1023, LEAST_EXPONENT = LIMB - 1, INFINITE = 2047;
constexpr i32 EXPONENT_OF_INTEGERS = BIAS + 3 * LIMB - 1;
constexpr i64 INFINITY_BITS = i64(INFINITE) << 52, NAN_BITS = INFINITY_BITS | 1ll << 51;

// A narrow float as a double, by its bits: a conversion would flush float32 denormals.
template <u32 WIDTH, u32 FRACTION>
__device__ __forceinline__ double widened(u64 bits) {
    constexpr u64 SIGN = 1ull << (WIDTH - 1);
    constexpr i32 TOP = (1 << (WIDTH - 1 - FRACTION)) - 1;
    const u64 moved = (bits & SIGN) << (64 - WIDTH) | (bits & ~SIGN) << (52 - FRACTION);
    if ((bits >> FRACTION & TOP) == TOP) return __longlong_as_double(moved | INFINITY_BITS);
    return __longlong_as_double(moved) * __longlong_as_double(i64(2 * BIAS - TOP / 2) << 52);
}

// The type is an argument and not a template's: all threads branch alike, and one build serves
// twelve types with any channels.
struct Image {
    const u8* bytes;
    u32 kind, size, channels;
    double white;

    __device__ __forceinline__ bool is_real() const { return kind == REAL || channels > 1; }

    // A sample's bits, which are equal for equal values.
    __device__ __forceinline__ u64 key(u64 sample) const {
        const u64 bits = size == 1   ? __ldg(bytes + sample)
                         : size == 2 ? __ldg(reinterpret_cast<const u16*>(bytes) + sample)
                         : size == 4 ? __ldg(reinterpret_cast<const u32*>(bytes) + sample)
                                     : __ldg(reinterpret_cast<const u64*>(bytes) + sample);
        if (kind == BOOLEAN) return bits != 0;
        return kind == REAL && bits == 1ull << (8 * size - 1) ? 0 : bits;
    }

    // In two's complement.
    __device__ __forceinline__ u64 integer(u64 key) const {
        const u32 spare = 64 - 8 * size;
        return kind == SIGNED ? u64(i64(key << spare) >> spare) : key;
    }

    __device__ __forceinline__ double real(u64 key) const {
        if (kind != REAL) return kind == SIGNED ? double(i64(integer(key))) : double(key);
        if (size == 8) return __longlong_as_double(key);
        return size == 4 ? widened<32, 23>(key) : widened<16, 10>(key);
    }

    __device__ __forceinline__ double brightness(u64 pixel) const {
        const u32 colours = channels > 2 ? 3 : 1;
        double grey = 0;
        for (u32 channel = 0; channel < channels; ++channel) {
            const double value = real(key(pixel * channels + channel));
            if (channel == colours) return white + (grey - white) * (value / white);
            grey = channel ? grey + value : value;
            if (channel == 2) grey /= 3;
        }
        return grey;
    }
};

// One thread per four pixels, which it stores as one word. A pixel is taken if lying from `low` to
// `high` equals `inside`; those are the bits of integers or of doubles, as the pixels count.
__global__ void __launch_bounds__(256) select_pixels(
    const u8* __restrict__ bytes, u32 kind, u32 size, u32 channels, double white, u64 n_pixels,
    u64 low, u64 high, bool inside, bool marked, u64 invalid, u32* __restrict__ mask
) {
    const Image image{bytes, kind, size, channels, white};
    const u64 first = 4 * global_thread_index();
    if (first >= n_pixels) return;
    u32 taken = 0;
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
        const u64 pixel = min(first + k, n_pixels - 1);
        bool is_lost = false, is_within;
        if (image.is_real()) {
            const double value = image.brightness(pixel);
            is_lost = value != value;
            is_within = __longlong_as_double(low) <= value && value <= __longlong_as_double(high);
        } else {
            is_within = image.integer(image.key(pixel)) - low <= high - low;
        }
        for (u32 channel = 0; marked && channel < channels; ++channel)
            is_lost |= image.key(pixel * channels + channel) == invalid;
        taken |= u32(is_within == inside && !is_lost) << 8 * k;
    }
    mask[first / 4] = taken;
}

// One warp per word, one lane per pixel. A lane compares the square of four pixels that ends at
// its own; the three others come from the cache. Links that leave the frame get any value.
__global__ void __launch_bounds__(256) link_pixels(
    const u8* __restrict__ bytes, u32 kind, u32 size, u32 channels, double white, u32 n_rows,
    u32 cols, u32* __restrict__ links
) {
    const Image image{bytes, kind, size, channels, white};
    const u32 n_words = cols / 32 + 1;
    if (global_thread_index() / WARP_SIZE >= u64(n_rows) * n_words) return;
    const u32 word = u32(global_thread_index() / WARP_SIZE), row = word / n_words;
    const u32 x = min(word % n_words * 32 + lane_index(), cols - 1);
    const u64 here = u64(row) * cols + x, above = row ? here - cols : here;
    const u64 square[4] = {here, here - (x > 0), above, above - (x > 0)};
    u32 clear = 0;
    bool left = true, up = true, falling = true, rising = true;
    // Alpha comes first, since it hides the colour of a clear pixel.
    for (u32 channel = channels; channel--;) {
        u64 keys[4];
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            keys[k] = clear >> k & 1 ? 0 : image.key(square[k] * channels + channel);
            if (channels % 2 == 0 && channel == channels - 1 && !keys[k]) clear |= 1u << k;
        }
        left &= keys[0] == keys[1];
        up &= keys[0] == keys[2];
        falling &= keys[0] == keys[3];
        rising &= keys[1] == keys[2];
    }
    uint4 found;
    found.x = __ballot_sync(WHOLE_WARP, left);
    found.y = __ballot_sync(WHOLE_WARP, up);
    found.z = __ballot_sync(WHOLE_WARP, falling);
    found.w = __ballot_sync(WHOLE_WARP, rising);
    if (lane_index() == 0) reinterpret_cast<uint4*>(links)[word] = found;
}

__device__ __forceinline__ i32 exponent_of(double value) {
    union { double real; i64 bits; } number{value};
    return i32(number.bits >> 52) & INFINITE;
}

// One warp per row. A lane remembers what its last region has reached, and looks before it writes,
// so a large region costs few atomics.
__global__ void __launch_bounds__(256) find_exponents(
    const u8* __restrict__ bytes, u32 kind, u32 size, u32 channels, double white,
    const u32* __restrict__ first_root, u32 n_rows, u32 rows_per_frame, u32 cols,
    const i32* __restrict__ labels, i32* exponents
) {
    const Image image{bytes, kind, size, channels, white};
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    exponents += first_slot(first_root, u32(row) / rows_per_frame, rows_per_frame);
    const volatile i32* const current = exponents;
    i32 held = 0, reached = 0;
    for (u32 x = lane_index(); x < cols; x += WARP_SIZE) {
        const i32 label = labels[row * cols + x];
        if (!label) continue;
        const i32 exponent = exponent_of(image.brightness(row * cols + x));
        if (label == held && exponent <= reached) continue;
        held = label;
        reached = current[label];
        if (exponent > reached) atomicMax(exponents + label, reached = exponent);
    }
}

// The power of two that brings numbers of this exponent to just under 2^31.
__device__ __forceinline__ double scale_for(i32 exponent) {
    return __longlong_as_double(i64(2 * BIAS + i32(LIMB) - 1 - max(exponent, LEAST_EXPONENT)) << 52);
}

// One warp per row, one lane per pixel. Lanes sum in registers until one meets another region;
// those with the same label then combine, so a region costs one set of atomics for each stretch.
// A region with an infinity counts those of each sign instead, in its first two parts.
__global__ void __launch_bounds__(256) sum_pixels(
    const u8* __restrict__ bytes, u32 kind, u32 size, u32 channels, double white,
    const u32* __restrict__ first_root, u32 n_rows, u32 rows_per_frame, u32 cols,
    const i32* __restrict__ labels, const i32* __restrict__ exponents, i64* sums
) {
    const Image image{bytes, kind, size, channels, white};
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    const u64 slots = first_slot(first_root, u32(row) / rows_per_frame, rows_per_frame);
    const u32 y = u32(row) % rows_per_frame;
    i64 own[N_SUMS] = {};
    i32 held = 0;
    for (u32 first = 0;; first += WARP_SIZE) {
        const u32 x = first + lane_index();
        const i32 label = x < cols ? labels[row * cols + x] : 0;
        if (__any_sync(WHOLE_WARP, held && (first >= cols || (label && label != held)))) {
            const Peers peers(held);
            peers.sum(own);
#pragma unroll
            for (u32 k = 0; k < N_SUMS; ++k) {
                u64* const total = reinterpret_cast<u64*>(sums) + N_SUMS * (slots + held) + k;
                if (peers.rank == 0 && own[k]) atomicAdd(total, u64(own[k]));
                own[k] = 0;
            }
            held = 0;
        }
        if (first >= cols) break;
        if (!label) continue;
        held = label;
        own[SUM_X] += x;
        own[SUM_Y] += y;
        if (!image.is_real()) {
            const u64 value = image.integer(image.key(row * cols + x));
            own[HIGH] += kind == SIGNED ? i64(value) >> 2 * LIMB : i64(value >> 2 * LIMB);
            own[MIDDLE] += i64(value >> LIMB) & LIMB_MASK;
            own[LOW] += i64(value) & LIMB_MASK;
            continue;
        }
        const double value = image.brightness(row * cols + x);
        const i32 exponent = exponents[slots + label];
        if (exponent == INFINITE) {
            own[HIGH] += !is_finite(value) && value > 0;
            own[MIDDLE] += !is_finite(value) && value < 0;
            continue;
        }
        double rest = value * scale_for(exponent);
#pragma unroll
        for (u32 part = HIGH; part <= LOW; ++part) {
            const i32 whole = i32(rest);
            own[part] += whole;
            rest = (rest - whole) * LIMB_SIZE;
        }
    }
}

// One thread per slot: turns its sums into floats. Those of label 0 are zero.
__global__ void __launch_bounds__(256) finish_regions(
    const i64* __restrict__ areas, const i32* __restrict__ exponents, const i64* __restrict__ sums,
    u64 n_slots, bool is_real, double* __restrict__ centroids, double* __restrict__ intensities
) {
    const u64 slot = global_thread_index();
    if (slot >= n_slots) return;
    const i64* const own = sums + N_SUMS * slot;
    const double area = double(max(areas[slot], 1ll));
    centroids[2 * slot] = double(own[SUM_X]) / area;
    centroids[2 * slot + 1] = double(own[SUM_Y]) / area;
    const i32 exponent = is_real ? exponents[slot] : EXPONENT_OF_INTEGERS;
    if (exponent == INFINITE) {
        const double infinite = __longlong_as_double(INFINITY_BITS);
        intensities[slot] = !own[MIDDLE] ? infinite
                            : own[HIGH]  ? __longlong_as_double(NAN_BITS)
                                         : -infinite;
        return;
    }
    const i64 middle = own[MIDDLE] + (own[LOW] >> LIMB), high = own[HIGH] + (middle >> LIMB);
    const double upper = double(high) * LIMB_SIZE + double(middle & LIMB_MASK);
    const double total = upper * LIMB_SIZE + double(own[LOW] & LIMB_MASK);
    intensities[slot] = total / (LIMB_SIZE * LIMB_SIZE) / scale_for(exponent);
}

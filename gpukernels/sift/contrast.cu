// Frames of any dtype become grey levels from 0 to 255, as in contrast.py.
//
// The two percentiles are found exactly by radix selection: pixels get integer keys in the order of
// their values, and each pass settles one more byte of the wanted key. The bright end uses inverted
// keys, so that both ends look for a low rank.
//
// Floors, reasoned and not measured:
//   count_digits, choose_digits (once per byte of the dtype; not for uint8 or a given range): the
//       frame, read once for each end; about 25 operations a pixel. Limit: latency of scalar loads
//       from L2; runs of equal digits spare the shared atomics.
//   stretch: the pixel in, 4 B out (16 B doubled). Limit: memory bandwidth; coalesced, with 8-byte
//       stores when doubling.
#include "samples.cuh"
#include "scale_space.cuh"
#include "../device/collectives.cuh"

constexpr u32 DIGITS = 256, PIXELS_PER_OUTLIER = 1000;

// One for each end of each frame, cleared before the first pass.
struct Search {
    u64 prefix, rank, inverted_lowest;
    u64 counts[DIGITS];
};

struct Keys {
    u32 kind, n_bytes;

    __device__ u64 all_ones() const { return ~0ull >> (64 - 8 * n_bytes); }
    __device__ u64 sign() const { return 1ull << (8 * n_bytes - 1); }
    __device__ bool is_integer() const { return n_bytes < 8 && kind < F16; }
    __device__ i64 bias() const { return kind % 2 ? i64(sign()) : 0; }

    __device__ u64 of(double value, bool inverted) const {
        u64 key;
        if (is_integer()) {
            key = u64(i64(value) + bias());
        } else {
            const u64 bits = n_bytes == 8 ? bit_cast<u64>(value) : __float_as_uint(float(value));
            key = bits ^ (bits & sign() ? all_ones() : sign());
        }
        return inverted ? key ^ all_ones() : key;
    }

    __device__ double value(u64 key, bool inverted) const {
        if (inverted) key ^= all_ones();
        if (is_integer()) return double(i64(key) - bias());
        const u64 bits = key ^ (key & sign() ? sign() : all_ones());
        return n_bytes == 8 ? bit_cast<double>(bits) : __uint_as_float(u32(bits));
    }
};

// Blocks stride over the pixels of one frame for one end (grid y), and count the next byte of the
// keys that still match. Neighbours mostly share it, so a thread counts runs before it adds them.
__global__ void __launch_bounds__(256, 4) count_digits(
    const u8* __restrict__ frames, u32 kind, u32 channels, u64 n_pixels, u32 key_bytes, u32 pass,
    u64* __restrict__ searches
) {
    __shared__ u32 counts[DIGITS];
    Search& search = reinterpret_cast<Search*>(searches)[2 * blockIdx.z + blockIdx.y];
    for (u32 digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) counts[digit] = 0;
    __syncthreads();

    const Keys keys{kind, key_bytes};
    const u64 prefix = search.prefix;
    u64 lowest = ~0ull;
    u32 run_digit = 0, run = 0;
    for (u64 pixel = global_thread_index(); pixel < n_pixels;
         pixel += u64(gridDim.x) * blockDim.x) {
        const double value = read_grey(frames, kind, channels, blockIdx.z * n_pixels + pixel);
        if (!is_finite(value)) continue;
        const u64 key = keys.of(value, blockIdx.y), leading = key >> 8 * (key_bytes - 1 - pass);
        lowest = min(lowest, key);
        if (leading / DIGITS != prefix) continue;
        if (leading % DIGITS != run_digit) {
            if (run) atomicAdd(counts + run_digit, run);
            run_digit = u32(leading % DIGITS), run = 0;
        }
        ++run;
    }
    if (run) atomicAdd(counts + run_digit, run);
    if (pass == 0) {
        const u64 inverted = warp_max(~lowest);
        if (lane_index() == 0) atomicMax(&search.inverted_lowest, inverted);
    }
    __syncthreads();
    for (u32 digit = threadIdx.x; digit < DIGITS; digit += blockDim.x)
        if (counts[digit]) atomicAdd(search.counts + digit, u64(counts[digit]));
}

// One warp per frame finds the digit that holds the wanted rank, eight digits to a lane. After the
// last pass it writes the frame's range as (low, gain).
__global__ void __launch_bounds__(32, 1) choose_digits(
    u32 kind, u32 key_bytes, u32 pass, u64* __restrict__ searches, double* __restrict__ ranges
) {
    constexpr u32 PER_LANE = DIGITS / WARP_SIZE;
    Search* const ends = reinterpret_cast<Search*>(searches) + 2 * blockIdx.z;
    for (Search* search = ends; search < ends + 2; ++search) {
        u64 counts[PER_LANE], own = 0, rank = search->rank;
#pragma unroll
        for (u32 k = 0; k < PER_LANE; ++k) {
            own += counts[k] = search->counts[threadIdx.x * PER_LANE + k];
            search->counts[threadIdx.x * PER_LANE + k] = 0;
        }
        // In two parts, since a frame may have more pixels than 32 bits count.
        u64 below =
            (u64(warp_running_sum(u32(own >> 16))) << 16) + warp_running_sum(u16(own)) - own;
        if (pass == 0) rank = (warp_sum(own) + PIXELS_PER_OUTLIER - 2) / PIXELS_PER_OUTLIER;
        __syncwarp();
#pragma unroll
        for (u32 k = 0; k < PER_LANE; below += counts[k++]) {
            if (below <= rank && rank < below + counts[k]) {
                search->prefix = search->prefix * DIGITS + threadIdx.x * PER_LANE + k;
                search->rank = rank - below;
            }
        }
    }
    __syncwarp();
    if (threadIdx.x || pass + 1 < key_bytes) return;
    const Keys keys{kind, key_bytes};
    double low = keys.value(ends[0].prefix, false), high = keys.value(ends[1].prefix, true);
    if (!(low < high)) {
        low = keys.value(~ends[0].inverted_lowest, false);
        high = keys.value(~ends[1].inverted_lowest, true);
    }
    ranges[2 * blockIdx.z] = low < high ? low : 0;
    ranges[2 * blockIdx.z + 1] = low < high ? 255 / (high - low) : 0;
}

struct Picture {
    const u8* frames;
    u32 kind, channels;
    i32 height, width;
    double low, gain;

    // NaN for a pixel that is not finite.
    __device__ float raw_level(i32 y, i32 x) const {
        const double value =
            read_grey(frames, kind, channels, (u64(blockIdx.z) * height + y) * width + x);
        return is_finite(value) ? fminf(fmaxf(float((value - low) * gain), 0), 255)
                                : not_a_number();
    }

    __device__ float level(i32 y, i32 x) const {
        const float own = raw_level(y, x);
        if (own == own) return own;
        float total = 0, count = 0;
#pragma unroll 1
        for (i32 k = 0; k < 9; ++k) {
            const i32 row = y + k / 3 - 1, column = x + k % 3 - 1;
            if (row < 0 || row >= height || column < 0 || column >= width) continue;
            const float neighbour = raw_level(row, column);
            if (neighbour == neighbour) total += neighbour, ++count;
        }
        return count ? total / count : 127.5f;
    }
};

// One thread per input pixel writes it, or with `upsample` its 2 x 2 pixels, to the last level of
// the first octave, which is free until the end.
__global__ void __launch_bounds__(256, 4) stretch(
    const u8* __restrict__ frames, u32 kind, u32 channels, i32 height, i32 width,
    const double* __restrict__ ranges, bool upsample, float* __restrict__ pyramids,
    u64 pyramid_size, const i64* __restrict__ octaves
) {
    const i32 across = (width + blockDim.x - 1) / blockDim.x;
    const i32 y = blockIdx.x / across, x = blockIdx.x % across * blockDim.x + threadIdx.x;
    if (x >= width) return;
    const Picture picture{
        frames, kind, channels, height, width, ranges[2 * blockIdx.z], ranges[2 * blockIdx.z + 1]
    };
    const Octave octave(octaves, 0);
    float* const pyramid = pyramids + blockIdx.z * pyramid_size;
    const float here = picture.level(y, x);
    if (!upsample) {
        pyramid[octave.cell(LEVELS - 1, y, x)] = here;
        return;
    }
    const i32 right = min(x + 1, width - 1), below = min(y + 1, height - 1);
    const float beside = picture.level(y, right), down = 0.5f * (here + picture.level(below, x));
    const float down_beside = 0.5f * (beside + picture.level(below, right));
    float* const target = pyramid + octave.cell(LEVELS - 1, 2 * y, 2 * x);
    *reinterpret_cast<float2*>(target) = make_float2(here, 0.5f * (here + beside));
    *reinterpret_cast<float2*>(target + octave.pitch) =
        make_float2(down, 0.5f * (down + down_beside));
}

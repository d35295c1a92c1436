// Orientations and descriptors of the sorted extrema, as in numba_kernels/features.py.
//
// One warp per extremum sweeps its window and adds to a histogram in shared memory. The sums are in
// fixed point, so the order of the atomics changes nothing. Neighbouring lanes mostly want the same
// bin, so each bin has several copies.
//
// Floors, reasoned and not measured:
//   number_keypoints (with place_buckets, sort_extrema): 64 KB a frame, and about 80 B an extremum.
//       Limit: launch latency.
//   orient: about 550 samples an extremum, each 16 B from cache, 35 operations and a shared atomic.
//       Limit: arithmetic and L1 latency.
//   describe: about 1,250 samples a keypoint, each 16 B from cache, 70 operations and 8 shared
//       atomics; 148 B out. Limit: shared atomics, spread over 4 copies of each bin. Host waits:
//       one per batch for the counts, and one more to copy keypoints to the host. A single 1080p
//       frame takes 23 launches (27 for uint16), so Python's launch time may exceed the GPU's.
#include "scale_space.cuh"
#include "../device/collectives.cuh"

constexpr i32 BINS = 36, MAX_ANGLES = BINS / 2, COPIES = 4, MAX_WARPS = 4;
constexpr u32 KEYPOINT_WORDS = 37;
constexpr float TURN = 6.28318530718f, LOG2_E = 1.44269504f;
// Gradients stay under 160 and the weights in one bin add up to less than 260, so sums fit 32 bits.
constexpr float FIXED_ONE = 65536;

// atan2 in turns, from 0 to 1, to within 2e-6.
__device__ __forceinline__ float turns_of(float y, float x) {
    const float t = fminf(fabsf(x), fabsf(y)) / (fmaxf(fabsf(x), fabsf(y)) + 1e-30f), s = t * t;
    float turns =
        t * (0.15913564f +
             s * (-0.05258564f + s * (0.02871339f + s * (-0.01359287f + s * 0.00333126f))));
    if (fabsf(y) > fabsf(x)) turns = 0.25f - turns;
    if (x < 0) turns = 0.5f - turns;
    return y < 0 ? 1 - turns : turns;
}

__device__ __forceinline__ float total_of(const uint4& copies) {
    return float(copies.x + copies.y + copies.z + copies.w);
}

__device__ __forceinline__ void add_to(uint4& copies, float amount) {
    atomicAdd(reinterpret_cast<u32*>(&copies) + threadIdx.x % COPIES, u32(__float2int_rn(amount)));
}

// The pixels within `radius` of the extremum's cell that have a gradient.
struct Window {
    const float* corner;
    i32 pitch, n_rows, n_columns;
    float dx, dy;  // from the extremum to the corner

    __device__ Window(const float* pyramid, const i64* octaves, const Extremum& point, i32 radius) {
        const Octave octave(octaves, point.octave);
        const i64 within = point.cell - octave.cell(point.level, 0, 0);
        const i32 row = i32(within / octave.pitch), column = i32(within - i64(row) * octave.pitch);
        const i32 top = max(row - radius, 1), left = max(column - radius, 1);
        corner = pyramid + octave.cell(point.level, top, left), pitch = octave.pitch;
        n_rows = min(row + radius + 1, octave.height - 1) - top;
        n_columns = min(column + radius + 1, octave.width - 1) - left;
        dx = left - point.x, dy = top - point.y;
    }

    // Calls visit(dx, dy, pixel) for this lane's share.
    template <typename Visit>
    __device__ void sweep(Visit visit) const {
        const i32 lane = lane_index(), down = i32(WARP_SIZE) / n_columns,
                  across = i32(WARP_SIZE) % n_columns;
        for (i32 row = lane / n_columns, column = lane % n_columns; row < n_rows;) {
            visit(dx + column, dy + row, corner + row * pitch + column);
            row += down, column += across;
            if (column >= n_columns) column -= n_columns, ++row;
        }
    }

    __device__ float2 gradient(const float* pixel) const {
        return make_float2(pixel[1] - pixel[-1], pixel[pitch] - pixel[-pitch]);
    }
};

// The first word of a tally counts the extrema, also those that found no room.
__device__ __forceinline__ u32
extrema_in_use(const u32* tallies, u64 tally_size, u32 capacity, u32 max_keypoints) {
    return min(min(tallies[blockIdx.z * tally_size], capacity), max_keypoints);
}

// Gives each extremum its angles: at least one.
__global__ void __launch_bounds__(MAX_WARPS * 32, 8) orient(
    const float* __restrict__ pyramids, u64 pyramid_size, const i64* __restrict__ octaves,
    const u32* __restrict__ tallies, u64 tally_size, const i64* __restrict__ sorted, u32 capacity,
    u32 max_keypoints, float* __restrict__ angles, u32* __restrict__ n_angles
) {
    __shared__ uint4 histograms[MAX_WARPS][BINS];
    __shared__ float smoothed[MAX_WARPS][BINS];
    const i32 lane = lane_index();
    uint4* const histogram = histograms[threadIdx.x / WARP_SIZE];
    float* const smooth = smoothed[threadIdx.x / WARP_SIZE];
    const u32 count = extrema_in_use(tallies, tally_size, capacity, max_keypoints);
    for (u32 index = global_thread_index() / WARP_SIZE; index < count;
         index += gridDim.x * blockDim.x / WARP_SIZE) {
        const u64 slot = u64(blockIdx.z) * capacity + index;
        const Extremum point = reinterpret_cast<const Extremum*>(sorted)[slot];
        for (i32 bin = lane; bin < BINS; bin += WARP_SIZE) histogram[bin] = make_uint4(0, 0, 0, 0);
        __syncwarp();

        const Window window(
            pyramids + blockIdx.z * pyramid_size, octaves, point, __float2int_rn(4.5f * point.sigma)
        );
        const float falloff = -0.5f * LOG2_E / (2.25f * point.sigma * point.sigma);
        window.sweep([&](float dx, float dy, const float* pixel) {
            const float2 g = window.gradient(pixel);
            const float weight = FIXED_ONE * exp2f(falloff * (dx * dx + dy * dy));
            add_to(
                histogram[u32(turns_of(g.y, g.x) * BINS + 0.5f) % BINS],
                weight * sqrtf(g.x * g.x + g.y * g.y)
            );
        });
        __syncwarp();

        float top = 0;
        for (i32 bin = lane; bin < BINS; bin += WARP_SIZE) {
            const auto raw = [&](i32 step) {
                return total_of(histogram[(bin + step + BINS) % BINS]);
            };
            smooth[bin] = 6 * raw(0) + 4 * (raw(-1) + raw(1)) + (raw(-2) + raw(2));
            top = fmaxf(top, smooth[bin]);
        }
        for (int flip = 16; flip; flip /= 2)
            top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, flip));
        __syncwarp();

        u32 n_peaks = 0;
        for (i32 bin = lane; bin < 2 * WARP_SIZE; bin += WARP_SIZE) {
            const float before = smooth[(bin + BINS - 1) % BINS], here = smooth[bin % BINS],
                        after = smooth[(bin + 1) % BINS];
            const bool is_peak = bin < BINS && here >= 0.8f * top && here > before && here >= after;
            const u32 peaks = __ballot_sync(WHOLE_WARP, is_peak);
            if (is_peak) {
                const float position =
                    bin + 0.5f * (before - after) / ((before - here) + (after - here));
                const float angle = (position < 0 ? position + BINS : position) * (TURN / BINS);
                angles[slot * MAX_ANGLES + n_peaks + __popc(peaks & ((1u << lane) - 1))] =
                    angle < TURN ? angle : 0;
            }
            n_peaks += __popc(peaks);
        }
        if (lane == 0 && n_peaks == 0) angles[slot * MAX_ANGLES] = 0;
        if (lane == 0) n_angles[slot] = max(n_peaks, 1u);
    }
}

// One block per frame numbers the keypoints. `totals` gets (extrema, keypoints) for the host.
__global__ void __launch_bounds__(1024, 1) number_keypoints(
    const u32* __restrict__ tallies, u64 tally_size, u32 capacity, u32 max_keypoints,
    const u32* __restrict__ n_angles, u32* __restrict__ first_slots, u32* __restrict__ totals
) {
    const u32 count = extrema_in_use(tallies, tally_size, capacity, max_keypoints);
    u32 total = 0;
    for (u32 start = 0; start < count; start += blockDim.x) {
        const bool exists = start + threadIdx.x < count;
        const u64 slot = u64(blockIdx.z) * capacity + start + threadIdx.x;
        u32 added;
        const u32 first = total + block_sum_before(exists ? n_angles[slot] : 0, added);
        if (exists) first_slots[slot] = first;
        total += added;
    }
    if (threadIdx.x) return;
    totals[2 * blockIdx.z] = tallies[blockIdx.z * tally_size];
    totals[2 * blockIdx.z + 1] = min(total, max_keypoints);
}

// `histogram` has 6 x 6 cells of 8 bins: a rim around the 4 x 4 saves all bounds checks.
__device__ __forceinline__ void fill_histogram(
    const float* pyramid, const i64* octaves, const Extremum& point, float angle, uint4* histogram
) {
    const float cell = 3 * point.sigma, cosine = cosf(angle), sine = sinf(angle);
    const float c = cosine / cell, s = sine / cell, turns = angle / TURN;
    const Window window(
        pyramid, octaves, point, i32(2.5f * cell * (fabsf(cosine) + fabsf(sine))) + 1
    );
    window.sweep([&](float dx, float dy, const float* pixel) {
        const float u = dx * c + dy * s, v = dy * c - dx * s, column = u + 2.5f, row = v + 2.5f;
        if (!(column > 0 && column < 5 && row > 0 && row < 5)) return;
        const float2 g = window.gradient(pixel);
        const float weight =
            FIXED_ONE * sqrtf(g.x * g.x + g.y * g.y) * exp2f(-LOG2_E / 8 * (u * u + v * v));
        const float direction = (turns - turns_of(g.y, g.x)) * 8 + 16;
        const i32 left = i32(column), top = i32(row), whole = i32(direction);
#pragma unroll
        for (i32 corner = 0; corner < 8; ++corner) {
            const i32 down = corner >> 2, right = corner >> 1 & 1, next = corner & 1;
            const auto share = [](i32 upper, float fraction) {
                return upper ? fraction : 1 - fraction;
            };
            const float amount = weight * share(down, row - top) * share(right, column - left) *
                                 share(next, direction - whole);
            add_to(histogram[((top + down) * 6 + left + right) * 8 + (whole + next) % 8], amount);
        }
    });
}

// Each lane gets four bytes of the descriptor.
__device__ __forceinline__ u32 normalised(const uint4* histogram, bool root_sift) {
    const u32 lane = lane_index();
    const uint4* const own = histogram + ((lane / 8 + 1) * 6 + lane / 2 % 4 + 1) * 8 + lane % 2 * 4;
    float values[4], squares = 0, norm = 0;
#pragma unroll
    for (i32 k = 0; k < 4; ++k) values[k] = total_of(own[k]), squares += values[k] * values[k];
    const float cap = 0.2f * sqrtf(warp_sum(squares));
#pragma unroll
    for (i32 k = 0; k < 4; ++k)
        values[k] = fminf(values[k], cap), norm += root_sift ? values[k] : values[k] * values[k];
    const float factor = 512 / sqrtf(warp_sum(norm) + 1e-30f);
    u32 word = 0;
#pragma unroll
    for (i32 k = 0; k < 4; ++k)
        word |= u32(fminf((root_sift ? sqrtf(values[k]) : values[k]) * factor + 0.5f, 255))
                << 8 * k;
    return word;
}

// Writes whole records, the frames one after the other, so that one copy fetches a batch.
__global__ void __launch_bounds__(MAX_WARPS * 32, 8) describe(
    const float* __restrict__ pyramids, u64 pyramid_size, const i64* __restrict__ octaves,
    const u32* __restrict__ tallies, u64 tally_size, const i64* __restrict__ sorted, u32 capacity,
    u32 max_keypoints, const float* __restrict__ angles, const u32* __restrict__ n_angles,
    const u32* __restrict__ first_slots, const u32* __restrict__ totals, i32 zoom, bool root_sift,
    u32* __restrict__ keypoints, u64 room
) {
    constexpr u32 CELL_BINS = 6 * 6 * 8;
    __shared__ uint4 histograms[MAX_WARPS][CELL_BINS];
    const u32 lane = lane_index();
    const u32 count = extrema_in_use(tallies, tally_size, capacity, max_keypoints);
    if (global_thread_index() / WARP_SIZE >= count) return;
    uint4* const histogram = histograms[threadIdx.x / WARP_SIZE];
    u64 earlier = 0;
    for (u32 frame = lane; frame < blockIdx.z; frame += WARP_SIZE) earlier += totals[2 * frame + 1];
    if (blockIdx.z) earlier = warp_sum(earlier);
    const u64 stop = min(earlier + totals[2 * blockIdx.z + 1], room);

    for (u32 index = global_thread_index() / WARP_SIZE; index < count;
         index += gridDim.x * blockDim.x / WARP_SIZE) {
        const u64 slot = u64(blockIdx.z) * capacity + index, first = earlier + first_slots[slot];
        const Extremum point = reinterpret_cast<const Extremum*>(sorted)[slot];
        for (u32 k = 0; k < n_angles[slot] && first + k < stop; ++k) {
            const float angle = angles[slot * MAX_ANGLES + k];
            const float spacing = float(1 << point.octave) / zoom;
            for (u32 bin = lane; bin < CELL_BINS; bin += WARP_SIZE)
                histogram[bin] = make_uint4(0, 0, 0, 0);
            __syncwarp();
            fill_histogram(pyramids + blockIdx.z * pyramid_size, octaves, point, angle, histogram);
            __syncwarp();
            u32* const record = keypoints + (first + k) * KEYPOINT_WORDS;
            record[5 + lane] = normalised(histogram, root_sift);
            if (lane == 0) {
                float* const numbers = reinterpret_cast<float*>(record);
                numbers[0] = point.x * spacing, numbers[1] = point.y * spacing;
                numbers[2] = point.sigma * spacing, numbers[3] = angle, numbers[4] = point.response;
            }
            __syncwarp();
        }
    }
}

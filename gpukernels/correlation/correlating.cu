// What goes into the FFTs of the search and of the score, and what is read from their results.
// Where a batch has one reference or one matrix for all its frames, an index is taken modulo 1.
//
// Floors for a pixel of the level at work, reasoned and not measured:
//   move_planes, pad_planes, multiply_spectra, find_peaks, choose_starts, crop_shifts, and cuFFT:
//       at 512 x 512, for a rigid fit to one reference: 8 FFTs of 192 x 192 to search, and 4 each
//       of 384, 192 and 96 squared to score. Limit: memory bandwidth, and Python's time for each
//       FFT call.
//   judge_shifts: 8 B per pixel and 12 B per shift; a radix search of a ninth of the shifts. Limit:
//       latency: a frame has one block. Host waits: one per batch, for under 200 B a frame.
#include "tiles.cuh"
#include "../sift/statistics.cuh"

constexpr double DEVIATIONS_PER_MEDIAN = 1.4826;
constexpr i32 SHIFTS_PER_SAMPLE = 3, MANY_SHIFTS = 100 * 100, FEWEST_SHIFTS = 200;
constexpr i32 RIDGE_SAMPLES = 8;
constexpr float RIDGE_SHARE = 0.8f, DIP = 0.8f;

// Whitened planes where their matrices lead, and 0 outside.
__global__ void __launch_bounds__(TILE_THREADS)
move_planes(const float* __restrict__ planes, i32 rows, i32 cols, const double* matrices,
            u32 n_matrices, i32 level, float* __restrict__ out) {
    const Tile tile = this_tile(rows, cols);
    const Mapping mapping = mapping_at(matrices + 9ull * (u32(tile.plane) % n_matrices), level);
    if (tile.x >= cols) return;
    const u64 first = tile.plane * rows * cols;
    for (i32 y = tile.y; y < min(tile.y + STRIP, rows); ++y) {
        const float value = sample<CatmullRom>(planes + first, rows, cols, mapping, tile.x, y);
        out[first + y * cols + tile.x] = is_there(value) ? value : 0;
    }
}

// Planes, or their squares, into the corners of larger ones.
__global__ void __launch_bounds__(TILE_THREADS)
pad_planes(const float* __restrict__ planes, i32 rows, i32 cols, bool squared, i32 padded_rows,
           i32 padded_cols, float* __restrict__ out) {
    const Tile tile = this_tile(rows, cols);
    if (tile.x >= cols) return;
    for (i32 y = tile.y; y < min(tile.y + STRIP, rows); ++y) {
        const float value = planes[(tile.plane * rows + y) * cols + tile.x];
        out[(tile.plane * padded_rows + y) * padded_cols + tile.x] =
            squared ? value * value : value;
    }
}

// A thread for each frequency, and a row of the grid for each frame: theirs times the conjugate of
// ours. `scale` spares the inverse FFT a pass of its own.
__global__ void multiply_spectra(const float* __restrict__ ours, u32 n_ours,
                                 const float* __restrict__ theirs, u64 size, float scale,
                                 float* __restrict__ out) {
    const u64 at = global_thread_index();
    if (at >= size) return;
    const float2 a = reinterpret_cast<const float2*>(ours)[blockIdx.y % n_ours * size + at];
    const float2 b = reinterpret_cast<const float2*>(theirs)[blockIdx.y * size + at];
    reinterpret_cast<float2*>(out)[blockIdx.y * size + at] =
        make_float2(scale * (b.x * a.x + b.y * a.y), scale * (b.y * a.x - b.x * a.y));
}

// Calls `visit(index, value)` down this thread's strip of the shifts within reach. They are laid
// out in (2 down + 1, 2 across + 1), with no shift in the middle.
template <typename Visit>
__device__ __forceinline__ void each_shift(const float* __restrict__ wrapped, i32 padded_rows,
                                           i32 padded_cols, i32 down, i32 across, Tile tile,
                                           Visit visit) {
    if (tile.x > 2 * across) return;
    const i32 col = tile.x - across + (tile.x < across ? padded_cols : 0);
    for (i32 y = tile.y; y < min(tile.y + STRIP, 2 * down + 1); ++y) {
        const i32 row = y - down + (y < down ? padded_rows : 0);
        visit(y * (2 * across + 1) + tile.x,
              wrapped[(tile.plane * padded_rows + row) * padded_cols + col]);
    }
}

// The greatest key is that of the highest positive value, and among equals of the first. A maximum
// does not depend on the order in which it is taken.
__device__ __forceinline__ u64 peak_key(float value, i32 index) {
    return value > 0 ? u64(__float_as_uint(value)) << 32 | ~u32(index) : 0;
}
__device__ __forceinline__ float height_of(u64 key) { return __uint_as_float(u32(key >> 32)); }
__device__ __forceinline__ i32 index_of(u64 key) { return ~u32(key); }

// One atomic for each warp. `peaks` starts at 0.
__global__ void __launch_bounds__(TILE_THREADS)
find_peaks(const float* __restrict__ wrapped, i32 padded_rows, i32 padded_cols, i32 down,
           i32 across, u64* peaks) {
    const Tile tile = this_tile(2 * down + 1, 2 * across + 1);
    u64 best = 0;
    each_shift(wrapped, padded_rows, padded_cols, down, across, tile,
               [&](i32 index, float value) { best = max(best, peak_key(value, index)); });
    best = warp_max(best);
    if (lane_index() == 0) atomicMax(&peaks[tile.plane], best);
}

// A thread for each frame makes the matrix of the highest of its (n_turns, n_frames) peaks.
__global__ void choose_starts(const u64* peaks, const double* turns, u32 n_turns, u32 n_frames,
                              const bool* our_blank, u32 n_ours, i32 down, i32 across, i32 level,
                              double* matrices) {
    const u64 frame = global_thread_index();
    if (frame >= n_frames) return;
    u64 best = 0;
    u32 chosen = 0;
    for (u32 turn = 0; turn < n_turns && !our_blank[frame % n_ours]; ++turn) {
        const u64 key = peaks[u64(turn) * n_frames + frame];
        if (height_of(key) > height_of(best)) best = key, chosen = turn;
    }
    double* matrix = matrices + 9 * frame;
    for (u32 k = 0; k < 9; ++k) matrix[k] = best ? turns[9 * chosen + k] : k % 4 == 0;
    if (!best) return;
    matrix[2] += (index_of(best) % (2 * across + 1) - across) * (1 << level);
    matrix[5] += (index_of(best) / (2 * across + 1) - down) * (1 << level);
}

__global__ void __launch_bounds__(TILE_THREADS)
crop_shifts(const float* __restrict__ wrapped, i32 padded_rows, i32 padded_cols, i32 down,
            i32 across, float* __restrict__ out) {
    const Tile tile = this_tile(2 * down + 1, 2 * across + 1);
    out += tile.plane * (2 * down + 1) * (2 * across + 1);
    each_shift(wrapped, padded_rows, padded_cols, down, across, tile,
               [&](i32 index, float value) { out[index] = value; });
}

__device__ __forceinline__ u64 block_max(u64 value) {
    __shared__ u64 of_warps[WARP_SIZE];
    value = warp_max(value);
    if (lane_index() == 0) of_warps[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    for (u32 warp = 0; warp < blockDim.x / WARP_SIZE; ++warp) value = max(value, of_warps[warp]);
    __syncthreads();
    return value;
}

// Along one axis, the shifts from the answer that the search might have reached, less the rim.
struct Span {
    i32 first, stop;
};

__device__ __forceinline__ Span allowed(i32 reach, double drift, double bound, i32 level) {
    if (bound < 0) return {1, 2 * reach};
    const double size = 1 << level, still = reach - drift / size;
    const double first = min(max(ceil(still - bound / size), 1.0), 2.0 * reach);
    return {i32(first), i32(min(max(floor(still + bound / size) + 1, first), 2.0 * reach))};
}

// A block for each frame gives the figures of engine.py for one level. `c` is the correlation of
// the planes and `v` that of their squares. `bound` is negative if there is none. `figures` starts
// at 0, and has `stride` numbers for each frame.
__global__ void __launch_bounds__(512, 1)
judge_shifts(const float* __restrict__ c, const float* __restrict__ v,
             const float* __restrict__ ours, u32 n_ours, const float* __restrict__ theirs, i32 rows,
             i32 cols, const double* matrices, double centre_x, double centre_y, double bound,
             i32 level, u32 stride, double* figures) {
    const u64 frame = blockIdx.x;
    const i32 down = rows / 2, across = cols / 2, height = 2 * down + 1, width = 2 * across + 1;
    const i32 n_shifts = height * width, middle = n_shifts / 2;
    c += frame * n_shifts;
    v += frame * n_shifts;
    ours += frame % n_ours * rows * cols;
    theirs += frame * rows * cols;

    float our_energy = 0, their_energy = 0, highest = 0;
#pragma unroll 4
    for (i32 at = threadIdx.x; at < rows * cols; at += blockDim.x) {
        const float a = ours[at], b = theirs[at];
        if (a != 0 && b != 0) our_energy += a * a, their_energy += b * b;
    }
    double energies[2] = {our_energy, their_energy};
    block_sums(energies, rows * cols);
    const double most = sqrt(energies[0] * energies[1]);
    if (!(most > 0) || down == 0 || across == 0) return;

#pragma unroll 4
    for (i32 at = threadIdx.x; at < n_shifts; at += blockDim.x) highest = fmaxf(highest, v[at]);
    highest = height_of(block_max(peak_key(highest, 0)));
    const auto u = [&](i32 at) { return c[at] / sqrtf(v[at] + 0.1f * highest); };
    const i32 step = n_shifts < MANY_SHIFTS ? 1 : SHIFTS_PER_SAMPLE;
    const i32 in_a_row = ceil_div(width, step), n_samples = in_a_row * ceil_div(height, step);
    const auto each_overlap = [&](auto visit) {
        for (i32 k = threadIdx.x; k < n_samples; k += blockDim.x) {
            const i32 at = (k / in_a_row * width + k % in_a_row) * step;
            if (v[at] > 1e-4f * highest) visit(fabsf(u(at)));
        }
    };
    double count[1] = {};
    each_overlap([&](double) { ++count[0]; });
    block_sums(count, n_samples);
    float answer = -infinity(), answer_u = answer;
    for (i32 k = 0; k < 9; ++k) {
        const i32 at = middle + (k / 3 - 1) * width + k % 3 - 1;
        answer = fmaxf(answer, c[at]);
        answer_u = fmaxf(answer_u, u(at));
    }
    if (count[0] < FEWEST_SHIFTS || !(answer > 0)) return;
    const double noise =
        DEVIATIONS_PER_MEDIAN * at_rank(u32(count[0]) / 2, each_overlap).value + 1e-6;

    const double* m = matrices + 9 * frame;
    const auto mapped = [&](i32 k) { return m[k] * centre_x + m[k + 1] * centre_y + m[k + 2]; };
    const Span ys = allowed(down, mapped(3) / mapped(6) - centre_y, bound, level);
    const Span xs = allowed(across, mapped(0) / mapped(6) - centre_x, bound, level);
    const float significant = SIGNIFICANT * noise;
    u64 rival = 0;
    float lopsided = 0;
    for (i32 y = ys.first + threadIdx.x / WARP_SIZE; y < ys.stop; y += blockDim.x / WARP_SIZE) {
        for (i32 x = xs.first + lane_index(); x < xs.stop; x += WARP_SIZE) {
            const i32 at = y * width + x;
            const i32 distance = max(max(y - down, down - y), max(x - across, across - x));
            const float value = c[at];
            if (distance <= 1 || !(value > 0)) continue;
            if (u(at) > significant) lopsided = fmaxf(lopsided, value - c[2 * middle - at]);
            if (value <= height_of(rival)) continue;
            const float halfway = c[(y + down) / 2 * width + (x + across) / 2];
            bool is_peak = halfway < DIP * value || DIP * value > c[middle];
#pragma unroll
            for (i32 k = 0; k < 9; ++k) is_peak &= value >= c[at + (k / 3 - 1) * width + k % 3 - 1];
            if (is_peak || distance >= RIDGE_SAMPLES)
                rival = max(rival, peak_key(is_peak ? value : RIDGE_SHARE * value, at));
        }
    }
    rival = block_max(rival);
    lopsided = height_of(block_max(peak_key(lopsided, 0)));
    if (threadIdx.x) return;
    figures += frame * stride;
    figures[FIGURE_Z] = answer_u / noise;
    figures[FIGURE_LIKENESS] = answer / most;
    figures[FIGURE_RIVAL] = height_of(rival) / answer;
    figures[FIGURE_RIVAL_Z] = rival ? u(index_of(rival)) / noise : 0;
    figures[FIGURE_LOPSIDED] = lopsided / answer;
}

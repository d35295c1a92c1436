// Find and refine the extrema of the differences of Gaussians (DoG), then sort them by strength.
//
// They are appended in whatever order the blocks run. Each also joins one of many buckets of
// similar response, so its final place is the size of the stronger buckets plus its rank in its
// own.
//
// Floors, reasoned and not measured:
//   find_extrema: 24 B and about 40 operations per pixel of every octave; no DoG is stored. Limit:
//       memory bandwidth; coalesced, with a 16% halo.
//   place_buckets, sort_extrema (with number_keypoints): 64 KB a frame, and about 80 B an extremum.
//       Limit: launch latency.
#include "samples.cuh"
#include "scale_space.cuh"
#include "../device/collectives.cuh"

constexpr i32 BORDER = 5, MAX_MOVES = 5, SCAN_HEIGHT = TILE_HEIGHT / 2;
constexpr u32 BUCKETS = 8192;
constexpr float SIGMA = 1.6f, NEARLY_SETTLED = 0.6f;

// One for each frame, cleared before the search. A bit for each cell of the pyramid follows it.
struct Tally {
    u32 n_found;
    u32 sizes[BUCKETS];  // later, where each bucket starts
    u32 heads[BUCKETS];  // 1 + the latest member; `links` leads on to the earlier ones
};

// 1024 buckets for each halving of the response.
__device__ __forceinline__ u32 bucket_of(float response) {
    return min((__float_as_uint(1.0f) - __float_as_uint(fminf(response, 1.0f))) >> 13, BUCKETS - 1);
}

// Follows a 3-D quadratic fit to its peak, and says whether that is worth keeping.
__device__ __forceinline__ bool refine(
    const float* pyramid, const Octave& octave, i32 level, i32 y, i32 x, float min_peak,
    float max_curvature, Extremum& found
) {
    const i64 pitch = octave.pitch, plane = octave.plane;
    int3 best = make_int3(x, y, level);
    float least = NEARLY_SETTLED;
#pragma unroll 1
    for (i32 moves = 0; moves <= MAX_MOVES; ++moves) {
        if (moves == MAX_MOVES) {
            if (least == NEARLY_SETTLED) break;
            x = best.x, y = best.y, level = best.z;
        }
        const i64 cell = octave.cell(level, y, x);
        const auto dog = [&](i64 step) {
            return pyramid[cell + step + plane] - pyramid[cell + step];
        };
        const float centre = dog(0);
        const auto slope = [&](i64 step) { return 0.5f * (dog(step) - dog(-step)); };
        const auto bend = [&](i64 step) { return (dog(step) - centre) + (dog(-step) - centre); };
        const auto twist = [&](i64 a, i64 b) {
            return 0.25f * ((dog(a + b) - dog(a - b)) + (dog(-a - b) - dog(b - a)));
        };
        const float gx = slope(1), gy = slope(pitch), gs = slope(plane);
        const float xx = bend(1), yy = bend(pitch), ss = bend(plane);
        const float xy = twist(1, pitch), xs = twist(1, plane), ys = twist(pitch, plane);
        // The cofactors of the symmetric Hessian.
        const float cxx = yy * ss - ys * ys, cyy = xx * ss - xs * xs, css = xx * yy - xy * xy;
        const float cxy = xs * ys - xy * ss, cxs = xy * ys - xs * yy, cys = xy * xs - xx * ys;
        const float inverse = -1 / (xx * cxx + xy * cxy + xs * cxs);
        const float dx = inverse * (cxx * gx + cxy * gy + cxs * gs);
        const float dy = inverse * (cxy * gx + cyy * gy + cys * gs);
        const float ds = inverse * (cxs * gx + cys * gy + css * gs);
        if (!(fabsf(dx) < octave.width && fabsf(dy) < octave.height && fabsf(ds) < LEVELS))
            return false;

        const float farthest = fmaxf(fmaxf(fabsf(dx), fabsf(dy)), fabsf(ds));
        if (farthest < 0.5f || moves == MAX_MOVES) {
            const float peak = fabsf(centre + 0.5f * (gx * dx + gy * dy + gs * ds));
            found = {cell,       x + dx, y + dy, SIGMA * exp2f((level + ds) / SCALES),
                     peak / 255, 0,      level};
            return peak >= min_peak && css > 0 && (xx + yy) * (xx + yy) < max_curvature * css;
        }
        if (farthest < least || (farthest == least && cell < octave.cell(best.z, best.y, best.x)))
            best = make_int3(x, y, level), least = farthest;
        x += __float2int_rn(dx), y += __float2int_rn(dy), level += __float2int_rn(ds);
        const bool inside =
            x >= BORDER && x < octave.width - BORDER && y >= BORDER && y < octave.height - BORDER;
        if (!inside || level < 1 || level > SCALES) return false;
    }
    return false;
}

// One block per half tile (grid y) of any octave. The DoG exists only in shared memory. The few
// candidates are listed there too, so that neighbouring threads refine them side by side.
__global__ void __launch_bounds__(256, 3) find_extrema(
    const float* __restrict__ pyramids, u64 pyramid_size, const i64* __restrict__ octaves,
    float min_peak, float max_curvature, const u8* __restrict__ frames, u32 kind, u32 channels,
    i32 height, i32 width, i32 zoom, const u8* __restrict__ mask, u32 mask_kind, bool has_mask,
    u32* __restrict__ tallies, u64 tally_size, i64* __restrict__ extrema, u32* __restrict__ links,
    u32 capacity
) {
    constexpr i32 ROWS = SCAN_HEIGHT + 2, COLUMNS = TILE_WIDTH + 2,
                  PIXELS = SCAN_HEIGHT * TILE_WIDTH;
    __shared__ float dog[LEVELS - 1][ROWS][COLUMNS];
    __shared__ u16 candidates[SCALES * PIXELS];
    __shared__ u32 n_candidates;
    const i32 number = octave_of_tile(octaves, blockIdx.x);
    const Octave octave(octaves, number);
    const i32 left = octave.corner(blockIdx.x).x,
              top = octave.corner(blockIdx.x).y + blockIdx.y * SCAN_HEIGHT;
    const i32 right = octave.width - BORDER, bottom = octave.height - BORDER;
    if (left >= right || top >= bottom) return;
    const float* const pyramid = pyramids + blockIdx.z * pyramid_size;

    if (threadIdx.x == 0) n_candidates = 0;
    for (i32 item = threadIdx.x; item < ROWS * COLUMNS; item += blockDim.x) {
        const i32 row = item / COLUMNS, column = item % COLUMNS, y = top + row - 1,
                  x = left + column - 1;
        if (y < BORDER - 1 || y > bottom || x < BORDER - 1 || x > right) continue;
        float values[LEVELS];
#pragma unroll
        for (i32 level = 0; level < LEVELS; ++level)
            values[level] = pyramid[octave.cell(level, y, x)];
#pragma unroll
        for (i32 level = 0; level < LEVELS - 1; ++level)
            dog[level][row][column] = values[level + 1] - values[level];
    }
    __syncthreads();

    for (i32 item = threadIdx.x; item < SCALES * PIXELS; item += blockDim.x) {
        const i32 level = item / PIXELS + 1, row = item % PIXELS / TILE_WIDTH,
                  column = item % TILE_WIDTH;
        if (top + row < BORDER || top + row >= bottom || left + column < BORDER ||
            left + column >= right)
            continue;
        const float centre = dog[level][row + 1][column + 1], sign = centre > 0 ? 1 : -1;
        const auto beats = [&](i32 other) {
            float highest = 0;
#pragma unroll
            for (i32 k = 0; k < 9; ++k)
                highest = fmaxf(highest, sign * dog[other][row + k / 3][column + k % 3]);
            return fabsf(centre) >= highest;
        };
        if (fabsf(centre) >= min_peak / 2 && beats(level) && beats(level - 1) && beats(level + 1))
            candidates[atomicAdd(&n_candidates, 1u)] = u16(item);
    }
    __syncthreads();

    Tally& tally = *reinterpret_cast<Tally*>(tallies + blockIdx.z * tally_size);
    u32* const claimed = reinterpret_cast<u32*>(&tally + 1);
    for (u32 k = threadIdx.x; k < n_candidates; k += blockDim.x) {
        const i32 item = candidates[k], y = top + item % PIXELS / TILE_WIDTH,
                  x = left + item % TILE_WIDTH;
        Extremum found;
        if (!refine(pyramid, octave, item / PIXELS + 1, y, x, min_peak, max_curvature, found))
            continue;
        found.octave = number;
        const float spacing = float(1 << number) / zoom;
        const u64 pixel =
            u64(__float2int_rn(found.y * spacing)) * width + __float2int_rn(found.x * spacing);
        if (has_mask && read_sample(mask, mask_kind, pixel) == 0) continue;
        if (kind >= F16 &&
            !is_finite(read_grey(frames, kind, channels, u64(blockIdx.z) * height * width + pixel)))
            continue;
        // All that settle on one cell are alike, so it does not matter which is first.
        const u32 bit = 1u << found.cell % 32;
        if (atomicOr(claimed + found.cell / 32, bit) & bit) continue;
        const u32 slot = atomicAdd(&tally.n_found, 1u), bucket = bucket_of(found.response);
        if (slot >= capacity) continue;
        reinterpret_cast<Extremum*>(extrema)[u64(blockIdx.z) * capacity + slot] = found;
        links[u64(blockIdx.z) * capacity + slot] = atomicExch(tally.heads + bucket, slot + 1);
        atomicAdd(tally.sizes + bucket, 1u);
    }
}

// One block per frame turns the sizes of the buckets into their starts, a run of them to a thread.
__global__ void __launch_bounds__(1024, 1) place_buckets(
    u32* __restrict__ tallies, u64 tally_size
) {
    u32* const sizes = reinterpret_cast<Tally*>(tallies + blockIdx.z * tally_size)->sizes;
    const u32 run = (BUCKETS + blockDim.x - 1) / blockDim.x;
    const u32 first = threadIdx.x * run, stop = min(first + run, BUCKETS);
    u32 own = 0, total;
    for (u32 bucket = first; bucket < stop; ++bucket) own += sizes[bucket];
    u32 start = block_sum_before(own, total);
    for (u32 bucket = first; bucket < stop; ++bucket) {
        const u32 size = sizes[bucket];
        sizes[bucket] = start;
        start += size;
    }
}

// One thread per extremum counts the members of its bucket that come before it.
__global__ void __launch_bounds__(256, 4) sort_extrema(
    const u32* __restrict__ tallies, u64 tally_size, const i64* __restrict__ extrema,
    const u32* __restrict__ links, u32 capacity, i64* __restrict__ sorted
) {
    const Tally& tally = *reinterpret_cast<const Tally*>(tallies + blockIdx.z * tally_size);
    const u64 slot = global_thread_index(), first = u64(blockIdx.z) * capacity;
    if (slot >= min(tally.n_found, capacity)) return;
    const Extremum* const all = reinterpret_cast<const Extremum*>(extrema) + first;
    const Extremum own = all[slot];
    const u32 bucket = bucket_of(own.response);
    u32 place = tally.sizes[bucket];
    for (u32 link = tally.heads[bucket]; link; link = links[first + link - 1]) {
        const Extremum& other = all[link - 1];
        place += other.response > own.response ||
                 (other.response == own.response && other.cell < own.cell);
    }
    reinterpret_cast<Extremum*>(sorted)[first + place] = own;
}

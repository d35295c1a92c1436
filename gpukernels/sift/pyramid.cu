// The Gaussian pyramid. A level is blurred from the one before in a single kernel, a tile at a
// time: down the columns from global into shared memory, then along the rows back out.
//
// A thread makes a run of outputs, so that each value it loads is used from a register many times.
// `taps` has a row for each level, from the centre outwards.
//
// Floors, reasoned and not measured:
//   blur_level (5 radii): 8 B and 22 to 54 multiply-adds per pixel and level. Limit: memory
//       bandwidth up to radius 8, then arithmetic. Coalesced loads, 16-byte stores in whole
//       sectors.
//   blur_small_octaves: as blur_level, for octaves of up to 6 tiles. Limit: latency of one block;
//       it replaces about 12 launches.
#include "scale_space.cuh"

constexpr i32 MAX_RADIUS = 13;
constexpr i32 RUN_DOWN = 16, RUN_ACROSS = 8;
// Odd, so that the lanes of the second pass, one to a row, use different banks.
constexpr i32 SHARED_PITCH = TILE_WIDTH + 2 * MAX_RADIUS + 1;

struct alignas(16) SharedTile {
    i32 row_starts[TILE_HEIGHT + 2 * MAX_RADIUS];  // mirrored once, so that edges need no branch
    float pixels[TILE_HEIGHT][SHARED_PITCH];
};

// The outer limit matters only for the unused part of a run.
__device__ __forceinline__ i32 mirrored(i32 at, i32 size) {
    return max(at < 0 ? -1 - at : min(at, 2 * size - 1 - at), 0);
}

// sums[n] = the sum over k of taps[|k|] * read(n + k), reading each place once.
template <i32 RADIUS, i32 RUN, typename Read>
__device__ __forceinline__ void convolve(
    const float (&taps)[RADIUS + 1], float (&sums)[RUN], Read read
) {
#pragma unroll
    for (i32 n = 0; n < RUN; ++n) sums[n] = 0;
#pragma unroll
    for (i32 at = -RADIUS; at < RUN + RADIUS; ++at) {
        const float value = read(at);
#pragma unroll
        for (i32 n = 0; n < RUN; ++n) {
            const i32 distance = at < n ? n - at : at - n;
            if (distance <= RADIUS) sums[n] = fmaf(taps[distance], value, sums[n]);
        }
    }
}

template <i32 RADIUS>
__device__ __forceinline__ void blur_tile(
    float* pyramid, const i64* octaves, i32 number, i32 level, i32 tile, const float* all_taps,
    SharedTile& shared
) {
    const Octave octave(octaves, number);
    const int2 corner = octave.corner(tile);
    const i32 n_rows = min(TILE_HEIGHT, octave.height - corner.y);
    const i32 runs_across =
        (min(TILE_WIDTH, octave.width - corner.x) + RUN_ACROSS - 1) / RUN_ACROSS;
    const i32 n_columns = runs_across * RUN_ACROSS + 2 * RADIUS,
              runs_down = (n_rows + RUN_DOWN - 1) / RUN_DOWN;
    float taps[RADIUS + 1];
#pragma unroll
    for (i32 k = 0; k <= RADIUS; ++k) taps[k] = __ldg(all_taps + level * (MAX_RADIUS + 1) + k);

    for (i32 row = threadIdx.x; row < TILE_HEIGHT + 2 * RADIUS; row += blockDim.x)
        shared.row_starts[row] =
            (mirrored(corner.y + row - RADIUS, octave.height) - corner.y) * octave.pitch;
    __syncthreads();

    const float* const source = pyramid + octave.cell((level + LEVELS - 1) % LEVELS, corner.y, 0);
#pragma unroll 1
    for (i32 item = threadIdx.x; item < runs_down * n_columns; item += blockDim.x) {
        const i32 column = item % n_columns, row = item / n_columns * RUN_DOWN;
        const i32 x = mirrored(corner.x + column - RADIUS, octave.width);
        float sums[RUN_DOWN];
        convolve<RADIUS>(taps, sums, [&](i32 at) {
            return source[shared.row_starts[row + RADIUS + at] + x];
        });
#pragma unroll
        for (i32 n = 0; n < RUN_DOWN; ++n) shared.pixels[row + n][column] = sums[n];
    }
    __syncthreads();

    // A run fills one 32-byte sector. Rows are padded, so it may pass the last column.
#pragma unroll 1
    for (i32 item = threadIdx.x; item < runs_across * TILE_HEIGHT; item += blockDim.x) {
        const i32 row = item % TILE_HEIGHT, column = item / TILE_HEIGHT * RUN_ACROSS;
        if (row >= n_rows) continue;
        float sums[RUN_ACROSS];
        convolve<RADIUS>(taps, sums, [&](i32 at) {
            return shared.pixels[row][column + RADIUS + at];
        });
        const i32 y = corner.y + row, x = corner.x + column;
        float4* const target = reinterpret_cast<float4*>(pyramid + octave.cell(level, y, x));
        target[0] = make_float4(sums[0], sums[1], sums[2], sums[3]);
        target[1] = make_float4(sums[4], sums[5], sums[6], sums[7]);
        if (level == SCALES && y % 2 == 0) {
            const Octave next(octaves, number + 1);
            if (y / 2 < next.height) {
                float4* const seed =
                    reinterpret_cast<float4*>(pyramid + next.cell(0, y / 2, x / 2));
                *seed = make_float4(sums[0], sums[2], sums[4], sums[6]);
            }
        }
    }
}

// One block per tile, from `first_tile` on. The two last levels seed no octave, so one launch makes
// such a level for all octaves.
template <i32 RADIUS>
__global__ void __launch_bounds__(256, RADIUS < 10 ? 3 : 2) blur_level(
    float* pyramids, u64 pyramid_size, const i64* __restrict__ octaves,
    const float* __restrict__ taps, i32 first_tile, i32 level
) {
    __shared__ SharedTile shared;
    float* const pyramid = pyramids + blockIdx.z * pyramid_size;
    const i32 tile = first_tile + blockIdx.x;
    blur_tile<RADIUS>(pyramid, octaves, octave_of_tile(octaves, tile), level, tile, taps, shared);
}

// One block per frame makes levels 1 to 3 of the small octaves, each of which would take less time
// than its launch. Shorter kernels end in zeros, so the widest radius serves all three.
template <i32 RADIUS>
__global__ void __launch_bounds__(256, 2) blur_small_octaves(
    float* pyramids, u64 pyramid_size, const i64* __restrict__ octaves,
    const float* __restrict__ taps, i32 first_octave, i32 n_octaves
) {
    __shared__ SharedTile shared;
    float* const pyramid = pyramids + blockIdx.z * pyramid_size;
    for (i32 number = first_octave; number < n_octaves; ++number) {
        const i32 first = Octave(octaves, number).first_tile,
                  stop = Octave(octaves, number + 1).first_tile;
        for (i32 level = 1; level <= SCALES; ++level) {
            for (i32 tile = first; tile < stop; ++tile) {
                blur_tile<RADIUS>(pyramid, octaves, number, level, tile, taps, shared);
                __syncthreads();
            }
        }
    }
}

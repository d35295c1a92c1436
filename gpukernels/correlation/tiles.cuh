// Float planes in which NaN marks the pixels that do not count, and the tiles they are cut into.
// A block of 128 threads owns a tile of one plane, and a thread a strip of 8 pixels down a column.
// So a warp reads and writes whole rows of the tile.
#ifndef GPUKERNELS_CORRELATION_TILES_CUH
#define GPUKERNELS_CORRELATION_TILES_CUH
#include "../device/collectives.cuh"

constexpr i32 TILE = 32, STRIP = 8, TILE_THREADS = TILE * TILE / STRIP;

__device__ __forceinline__ i32 ceil_div(i32 a, i32 b) { return (a + b - 1) / b; }
__device__ __forceinline__ bool is_there(float value) { return value == value; }

struct Tile {
    u64 plane;
    i32 left, top;
    i32 x, y;  // of this thread's strip
};

__device__ __forceinline__ Tile this_tile(i32 rows, i32 cols) {
    const u32 across = ceil_div(cols, TILE), each = across * ceil_div(rows, TILE);
    const u32 index = blockIdx.x % each;
    const i32 left = index % across * TILE, top = index / across * TILE;
    return {blockIdx.x / each, left, top, left + i32(threadIdx.x % TILE),
            top + i32(threadIdx.x / TILE) * STRIP};
}

// Of (1, 4, 6, 4, 1) / 16, from -2 to 2.
__device__ __forceinline__ float binomial(i32 offset) {
    return offset == 0 ? 0.375f : offset == 1 || offset == -1 ? 0.25f : 0.0625f;
}

// Calls `visit(index, weight)` for the cells of a grid under the binomial bell around one.
template <typename Visit>
__device__ __forceinline__ void under_bell(i32 row, i32 col, i32 rows, i32 cols, Visit visit) {
    for (i32 y = max(row - 2, 0); y < min(row + 3, rows); ++y) {
#pragma unroll
        for (i32 across = -2; across <= 2; ++across) {
            const i32 x = col + across;
            if (x >= 0 && x < cols) visit(y * cols + x, binomial(y - row) * binomial(across));
        }
    }
}

// Two neighbours along an axis, and how far a place lies from the first to the second.
struct Between {
    i32 first, second;
    float part;
};

__device__ __forceinline__ Between between(float place, i32 count) {
    place = fminf(fmaxf(place, 0.0f), count - 1.0f);
    const i32 first = i32(place);
    return {first, min(first + 1, count - 1), place - first};
}

// Where a pixel lies among the centres of cells.
__device__ __forceinline__ Between among_cells(i32 pixel, i32 cell, i32 count) {
    return between((pixel + 0.5f) / cell - 0.5f, count);
}

template <typename At>
__device__ __forceinline__ float bilinear(Between down, Between across, At at) {
    const auto along = [&](i32 row) {
        const float left = at(row, across.first);
        return left + across.part * (at(row, across.second) - left);
    };
    const float upper = along(down.first);
    return upper + down.part * (along(down.second) - upper);
}

// A frame's matrix in the pixels of a level. Every thread of the block must call this.
struct Mapping {
    float m[9];
};

__device__ __forceinline__ Mapping mapping_at(const double* matrix, i32 level) {
    __shared__ float local[9];
    if (threadIdx.x < 9) {
        const u32 row = threadIdx.x / 3, col = threadIdx.x % 3;
        const double size = 1 << level, middle = (size - 1) / 2;
        const auto from_level = [&](const double* line) {
            return col < 2 ? line[col] * size : (line[0] + line[1]) * middle + line[2];
        };
        const double own = from_level(matrix + 3 * row);
        local[threadIdx.x] = row < 2 ? (own - middle * from_level(matrix + 6)) / size : own;
    }
    __syncthreads();
    Mapping mapping;
#pragma unroll
    for (i32 k = 0; k < 9; ++k) mapping.m[k] = local[k];
    return mapping;
}

// The weights of the pixels from -1 to 2. geometry.py says what each cubic is for.
struct BSpline {
    __device__ static float4 weights(float t) {
        const float s = 1 - t, sixth = 1.0f / 6;
        return make_float4(s * s * s * sixth, (0.5f * t - 1) * t * t + 4 * sixth,
                           (0.5f * s - 1) * s * s + 4 * sixth, t * t * t * sixth);
    }
};

struct CatmullRom {
    __device__ static float4 weights(float t) {
        return make_float4(((1 - 0.5f * t) * t - 0.5f) * t, (1.5f * t - 2.5f) * t * t + 1,
                           ((2 - 1.5f * t) * t + 0.5f) * t, (0.5f * t - 0.5f) * t * t);
    }
};

// The plane where `mapping` takes (u, v), or NaN if any of the 16 pixels is missing.
template <typename Cubic>
__device__ __forceinline__ float sample(const float* __restrict__ plane, i32 rows, i32 cols,
                                        const Mapping& mapping, float u, float v) {
    const float* m = mapping.m;
    const float scale = 1 / fmaf(u, m[6], fmaf(v, m[7], m[8]));
    const float x = __fmul_rn(fmaf(u, m[0], fmaf(v, m[1], m[2])), scale);
    const float y = __fmul_rn(fmaf(u, m[3], fmaf(v, m[4], m[5])), scale);
    if (!(x >= 1 && x < cols - 2 && y >= 1 && y < rows - 2)) return not_a_number();
    const i32 col = i32(x), row = i32(y);
    const float4 across = Cubic::weights(x - col), down = Cubic::weights(y - row);
    const auto line = [&](i32 offset) {
        const float* p = plane + (row + offset) * cols + col;
        return p[-1] * across.x + p[0] * across.y + p[1] * across.z + p[2] * across.w;
    };
    return line(-1) * down.x + line(0) * down.y + line(1) * down.z + line(2) * down.w;
}

#endif

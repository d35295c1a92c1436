// The layouts and constants of scale_space.py. The frames of a batch lie along grid z.
#ifndef GPUKERNELS_SIFT_SCALE_SPACE_CUH
#define GPUKERNELS_SIFT_SCALE_SPACE_CUH
#include "../device/types.cuh"

constexpr i32 SCALES = 3, LEVELS = SCALES + 3;
constexpr i32 TILE_WIDTH = 64, TILE_HEIGHT = 32;

struct alignas(16) Extremum {
    i64 cell;
    float x, y, sigma, response;
    i32 octave, level;
};

// A row of the table of octaves is (offset, height, width, pitch, first tile). Tiles are numbered
// through all octaves, and a last row with no pixels closes the table.
struct Octave {
    i64 offset, plane;
    i32 height, width, pitch, first_tile;

    __device__ Octave(const i64* table, i32 number) {
        const i64* const row = table + 5 * number;
        offset = row[0], height = i32(row[1]), width = i32(row[2]);
        pitch = i32(row[3]), first_tile = i32(row[4]), plane = row[1] * row[3];
    }

    __device__ i64 cell(i32 level, i32 y, i32 x) const {
        return offset + level * plane + i64(y) * pitch + x;
    }

    __device__ int2 corner(i32 tile) const {
        const i32 across = (width + TILE_WIDTH - 1) / TILE_WIDTH;
        return make_int2(
            (tile - first_tile) % across * TILE_WIDTH, (tile - first_tile) / across * TILE_HEIGHT
        );
    }
};

__device__ __forceinline__ i32 octave_of_tile(const i64* table, i32 tile) {
    i32 number = 0;
    while (tile >= table[5 * (number + 1) + 4]) ++number;
    return number;
}

#endif

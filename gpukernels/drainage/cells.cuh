// Places, neighbours and lists of work. The names of `codes.py` come as -D options.
#ifndef GPUKERNELS_DRAINAGE_CELLS_CUH
#define GPUKERNELS_DRAINAGE_CELLS_CUH
#include "../device/types.cuh"

__device__ __forceinline__ i32 row_step(i32 code) { return (code >= 1 && code <= 3) - (code >= 5); }
__device__ __forceinline__ i32 col_step(i32 code) { return row_step((code + 2) & 7); }
__device__ __forceinline__ i32 step_kind(i32 code) { return code & 1 ? DIAGONAL : code >> 1 & 1; }
__device__ __forceinline__ i32 sign(i32 value) { return (value > 0) - (value < 0); }

__device__ __forceinline__ i32 offset(i32 code, i32 n_cols) {
    return row_step(code) * n_cols + col_step(code);
}

// A window has under 2^31 places, so 32 bits number them, and the threads to spare.
__device__ __forceinline__ i32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

struct Cell {
    i32 place, row, col, n_rows, n_cols;

    __device__ Cell(i32 at, i32 rows, i32 cols)
        : place(at), row(u32(at) / cols), col(u32(at) % cols), n_rows(rows), n_cols(cols) {}

    __device__ bool exists() const { return row < n_rows; }
    __device__ i32 beside(i32 code) const { return place + offset(code, n_cols); }

    __device__ bool is_within(i32 halo) const {
        return row >= halo && row < n_rows - halo && col >= halo && col < n_cols - halo;
    }

    // Its place in the same raster with a halo of 1.
    __device__ i32 in_window() const { return (row + 1) * (n_cols + 2) + col + 1; }
};

// Each launch, or turn, does the items of the one before. Two lists and three counts take turns,
// so that a launch can clear the count that the next will add to.
struct Worklist {
    i32* items;
    u32* counts;
    u32 capacity, turn;

    __device__ u32 begin() const {
        if (thread_number() == 0) counts[(turn + 2) % 3] = 0;
        return counts[turn % 3];
    }

    __device__ i32 operator[](u32 index) const { return items[u64(turn % 2) * capacity + index]; }

    __device__ void add(i32 item) const {
        items[u64((turn + 1) % 2) * capacity + atomicAdd(counts + (turn + 1) % 3, 1u)] = item;
    }
};

#endif

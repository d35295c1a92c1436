// What labelling.cu and measuring.cu share.
#ifndef GPUKERNELS_LABELLING_CUH
#define GPUKERNELS_LABELLING_CUH
#include "../device/collectives.cuh"

// A region's row in the tables of areas and boxes. Each frame has one more, for label 0.
__device__ __forceinline__ u64 first_slot(const u32* first_root, u32 frame, u32 rows_per_frame) {
    return u64(first_root[u64(frame) * rows_per_frame]) + frame;
}

// The lanes of a warp that hold the same label. Every lane must take part, if only with label 0.
struct Peers {
    u32 lanes, rank;

    // Idle lanes get keys of their own, so that they add no level to the tree.
    __device__ __forceinline__ explicit Peers(u32 label)
        : lanes(__match_any_sync(WHOLE_WARP, label ? label : ~lane_index())),
          rank(__popc(lanes & ((1u << lane_index()) - 1))) {}

    // Adds in a tree. The peer of rank 0 ends with the sums.
    template <typename Number, u32 N>
    __device__ __forceinline__ void sum(Number (&values)[N]) const {
        u32 later = lanes & ~1u << lane_index();
        for (u32 level = 0; __any_sync(WHOLE_WARP, later); ++level) {
            const u32 source = later ? __ffs(later) - 1 : lane_index();
#pragma unroll
            for (u32 k = 0; k < N; ++k) {
                const Number theirs = __shfl_sync(WHOLE_WARP, values[k], source);
                if (later) values[k] += theirs;
            }
            later &= ~__ballot_sync(WHOLE_WARP, rank >> level & 1);
        }
    }
};

#endif

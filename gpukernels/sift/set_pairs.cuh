// Where the keypoints of each pair of sets lie in a batch. cuda_matching.SetPairs lists them.
#ifndef GPUKERNELS_SIFT_SET_PAIRS_CUH
#define GPUKERNELS_SIFT_SET_PAIRS_CUH
#include "../device/types.cuh"

// Pairs may share a set, so each also has its own slots for what is found: one for each query,
// and one for each candidate.
struct SetPair {
    u64 first_query, n_queries, first_candidate, n_candidates, query_slot, candidate_slot;
};

__device__ __forceinline__ SetPair set_pair(const u64* table, u32 index) {
    return reinterpret_cast<const SetPair*>(table)[index];
}

// A keypoint of the source and its match in the target.
struct PointPair {
    double x, y, u, v;
};

#endif

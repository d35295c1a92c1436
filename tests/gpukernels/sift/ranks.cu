#include "../../../gpukernels/sift/statistics.cuh"

// Block b finds the value of rank b, and the next.
__global__ void find_ranks(const double* values, u32 n, double* found) {
    const Ranked ranked = at_rank(blockIdx.x, [&](auto visit) {
        for (u32 at = threadIdx.x; at < n; at += blockDim.x) visit(values[at]);
    });
    if (threadIdx.x == 0) reinterpret_cast<Ranked*>(found)[blockIdx.x] = ranked;
}

// The sums of one frame's cells, and their weights. cpu_fitting.py has the reasons.
#ifndef GPUKERNELS_CORRELATION_CELLS_CUH
#define GPUKERNELS_CORRELATION_CELLS_CUH
#include "tiles.cuh"
#include "../sift/statistics.cuh"

// As in geometry.py.
enum Sum : i32 {
    PULL_X, PULL_Y, CROSS_XX, CROSS_XY, CROSS_YY, OWN_XX, OWN_XY, OWN_YY, THEIRS, PIXELS, N_SUMS
};

// A frame's entry in `due` is the level that it is at, or this. Kernels skip it at other levels.
constexpr i32 FINISHED = -1;

struct Cells {
    const float* sums;
    float* weights;
    i32 rows, cols, count;
    double agreement, gain;

    // Those of this block's frame.
    __device__ Cells(const float* all_sums, float* all_weights, i32 rows, i32 cols)
        : sums(all_sums + u64(blockIdx.x) * N_SUMS * rows * cols),
          weights(all_weights + u64(blockIdx.x) * rows * cols),
          rows(rows), cols(cols), count(rows * cols), agreement(0), gain(0) {}

    __device__ float sum(i32 which, i32 at) const { return sums[which * count + at]; }
    __device__ float ours(i32 at) const { return sum(OWN_XX, at) + sum(OWN_YY, at); }
    __device__ float cross(i32 at) const { return sum(CROSS_XX, at) + sum(CROSS_YY, at); }

    // The whole block fills in the weights, the agreement and the gain. False if nothing overlaps.
    __device__ __forceinline__ bool weigh() {
        double totals[3] = {};
        double filled[1] = {};
        for (i32 at = threadIdx.x; at < count; at += blockDim.x) {
            totals[0] += ours(at), totals[1] += sum(THEIRS, at), totals[2] += sum(PIXELS, at);
            filled[0] += sum(PIXELS, at) > 0;
        }
        block_sums(totals, count);
        block_sums(filled, count);
        if (totals[2] < FEWEST_PIXELS || !(totals[0] > 0 && totals[1] > 0)) return false;
        const float ratio = sqrt(totals[1] / totals[0]), inverse = 1 / ratio;
        const float least = CONTRAST_FLOOR * ratio * totals[0] / totals[2];

        double votes[2] = {};
        for (i32 at = threadIdx.x; at < count; at += blockDim.x) {
            float energy = 0, alike = 0, pixels = 0, bell = 0;
            under_bell(at / cols, at % cols, rows, cols, [&](i32 near, float weight) {
                energy += weight * (ratio * ours(near) + inverse * sum(THEIRS, near));
                alike += weight * 2 * cross(near);
                pixels += weight * sum(PIXELS, near);
                bell += weight;
            });
            const float misfit = (pixels > 0 ? fmaxf((energy - alike) / pixels, 0) : 0) + least;
            const float share = fmaxf(alike / (energy + bell * least * CELL * CELL), 0);
            const double vote = share * share * share * share * sum(PIXELS, at) + 1e-12f;
            votes[0] += vote, votes[1] += vote * logf(misfit);
            weights[at] = misfit;
        }
        block_sums(votes, count);
        const float usual = exp(votes[1] / votes[0]);
        const float median = at_rank(u32(filled[0]) / 2, [&](auto visit) {
            for (i32 at = threadIdx.x; at < count; at += blockDim.x)
                if (sum(PIXELS, at) > 0) visit(weights[at]);
        }).value;

        totals[0] = totals[1] = totals[2] = 0;
        for (i32 at = threadIdx.x; at < count; at += blockDim.x) {
            const float misfit = weights[at], outlying = 1 + misfit / (float(OUTLYING) * usual);
            const double weight = weights[at] = 1 / ((misfit + float(FLOOR) * median) * outlying);
            totals[0] += weight * ours(at);
            totals[1] += weight * sum(THEIRS, at);
            totals[2] += weight * cross(at);
        }
        block_sums(totals, count);
        agreement = totals[2] / sqrt(totals[0] * totals[1]);
        if (agreement > 1) agreement = 1;
        gain = totals[2] / totals[0];
        return true;
    }
};

// The pixel of a level in the middle of a cell.
__device__ __forceinline__ double cell_centre(i32 index) { return CELL * index + (CELL - 1) / 2.0; }

#endif

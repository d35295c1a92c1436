// A CMA-style search, of which the host sees only the outcome. records.py describes the arrays.
//
// Each generation draws mirrored pairs of samples from a Gaussian, moves its mean to a weighted
// mean of the best, and blends their scatter about the old mean into its covariance.
#include "../device/types.cuh"

constexpr u32 MAX_ELITE = 256;
constexpr double SMALLEST_VARIANCE = 1e-12;

// Of mean 0 and variance 1: the sum of four uniform numbers from one SplitMix64 hash. That is as
// good as a Gaussian here, and has no logarithm to differ between back ends.
__device__ __forceinline__ double noise(u64 key, u64 generation, u64 pair, u64 dimension) {
    u64 mixed = key + (generation << 40 | pair << 20 | dimension) * 0x9E3779B97F4A7C15ull;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9ull;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBull;
    mixed ^= mixed >> 31;
    i32 summed = 0;
    for (u32 shift = 0; shift < 64; shift += 16) summed += i32(mixed >> shift & 0xFFFF);
    return (summed - 2 * 0xFFFF) * (1.7320508075688772 / 65536);
}

// One search's Gaussian. Only the lower triangles of the matrices are used.
struct Gaussian {
    u32 n;
    double* covariance;
    double* factor;
    double* mean;

    __device__ __forceinline__ void adapt(
        const float* samples, u32 length, const i32* entry,
        const u32* elite, const double* weights, u32 n_elite, double blend
    ) const {
        for (u32 at = threadIdx.x; at < n * n; at += blockDim.x) {
            const u32 i = at / n, j = at % n;
            if (j > i) continue;
            double spread = 0;
            for (u32 rank = 0; rank < n_elite; ++rank) {
                const float* const sample = samples + elite[rank] * length;
                const double along_i = sample[entry[i]], along_j = sample[entry[j]];
                spread += weights[rank] * (along_i - mean[i]) * (along_j - mean[j]);
            }
            covariance[at] = (1 - blend) * covariance[at] + blend * spread;
        }
        __syncthreads();
        for (u32 i = threadIdx.x; i < n; i += blockDim.x) {
            double moved = 0;
            for (u32 rank = 0; rank < n_elite; ++rank) {
                moved += weights[rank] * samples[elite[rank] * length + entry[i]];
            }
            mean[i] = moved;
        }
    }

    // Cholesky, a thread per row. Each finds the pivot for itself, which saves a barrier.
    __device__ __forceinline__ void factorise(const double* step) const {
        for (u32 j = 0; j < n; ++j) {
            for (u32 i = j + threadIdx.x; i < n; i += blockDim.x) {
                double pivot = covariance[j * n + j], rest = covariance[i * n + j];
                for (u32 k = 0; k < j; ++k) {
                    pivot -= factor[j * n + k] * factor[j * n + k];
                    rest -= factor[i * n + k] * factor[j * n + k];
                }
                factor[i * n + j] = rest / sqrt(fmax(pivot, SMALLEST_VARIANCE * step[j] * step[j]));
            }
            __syncthreads();
        }
    }
};

// One block per search. It learns from the costs of the last generation, if there was one, and
// draws this one, unless the search is over. `state` is (searches, 2 D + 1 + population / 2, D).
__global__ void __launch_bounds__(256, 4) advance_searches(
    u32 generation, u32 n_generations, u32 population, u32 length, u32 n_dimensions,
    const i32* __restrict__ driver, const i32* __restrict__ entry, const double* __restrict__ step,
    const double* __restrict__ weights, u32 n_elite, double blend,
    const double* __restrict__ limits, const double* __restrict__ boldness,
    const u64* __restrict__ keys,
    const double* __restrict__ all_costs, double* state, float* all_samples,
    float* all_best, double* best_cost
) {
    __shared__ u32 elite[MAX_ELITE];
    const u64 search = blockIdx.x;
    const u32 n = n_dimensions, n_pairs = population / 2;
    double* const own = state + search * (2 * n + 1 + n_pairs) * n;
    const Gaussian gaussian{n, own, own + n * n, own + 2 * n * n};
    double* const draws = gaussian.mean + n;
    float* const samples = all_samples + search * population * length;
    float* const best = all_best + search * length;

    if (generation == 0) {
        for (u32 at = threadIdx.x; at < n * n; at += blockDim.x) {
            const double deviation = at / n == at % n ? boldness[search] * step[at % n] : 0;
            gaussian.covariance[at] = deviation * deviation;
        }
        for (u32 i = threadIdx.x; i < n; i += blockDim.x) gaussian.mean[i] = best[entry[i]];
        if (threadIdx.x == 0) best_cost[search] = infinity();
    } else {
        const double* const cost = all_costs + search * population;
        for (u32 sample = threadIdx.x; sample < population; sample += blockDim.x) {
            u32 rank = 0;
            for (u32 other = 0; other < population; ++other) {
                rank += other < sample ? cost[other] <= cost[sample] : cost[other] < cost[sample];
            }
            if (rank < n_elite) elite[rank] = sample;
        }
        const double to_beat = best_cost[search];
        __syncthreads();
        if (cost[elite[0]] < to_beat) {
            for (u32 at = threadIdx.x; at < length; at += blockDim.x) {
                best[at] = samples[elite[0] * length + at];
            }
            if (threadIdx.x == 0) best_cost[search] = cost[elite[0]];
        }
        if (generation == n_generations) return;
        gaussian.adapt(samples, length, entry, elite, weights, n_elite, blend);
    }

    for (u32 at = threadIdx.x; at < n_pairs * n; at += blockDim.x) {
        draws[at] = noise(keys[search], generation, at / n, at % n);
    }
    __syncthreads();
    gaussian.factorise(step);

    for (u32 at = threadIdx.x; at < n_pairs * length; at += blockDim.x) {
        const u32 pair = at / length, column = at % length;
        float* const first = samples + 2 * pair * length + column;
        const i32 i = driver[column];
        if (i < 0) {
            first[0] = first[length] = best[column];
            continue;
        }
        double offset = 0;
        for (i32 k = 0; k <= i; ++k) offset += gaussian.factor[i * n + k] * draws[pair * n + k];
        const double lower = limits[2 * (search * n + i)], upper = limits[2 * (search * n + i) + 1];
        first[0] = float(fmin(fmax(gaussian.mean[i] + offset, lower), upper));
        first[length] = float(fmin(fmax(gaussian.mean[i] - offset, lower), upper));
    }
}

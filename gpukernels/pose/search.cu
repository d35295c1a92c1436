// A CMA-style search, of which the host sees only the outcome. records.py describes the arrays.
//
// Each generation draws mirrored pairs of samples from a Gaussian, moves its mean to a weighted
// mean of the best, and blends their scatter about the old mean into its covariance.
//
// Floors, reasoned and not measured:
//   advance_searches: 6 KB of samples per search and generation; 4,096 comparisons and about 6,000
//       float64 multiply-adds for 12 parameters. Limit: latency: a barrier for each Cholesky
//       column. Launch overhead, with few segments. Host waits: none between generations; one per
//       search of all segments' current frame.
#include "../device/types.cuh"

constexpr u32 MAX_POPULATION = 1024;
constexpr double SMALLEST_VARIANCE = 1e-12;
// No likeness makes up for a joint that is under the floor itself.
constexpr double UNDERGROUND = 100;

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

// What one search holds against a pose, besides how it looks.
struct Priors {
    const double* __restrict__ likeliest;
    const double* __restrict__ stiffness;
    const double* __restrict__ home;
    const double* __restrict__ leaving;
    const double* __restrict__ near;
    const double* __restrict__ clearance;
    u32 n_dimensions, n_joints;
    double floor_weight;

    // `world` is the pose's (J, 3, 4) joints.
    __device__ __forceinline__ double price(
        const float* pose, const i32* entry, const float* world
    ) const {
        double sum = 0;
        for (u32 i = 0; i < n_dimensions; ++i) {
            const double value = pose[entry[i]], away = value - likeliest[i], out = value - home[i];
            sum += stiffness[i] * away * away;
            sum += leaving[i] * out * out / (out * out + near[i] * near[i]);
        }
        for (u32 joint = 0; joint < n_joints; ++joint) {
            const double height = world[12 * joint + 11], below = clearance[joint] - height;
            const double sunk = height < 0 ? UNDERGROUND * (1 - height) : 0;
            if (below > 0) sum += floor_weight * (below + sunk);
        }
        return sum;
    }
};

// One block per search. It learns from the costs of the last generation, if there was one, and
// draws this one, unless the search is over. `state` is (searches, D + 1 + population / 2, D), and
// `best_costs` is (searches, 2): with the priors, and without.
__global__ void __launch_bounds__(256, 4) advance_searches(
    u32 generation, u32 n_generations, u32 population, u32 length, u32 n_dimensions,
    const i32* __restrict__ driver, const i32* __restrict__ entry, const double* __restrict__ step,
    const double* __restrict__ weights, u32 n_elite, double blend,
    const double* __restrict__ limits, const u64* __restrict__ keys,
    const double* __restrict__ likeliest, const double* __restrict__ stiffness,
    const double* __restrict__ home, const double* __restrict__ leaving,
    const double* __restrict__ near,
    const double* __restrict__ clearance, u32 n_joints, double floor_weight,
    const float* __restrict__ all_world, const double* __restrict__ all_costs,
    double* covariances, double* state, float* all_samples, float* all_best, double* best_costs
) {
    __shared__ u32 elite[MAX_POPULATION / 4];
    __shared__ double objective[MAX_POPULATION];
    const u64 search = blockIdx.x;
    const u32 n = n_dimensions, n_pairs = population / 2;
    double* const own = state + search * (n + 1 + n_pairs) * n;
    const Gaussian gaussian{n, covariances + search * n * n, own, own + n * n};
    double* const draws = gaussian.mean + n;
    float* const samples = all_samples + search * population * length;
    float* const best = all_best + search * length;
    double* const best_cost = best_costs + 2 * search;

    if (generation == 0) {
        for (u32 i = threadIdx.x; i < n; i += blockDim.x) gaussian.mean[i] = best[entry[i]];
        if (threadIdx.x == 0) best_cost[0] = best_cost[1] = infinity();
    } else {
        const double* const cost = all_costs + search * population;
        const Priors priors{
            likeliest + search * n, stiffness + search * n, home, leaving + search * n, near,
            clearance, n, n_joints, floor_weight,
        };
        for (u32 sample = threadIdx.x; sample < population; sample += blockDim.x) {
            const float* const world = all_world + (search * population + sample) * n_joints * 12;
            objective[sample] = cost[sample] + priors.price(samples + sample * length, entry, world);
        }
        __syncthreads();
        for (u32 sample = threadIdx.x; sample < population; sample += blockDim.x) {
            const double mine = objective[sample];
            u32 rank = 0;
            for (u32 other = 0; other < population; ++other) {
                rank += other < sample ? objective[other] <= mine : objective[other] < mine;
            }
            if (rank < n_elite) elite[rank] = sample;
        }
        const double to_beat = best_cost[0];
        __syncthreads();
        if (objective[elite[0]] < to_beat) {
            for (u32 at = threadIdx.x; at < length; at += blockDim.x) {
                best[at] = samples[elite[0] * length + at];
            }
            if (threadIdx.x == 0) {
                best_cost[0] = objective[elite[0]];
                best_cost[1] = cost[elite[0]];
            }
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

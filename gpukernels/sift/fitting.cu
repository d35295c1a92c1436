// RANSAC and the refits, step for step as in fitting.py. A block takes one pair of images from its
// points to its matrix, so nothing in a fit depends on the rest of the batch.
//
// Floors, reasoned and not measured:
//   fit_transforms: about 12 float64 operations per match and trial, for 16 to about 20,000 trials;
//       six medians by radix search. Limit: latency: a pair has one block, so the slowest pair sets
//       the time. Unrelated frames take the most trials. Host waits: one per batch of up to 256
//       pairs, for 104 B each. A pair with under 50 inliers is then fetched, with its planes, for
//       the search for spots.
#include "models.cuh"

constexpr u32 BLOCK = 256;
constexpr double CONFIDENCE = 0.9999;
constexpr u32 MAX_TRIALS = 20000, FEWEST_TRIALS = 16, RESIDUALS_AT_A_TIME = 1 << 16, REFITS = 5;

// It is cuda_fitting._SUMMARY.
struct Summary {
    Matrix matrix;
    double matches, inliers, rms, median;
};

struct Problem {
    const PointPair* pairs;
    u32 n_pairs, model, sample_size;
    double threshold;
};

// Gives what NumPy's Generator.integers(bound) would, from that generator's 32-bit words: the high
// half of word * bound, skipping the few words that would bias it (Lemire, TOMACS 2019).
struct Sampler {
    const u32* words;
    u32 n_words, bound, used = 0;

    __device__ void draw(u32* picks, u32 count) {
        const u32 biased = (0u - bound) % bound;
        for (u32 drawn = 0, added; drawn < count; drawn += added) {
            const u32 tried = min(count - drawn, BLOCK);
            const u64 product = u64(words[(used + threadIdx.x) % n_words]) * bound;
            const bool is_fair = threadIdx.x < tried && u32(product) >= biased;
            const u32 slot = drawn + block_sum_before(is_fair, added);
            if (is_fair) picks[slot] = u32(product >> 32);
            used += tried;
        }
        __syncthreads();
    }
};

__device__ __forceinline__ Matrix minimal_fit(const Problem& problem, const u32* picks) {
    PointPair sample[LARGEST_SAMPLE];
#pragma unroll
    for (u32 k = 0; k < LARGEST_SAMPLE; ++k)
        sample[k] = problem.pairs[picks[min(k, problem.sample_size - 1)]];
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (u32 k = 0; k < LARGEST_SAMPLE; ++k) {
            if (k < problem.sample_size) visit(sample[k], 1.0);
        }
    };
    const Moments moments(for_each, [](auto&) {});
    return problem.model == HOMOGRAPHY ? exact_homography(moments, sample)
                                       : affine_fit(moments, problem.model);
}

// The best trial so far, in shared memory.
struct Leader {
    Matrix matrix;
    u64 cost_key;
    u32 inliers, thread;
};

// Runs `count` trials, with `lanes` threads to each. Of equal costs, the earliest leads.
__device__ __forceinline__ void
run_trials(const Problem& problem, const u32* picks, u32 count, u32 lanes, Leader& leader) {
    const u32 trial = threadIdx.x / lanes;
    const double limit = problem.threshold * problem.threshold;
    Matrix matrix = {};
    double cost = 0;
    u32 inliers = 0;
    if (trial < count) {
        matrix = minimal_fit(problem, picks + trial * problem.sample_size);
        for (u32 k = threadIdx.x % lanes; k < problem.n_pairs; k += lanes) {
            const double square = matrix.squared_distance(problem.pairs[k], problem.model);
            cost += fmin(square, limit);
            inliers += square < limit;
        }
    }
    for (u32 flip = 1; flip < lanes; flip *= 2) {
        cost += __shfl_xor_sync(WHOLE_WARP, cost, flip);
        inliers += __shfl_xor_sync(WHOLE_WARP, inliers, flip);
    }
    const u64 key = key_of(cost);
    const bool is_better = trial < count && threadIdx.x % lanes == 0 && key < leader.cost_key;
    if (!__syncthreads_or(is_better)) return;
    if (is_better) atomicMin(&leader.cost_key, key);
    if (threadIdx.x == 0) leader.thread = BLOCK;
    __syncthreads();
    if (is_better && key == leader.cost_key) atomicMin(&leader.thread, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == leader.thread) leader.matrix = matrix, leader.inliers = inliers;
    __syncthreads();
}

// The rounds are the host's, since it asks only between two whether it has tried enough.
__device__ __forceinline__ Matrix consensus(const Problem& problem, Sampler sampler) {
    __shared__ u32 picks[BLOCK * LARGEST_SAMPLE];
    __shared__ Leader leader;
    const u32 n_pairs = problem.n_pairs;
    if (n_pairs < problem.sample_size) return Matrix::unknown();
    if (threadIdx.x == 0) {
        leader.matrix = Matrix::unknown();
        leader.cost_key = key_of(n_pairs * (problem.threshold * problem.threshold));
        leader.inliers = 0;
    }
    double needed = 10;
    for (u32 k = 0; k < problem.sample_size; ++k) needed *= n_pairs;
    needed = fmin(needed, double(MAX_TRIALS));
    for (u32 done = 0; done < needed;) {
        const u32 at_once = max(FEWEST_TRIALS, min(done, RESIDUALS_AT_A_TIME / n_pairs));
        u32 lanes = BLOCK / FEWEST_TRIALS;
        while (lanes > 1 && lanes * at_once > BLOCK) lanes /= 2;
        for (u32 first = 0; first < at_once; first += BLOCK) {
            const u32 count = min(at_once - first, BLOCK);
            sampler.draw(picks, count * problem.sample_size);
            run_trials(problem, picks, count, lanes, leader);
        }
        done += at_once;
        double all_good = 1;
        for (u32 k = 0; k < problem.sample_size; ++k) all_good *= double(leader.inliers) / n_pairs;
        if (all_good > 0) needed = fmin(needed, log(1 - CONFIDENCE) / log1p(-all_good));
    }
    return leader.matrix;
}

// A thread keeps to the same pairs throughout, so `distances` needs no barrier.
__device__ __forceinline__ Summary refit(const Problem& problem, Matrix matrix, double* distances) {
    const u32 n_pairs = problem.n_pairs;
    const auto total = [&](auto& sums) { block_sums(sums, n_pairs); };
    const auto for_each_distance = [&](auto visit) {
        for (u32 k = threadIdx.x; k < n_pairs; k += BLOCK) {
            if (distances[k] < problem.threshold) visit(distances[k]);
        }
    };
    const auto measure = [&](const Matrix& under) {
        for (u32 k = threadIdx.x; k < n_pairs; k += BLOCK)
            distances[k] = sqrt(under.squared_distance(problem.pairs[k], problem.model));
    };
    for (u32 done = 0;; ++done) {
        measure(matrix);
        double sums[2] = {};
        for_each_distance([&](double distance) { sums[0] += 1, sums[1] += distance * distance; });
        total(sums);
        const u32 inliers = u32(sums[0]);
        if (inliers < problem.sample_size) {
            measure(Matrix::identity());
            return {Matrix::identity(), double(n_pairs), 0, not_a_number(), not_a_number()};
        }
        const Ranked middle = at_rank((inliers - 1) / 2, for_each_distance);
        const double median = inliers % 2 ? middle.value : (middle.value + middle.next) / 2;
        const Summary summary{matrix, double(n_pairs), sums[0], sqrt(sums[1] / sums[0]), median};
        if (done == REFITS) return summary;

        const double per_median = 1 / fmax(median, 1e-6);
        const auto for_each = [&](auto visit) {
            for (u32 k = threadIdx.x; k < n_pairs; k += BLOCK) {
                const double medians = distances[k] * per_median;
                if (distances[k] < problem.threshold)
                    visit(problem.pairs[k], 1 / (1 + medians * medians));
            }
        };
        const Moments moments(for_each, total);
        matrix = problem.model == HOMOGRAPHY ? fitted_homography(moments, for_each, total)
                                             : affine_fit(moments, problem.model);
        if (!is_finite(matrix.at[0][0])) return summary;
    }
}

// Block b fits the `counts[b]` point pairs that start at its first query's slot.
__global__ void __launch_bounds__(BLOCK, 1) fit_transforms(
    const u64* __restrict__ table, const double* __restrict__ points,
    const u32* __restrict__ counts, u32 model, u32 sample_size, double threshold,
    const u32* __restrict__ words, u32 n_words, double* __restrict__ distances,
    double* __restrict__ summaries
) {
    const u64 slot = set_pair(table, blockIdx.x).query_slot;
    const Problem problem{
        reinterpret_cast<const PointPair*>(points) + slot, counts[blockIdx.x], model, sample_size,
        threshold
    };
    const Matrix start = consensus(problem, {words, n_words, problem.n_pairs});
    const Summary summary = refit(problem, start, distances + slot);
    if (threadIdx.x == 0) reinterpret_cast<Summary*>(summaries)[blockIdx.x] = summary;
}

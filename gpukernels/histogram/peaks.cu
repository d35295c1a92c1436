// A Poisson fit of one peak in each pixel. model.py describes the parameters and constants,
// and numba_kernels/fitting.py is the same algorithm, step for step.
//
//   running  (n_bins + 1, n_pixels)  running sums of the window's counts, from 0
//   results  (N_OUTPUTS, pitch)      the public parameters, their errors and chi2
//
// A thread fits a pixel on its own. A warp per pixel would spend more on 28 reductions and a
// 6 x 6 solve, repeated in every lane, than on its three or four bins a lane.
//
// Floors, reasoned and not measured:
//   accumulate_bins: 4 B in and 8 B out per bin. Limit: its reads, a pixel apart; its writes
//       coalesce.
//   fit_pixels: per bin and iteration: 8 B, an exponential, an erfc, a logarithm and 27 sums.
//       Limit: float64 rate. Host waits: one for the results.
#include "samples.cuh"

constexpr int N = 6;
enum : int { MU, SIGMA, AMPLITUDE, STEP, LOW, HIGH };
constexpr int N_OUTPUTS = 2 * N + 1;
enum : u8 { OK, TOO_FEW_COUNTS, NO_PEAK, AT_EDGE, UNRESOLVED, NOT_CONVERGED };

constexpr double FLOOR = 1e-4;
constexpr double MIN_COUNTS = 10.0, MAX_COUNTS = 1e100;
constexpr double MIN_SIGMA_BINS = 0.4;
constexpr double MIN_CONTRAST = 2.5;
constexpr double MIN_SIGNIFICANCE = 4.0;
constexpr double PLAIN_CONTRAST = 5.0;
constexpr int MAX_EVALUATIONS = 60;
constexpr double LEAST_DAMPING = 0.01;
constexpr double TOLERANCE = 1e-3;

constexpr double HUGE_NUMBER = 1e300;
constexpr double INVERSE_ROOT_2 = 0.70710678118654752;
constexpr double INVERSE_ROOT_2PI = 0.39894228040143268;

// Every loop over parameters is unrolled, so that these stay in registers.
#define EACH(index, from, to) _Pragma("unroll") for (int index = from; index < to; ++index)
using Vector = double[N];
using Triangle = double[N][N];  // only column <= row is used

struct Spectrum {
    const double* running;
    u64 n_pixels;
    int n_bins;

    __device__ __forceinline__ double below(int bin) const {
        return __ldg(running + bin * n_pixels);
    }
    __device__ __forceinline__ double sum(int from, int to) const {
        return below(to) - below(from);
    }
};

struct Fit {
    Vector at, score;
    Triangle information;
};

// The signed square of how many standard errors one box of bins stands above another.
__device__ __forceinline__ double excess(double inside, int n_inside, double beside, int n_beside) {
    const double lead = inside * n_beside - beside * n_inside;
    return lead * fabs(lead) / ((inside + beside + 1) * n_inside * n_beside);
}

// Starts from the box of bins that stands out most from both neighbours; returns its excess.
__device__ __forceinline__ double guess(const Spectrum& spectrum, int n_free, Vector& at) {
    const int n_bins = spectrum.n_bins;
    double best = -HUGE_NUMBER;
    int begin = 1, size = 1;
    for (int width = 2 * n_bins / 3; width; width = 2 * width / 3) {
#pragma unroll 1
        for (int start = 1; start < n_bins - width; start += 1 + width / 4) {
            const int stop = start + width;
            const double inside = spectrum.sum(start, stop);
            if (inside <= best) continue;  // no excess is larger
            const int before = max(start - width, 0), after = min(stop + width, n_bins);
            const double score = fmin(
                excess(inside, width, spectrum.sum(before, start), start - before),
                excess(inside, width, spectrum.sum(stop, after), after - stop)
            );
            if (score > best) best = score, begin = start, size = width;
        }
    }
    const int below = max(begin - size / 2, 1), above = min(begin + size + size / 2, n_bins - 1);
    const double left = n_free < N ? 0 : spectrum.sum(0, below) / below;
    const double right = n_free < N ? 0 : spectrum.sum(above, n_bins) / (n_bins - above);
    const double inside = spectrum.sum(begin, begin + size) / size;
    at[MU] = begin + (size - 1) / 2.0;
    at[SIGMA] = fmax(size / 3.0, 1.5 * MIN_SIGMA_BINS);
    at[AMPLITUDE] = 1.4 * fmax(inside - (left + right) / 2, 0.1 * inside + FLOOR);
    at[STEP] = fmax(left - right, 0.0);
    at[LOW] = right;
    at[HIGH] = fmin(left, right);
    return best;
}

// Returns the deviance at fit.at, and sets the log-likelihood's gradient and Fisher's matrix.
__device__ __forceinline__ double evaluate(const Spectrum& spectrum, Fit& fit) {
    const Vector& at = fit.at;
    const double inverse_sigma = 1 / at[SIGMA], per_bin = 1.0 / (spectrum.n_bins - 1);
    EACH(row, 0, N) {
        fit.score[row] = 0;
        EACH(column, 0, row + 1) fit.information[row][column] = 0;
    }
    double total = 0, below = 0;
#pragma unroll 1
    for (int bin = 0; bin < spectrum.n_bins; ++bin) {
        const double through = spectrum.below(bin + 1), count = through - below;
        below = through;
        const double u = (bin - at[MU]) * inverse_sigma;
        Vector slope;
        slope[AMPLITUDE] = exp(-u * u / 2);
        slope[STEP] = erfc(u * INVERSE_ROOT_2) / 2;
        slope[HIGH] = bin * per_bin;
        slope[LOW] = 1 - slope[HIGH];
        slope[MU] = slope[AMPLITUDE] * inverse_sigma;
        slope[MU] *= at[AMPLITUDE] * u + at[STEP] * INVERSE_ROOT_2PI;
        slope[SIGMA] = slope[MU] * u;
        double model = FLOOR;
        EACH(row, AMPLITUDE, N) model += at[row] * slope[row];
        const double weight = 1 / model, ratio = count * weight;
        total += model - count + (ratio > 0 ? count * log(ratio) : 0.0);
        EACH(row, 0, N) {
            fit.score[row] += slope[row] * (ratio - 1);
            const double weighted = slope[row] * weight;
            EACH(column, 0, row + 1) fit.information[row][column] += weighted * slope[column];
        }
    }
    return 2 * total;
}

// Cholesky factor over the parameters in the bit mask `free`, with its diagonal inverted. The
// others, and any that the data cannot tell from those before it, get a column of zeros.
__device__ __forceinline__ void factorise(
    const Fit& fit, u32 free, double damping, Triangle& factor
) {
    EACH(row, 0, N) EACH(column, 0, row + 1) {
        double rest = fit.information[row][column] * (row == column ? 1 + damping : 1.0);
        EACH(inner, 0, column) rest -= factor[row][inner] * factor[column][inner];
        if (column < row) {
            factor[row][column] = rest * factor[column][column];
        } else {
            const bool is_known = (free >> row & 1) && rest > 1e-12 * fit.information[row][row];
            factor[row][row] = is_known ? 1 / sqrt(rest) : 0.0;
        }
    }
}

// Forward substitution in place. Returns the vector's squared length under the covariance.
__device__ __forceinline__ double whiten(const Triangle& factor, Vector& vector) {
    double length = 0;
    EACH(row, 0, N) {
        EACH(inner, 0, row) vector[row] -= factor[row][inner] * vector[inner];
        vector[row] *= factor[row][row];
        length += vector[row] * vector[row];
    }
    return length;
}

// Sets the step from fit.at, and returns the fall in deviance that the quadratic model expects.
// A parameter that the gradient presses against zero is held there. So is the first that the step
// would take below zero, and then the others are solved for again.
__device__ __forceinline__ double solve(const Fit& fit, int n_free, double damping, Vector& step) {
    const auto information = [&](int a, int b) { return fit.information[max(a, b)][min(a, b)]; };
    u32 free = (1u << n_free) - 1;
    EACH(row, STEP, N) if (fit.at[row] == 0 && fit.score[row] < 0) free &= ~(1u << row);
    while (true) {
        Triangle factor;
        factorise(fit, free, damping, factor);
        EACH(row, 0, N) {
            step[row] = fit.score[row];
            EACH(held, STEP, N) {
                if (!(free >> held & 1)) step[row] += information(row, held) * fit.at[held];
            }
        }
        whiten(factor, step);
        EACH(back, 0, N) {
            const int row = N - 1 - back;
            EACH(outer, row + 1, N) step[row] -= factor[outer][row] * step[outer];
            step[row] *= factor[row][row];
        }
        int first = 0;
        double soonest = 1;
        EACH(row, STEP, N) {
            const double at = fit.at[row];
            if (!(free >> row & 1)) {
                step[row] = -at;
            } else if (at + soonest * step[row] < 0) {
                first = row, soonest = at / -step[row];
            }
        }
        if (!first) break;
        free &= ~(1u << first);
    }
    double fall = 0;
    EACH(row, 0, N) {
        fall += 2 * step[row] * fit.score[row];
        EACH(column, 0, N) fall -= step[row] * information(row, column) * step[column];
    }
    return fall;
}

// Moves fit.at to the optimum, and returns whether it got there. Keeping a second Fit to fall
// back on would spill registers, so after a failed step the last good point is evaluated again.
__device__ __forceinline__ bool maximise(
    const Spectrum& spectrum, int n_free, Fit& fit, double& deviance
) {
    const double last_bin = spectrum.n_bins - 1;
    double expected = 0, damping = 0;
    Vector best, step;
    EACH(row, 0, N) best[row] = fit.at[row];
    deviance = HUGE_NUMBER;
    bool is_retreat = false;
#pragma unroll 1
    for (int evaluations = 0;;) {
        const double reached = evaluate(spectrum, fit);
        if (!is_retreat) {
            ++evaluations;
            const double fall = deviance - reached;
            if (fall > expected / 4) damping = damping > LEAST_DAMPING ? damping / 4 : 0.0;
            else damping = fmax(4 * damping, LEAST_DAMPING);
            if (!(fall > 0)) {
                EACH(row, 0, N) fit.at[row] = best[row];
                is_retreat = true;
                continue;
            }
            deviance = reached;
            EACH(row, 0, N) best[row] = fit.at[row];
        }
        is_retreat = false;
#pragma unroll 1
        for (int is_damped = 0; is_damped <= (damping != 0); ++is_damped) {
            expected = solve(fit, n_free, is_damped * damping, step);
            if (is_damped) break;
            if (fabs(expected) < TOLERANCE) return true;
            const bool is_inside = 0 < best[MU] && best[MU] < last_bin;
            if (best[SIGMA] == MIN_SIGMA_BINS / 2 || !is_inside) return false;
            if (evaluations >= MAX_EVALUATIONS) return false;
        }
        Vector& trial = fit.at;
        const double mu = best[MU], sigma = best[SIGMA];
        EACH(row, 0, N) trial[row] = fmax(best[row] + step[row], 0.0);
        trial[MU] = fmax(fmin(trial[MU], fmin(mu + 2 * sigma, last_bin)), mu - 2 * sigma);
        trial[SIGMA] = fmin(trial[SIGMA], fmin(2 * sigma, last_bin));
        trial[SIGMA] = fmax(trial[SIGMA], fmax(sigma / 2, MIN_SIGMA_BINS / 2));
        trial[AMPLITUDE] = fmax(trial[AMPLITUDE], best[AMPLITUDE] / 4);
    }
}

// The public parameters, and their errors by propagating the covariance.
__device__ __forceinline__ void report(
    const Fit& fit, int n_free, int n_bins, double first_center, double bin_width,
    double (&result)[N_OUTPUTS]
) {
    Triangle factor;
    factorise(fit, (1u << n_free) - 1, 0, factor);
    // Each depends on two fitted parameters at most, which are given with their derivatives.
    const auto put = [&](int output, double value, int one, double by_one, int two, double by_two) {
        Vector gradient;
        EACH(row, 0, N) gradient[row] = row == one ? by_one : row == two ? by_two : 0.0;
        result[output] = value;
        result[N + output] = sqrt(whiten(factor, gradient));
    };
    const Vector& at = fit.at;
    const double sharing = at[STEP] / at[AMPLITUDE], per_span = 1 / ((n_bins - 1) * bin_width);
    const double p1 = (at[LOW] - at[HIGH]) * per_span, spans_to_zero = first_center * per_span;
    put(0, first_center + at[MU] * bin_width, MU, bin_width, SIGMA, 0);
    put(1, at[SIGMA] * bin_width, SIGMA, bin_width, MU, 0);
    put(2, at[AMPLITUDE], AMPLITUDE, 1, MU, 0);
    put(3, sharing, STEP, 1 / at[AMPLITUDE], AMPLITUDE, -sharing / at[AMPLITUDE]);
    put(4, at[LOW] + p1 * first_center, LOW, 1 + spans_to_zero, HIGH, -spans_to_zero);
    put(5, p1, LOW, per_span, HIGH, -per_span);
}

__device__ __forceinline__ u8 judge(const Vector& at, double error, int n_bins, bool converged) {
    if (at[SIGMA] < MIN_SIGMA_BINS) return UNRESOLVED;
    if (at[MU] - at[SIGMA] < -0.5 || at[MU] + at[SIGMA] > n_bins - 0.5) return AT_EDGE;
    if (!(error > 0 && at[AMPLITUDE] > MIN_SIGNIFICANCE * error)) return NO_PEAK;
    return converged ? OK : NOT_CONVERGED;
}

// One thread per pixel. Transposing here makes every later read coalesce, and leaves the fit
// with one dtype. A negative count turns the total into NaN.
template <typename Count>
__global__ void __launch_bounds__(256, 4) accumulate_bins(
    const Count* __restrict__ counts, u64 n_pixels, u32 pitch, u32 first_bin, u32 n_bins,
    double* __restrict__ running
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Count* const bins = counts + pixel * pitch + first_bin;
    double total = running[pixel] = 0;
#pragma unroll 8
    for (u32 bin = 0; bin < n_bins; ++bin) {
        const double count = widen(bins[bin]);
        total += count < 0 ? not_a_number() : count;
        running[(bin + 1) * n_pixels + pixel] = total;
    }
}

// One thread per pixel. It fills column first_pixel + its own of the outputs.
__global__ void __launch_bounds__(64, 4) fit_pixels(
    const double* __restrict__ running, u64 n_pixels, i32 n_bins, i32 n_free,
    double first_center, double bin_width,
    u64 first_pixel, u64 pitch, double* __restrict__ results, u8* __restrict__ status
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    const Spectrum spectrum{running + pixel, n_pixels, n_bins};
    const double total = spectrum.below(n_bins);
    double result[N_OUTPUTS] = {};
    u8 outcome = TOO_FEW_COUNTS;
    if (MIN_COUNTS <= total && total < MAX_COUNTS) {
        Fit fit;
        const double contrast = guess(spectrum, n_free, fit.at);
        if (contrast >= MIN_CONTRAST * MIN_CONTRAST) {
            double deviance;
            const bool converged = maximise(spectrum, n_free, fit, deviance);
            report(fit, n_free, n_bins, first_center, bin_width, result);
            result[N_OUTPUTS - 1] = fmax(deviance, 0.0);
            outcome = judge(fit.at, result[N + AMPLITUDE], n_bins, converged);
        }
        if (outcome != OK && contrast < PLAIN_CONTRAST * PLAIN_CONTRAST) outcome = NO_PEAK;
    }
    status[first_pixel + pixel] = outcome;
    EACH(output, 0, N_OUTPUTS) {
        const double value = outcome == OK ? result[output] : not_a_number();
        results[output * pitch + first_pixel + pixel] = value;
    }
}

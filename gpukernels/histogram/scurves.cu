// An S-curve fit in each pixel. scurve_shape.py describes the parameters and constants, and
// numba_kernels/scurve_fitting.py is the same algorithm, step for step.
//
//   counts    (n_steps, n_pixels)      per frame
//   n_frames  (n_steps, frames_pitch)  a column for each pixel, or one for all
//   results   (N_OUTPUTS, pitch)       the fields of ScurveFit
//
// Floors, reasoned and not measured:
//   as_doubles, fit_scans (S-curves): per step: 8 B in and 32 B of scratch. Per step on the edge
//       and iteration: 24 B, an exponential, an erfc, a root and 27 sums. Limit: float64 rate, and
//       divergence between pixels' iterations. Host waits: one for the results.
#include "scurve_search.cuh"

enum : int {
    THRESHOLD, NOISE, HEIGHT, SLOPE, BEND, OFFSET, DIRECTION,
    THRESHOLD_ERROR, NOISE_ERROR, PLATEAU_ERROR, SLOPE_ERROR, CHI2, DOF, N_OUTPUTS
};
enum : u8 { OK, TOO_FEW_COUNTS, NO_EDGE, AT_EDGE, UNRESOLVED, NOT_CONVERGED, MISFIT, TOO_FEW_STEPS };

constexpr int STEP_MODEL = 15, CLOUD_MODEL = 31;
constexpr int MIN_STEPS = 8;
constexpr double CLOUD_SCALE = 3.8138;
constexpr double VARIANCE_FLOOR = 0.25;
constexpr double NEEDED_PLATEAU = 2.5, NEEDED_BASELINE = 2.0;
constexpr double TRIM = 0.75;
constexpr int MAX_TRIMS = 4;
constexpr int MAX_ITERATIONS = 40;
constexpr double TOLERANCE = 1e-3;
constexpr double MAX_RESIDUAL = 0.04;
constexpr double MODEL_ERROR = 0.15;

constexpr double MAX_U = 7.0;
constexpr double INVERSE_ROOT_2 = 0.70710678118654752;
constexpr double INVERSE_ROOT_2PI = 0.39894228040143268;

// Every loop over parameters is unrolled, so that these stay in registers.
#define EACH(index, from, to) _Pragma("unroll") for (int index = from; index < to; ++index)
using Triangle = double[N][N];  // only column <= row is used

struct Fit {
    Vector at, score;
    Triangle information;
    double chi2, dof, squares;
    double last_model, last_excess;
    int first, stop, free;
    double per_pulse;
};

__device__ __forceinline__ void evaluate(const Scan& scan, Fit& fit) {
    const Vector& at = fit.at;
    const double per_sigma = 1 / at[SIGMA];
    fit.chi2 = fit.dof = fit.squares = 0;
    EACH(row, 0, N) {
        fit.score[row] = 0;
        EACH(column, 0, row + 1) fit.information[row][column] = 0;
    }
    for (int index = fit.first; index < fit.stop; ++index) {
        const double u = fmax((scan.x(index) - at[MU]) * per_sigma, -MAX_U);
        const double gauss = INVERSE_ROOT_2PI * exp(-u * u / 2);
        const double step = erfc(-u * INVERSE_ROOT_2) / 2, ramp = u * step + gauss;
        const double root = sqrt(step * ramp), cloud = CLOUD_SCALE * root;
        const double cloud_slope = (gauss * ramp + step * step) / root * (CLOUD_SCALE / 2);
        const double f = step * at[PLATEAU] + cloud * at[CLOUD] + ramp * at[RAMP] + at[BACKGROUND];
        const double by_mu =
            -per_sigma * (gauss * at[PLATEAU] + cloud_slope * at[CLOUD] + step * at[RAMP]);
        const double frames = scan.frames(index);
        const double variance = frames * fmax(f * (1 - f * fit.per_pulse), 0.0);
        const double share = 1 / (variance + VARIANCE_FLOOR), weight = frames * frames * share;
        const double residual = scan.y(index) - f;
        const Vector slopes = {by_mu, by_mu * u, step, 1, cloud, ramp};
        EACH(row, 0, N) {
            const double weighted = weight * slopes[row];
            fit.score[row] += weighted * residual;
            EACH(column, 0, row + 1) fit.information[row][column] += weighted * slopes[column];
        }
        fit.chi2 += weight * residual * residual;
        fit.dof += variance * share;
        fit.squares += residual * residual;
        fit.last_model = f;
        fit.last_excess = weight * residual * fabs(residual);
    }
}

// L D L', with 1 / D on the diagonal. That is 0 for a parameter that is held.
__device__ __forceinline__ void factorise(const Triangle& information, int free, Triangle& factor) {
    EACH(row, 0, N) {
        Vector scaled;
        double pivot = information[row][row] * (1 + 1e-10);
        EACH(column, 0, row) {
            scaled[column] = information[row][column];
            EACH(inner, 0, column) scaled[column] -= scaled[inner] * factor[column][inner];
            factor[row][column] = scaled[column] * factor[column][column];
            pivot -= scaled[column] * factor[row][column];
        }
        factor[row][row] = free >> row & 1 ? 1 / pivot : 0;
    }
}

// Multiplies `move` by the covariance. Returns its product with what it was.
__device__ __forceinline__ double solve(const Triangle& factor, Vector& move) {
    double product = 0;
    EACH(row, 0, N) {
        EACH(column, 0, row) move[row] -= factor[row][column] * move[column];
        product += move[row] * move[row] * factor[row][row];
    }
    EACH(back, 0, N) {
        const int row = N - 1 - back;
        move[row] *= factor[row][row];
        EACH(column, row + 1, N) move[row] -= factor[column][row] * move[column];
    }
    return product;
}

// The next move, holding at zero what would go below. Returns its squared length in errors.
__device__ __forceinline__ double propose(const Fit& fit, int free, Vector& move) {
    while (true) {
        Triangle factor;
        factorise(fit.information, free, factor);
        EACH(index, 0, N) move[index] = fit.score[index];
        const double length = solve(factor, move);
        int held = 0;
        EACH(index, PLATEAU, N) if (fit.at[index] == 0 && move[index] < 0) held = 1 << index;
        if (!(held & free)) return length;
        free &= ~held;
    }
}

__device__ __forceinline__ bool maximise(const Scan& scan, Fit& fit) {
    Vector& at = fit.at;
    double pace = 1, last = HUGE_NUMBER;
    for (int iteration = 0; iteration < MAX_ITERATIONS; ++iteration) {
        evaluate(scan, fit);
        Vector move;
        const double length = propose(fit, fit.free, move);
        if (!(length >= TOLERANCE * fmax(1.0, fit.chi2 / (fit.stop - fit.first))))
            return length >= 0;
        if (length > 0.8 * last) pace = fmax(pace / 2, 0.25);
        last = length;
        double scale = fmin(pace, at[SIGMA] / fmax(fabs(move[MU]), 2 * fabs(move[SIGMA])));
        int bound = -1;
        EACH(index, PLATEAU, N) {
            if (index != BACKGROUND && at[index] + scale * move[index] < 0) {
                scale = -at[index] / move[index];
                bound = index;
                last = HUGE_NUMBER;
            }
        }
        EACH(index, 0, N) at[index] = index == bound ? 0 : at[index] + scale * move[index];
        at[BACKGROUND] = fmax(at[BACKGROUND], 0.0);
    }
    return false;
}

// That of the sum of the parameters whose bits are set.
__device__ __forceinline__ double variance_of(const Triangle& factor, int chosen) {
    Vector sum;
    EACH(index, 0, N) sum[index] = chosen >> index & 1;
    return solve(factor, sum);
}

__device__ __forceinline__ void report(const Fit& fit, double direction, double* result) {
    const Vector& at = fit.at;
    const double sigma = at[SIGMA], slope = at[CLOUD] + at[RAMP];
    const double dof = fmax(fit.dof - __popc(fit.free & ~(1 << BACKGROUND)), 1.0);
    const double widening = fmax(1.0, fit.chi2 / dof);
    const double in_tail = CLOUD_SCALE * sqrt(3.0) * at[CLOUD] + 3 * at[RAMP];
    Triangle factor;
    factorise(fit.information, fit.free, factor);
    const double whole = fmax(at[PLATEAU] - sqrt(variance_of(factor, 1 << PLATEAU)), 0.0);
    const double shared = in_tail > 0 ? in_tail / (in_tail + whole) : 0;
    const double doubt = MODEL_ERROR * shared / (1.1 - shared);
    const auto error = [&](int chosen, double of_model) {
        return sqrt(widening * variance_of(factor, chosen) + of_model * of_model);
    };
    result[THRESHOLD] = direction * at[MU];
    result[NOISE] = sigma;
    result[HEIGHT] = at[PLATEAU];
    result[SLOPE] = slope / sigma;
    result[BEND] = slope > 0 ? at[CLOUD] / slope : 0;
    result[OFFSET] = at[BACKGROUND];
    result[DIRECTION] = direction;
    result[THRESHOLD_ERROR] = error(1 << MU, doubt * sigma);
    result[NOISE_ERROR] = error(1 << SIGMA, doubt * sigma / 4);
    result[PLATEAU_ERROR] = error(1 << PLATEAU, doubt * at[PLATEAU] / 2);
    result[SLOPE_ERROR] = error(1 << CLOUD | 1 << RAMP, 0) / sigma;
    result[CHI2] = fit.chi2;
    result[DOF] = dof;
}

__device__ __forceinline__ u8 judge(
    const Scan& scan, const Fit& fit, const double* result, bool converged
) {
    const double mu = fit.at[MU], sigma = fit.at[SIGMA], chi2 = fit.chi2, dof = result[DOF];
    bool has_foot = false, has_shoulder = false;
    for (int at = fit.first; at < fit.stop; ++at) {
        const double beyond = scan.x(at) - mu;
        has_foot |= -2 * sigma < beyond && beyond <= 0;
        has_shoulder |= 0 < beyond && beyond < 2 * sigma;
    }
    if (!(has_foot && has_shoulder)) return UNRESOLVED;
    const double baseline = 10 * fit.at[BACKGROUND] > fit.at[PLATEAU] ? REACH : NEEDED_BASELINE;
    if (scan.x(fit.stop - 1) < mu + NEEDED_PLATEAU * sigma || scan.x(0) > mu - baseline * sigma)
        return AT_EDGE;
    if (!converged) return NOT_CONVERGED;
    const double allowed = MAX_RESIDUAL * (fit.last_model - fit.at[BACKGROUND]);
    const bool is_large = fit.squares > (fit.stop - fit.first) * allowed * allowed;
    if (is_large && chi2 > dof + 6 * sqrt(2 * dof) + 10) return MISFIT;
    if (fit.per_pulse > 0 && chi2 > 5 * dof + 30) return MISFIT;
    if (!(result[PLATEAU_ERROR] < fit.at[PLATEAU])) return NO_EDGE;
    return result[NOISE_ERROR] < sigma / 2 ? OK : UNRESOLVED;
}

__device__ __forceinline__ u8 fit_scan(Scan& scan, int free, double saturation, double* result) {
    if (scan.n < MIN_STEPS) return TOO_FEW_STEPS;
    double top = 0, most = 0;
    for (int at = 0; at < scan.n; ++at) {
        top = fmax(top, scan.y(at));
        most = fmax(most, scan.y(at) * scan.frames(at));
    }
    if (most < MIN_COUNTS) return TOO_FEW_COUNTS;
    const double direction = turn_to_rise(scan, top);
    scan.n = steps_before_saturation(scan, top, saturation);
    Fit fit = {};
    const Vector& at = fit.at;
    double reach = 0, plateau_end = 0;
    if (scan.n < MIN_STEPS || !find_edge(scan, fit.at, reach)) return NO_EDGE;
    fit.free = free;
    if (const double pulses = find_pulses(scan, at, plateau_end)) {
        fit.per_pulse = 1 / pulses;
        fit.free = STEP_MODEL;
        reach = fmin(plateau_end, at[MU] + REACH * at[SIGMA]);
    }
    int &first = fit.first, &stop = fit.stop;
    stop = scan.n;
    while (stop > MIN_STEPS && scan.x(stop - 1) > reach) --stop;
    while (stop - first > MIN_STEPS && scan.x(first) < at[MU] - REACH * at[SIGMA]) ++first;

    bool converged;
    for (int trims = 0;;) {
        converged = maximise(scan, fit);
        Vector move;
        if (converged && fit.free == CLOUD_MODEL && propose(fit, fit.free | 1 << RAMP, move) > 9) {
            fit.free |= 1 << RAMP;
            continue;
        }
        reach = scan.x(stop - 1) - TRIM * at[SIGMA];
        const bool has_room =
            stop - first > MIN_STEPS && reach > at[MU] + NEEDED_PLATEAU * at[SIGMA];
        if (!(fit.last_excess > 2.5 * 2.5 && has_room && trims++ < MAX_TRIMS)) break;
        while (stop - first > MIN_STEPS && scan.x(stop - 1) > reach) --stop;
    }
    report(fit, direction, result);
    return judge(scan, fit, result, converged);
}

// One thread per sample. It leaves the fit, which is slow to compile, with one dtype.
template <typename Sample>
__global__ void __launch_bounds__(256, 4) as_doubles(
    const Sample* __restrict__ samples, u64 n_samples, double* __restrict__ doubles
) {
    const u64 index = global_thread_index();
    if (index < n_samples) doubles[index] = double(samples[index]);
}

// One thread per pixel, with its own column of the scratch: no two share anything. It fills
// column first_pixel + its own of the outputs.
__global__ void __launch_bounds__(64, 4) fit_scans(
    const double* __restrict__ counts, const double* __restrict__ n_frames, u64 n_pixels,
    u64 frames_pitch, i32 n_steps, const double* __restrict__ values, const i64* __restrict__ order,
    i32 free, double saturation, double* __restrict__ scratch,
    u64 first_pixel, u64 pitch, double* __restrict__ results, u8* __restrict__ status
) {
    const u64 pixel = global_thread_index();
    if (pixel >= n_pixels) return;
    Scan scan{scratch + pixel, n_pixels, 0};
    for (int rank = 0; rank < n_steps; ++rank) {
        const u64 step = order[rank];
        const double y = counts[step * n_pixels + pixel];
        const double frames = n_frames[step * frames_pitch + (frames_pitch > 1 ? pixel : 0)];
        if (0 <= y && y < MAX_COUNTS && 0 < frames && frames < MAX_COUNTS) {
            scan.x(scan.n) = values[step];
            scan.y(scan.n) = y;
            scan.frames(scan.n++) = frames;
        }
    }
    drop_glitches(scan);
    double result[N_OUTPUTS] = {};
    const u8 outcome = fit_scan(scan, free, saturation, result);
    status[first_pixel + pixel] = outcome;
    EACH(output, 0, N_OUTPUTS) {
        const double value = outcome == OK ? result[output] : not_a_number();
        results[output * pitch + first_pixel + pixel] = value;
    }
}

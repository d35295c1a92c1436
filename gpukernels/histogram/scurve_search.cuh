// Prepares one pixel's scan for the fit. numba_kernels/scurve_search.py is the same, step for
// step, and gives the reasons.
#include "../device/types.cuh"

constexpr int N = 6;
enum : int { MU, SIGMA, PLATEAU, BACKGROUND, CLOUD, RAMP };
using Vector = double[N];

constexpr double MIN_COUNTS = 8.0, MAX_COUNTS = 1e100;
constexpr double PLATEAU_RATIO = 1.7;
constexpr double REACH = 6.0, NOISE_MARGIN = 2.0;
constexpr double GLITCH_COUNTS = 30.0, SURE_COUNTS = 200.0;
constexpr double CHANCE = 1e-6;
constexpr double HUGE_NUMBER = 1e300;

// A pixel's column of the scratch (n_steps, 4, n_pixels), so that a warp's accesses coalesce.
struct Scan {
    double* column;
    u64 n_pixels;
    int n;

    __device__ __forceinline__ double& cell(int at, int row) const {
        return column[(u64(at) * 4 + row) * n_pixels];
    }
    __device__ __forceinline__ double& x(int at) const { return cell(at, 0); }
    __device__ __forceinline__ double& y(int at) const { return cell(at, 1); }
    __device__ __forceinline__ double& frames(int at) const { return cell(at, 2); }
    __device__ __forceinline__ double& envelope(int at) const { return cell(at, 3); }
};

__device__ __forceinline__ void drop_glitches(Scan& scan) {
    int kept = scan.n > 0;
    for (int at = 1; at < scan.n; ++at) {
        const double y = scan.y(at), weight = scan.frames(at);
        if (at < scan.n - 1) {
            const double before = scan.y(kept - 1), after = scan.y(at + 1);
            const bool is_blank = y == 0 && fmin(before, after) * weight > GLITCH_COUNTS;
            if (is_blank || (y - 5 * fmax(before, after)) * weight > GLITCH_COUNTS) continue;
        }
        scan.x(kept) = scan.x(at);
        scan.y(kept) = y;
        scan.frames(kept++) = weight;
    }
    scan.n = kept;
}

// Puts the quiet end first. Returns the direction, by which x has been multiplied.
__device__ __forceinline__ double turn_to_rise(const Scan& scan, double top) {
    const int n = scan.n;
    const double first = scan.y(0) + scan.y(1), last = scan.y(n - 2) + scan.y(n - 1);
    const double lit = fmax(first, last) / 2;
    bool rises = last > first;
    if (3 * lit < top) {
        double logs = 0, log_moment = 0, total = 0, moment = 0, n_lit = 0;
        for (int at = 0; at < n; ++at) {
            const double y = scan.y(at), logarithm = log(1 + y);
            n_lit += y > 0;
            logs += logarithm;
            log_moment += logarithm * at;
            total += y;
            moment += y * at;
        }
        if (3 * lit < exp(logs / n_lit) || lit <= fmin(first, last))
            rises = log_moment * total < moment * logs;
    }
    if (rises) return 1;
    for (int at = 0; at < (n + 1) / 2; ++at) {
        for (int row = 0; row < 3; ++row) {
            const double sign = row ? 1 : -1;
            const double near = scan.cell(at, row), far = scan.cell(n - 1 - at, row);
            scan.cell(at, row) = sign * far;
            scan.cell(n - 1 - at, row) = sign * near;
        }
    }
    return -1;
}

__device__ __forceinline__ int steps_before_saturation(
    const Scan& scan, double top, double saturation
) {
    const u64 whole = u64(fmin(top, 0x1p53));
    const bool is_full = top >= 255 && top == double(whole) && (whole & (whole + 1)) == 0;
    for (int at = 0; at < scan.n; ++at) {
        const double y = scan.y(at);
        if (y >= saturation || (is_full && y == top && at + 1 < scan.n && scan.y(at + 1) == top))
            return at;
    }
    return scan.n;
}

__device__ __forceinline__ double crossing(const Scan& scan, int at, double level) {
    const double share = (scan.envelope(at) - level) / (scan.envelope(at) - scan.envelope(at - 1));
    return scan.x(at) - share * (scan.x(at) - scan.x(at - 1));
}

// Fills in starting values and the x at which to stop fitting. Returns whether there is an edge.
__device__ __forceinline__ bool find_edge(const Scan& scan, Vector& guess, double& stop) {
    const double base = scan.envelope(0) = (scan.y(0) + scan.y(1)) / 2;
    int eighth = 1, half = 1;
    bool is_chosen = false, is_sure = false;
    double level = base, start_height = 0, mu = 0, sigma = 0, seen = 0;
    for (int at = 1; at < scan.n; ++at) {
        const double a = scan.y(at - 1), b = scan.y(at), c = scan.y(at + (at + 1 < scan.n));
        level = scan.envelope(at) = fmax(level, fmax(fmin(a, b), fmin(fmax(a, b), c)));
        const double height = level - base, frames = scan.frames(at), x = scan.x(at);
        const double excess = height * frames - MIN_COUNTS;
        if (excess < 0 || excess * excess < 36 * base * frames) continue;
        while (scan.envelope(eighth) < base + height / 8) ++eighth;
        while (scan.envelope(half) < base + height / 2) ++half;
        const double middle = crossing(scan, half, base + height / 2);
        const double width = middle - crossing(scan, eighth, base + height / 8);
        if (x - middle < PLATEAU_RATIO * width) continue;
        const bool is_next = height > 2.5 * start_height && middle > mu + 2 * sigma;
        if (is_next || (!is_sure && height > 1.25 * start_height)) {
            start_height = height;
            mu = middle;
            sigma = width / 1.15;
            is_chosen = false;
            seen = 0;
        }
        seen += height * frames;
        if (!is_chosen && (!is_sure || height > 1.1 * start_height)) {
            is_chosen = true;
            is_sure = false;
            guess[MU] = mu;
            guess[SIGMA] = sigma;
            guess[PLATEAU] = start_height;
        }
        if (is_chosen) {
            const bool is_long = x - middle > 2.5 * width || height * frames > SURE_COUNTS;
            is_sure |= is_long && seen > SURE_COUNTS;
            stop = x;
        }
    }
    if (start_height == 0) return false;
    guess[BACKGROUND] = base;
    if (stop < scan.x(scan.n - 1)) stop -= NOISE_MARGIN * guess[SIGMA];
    stop = fmin(stop, guess[MU] + REACH * guess[SIGMA]);
    return true;
}

// The number of test pulses, or 0 if the counts scatter. Sets where their plateau ends.
__device__ __forceinline__ double find_pulses(const Scan& scan, const Vector& guess, double& end) {
    int run = 0;
    for (int at = 1; at <= scan.n; ++at) {
        const double y = scan.y(at - 1);
        if (at < scan.n && scan.y(at) == y) {
            ++run;
            continue;
        }
        const bool is_top = run > 1 && y == scan.envelope(at - 1) && y >= guess[PLATEAU];
        if (is_top && run * log(0.16 / (y * scan.frames(at - 1))) < 2 * log(CHANCE)) {
            end = scan.x(at - 1);
            return y;
        }
        if (y > 1.5 * guess[PLATEAU] + guess[BACKGROUND]) break;
        run = 0;
    }
    return 0;
}

// A tabulated response fitted to each pixel's zero peak and photon peak. spectrum_layout.py and
// response.py describe the constants, and numba_kernels/spectra.py is the same algorithm.
//
//   running  (n_bins + 1, n_pixels)     running sums of the counts, from peaks.cu
//   inputs   (pitch, N_INPUTS)
//   table    (3, N_WIDTHS, n_points)    pairs: without the rate, and growing with it
//   results  (N_RESULTS, pitch)
//
// A thread fits a pixel on its own: two parameters leave nine sums, all in registers. Neighbours
// have much the same width, so a warp's look-ups stay within a few rows of the table.
//
// Floors, reasoned and not measured:
//   fit_responses: per bin and iteration: 8 cached loads from the table, a logarithm and 10 sums.
//       Limit: float64 rate. Host waits: one for the results.
#include "samples.cuh"

enum : int { UNDER, OVER, ORIGIN, OFFSET, DIVISOR, N_INPUTS };
enum : int { POSITION, POSITION_ERROR, WIDTH, WIDTH_ERROR, SCALE, COUNTS, CHI2, FIRST, STOP, OF_ZERO };
enum : int { RATE = 2 * OF_ZERO, HITS, SAMPLES, N_RESULTS };
enum : int { ZERO, PHOTON, BELOW };
enum : u8 { OK, TOO_FEW_COUNTS, NO_PEAK, AT_EDGE, UNRESOLVED, NOT_CONVERGED };

constexpr double START = -1, SPAN = 4, LOWEST = -0.9, HIGHEST = 2.3;
constexpr int N_WIDTHS = 48;
constexpr double MIN_COUNTS = 10.0, MAX_COUNTS = 1e100, MIN_SIGMA_BINS = 0.4;
constexpr double TALL = 0.2, LEAST_INSIDE = 0.15, ZERO_REACH = 3.0, CLEARANCE = 4.0;
constexpr double WINDOW_LOW = 0.6, WINDOW_HIGH = 1.35;
constexpr double BOX = 3.0, MIN_FALL = 9.0, MIN_STRAY_FALL = 20.0, NEAR = 0.2, SLOPE_PENALTY = 4.0;
constexpr double MAX_RELATIVE_RATE = 8.0, MAX_OCCUPANCY = 0.95;
constexpr int MAX_STEPS = 40;
constexpr double LAST_STEP = 0.25;

struct Search {
    bool has_zero;
    double zero_sigma, sigma, distance, lead, rate;
    bool has_window;
    int first, stop;
};

struct Table {
    const double* values;
    int n_points;
    double log_width, log_step;
};

struct Pixel {
    const double* running;
    u64 n_pixels;
    int n_bins;
    double xmin, span, offset, divisor;

    __device__ __forceinline__ double below(int bin) const {
        return __ldg(running + bin * n_pixels);
    }
    __device__ __forceinline__ double sum(int from, int to) const {
        return below(to) - below(from);
    }
    // The first bin whose centre is at or above x.
    __device__ __forceinline__ int bin_from(double x) const {
        return int(ceil(fmax(0.0, fmin(x, double(n_bins)))));
    }
    // The lowest whole number that was counted in this bin or above.
    __device__ __forceinline__ double first_whole(int bin) const {
        const double edge = xmin + (bin * span) / n_bins, about = edge * divisor + offset;
        const double whole = ceil(about - 1e-6);
        return whole - about < 1e-6 && (whole - offset) / divisor < edge ? whole + 1 : whole;
    }
};

// One column of the results.
struct Outputs {
    double* values;
    u64 pitch;

    __device__ __forceinline__ double& operator[](int output) const {
        return values[output * pitch];
    }
};

// The signed square of how many standard errors one box of bins stands above another.
__device__ __forceinline__ double excess(double inside, int n_inside, double beside, int n_beside) {
    const double lead = inside * n_beside - beside * n_inside;
    return lead * fabs(lead) / ((inside + beside + 1) * n_inside * n_beside);
}

// Roughly where the lowest tall peak is, or NaN if it lies below the bins.
__device__ __forceinline__ double find_zero(
    const Pixel& pixel, double underflow, double origin, double sigma
) {
    const int box = max(1, min(int(2 * sigma + 0.5), pixel.n_bins));
    const int stride = 1 + box / 4, last = pixel.n_bins - box;
    double tallest = 0;
    for (int start = 0; start <= last; start += stride) {
        tallest = fmax(tallest, pixel.sum(start, start + box));
    }
    int begin = 0;
    if (underflow >= TALL * tallest) {
        const double inside = pixel.below(box);
        if (inside < LEAST_INSIDE * underflow || origin < -CLEARANCE * sigma) return not_a_number();
        if (inside < 1.5 * underflow) return -0.5;
    } else {
        while (pixel.sum(begin, begin + box) < TALL * tallest) begin += stride;
    }
    double best = -1;
    int found = begin;
    for (int start = begin; start <= min(begin + 2 * box, last); ++start) {
        const double inside = pixel.sum(start, start + box);
        if (inside > best) best = inside, found = start;
    }
    return found + (box - 1) / 2.0;
}

// Returns the score of the best fall from `first` to `last`, and sets the first bin after it.
__device__ __forceinline__ double find_fall(
    const Pixel& pixel, int box, int floor_bin, int first, int last, int& found
) {
    double best = 0;
    found = first;
    last = min(last, pixel.n_bins - 1);
#pragma unroll 1
    for (int edge = max(first, floor_bin + box + (box + 1) / 2); edge <= last; edge += 1 + box / 5) {
        const double inside = pixel.sum(edge - box, edge);
        if (inside <= best) continue;
        const int before = max(edge - 2 * box, floor_bin), after = min(edge + box, pixel.n_bins);
        const double rise = excess(inside, box, pixel.sum(before, edge - box), edge - box - before);
        const double score = excess(inside, box, pixel.sum(edge, after), after - edge)
            + SLOPE_PENALTY * fmin(rise, 0.0);
        if (score > best) best = score, found = edge;
    }
    return best;
}

struct Entry {
    double value, by_photons, by_row;
};

__device__ __forceinline__ Entry look_up(
    const Table& table, int plane, double level, double rate, double photons
) {
    const double steps = table.n_points / SPAN;
    const double place = fmax(0.0, fmin((photons - START) * steps, table.n_points - 2.0));
    const int row = int(level), at = int(place);
    const double between = level - row, part = place - at;
    const double* const narrow = table.values + 2 * ((plane * N_WIDTHS + row) * table.n_points + at);
    const double* const wide = narrow + 2 * table.n_points;
    const auto mixed = [&](const double* pair) { return __ldg(pair) + rate * __ldg(pair + 1); };
    const double left = mixed(narrow), slope = mixed(narrow + 2) - left;
    const double wide_left = mixed(wide), wide_slope = mixed(wide + 2) - wide_left;
    const double value = left + part * slope, by_row = wide_left + part * wide_slope - value;
    return {value + between * by_row, (slope + between * (wide_slope - slope)) * steps, by_row};
}

// a is the curve's log derivative by its position, and b by its width.
struct Sums {
    double total, area, score_a, score_b, a, b, aa, ab, bb, logs;

    __device__ __forceinline__ void add(
        double count, double share, const Entry& entry, double by_position
    ) {
        const double weight = entry.value * share, inverse = 1 / entry.value;
        const double by_a = entry.by_photons * by_position * inverse, by_b = entry.by_row * inverse;
        total += count, area += weight;
        score_a += count * by_a, score_b += count * by_b;
        a += weight * by_a, b += weight * by_b;
        aa += weight * by_a * by_a, ab += weight * by_a * by_b, bb += weight * by_b * by_b;
        if (count > 0) logs += count * log(count / fmax(weight, 1e-100));
    }
};

// Fits bins `first` to `stop`, and `underflow` unless it is negative. Returns whether it converged.
__device__ __forceinline__ bool fit_peak(
    const Pixel& pixel, const Table& table, int plane, double rate, double zero, double distance,
    double sigma, double underflow, int first, int stop, const Outputs& peak
) {
    const double last_row = N_WIDTHS - 1.000001;
    const bool is_whole = pixel.divisor > 0;
    const double per_whole = pixel.n_bins / (pixel.span * pixel.divisor);
    const double start = pixel.xmin * pixel.divisor + pixel.offset;
    double level = (log(sigma / distance) - table.log_width) / table.log_step;
    level = fmax(0.0, fmin(level, last_row));
#pragma unroll 1
    for (int iteration = 0; iteration < MAX_STEPS; ++iteration) {
        const double per_bin = 1 / distance;
        Sums sums{};
        double low = is_whole ? pixel.first_whole(first) : 0, before = pixel.below(first);
        if (underflow >= 0) {
            const double edge = is_whole ? (low - 0.5 - start) * per_whole - 0.5 : first - 0.5;
            const Entry entry = look_up(table, BELOW, level, rate, (edge - zero) * per_bin);
            sums.add(underflow, distance, entry, -per_bin);
        }
#pragma unroll 1
        for (int bin = first; bin < stop; ++bin) {
            double x = bin, share = 1;
            if (is_whole) {
                const double high = pixel.first_whole(bin + 1);
                x = ((low + high - 1) / 2 - start) * per_whole - 0.5;
                share = (high - low) * per_whole;
                low = high;
            }
            const double through = pixel.below(bin + 1), photons = (x - zero) * per_bin;
            const Entry entry = look_up(table, plane, level, rate, photons);
            sums.add(through - before, share, entry, plane == PHOTON ? -per_bin * photons : -per_bin);
            before = through;
        }
        const double scale = sums.total / sums.area;
        const double score_a = sums.score_a - scale * sums.a, score_b = sums.score_b - scale * sums.b;
        const double aa = scale * (sums.aa - sums.a * sums.a / sums.area);
        const double ab = scale * (sums.ab - sums.a * sums.b / sums.area);
        const double bb = scale * (sums.bb - sums.b * sums.b / sums.area);
        const double determinant = aa * bb - ab * ab;
        if (!(determinant > 0)) return false;
        const double move = (bb * score_a - ab * score_b) / determinant;
        const double broaden = (aa * score_b - ab * score_a) / determinant;
        const double fall = move * score_a + broaden * score_b;
        sigma = distance * exp(table.log_width + level * table.log_step);
        const double reach = fmax(fabs(move) / sigma, 2 * fabs(broaden) * table.log_step);
        // Where the model is poor, whole steps may swing about the optimum.
        const double length = 1 / fmax(reach, 1.0 + iteration / 8);
        if (plane == PHOTON) distance = fmax(distance + length * move, distance / 2);
        else zero += length * move;
        level = fmax(0.0, fmin(level + length * broaden, last_row));
        sigma = distance * exp(table.log_width + level * table.log_step);
        peak[POSITION] = plane == PHOTON ? zero + distance : zero;
        peak[WIDTH] = sigma;
        if (fall < LAST_STEP || reach < 1e-3) {
            peak[POSITION_ERROR] = sqrt(bb / determinant);
            peak[WIDTH_ERROR] = sqrt(aa / determinant) * table.log_step * sigma;
            peak[SCALE] = scale;
            peak[COUNTS] = sums.total;
            peak[CHI2] = fmax(2 * (sums.logs - sums.total * log(scale)) - fall, 0.0);
            return true;
        }
    }
    return false;
}

__device__ __forceinline__ u8 fit_pixel(
    const Pixel& pixel, const double* given, const Search& search, const Table& table,
    const Outputs& result
) {
    const double underflow = given[UNDER], origin = given[ORIGIN];
    for (int output = 0; output < N_RESULTS; ++output) result[output] = not_a_number();
    const double total = pixel.below(pixel.n_bins), through = total + given[OVER];
    result[SAMPLES] = through + underflow;
    result[HITS] = through - pixel.below(search.first);
    if (!(MIN_COUNTS <= total && total < MAX_COUNTS)) return TOO_FEW_COUNTS;
    double zero = not_a_number();
    if (search.has_zero) zero = find_zero(pixel, underflow, origin, search.zero_sigma);
    const bool holds_zero = zero == zero;
    if (!holds_zero) zero = origin;
    if (zero != zero) return NO_PEAK;

    const int box = max(2, int(BOX * search.sigma + 0.5)), floor_bin = pixel.bin_from(zero);
    double clear = zero + CLEARANCE * search.zero_sigma;
    const int lowest = max(search.first + box / 2, pixel.bin_from(clear) + 1);
    const double usual = zero + search.distance + search.lead, around = NEAR * search.distance;
    const int low_edge = max(lowest, pixel.bin_from(usual - around));
    const int high_edge = min(search.stop, pixel.bin_from(usual + around));
    int edge, stray_edge;
    double score = find_fall(pixel, box, floor_bin, low_edge, high_edge, edge);
    const double stray = find_fall(pixel, box, floor_bin, lowest, search.stop, stray_edge);
    if (stray > fmax(2 * score, MIN_STRAY_FALL)) score = stray, edge = stray_edge;
    double distance = edge - 0.5 - search.lead - zero;
    const bool is_found = score >= MIN_FALL && distance > 0;
    if (!is_found) distance = search.distance;
    const double above = through - pixel.below(pixel.bin_from(zero + distance / 2));
    const double own_rate = -log(1 - fmin(above / (through + underflow), MAX_OCCUPANCY));
    result[RATE] = own_rate;
    const double rate = search.rate > 0 ? fmin(own_rate / search.rate, MAX_RELATIVE_RATE) : 1.0;

    u8 outcome = OK;
#pragma unroll 1
    for (int plane = holds_zero ? ZERO : PHOTON; plane <= PHOTON; ++plane) {
        const Outputs peak{&result[plane == ZERO ? int(OF_ZERO) : 0], result.pitch};
        const double sigma = plane == ZERO ? search.zero_sigma : search.sigma;
        double below = -1;
        int first, stop;
        if (plane == ZERO) {
            const double reach = fmax(fmin(ZERO_REACH * sigma, -LOWEST * distance), 2.1);
            first = pixel.bin_from(zero - reach), stop = pixel.bin_from(zero + reach);
            if (zero - reach < -1) below = underflow;
        } else {
            double low = clear, high = zero + HIGHEST * distance;
            if (!search.has_window) {
                low = fmax(low, zero + fmin(WINDOW_LOW * distance, distance - CLEARANCE * sigma));
                high = fmin(high, zero + fmax(WINDOW_HIGH * distance, distance + CLEARANCE * sigma));
            }
            first = max(search.first, pixel.bin_from(low));
            stop = max(first, min(search.stop, pixel.bin_from(high)));
            result[HITS] = through - pixel.below(first);
        }
        peak[FIRST] = first;
        peak[STOP] = stop;
        if (plane == PHOTON && pixel.sum(first, stop) < MIN_COUNTS) return TOO_FEW_COUNTS;
        if (plane == PHOTON && !is_found) return NO_PEAK;
        const bool converged = stop > first
            && fit_peak(pixel, table, plane, rate, zero, distance, sigma, below, first, stop, peak);
        const double position = peak[POSITION], width = peak[WIDTH];
        if (plane == PHOTON) {
            if (width < MIN_SIGMA_BINS) return UNRESOLVED;
            if (position - width < first - 0.5 || position + width > stop - 0.5) return AT_EDGE;
            if (!converged) outcome = NOT_CONVERGED;
        } else if (converged && width >= MIN_SIGMA_BINS && position + 1.5 * width > -0.5) {
            distance = fmax(distance + zero - position, distance / 2);
            zero = position, clear = position + CLEARANCE * width;
        } else {
            // The pedestal may stand in for a peak that the bins cannot show, but for no other.
            const bool is_hidden = below >= 0 || width < MIN_SIGMA_BINS || sigma < MIN_SIGMA_BINS;
            peak[POSITION] = not_a_number();
            if (is_hidden && origin == origin) {
                distance = fmax(distance + zero - origin, distance / 2);
                zero = origin;
            } else {
                outcome = NOT_CONVERGED;
            }
        }
    }
    return outcome;
}

// One thread per pixel. It takes row first_pixel + its own of the inputs, and fills that column.
__global__ void __launch_bounds__(64, 4) fit_responses(
    const double* __restrict__ running, u64 n_pixels, i32 n_bins,
    const double* __restrict__ inputs, double xmin, double xmax,
    i32 has_zero, double zero_sigma, double sigma, double distance, double lead, double rate,
    i32 has_window, i32 first, i32 stop,
    const double* __restrict__ table, i32 n_points, double log_width, double log_step,
    u64 first_pixel, u64 pitch, double* __restrict__ results, u8* __restrict__ status
) {
    const u64 index = global_thread_index();
    if (index >= n_pixels) return;
    const double* const given = inputs + (first_pixel + index) * N_INPUTS;
    const Pixel pixel{
        running + index, n_pixels, n_bins, xmin, xmax - xmin, given[OFFSET], given[DIVISOR]
    };
    const Search search{
        has_zero != 0, zero_sigma, sigma, distance, lead, rate, has_window != 0, first, stop
    };
    status[first_pixel + index] = fit_pixel(
        pixel, given, search, Table{table, n_points, log_width, log_step},
        Outputs{results + first_pixel + index, pitch}
    );
}

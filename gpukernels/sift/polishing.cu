// The polish, for many pairs at once; polishing.py describes it, and the steps are those of
// cpu_polishing.py. NaN marks pixels that do not count.
//
// Floors, reasoned and not measured:
//   measure_bulk, despike: up to 20 passes over 8,192 to 32,768 samples; then the pixel in and 4 B
//       out. Limit: latency of one block; then L1 loads. Host waits: none with CuPy frames; with
//       NumPy, one for a frame of over 1 MiB.
//   resample, sum_products, advance: per pixel and step: 16 B, and about 200 operations. Per pair
//       and step: the eigenvectors of up to 8 x 8. Limit: L1 loads (36 taps). Host waits: one per
//       batch of pairs of the same shapes. All 20 steps are queued, and a pair that has settled
//       skips the rest.
#include "eigen.cuh"
#include "statistics.cuh"

constexpr i32 TERMS = 9, PRODUCTS = TERMS * (TERMS + 1) / 2;
constexpr i32 GAIN = 6, OFFSET = 7, RESIDUAL = 8;  // The terms after the six affine ones.
constexpr float SPIKE = 4, GAIN_SLACK = 0.4f;
constexpr double SETTLED_PIXELS = 1e-3, FEWEST_PIXELS = 100, LEAST_CORRELATION = 0.25, TUKEY = 5;
constexpr double LONGEST_STRIDE = 20, WORST_CONDITION = 1e6;
constexpr i32 ROWS_PER_THREAD = 4;

enum Outcome : u32 { UNDER_WAY, SETTLED, LOST };

// How far one pair has come. It is cuda_polishing._STATE. Each kernel skips a pair that has an
// outcome, so the host queues the most steps that any could need, and never has to ask.
struct State {
    double matrix[2][3], start[2][3], max_shift, gain, offset, noise, stride, last_travel[8];
    u32 reference, outcome;
};

__device__ __forceinline__ const State& state_of(const double* states, u32 pair) {
    return reinterpret_cast<const State*>(states)[pair];
}

// One block finds the mean, and one over the deviation, of every `step`-th row and column, with
// the outer twentieths clipped.
__global__ void __launch_bounds__(1024, 1) measure_bulk(
    const u8* __restrict__ image, u32 kind, u32 channels, u32 height, u32 width, u32 step,
    double* __restrict__ sample, double* __restrict__ levels
) {
    const u32 columns = (width + step - 1) / step, size = (height + step - 1) / step * columns;
    for (u32 k = threadIdx.x; k < size; k += blockDim.x) {
        const u64 pixel = (u64(k / columns) * width + k % columns) * step;
        sample[k] = read_grey(image, kind, channels, pixel);
    }
    const auto for_each = [&](auto visit) {
        for (u32 k = threadIdx.x; k < size; k += blockDim.x) {
            if (is_finite(sample[k])) visit(sample[k]);
        }
    };
    const auto sum_of = [&](auto term) {
        double sum[1] = {};
        for_each([&](double value) { sum[0] += term(value); });
        block_sums(sum, size);
        return sum[0];
    };
    const u32 count = u32(sum_of([](double) { return 1.0; }));
    double centre = 0, scale = 1;
    if (count) {
        const double low = at_rank(count / 20, for_each).value;
        const double high = at_rank(count - 1 - count / 20, for_each).value;
        const auto deviation = [&](double value) { return fmin(fmax(value, low), high) - centre; };
        centre = sum_of(deviation) / count;
        const double squares = sum_of([&](double x) { return deviation(x) * deviation(x); });
        if (low < high) scale = 1 / sqrt(squares / count);
    }
    if (threadIdx.x == 0) levels[0] = centre, levels[1] = scale;
}

// One thread per pixel scales it, and flattens it if it is far outside the range of its neighbours.
__global__ void __launch_bounds__(256, 4) despike(
    const u8* __restrict__ image, u32 kind, u32 channels, i32 height, i32 width,
    const double* __restrict__ levels, const u8* __restrict__ mask, u32 mask_kind, bool has_mask,
    float* __restrict__ plane
) {
    const i32 x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    const i64 pixel = i64(y) * width + x;
    const bool on_rim = x == 0 || y == 0 || x == width - 1 || y == height - 1;
    float own = not_a_number(), low = own, high = own;
    if (!on_rim && !(has_mask && read_sample(mask, mask_kind, pixel) == 0)) {
#pragma unroll 1
        for (i32 k = 0; k < 9; ++k) {
            const double grey =
                read_grey(image, kind, channels, pixel + i64(k / 3 - 1) * width + k % 3 - 1);
            const float value = float((grey - levels[0]) * levels[1]);
            if (k == 4) own = value;
            else low = fminf(low, value), high = fmaxf(high, value);
        }
    }
    const float slack = SPIKE * (high - low);
    plane[pixel] = own > high + slack || own < low - slack ? 0.5f * (low + high) : own;
}

// For the pixels from -2 to 3: a cubic B-spline, blurred by [1 2 1].
__device__ __forceinline__ void spline_weights(float t, float (&weights)[6]) {
    const float s = 1 - t;
    const float spline[] = {
        0, 0, s * s * s, 4 - t * t * (6 - 3 * t), 4 - s * s * (6 - 3 * s), t * t * t, 0, 0
    };
#pragma unroll
    for (i32 k = 0; k < 6; ++k)
        weights[k] = (spline[k] + 2 * spline[k + 1] + spline[k + 2]) * (1.0f / 24);
}

__device__ __forceinline__ float
smoothed_at(const float* plane, i32 height, i32 width, double x, double y) {
    if (!(x >= 2 && x < width - 3 && y >= 2 && y < height - 3)) return not_a_number();
    const i32 left = i32(x), top = i32(y);
    float across[6], down[6], value = 0;
    spline_weights(float(x - left), across);
    spline_weights(float(y - top), down);
#pragma unroll
    for (i32 j = 0; j < 6; ++j) {
        const float* const first = plane + i64(top - 2 + j) * width + left - 2;
        float line = 0;
#pragma unroll
        for (i32 i = 0; i < 6; ++i) line += across[i] * first[i];
        value += down[j] * line;
    }
    return value;
}

// out(p) = plane(M p), smoothed, for pair blockIdx.z. A thread takes a few pixels of one column.
__global__ void __launch_bounds__(256, 4) resample(
    const float* __restrict__ planes, i32 height, i32 width, const double* __restrict__ states,
    float* __restrict__ out, i32 out_height, i32 out_width
) {
    const State& state = state_of(states, blockIdx.z);
    const i32 column = blockIdx.x * blockDim.x + threadIdx.x;
    if (state.outcome != UNDER_WAY || column >= out_width) return;
    const float* const plane = planes + i64(blockIdx.z) * height * width;
    const auto& m = state.matrix;
    const i32 top = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS_PER_THREAD;
#pragma unroll 1
    for (i32 row = top; row < min(top + ROWS_PER_THREAD, out_height); ++row) {
        const double x = m[0][0] * column + (m[0][1] * row + m[0][2]);
        const double y = m[1][0] * column + (m[1][1] * row + m[1][2]);
        out[(i64(blockIdx.z) * out_height + row) * out_width + column] =
            smoothed_at(plane, height, width, x, y);
    }
}

// One warp per inner row of pair blockIdx.y adds up the weighted products of its pixels' terms.
// `row_sums` gets the upper triangle for each such row, so no order is left to chance.
__global__ void __launch_bounds__(128, 4) sum_products(
    const float* __restrict__ references, const float* __restrict__ all_moved, i32 height,
    i32 width, const double* __restrict__ states, float* __restrict__ row_sums
) {
    const State& state = state_of(states, blockIdx.y);
    const i32 y = i32(global_thread_index() / WARP_SIZE) + 1, lane = lane_index();
    if (state.outcome != UNDER_WAY || y >= height - 1) return;
    const float* const reference = references + i64(state.reference) * height * width;
    const float* const moved = all_moved + i64(blockIdx.y) * height * width;
    float* const sums = row_sums + i64(blockIdx.y) * (height - 2) * PRODUCTS;
    const float gain = float(state.gain), offset = float(state.offset), noise = float(state.noise);
    float own[PRODUCTS] = {};
    for (i32 x = lane + 1; x < width - 1; x += WARP_SIZE) {
        const float *const ours = reference + i64(y) * width + x, *const theirs =
                                                                      moved + i64(y) * width + x;
        const float ax = 0.5f * gain * (ours[1] - ours[-1]),
                    ay = 0.5f * gain * (ours[width] - ours[-width]);
        const float bx = 0.5f * (theirs[1] - theirs[-1]),
                    by = 0.5f * (theirs[width] - theirs[-width]);
        const float expected = gain * *ours, seen = *theirs - offset, difference = seen - expected;
        const float disagreement = (ax - bx) * (ax - bx) + (ay - by) * (ay - by);
        const float by_shift = fminf(ax * ax + ay * ay, bx * bx + by * by) - 0.5f * disagreement;
        const float by_gain = GAIN_SLACK * GAIN_SLACK * fminf(expected * expected, seen * seen);
        const float limit = noise * noise + by_shift + by_gain;
        if (!(difference * difference < limit)) continue;  // also skips any NaN
        const float root = 1 - difference * difference / limit;
        const float gx = root * 0.5f * (ax + bx), gy = root * 0.5f * (ay + by);
        const float u = x - 0.5f * (width - 1), v = y - 0.5f * (height - 1);
        const float level = root * (*ours + 0.5f / gain * difference);
        const float terms[TERMS] = {gx * u, gx * v, gx,   gy * u,           gy * v,
                                    gy,     level,  root, root * difference};
        i32 k = 0;
#pragma unroll
        for (i32 i = 0; i < TERMS; ++i) {
#pragma unroll
            for (i32 j = i; j < TERMS; ++j) own[k++] += terms[i] * terms[j];
        }
    }
#pragma unroll
    for (i32 k = 0; k < PRODUCTS; ++k) {
        const float total = warp_sum(own[k]);
        if (lane == k % 32) sums[i64(y - 1) * PRODUCTS + k] = total;
    }
}

// The small work of a step, in shared memory. `normal` is scaled to a diagonal of ones.
struct Equations {
    double sums[TERMS][TERMS], scales[TERMS], right[TERMS], step[TERMS];
    Eigenproblem normal;

    // The rows of `basis` are the directions that a step may take in the terms before RESIDUAL.
    __device__ double product(const double* basis, u32 row, u32 column) const {
        double sum = 0;
        for (u32 i = 0; i < RESIDUAL; ++i) {
            for (u32 j = 0; j < RESIDUAL; ++j)
                sum += basis[row * RESIDUAL + i] * sums[i][j] * basis[column * RESIDUAL + j];
        }
        return sum;
    }

    // The first `size` lanes of a warp call this.
    __device__ void decompose(const double* basis, u32 size) {
        const u32 row = lane_index();
        scales[row] = sqrt(product(basis, row, row));
        double sum = 0;
        for (u32 i = 0; i < RESIDUAL; ++i) sum += basis[row * RESIDUAL + i] * sums[i][RESIDUAL];
        right[row] = sum / scales[row];
        __syncwarp((1u << size) - 1);
        for (u32 column = 0; column < size; ++column) {
            normal.matrix[row][column] = product(basis, min(row, column), max(row, column)) /
                                         (scales[row] * scales[column]);
        }
        normal.solve(size);
    }

    // Fills in `step`. Returns the fall in the squared residuals, or NaN if the step is not fixed.
    __device__ double solve(const double* basis, u32 size) {
        double least = infinity(), most = 0, gained = 0;
        for (u32 i = 0; i < RESIDUAL; ++i) step[i] = 0;
        for (u32 k = 0; k < size; ++k) {
            const double value = normal.matrix[k][k];
            least = fmin(least, fabs(value)), most = fmax(most, fabs(value));
            double along = 0;
            for (u32 row = 0; row < size; ++row) along += normal.vectors[row][k] * right[row];
            gained += along * along / value;
            for (u32 row = 0; row < size; ++row) {
                const double length = along / value * normal.vectors[row][k] / scales[row];
                for (u32 i = 0; i < RESIDUAL; ++i) step[i] += length * basis[row * RESIDUAL + i];
            }
        }
        return most <= WORST_CONDITION * least ? gained : not_a_number();
    }

    __device__ double correlation(double gain) const {
        const double mean_part = sums[GAIN][OFFSET] * sums[GAIN][OFFSET] / sums[OFFSET][OFFSET];
        const double of_sum = 4 * gain * gain * (sums[GAIN][GAIN] - mean_part);
        return (of_sum - sums[RESIDUAL][RESIDUAL]) / (of_sum + sums[RESIDUAL][RESIDUAL]);
    }
};

// The matrix of a small change about the centre: `stride` times the step, backwards.
struct Motion {
    double at[2][3];

    __device__ Motion(const double* step, double stride, bool is_rigid, double right, double foot) {
#pragma unroll
        for (u32 k = 0; k < 6; ++k) at[k / 3][k % 3] = (k / 3 == k % 3) - stride * step[k];
        const double length = is_rigid ? sqrt(at[0][0] * at[0][0] + at[0][1] * at[0][1]) : 1;
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            at[i][0] /= length, at[i][1] /= length;
            at[i][2] += ((i ? foot : right) - (at[i][0] * right + at[i][1] * foot)) / 2;
        }
    }
};

// Coordinate k % 2 of where `matrix` takes corner k / 2.
__device__ __forceinline__ double
corner_at(const double (&matrix)[2][3], u32 k, double right, double foot) {
    return matrix[k % 2][0] * (k & 2 ? right : 0) + matrix[k % 2][1] * (k & 4 ? foot : 0) +
           matrix[k % 2][2];
}

__device__ __forceinline__ Outcome take_step(
    State& state, const Equations& equations, double gained, u32 done, bool is_rigid, double right,
    double foot
) {
    const double weight = equations.sums[OFFSET][OFFSET];
    const double squares = equations.sums[RESIDUAL][RESIDUAL];
    if (!(weight > FEWEST_PIXELS && is_finite(gained) && is_finite(squares))) return LOST;
    const double variance = fmax(squares - gained, 0.0) / weight, unmoved[2][3] = {{1}, {0, 1}};
    const Motion plain(equations.step, 1, is_rigid, right, foot);
    double along_last = 0, last_squared = 0, farthest = 0;
#pragma unroll
    for (u32 k = 0; k < 8; ++k) {
        const double travel =
            corner_at(plain.at, k, right, foot) - corner_at(unmoved, k, right, foot);
        along_last += travel * state.last_travel[k];
        last_squared += state.last_travel[k] * state.last_travel[k];
        farthest = fmax(farthest, fabs(travel));
        state.last_travel[k] = travel;
    }
    if (done > 1) {
        const double longer = state.stride / fmax(1 - along_last / last_squared, 0.25);
        state.stride = fmin(fmax(longer, 1.0), LONGEST_STRIDE);
    }
    const Motion motion(equations.step, state.stride, is_rigid, right, foot);
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
        const double x = state.matrix[i][0], y = state.matrix[i][1], shift = state.matrix[i][2];
#pragma unroll
        for (u32 j = 0; j < 3; ++j)
            state.matrix[i][j] = x * motion.at[0][j] + y * motion.at[1][j] + (j == 2 ? shift : 0);
    }
    state.gain += equations.step[GAIN];
    state.offset += equations.step[OFFSET];
    state.noise = fmax(TUKEY * sqrt(variance), 1e-3);
    if (state.gain <= 0) return LOST;
    for (u32 k = 0; k < 8; ++k) {
        const double so_far =
            corner_at(state.matrix, k, right, foot) - corner_at(state.start, k, right, foot);
        if (fabs(so_far) > state.max_shift) return LOST;
    }
    const bool is_lost_in_noise = done > 1 && state.stride * gained < variance;
    if (!is_lost_in_noise && !(done && state.stride * farthest < SETTLED_PIXELS)) return UNDER_WAY;
    return equations.correlation(state.gain) > LEAST_CORRELATION ? SETTLED : LOST;
}

// A block for each pair: a thread for each product adds the rows in float64, a few lanes decompose
// the normal equations, and the first takes the step. `done` steps came before.
__global__ void __launch_bounds__(64, 1) advance(
    const float* __restrict__ row_sums, i32 height, i32 width, const double* __restrict__ basis,
    u32 basis_size, bool is_rigid, u32 done, double* __restrict__ states
) {
    __shared__ Equations equations;
    State& state = reinterpret_cast<State*>(states)[blockIdx.x];
    if (state.outcome != UNDER_WAY) return;
    if (threadIdx.x < PRODUCTS) {
        const float* const own = row_sums + i64(blockIdx.x) * (height - 2) * PRODUCTS + threadIdx.x;
        double sum = 0;
#pragma unroll 16
        for (i32 row = 0; row < height - 2; ++row) sum += own[i64(row) * PRODUCTS];
        u32 i = 0, j = threadIdx.x;
        while (j >= TERMS) j -= TERMS - ++i;
        equations.sums[i][j] = equations.sums[j][i] = sum;
    }
    __syncthreads();
    if (threadIdx.x < basis_size) equations.decompose(basis, basis_size);
    __syncthreads();
    if (threadIdx.x == 0) {
        const double gained = equations.solve(basis, basis_size);
        state.outcome = take_step(state, equations, gained, done, is_rigid, width - 1, height - 1);
    }
}

// The pixel work of the polish; polishing.py describes it. NaN marks pixels that do not count.
#include "samples.cuh"
#include "../device/collectives.cuh"

constexpr i32 TERMS = 9;
constexpr float SPIKE = 4, GAIN_SLACK = 0.4f;

// One thread per pixel scales it, and flattens it if it is far outside the range of its neighbours.
__global__ void __launch_bounds__(256, 4) despike(
    const u8* __restrict__ image, u32 kind, u32 channels, i32 height, i32 width, double centre,
    double scale, const u8* __restrict__ mask, u32 mask_kind, bool has_mask,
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
            const float value = float((grey - centre) * scale);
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

// One thread per output pixel: out(p) = plane(M p), smoothed.
__global__ void __launch_bounds__(256, 4) resample(
    const float* __restrict__ plane, i32 height, i32 width, double xx, double xy, double xt,
    double yx, double yy, double yt, float* __restrict__ out, i32 out_height, i32 out_width
) {
    const i32 column = blockIdx.x * blockDim.x + threadIdx.x,
              row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= out_width || row >= out_height) return;
    const double x = xx * column + (xy * row + xt), y = yx * column + (yy * row + yt);
    float value = not_a_number();
    if (x >= 2 && x < width - 3 && y >= 2 && y < height - 3) {
        const i32 left = i32(x), top = i32(y);
        float across[6], down[6];
        spline_weights(float(x - left), across);
        spline_weights(float(y - top), down);
        value = 0;
#pragma unroll
        for (i32 j = 0; j < 6; ++j) {
            const float* const first = plane + i64(top - 2 + j) * width + left - 2;
            float line = 0;
#pragma unroll
            for (i32 i = 0; i < 6; ++i) line += across[i] * first[i];
            value += down[j] * line;
        }
    }
    out[i64(row) * out_width + column] = value;
}

// One warp per inner row adds up the weighted products of its pixels' terms. `sums` gets the upper
// triangle for each such row; the host adds the rows in float64, so no order is left to chance.
__global__ void __launch_bounds__(128, 4) sum_products(
    const float* __restrict__ reference, const float* __restrict__ moved, i32 height, i32 width,
    float gain, float offset, float noise, float* __restrict__ sums
) {
    constexpr i32 PRODUCTS = TERMS * (TERMS + 1) / 2;
    const i32 y = i32(global_thread_index() / WARP_SIZE) + 1, lane = lane_index();
    if (y >= height - 1) return;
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

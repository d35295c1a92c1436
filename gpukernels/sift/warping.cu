// Warping: out(p) = frame(M (p + field(p))). The weights are float64; a texture unit's have 8 bits.
//
// Floors, reasoned and not measured:
//   warp_frames: one sample in and one out; about 25 float64 operations. Limit: memory bandwidth,
//       or float64 on consumer cards. Host waits: none with CuPy frames; with NumPy, one for the
//       result and one for frames of over 1 MiB.
//   fit_splines: one sample in and 8 B out. Tiles of 32 x 32 are filtered along both axes in 48 KB
//       of shared memory. Limit: float64 rate, and reading each tile's halo.
#include "samples.cuh"

// These follow resampling.py.
constexpr double SNAP = 1e-9, HAIR = 2e-3;
constexpr i32 SPLINE_RADIUS = 16;
enum Interpolation : u32 { NEAREST, LINEAR, CUBIC };

constexpr i32 TILE = 32, HALOED = TILE + 2 * SPLINE_RADIUS;

__device__ __forceinline__ u16 to_half(float value) {
    const u32 bits = __float_as_uint(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size >= 0x7f800000) return u16(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (size < 0x38800000) return u16(sign | __float2int_rn(fabsf(value) * 0x1p24f));
    return u16(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);  // ties go to even
}

__device__ __forceinline__ void copy_sample(
    u8* target, u64 to, const u8* source, u64 from, u32 size
) {
    if (size == 1) target[to] = source[from];
    else if (size == 2)
        reinterpret_cast<u16*>(target)[to] = reinterpret_cast<const u16*>(source)[from];
    else if (size == 4)
        reinterpret_cast<u32*>(target)[to] = reinterpret_cast<const u32*>(source)[from];
    else reinterpret_cast<u64*>(target)[to] = reinterpret_cast<const u64*>(source)[from];
}

// `ceiling` is the largest double that the integer type holds.
__device__ __forceinline__ void write_sample(
    u8* target, u64 to, u32 kind, u32 size, double value, double ceiling
) {
    u64 bits;
    if (kind == F64) bits = bit_cast<u64>(value);
    else if (kind == F32) bits = __float_as_uint(float(value));
    else if (kind == F16) bits = to_half(float(value));
    else bits = value < 0 ? u64(i64(rint(value))) : u64(fmin(rint(value), ceiling));
    if (size == 1) target[to] = u8(bits);
    else if (size == 2) reinterpret_cast<u16*>(target)[to] = u16(bits);
    else if (size == 4) reinterpret_cast<u32*>(target)[to] = u32(bits);
    else reinterpret_cast<u64*>(target)[to] = bits;
}

// The place within 0 .. length - 1 that `at` is the mirror image of.
__device__ __forceinline__ i32 mirrored(i32 at, i32 length) {
    if (u32(at) < u32(length)) return at;
    if (length == 1) return 0;
    const i32 period = 2 * (length - 1), phase = (at < 0 ? -at : at) % period;
    return phase < length ? phase : period - phase;
}

// The last finite value on the way out stands in for one that is not, so that a gap stays its size.
__device__ __forceinline__ double spline_filter(const double* centre, i32 stride) {
    constexpr double ROOT_3 = 1.7320508075688772, POLE = ROOT_3 - 2;
    double before = *centre, after = before, tap = ROOT_3, sum = tap * before;
#pragma unroll
    for (i32 k = 1; k <= SPLINE_RADIUS; ++k) {
        const double earlier = centre[-k * stride], later = centre[k * stride];
        if (is_finite(earlier)) before = earlier;
        if (is_finite(later)) after = later;
        tap *= k < SPLINE_RADIUS ? POLE : POLE / (1 - POLE);
        sum += tap * (before + after);
    }
    return sum;
}

// A block of 32 x 8 threads owns a tile of one frame, and filters it along both axes in shared
// memory. Frames lie along grid z. `splines` is (frame, channel, row, column).
__global__ void __launch_bounds__(256, 2) fit_splines(
    const u8* __restrict__ frames, u32 kind, u32 channels, i32 height, i32 width,
    double* __restrict__ splines
) {
    __shared__ double samples[HALOED][HALOED], along_rows[HALOED][TILE];
    const i32 left = blockIdx.x * TILE, top = blockIdx.y * TILE, x = threadIdx.x;
    for (u32 channel = 0; channel < channels; ++channel) {
        for (i32 y = threadIdx.y; y < HALOED; y += blockDim.y) {
            const u64 row = u64(blockIdx.z) * height + mirrored(top + y - SPLINE_RADIUS, height);
            for (i32 at = x; at < HALOED; at += TILE) {
                const u64 pixel = row * width + mirrored(left + at - SPLINE_RADIUS, width);
                samples[y][at] = read_sample(frames, kind, pixel * channels + channel);
            }
        }
        __syncthreads();
        for (i32 y = threadIdx.y; y < HALOED; y += blockDim.y)
            along_rows[y][x] = spline_filter(&samples[y][x + SPLINE_RADIUS], 1);
        __syncthreads();
        double* const plane = splines + (u64(blockIdx.z) * channels + channel) * height * width;
        for (i32 y = threadIdx.y; y < TILE && top + y < height && left + x < width; y += blockDim.y)
            plane[u64(top + y) * width + left + x] =
                spline_filter(&along_rows[0][0] + (y + SPLINE_RADIUS) * TILE + x, TILE);
    }
}

__device__ __forceinline__ void spline_weights(double t, double (&weights)[4]) {
    const double s = 1 - t;
    weights[0] = s * s * s * (1. / 6);
    weights[1] = 2. / 3 - t * t * (1 - t / 2);
    weights[2] = 2. / 3 - s * s * (1 - s / 2);
    weights[3] = t * t * t * (1. / 6);
}

__device__ __forceinline__ double spline_at(
    const double* plane, i32 height, i32 width, i32 top, i32 left, double down, double across
) {
    double of_rows[4], of_columns[4], value = 0;
    spline_weights(down, of_rows);
    spline_weights(across, of_columns);
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
        const double* const row = plane + u64(mirrored(top + i - 1, height)) * width;
        double sum = 0;
#pragma unroll
        for (i32 j = 0; j < 4; ++j) sum += of_columns[j] * row[mirrored(left + j - 1, width)];
        value += of_rows[i] * sum;
    }
    return value;
}

// Adds one frame's field to (x, y), which lie at (u, v) in units of nodes.
__device__ __forceinline__ void bend(
    const float* nodes, i32 node_rows, i32 node_cols, double u, double v, double& x, double& y
) {
    u = fmin(fmax(u, 0.), node_cols - 1.), v = fmin(fmax(v, 0.), node_rows - 1.);
    const i32 left = i32(u), right = min(left + 1, node_cols - 1);
    const i32 top = i32(v), bottom = min(top + 1, node_rows - 1);
    const auto shift = [&](i32 axis) {
        const auto in_column = [&](i32 column) {
            const double upper = nodes[2 * (u64(top) * node_cols + column) + axis];
            return upper + (v - top) * (nodes[2 * (u64(bottom) * node_cols + column) + axis] - upper);
        };
        const double first = in_column(left);
        return first + (u - left) * (in_column(right) - first);
    };
    x += shift(0), y += shift(1);
}

// One thread per output pixel, in blocks of 32 x 8 so that a rotated block still reads few cache
// lines. Frames lie along grid z. `fill` is one sample. With no `node_rows`, there is no field.
template <u32 INTERPOLATION>
__global__ void __launch_bounds__(256, 2) warp_frames(
    const u8* __restrict__ frames, u32 kind, u32 size, u32 channels, i32 height, i32 width,
    const double* __restrict__ splines, const double* __restrict__ matrices,
    const float* __restrict__ field, i32 node_rows, i32 node_cols, double nodes_per_pixel,
    i32 margin, const u8* __restrict__ fill, double least, double most, u8* __restrict__ out,
    i32 out_height, i32 out_width
) {
    const i32 column = blockIdx.x * blockDim.x + threadIdx.x,
              row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= out_width || row >= out_height) return;
    double p = column, q = row;
    if (node_rows)
        bend(
            field + 2 * u64(blockIdx.z) * node_rows * node_cols, node_rows, node_cols,
            (column - margin) * nodes_per_pixel, (row - margin) * nodes_per_pixel, p, q
        );
    const double* const m = matrices + 9 * blockIdx.z;
    double x = m[0] * p + (m[1] * q + m[2]), y = m[3] * p + (m[4] * q + m[5]);
    const double w = m[6] * p + (m[7] * q + m[8]);
    if (w != 1) x /= w, y /= w;
    const u64 to = ((u64(blockIdx.z) * out_height + row) * out_width + column) * channels;
    if (!(x > -HAIR && x < width - 1 + HAIR && y > -HAIR && y < height - 1 + HAIR)) {
        for (u32 channel = 0; channel < channels; ++channel)
            copy_sample(out, to + channel, fill, 0, size);
        return;
    }
    x = fmin(fmax(x, 0.), width - 1.), y = fmin(fmax(y, 0.), height - 1.);
    constexpr double ROUNDING = INTERPOLATION == NEAREST ? 0.5 + SNAP : SNAP;
    const i32 left = i32(x + ROUNDING), top = i32(y + ROUNDING);
    const double across = x - left, down = y - top;
    // A neighbour of no weight is not read: it may be NaN, or outside.
    const auto along = [&](u64 at) {
        const double value = read_sample(frames, kind, at);
        return across < SNAP
                   ? value
                   : (1 - across) * value + across * read_sample(frames, kind, at + channels);
    };
    for (u32 channel = 0; channel < channels; ++channel) {
        const u64 from = ((u64(blockIdx.z) * height + top) * width + left) * channels + channel;
        if (INTERPOLATION == NEAREST || (across < SNAP && down < SNAP)) {
            copy_sample(out, to + channel, frames, from, size);
            continue;
        }
        if (INTERPOLATION == CUBIC) {
            const double* const plane =
                splines + (u64(blockIdx.z) * channels + channel) * height * width;
            const double value = spline_at(plane, height, width, top, left, down, across);
            if (is_finite(value)) {  // Beside a gap, the linear value follows.
                write_sample(out, to + channel, kind, size, fmin(fmax(value, least), most), most);
                continue;
            }
        }
        double value = along(from);
        if (down >= SNAP) value = (1 - down) * value + down * along(from + u64(width) * channels);
        write_sample(out, to + channel, kind, size, value, most);
    }
}

// Bilinear warping: out(p) = frame(M p). The weights are float64; a texture unit's have 8 bits.
#include "samples.cuh"

// A place this near to a pixel centre is on it, so that a quarter turn is exact and keeps its
// edges.
constexpr double SNAP = 1e-9;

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

// One thread per output pixel, in blocks of 32 x 8 so that a rotated block still reads few cache
// lines. Frames lie along grid z. `fill` is one sample.
__global__ void __launch_bounds__(256, 3) warp_frames(
    const u8* __restrict__ frames, u32 kind, u32 size, u32 channels, i32 height, i32 width,
    const double* __restrict__ matrices, const u8* __restrict__ fill, double ceiling,
    u8* __restrict__ out, u32 out_height, u32 out_width
) {
    const u32 column = blockIdx.x * blockDim.x + threadIdx.x,
              row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= out_width || row >= out_height) return;
    const double* const m = matrices + 9 * blockIdx.z;
    double x = m[0] * column + (m[1] * row + m[2]), y = m[3] * column + (m[4] * row + m[5]);
    const double w = m[6] * column + (m[7] * row + m[8]);
    if (w != 1) x /= w, y /= w;
    const u64 to = ((u64(blockIdx.z) * out_height + row) * out_width + column) * channels;
    if (!(x > -SNAP && x < width - 1 + SNAP && y > -SNAP && y < height - 1 + SNAP)) {
        for (u32 channel = 0; channel < channels; ++channel)
            copy_sample(out, to + channel, fill, 0, size);
        return;
    }
    const i32 left = i32(x + SNAP), top = i32(y + SNAP);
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
        if (across < SNAP && down < SNAP) {
            copy_sample(out, to + channel, frames, from, size);
            continue;
        }
        double value = along(from);
        if (down >= SNAP) value = (1 - down) * value + down * along(from + u64(width) * channels);
        write_sample(out, to + channel, kind, size, value, ceiling);
    }
}

// Pixels of any real dtype. The dtype is a run-time `kind`, its place in cuda_frames.KINDS: the
// branch is uniform and these kernels wait for memory, so one instance serves all.
#ifndef GPUKERNELS_SIFT_SAMPLES_CUH
#define GPUKERNELS_SIFT_SAMPLES_CUH
#include "../device/types.cuh"

enum Kind : u32 { U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64 };

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(From value) {
    union {
        From from;
        To to;
    } both{value};
    return both.to;
}

__device__ __forceinline__ float from_half(u32 bits) {
    const u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    const u32 widened = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    const float magnitude = exponent ? __uint_as_float(widened) : fraction * 0x1p-24f;
    return bits >> 15 ? -magnitude : magnitude;
}

__device__ __forceinline__ double read_sample(const u8* bytes, u32 kind, u64 index) {
    switch (kind) {
        case U8: return bytes[index];
        case I8: return reinterpret_cast<const i8*>(bytes)[index];
        case U16: return reinterpret_cast<const u16*>(bytes)[index];
        case I16: return reinterpret_cast<const i16*>(bytes)[index];
        case U32: return reinterpret_cast<const u32*>(bytes)[index];
        case I32: return reinterpret_cast<const i32*>(bytes)[index];
        case U64: return double(reinterpret_cast<const u64*>(bytes)[index]);
        case I64: return double(reinterpret_cast<const i64*>(bytes)[index]);
        case F16: return from_half(reinterpret_cast<const u16*>(bytes)[index]);
        case F32: return reinterpret_cast<const float*>(bytes)[index];
        default: return reinterpret_cast<const double*>(bytes)[index];
    }
}

// The brightness of a pixel of one channel, or of three or more: red, green, blue.
__device__ __forceinline__ double read_grey(const u8* bytes, u32 kind, u32 channels, u64 pixel) {
    double grey = 0;
#pragma unroll 1
    for (u32 channel = 0; channel < min(channels, 3u); ++channel) {
        const double weight = channels == 1  ? 1
                              : channel == 0 ? 0.299
                              : channel == 1 ? 0.587
                                             : 0.114;
        grey = __dadd_rn(
            grey, __dmul_rn(weight, read_sample(bytes, kind, pixel * channels + channel))
        );
    }
    return grey;
}

#endif

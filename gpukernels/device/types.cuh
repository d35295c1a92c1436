// Fixed-width integers and special floats. NVRTC has no standard headers to supply them.
#ifndef GPUKERNELS_TYPES_CUH
#define GPUKERNELS_TYPES_CUH

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 WARP_SIZE = 32;

__device__ __forceinline__ u64 global_thread_index() {
    return u64(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }
__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000u); }

__device__ __forceinline__ bool is_finite(double value) {
    return fabs(value) <= 0x1.fffffffffffffp1023;
}

#endif

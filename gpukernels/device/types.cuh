// Fixed-width integers. NVRTC has no standard headers, so there is no <cstdint>.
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

#endif

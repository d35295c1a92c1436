// Floats that need care for the back ends to agree: denormals, zeros and NaN.
#include "../device/types.cuh"

constexpr float NEGLIGIBLE = 0x1p-99f;
// In planes of signals, this marks the invalid.
constexpr u32 MINUS_ZERO = 0x80000000u;

__device__ __forceinline__ float significant(float number) {
    return fabsf(number) < NEGLIGIBLE ? 0.0f : number;
}

// In integers, or the compiler could take one NaN for another.
__device__ __forceinline__ u32 bits_with_plain_nan(float number) {
    return number == number ? __float_as_uint(number) : 0x7fc00000u;
}

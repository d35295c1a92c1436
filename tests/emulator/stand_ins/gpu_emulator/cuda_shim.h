// Enough of CUDA C++ for g++ to compile a kernel against scheduler.cpp.
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include <type_traits>
#include <utility>

// g++ does not check a struct that is passed to a call, so all calls are inlined. That also lets
// a fault inside an intrinsic be traced to its line in the kernel.
// Inline, so that g++ builds only the kernel that a library is made for.
#define __global__ inline __attribute__((flatten))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define EMU_UNCHECKED __attribute__((no_sanitize("thread"), noinline))

extern "C" {
// Constant for the life of a thread, so g++ may drop or merge the calls.
__attribute__((const)) unsigned emu_coordinate(int which, int axis);
__attribute__((const)) unsigned emu_lane();
__attribute__((const)) void* emu_dynamic_shared();
void* emu_static_shared(int declaration, size_t size);
unsigned emu_barrier(int site, bool vote);
void emu_warp_exchange(int operation, uint32_t mask, uint64_t offered, uint64_t* received);
void emu_atomic(void* address, size_t size);
[[noreturn]] void emu_fail(const char* message);
void* emu_memcpy(void* target, const void* source, size_t size);
void* emu_memset(void* target, int value, size_t size);
}

#define EMU_VECTORS(name, T)                                                    \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                          \
    struct name##3 { T x, y, z; };                                              \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                    \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                  \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }          \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(char, signed char) EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(short, short) EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int) EMU_VECTORS(uint, unsigned) EMU_VECTORS(float, float)

namespace emu {

inline uint3 coordinates(int which) {
    return {emu_coordinate(which, 0), emu_coordinate(which, 1), emu_coordinate(which, 2)};
}

template <typename To, typename From>
To bits_as(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

template <typename T>
using Same = std::common_type_t<T>;  // keeps an argument out of template deduction

template <typename T>
T shuffle(int operation, unsigned mask, T value, unsigned source) {
    uint64_t offered[32];
    emu_warp_exchange(operation, mask, bits_as<uint64_t>(value), offered);
    if (!(mask >> source & 1)) emu_fail("shuffle from a lane outside the mask");
    return bits_as<T>(offered[source]);
}

inline unsigned lanes_offering(int operation, unsigned mask, uint64_t offer, uint64_t wanted) {
    uint64_t offered[32];
    emu_warp_exchange(operation, mask, offer, offered);
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < 32; ++lane)
        if (mask >> lane & 1 && offered[lane] == wanted) lanes |= 1u << lane;
    return lanes;
}

template <typename T> EMU_UNCHECKED T peek(T* address) { return *address; }
template <typename T> EMU_UNCHECKED void poke(T* address, T value) { *address = value; }

template <typename T, typename Update>
T atomic(T* address, Update update) {
    emu_atomic(address, sizeof(T));
    const T old = peek(address);
    poke(address, T(update(old)));
    return old;
}

// Atomics wrap around, even signed ones.
template <typename T> T wrapping(T value) { return value; }
inline unsigned wrapping(int value) { return value; }

// Stops the compiler from fusing a multiplication with the addition that follows.
template <typename T> __attribute__((noipa)) T rounded(T value) { return value; }

// Three characters a parameter: by value, to const or to writable memory; NumPy's kind; size.
template <typename T>
EMU_UNCHECKED void describe(char*& text) {
    using Target = std::remove_pointer_t<T>;
    using Value = std::remove_cv_t<Target>;
    *text++ = !std::is_pointer_v<T> ? '=' : std::is_const_v<Target> ? 'r' : 'w';
    *text++ = std::is_same_v<Value, bool> ? 'b' : std::is_floating_point_v<Value> ? 'f'
              : std::is_unsigned_v<Value> ? 'u' : std::is_signed_v<Value> ? 'i' : 'V';
    *text++ = '0' + sizeof(Value);
}

template <typename... Parameters>
void describe_all(void (*)(Parameters...), char* text) {
    (describe<Parameters>(text), ...);
}

template <typename... Parameters, size_t... index>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<index...>) {
    kernel(peek(static_cast<Parameters*>(peek(arguments + index)))...);
}

template <typename... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
    call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

}  // namespace emu

#define threadIdx emu::coordinates(0)
#define blockIdx emu::coordinates(1)
#define blockDim emu::coordinates(2)
#define gridDim emu::coordinates(3)
constexpr int warpSize = 32;

#define memcpy emu_memcpy
#define memset emu_memset

#define __syncthreads() void(emu_barrier(__COUNTER__, false))
#define __syncthreads_count(vote) int(emu_barrier(__COUNTER__, vote))
#define __syncthreads_or(vote) int(emu_barrier(__COUNTER__, vote) != 0)
#define __syncthreads_and(vote) int(emu_barrier(__COUNTER__, !(vote)) == 0)
inline void __syncwarp(unsigned mask = ~0u) { emu_warp_exchange(0, mask, 0, nullptr); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, unsigned width = 32) {
    return emu::shuffle(1, mask, value, emu_lane() / width * width + lane % width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
    return emu::shuffle(2, mask, value, emu_lane() - (emu_lane() % width >= delta ? delta : 0));
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
    return emu::shuffle(3, mask, value, emu_lane() + (emu_lane() % width + delta < width ? delta : 0));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, unsigned width = 32) {
    const unsigned source = emu_lane() ^ flip;
    return emu::shuffle(4, mask, value, source / width <= emu_lane() / width ? source : emu_lane());
}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return emu::lanes_offering(5, mask, vote, 1); }
inline int __any_sync(unsigned mask, bool vote) { return emu::lanes_offering(6, mask, vote, 1) != 0; }
inline int __all_sync(unsigned mask, bool vote) { return emu::lanes_offering(7, mask, vote, 0) == 0; }
template <typename T>
unsigned __match_any_sync(unsigned mask, T value) {
    return emu::lanes_offering(8, mask, emu::bits_as<uint64_t>(value), emu::bits_as<uint64_t>(value));
}

#define EMU_ATOMIC(name, result)                                     \
    template <typename T>                                            \
    T atomic##name(T* address, emu::Same<T> value) {                 \
        return emu::atomic(address, [=](T old) { return result; });  \
    }
EMU_ATOMIC(Add, emu::wrapping(old) + value) EMU_ATOMIC(Sub, emu::wrapping(old) - value)
EMU_ATOMIC(Exch, value)
EMU_ATOMIC(Min, value < old ? value : old) EMU_ATOMIC(Max, value > old ? value : old)
EMU_ATOMIC(And, old & value) EMU_ATOMIC(Or, old | value) EMU_ATOMIC(Xor, old ^ value)
template <typename T>
T atomicCAS(T* address, emu::Same<T> expected, emu::Same<T> value) {
    return emu::atomic(address, [=](T old) { return old == expected ? value : old; });
}

template <typename T> T __ldg(const T* address) { return *address; }

// As in CUDA, a NaN loses to a number.
template <typename A, typename B, typename T = decltype(A() + B())>
T min(A a, B b) { return T(b) < T(a) || a != a ? b : a; }
template <typename A, typename B, typename T = decltype(A() + B())>
T max(A a, B b) { return T(b) > T(a) || a != a ? b : a; }

inline unsigned __float_as_uint(float value) { return emu::bits_as<unsigned>(value); }
inline int __float_as_int(float value) { return emu::bits_as<int>(value); }
inline float __uint_as_float(unsigned bits) { return emu::bits_as<float>(bits); }
inline float __int_as_float(int bits) { return emu::bits_as<float>(bits); }
inline double __longlong_as_double(long long bits) { return emu::bits_as<double>(bits); }
inline int __float2int_rn(float value) { return int(rintf(value)); }
inline int __float2int_rd(float value) { return int(floorf(value)); }
inline float __fmul_rn(float a, float b) { return emu::rounded(a * b); }
inline float __fadd_rn(float a, float b) { return emu::rounded(a) + emu::rounded(b); }
inline double __dmul_rn(double a, double b) { return emu::rounded(a * b); }
inline double __dadd_rn(double a, double b) { return emu::rounded(a) + emu::rounded(b); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}
inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

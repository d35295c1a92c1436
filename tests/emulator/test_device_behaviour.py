"""What device code computes. These hold on the emulator and on a real GPU alike."""

import platform
import re

import numpy as np
import pytest

from tests.emulator.kernels import kernel, switch
from tests.emulator.setup import STAND_INS

pytestmark = pytest.mark.cuda

T = np.arange(64)
LANE, WARP_START = T % 32, T // 32 * 32
ALL = 2**32 - 1

# Each thread sets `r`. `t` is its index; `one` is 1.0f and `tiny` 2^-140, unknown to the compiler.
VALUES = {
    "r = warpSize + blockDim.x + gridDim.x + blockIdx.x;": 97,
    "r = __syncthreads_count(t % 4);": 48,
    "r = 2 * !!__syncthreads_or(t == 40) + !!__syncthreads_or(t > 63);": 2,
    "r = 2 * !!__syncthreads_and(t < 64) + !!__syncthreads_and(t != 40);": 2,
    "dynamic[t] = t; __syncthreads(); r = dynamic[63 - t];": 63 - T,
    "dynamic[t] = t; __syncwarp(); r = dynamic[t ^ 1];": T ^ 1,
    "r = __shfl_sync(~0u, t, 35);": WARP_START + 3,
    "r = __shfl_sync(~0u, t + 0.5, 9, 8);": T // 8 * 8 + 1.5,
    "r = __shfl_up_sync(~0u, t, 3);": np.where(LANE >= 3, T - 3, T),
    "r = __shfl_up_sync(~0u, t * one, 3, 8);": np.where(T % 8 >= 3, T - 3, T),
    "r = __shfl_down_sync(~0u, -t, 3);": -np.where(LANE < 29, T + 3, T),
    "r = __shfl_down_sync(~0u, (long long)t << 40, 3, 8);": (T + 3 * (T % 8 < 5)) << 40,
    "r = __shfl_xor_sync(~0u, t, 5);": T ^ 5,
    "r = __shfl_xor_sync(~0u, t, 8, 8);": T & ~8,
    "r = __ballot_sync(~0u, t < 36);": np.where(T < 32, ALL, 15),
    "if (t & 1) r = __ballot_sync(0xaaaaaaaau, t & 2);": T % 2 * 0x88888888,
    "r = !!__any_sync(~0u, t == 40);": T >= 32,
    "r = !!__all_sync(~0u, t != 40);": T < 32,
    "r = __match_any_sync(~0u, t / 4);": 15 << LANE // 4 * 4,
    "r = __ldg(in + t);": T,
    "r = min(t - 9, 5) + 100 * max(t - 9, 5);": np.minimum(T - 9, 5) + 100 * np.maximum(T - 9, 5),
    "r = min(-1, unsigned(t));": T,
    "r = min(sqrtf(-one), 2.0f) + max(3.0f, sqrtf(-one));": 5,
    "r = __float_as_uint(-one);": 0xBF800000,
    "r = __float_as_int(-one);": 0xBF800000 - 2**32,
    "r = __uint_as_float(0x40000000u + (t << 23));": 2.0 ** (T + 1),
    "r = __int_as_float(0x3f000000 - (t << 23));": 0.5 ** (T + 1),
    "r = __longlong_as_double((0x400ll + t) << 52);": 2.0 ** (T + 1),
    "r = __float2int_rn(t - 31.5f);": (T - 31) // 2 * 2,
    "r = __float2int_rd(t - 31.5f);": T - 32,
    # (1 + e)(1 - e) rounds to 1, where a fused multiply-add keeps the -e^2.
    "r = fmaf(one + 0x1p-13f, one - 0x1p-13f, -one);": -(2.0**-26),
    "r = __fmul_rn(one + 0x1p-13f, one - 0x1p-13f) - one;": 0,
    "r = __fadd_rn((one + 0x1p-13f) * (one - 0x1p-13f), -one);": 0,
    "r = __dmul_rn(one + 0x1p-30, one - 0x1p-30) - one;": 0,
    "r = __dadd_rn((one + 0x1p-30) * (one - 0x1p-30), -one);": 0,
    # Only float32 is flushed to zero.
    "r = 0x1p-1074 * one * t + 0x1p-1070;": (T + 16) * 2.0**-1074,
    "r = (-0x1p-1074 * t < 0);": T > 0,
    "r = floor(-0x1p-1074 * t);": np.where(T, -1, 0),
    "r = fmax(0x1p-1074 * t, 0x1p-1070);": np.maximum(T, 16) * 2.0**-1074,
    "r = __popc(~t);": [32 - t.bit_count() for t in range(64)],
    "r = __ffs(t);": [(t & -t).bit_length() for t in range(64)],
    "r = __clz(t);": [32 - t.bit_length() for t in range(64)],
    "r = __dp4a(0xff020304u, 0x02010100u + t, 7u);": 510 + 2 + 3 + 4 * T + 7,
    "r = __dp4a(int(0xff020304u), 0x02010100 + t, -7);": -2 + 2 + 3 + 4 * T - 7,
    "int4 v = ((const int4*)in)[t / 4]; r = v.x + 100 * v.w;": T // 4 * 404 + 300,
    "r = make_float3(1, 2, t).z + make_uchar4(1, 2, 3, 255).w + make_char2(-1, 0).x;": T + 254,
    "r = alignof(float4) + 100 * sizeof(int3) + 10000 * alignof(ushort2);": 41216,
    "int v[2]; memset(v, 0, 8); memcpy(v, in + t, 4); r = v[0] + v[1];": T,
    "r = TABLE[t % 3];": np.array([2, 3, 5])[T % 3],
    # Forms that the emulator has to rewrite, or might take for a fault.
    """__shared__ int a[64], b[2][32], c; /* __shared__ in a comment */
       a[t] = t; b[t / 32][t % 32] = 2 * t; if (!t) c = 1;
       __syncthreads(); r = a[63 - t] + b[1][0] + c;""": 128 - T,
    """static volatile __shared__ int a[64]; __shared__ __align__(16) float b[64];
       a[t] = b[t] = t; __syncthreads(); r = a[1] + ((float4*)b)[1].w;""": 8,
    """struct Pair { double a, b; }; __shared__ double s[258]; Pair* pairs = (Pair*)(s + 1);
       pairs[t] = {1.0 * t, 2.0}; __syncthreads(); pairs[64 + t] = pairs[63 - t];
       __syncthreads(); r = pairs[127 - t].a;""": T,
}

# All threads update `*cell`, which starts at 100.
ATOMICS = {
    "atomicAdd(cell, t);": 100 + 2016,
    "atomicAdd(cell, 1 << 30);": 100,
    "atomicSub(cell, t);": 100 - 2016,
    "atomicMin(cell, t - 5);": -5,
    "atomicMax(cell, 2 * t);": 126,
    "atomicAnd(cell, ~(t & 7));": 96,
    "atomicOr(cell, t);": 127,
    "atomicXor(cell, t + 1);": 100 ^ 64,
    "if (atomicExch(cell, 7) == 100) atomicAdd(cell + 1, 1);": 7 + 1,
    "if (atomicCAS(cell, 100, 7) == 100) atomicAdd(cell + 1, 1); atomicCAS(cell, 8, 0);": 7 + 1,
}
DENORMALS = [
    "r = tiny * one;",
    "r = tiny > 0;",
    "r = (0x1p-126f * one) * (one / 2);",
    "r = float(sqrt(1.0 + t)) * tiny;",
]

BODIES = [*VALUES, *ATOMICS, *DENORMALS]
SOURCE = f"""
__constant__ const int TABLE[] = {{2, 3, 5}};
__global__ void __launch_bounds__(64) k(
    int which, float one, float tiny, const int* in, int* cell, double* out
) {{
    // Nor is this __shared__ memory.
    extern __shared__ int dynamic[];
    const int t = threadIdx.x;
    double r = 0;
    {switch(BODIES)}
    out[t] = r;
}}
"""


def run(cupy, body):
    scalars = np.int32(BODIES.index(body)), np.float32(1), np.float32(2.0**-140)
    cell, out = cupy.asarray(np.int32([100, 0])), cupy.empty(64, "float64")
    arguments = (*scalars, cupy.asarray(T.astype("int32")), cell, out)
    kernel(SOURCE)((1,), (64,), arguments, shared_mem=256)
    return out.get(), cell.get()


@pytest.mark.parametrize("body", VALUES, ids=lambda body: body.splitlines()[0])
def test_value(cupy, gpu, body):
    np.testing.assert_array_equal(run(cupy, body)[0], VALUES[body])


@pytest.mark.parametrize("body", ATOMICS)
def test_atomic(cupy, gpu, body):
    assert run(cupy, body)[1].sum() == ATOMICS[body]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator flushes on x86-64 only")
@pytest.mark.parametrize("body", DENORMALS)
def test_float32_denormals_count_as_zero_in_kernels_only(cupy, body):
    assert not run(cupy, body)[0].any()
    assert np.float32(2.0**-126) / np.float32(2) > 0


def test_every_intrinsic_of_the_emulator_is_tested_here():
    shim = (STAND_INS / "gpu_emulator" / "cuda_shim.h").read_text()
    offered = set(re.findall(r"^(?:#define|inline|template|T|unsigned)\b.*? (__\w+)\(", shim, re.M))
    offered |= {f"atomic{name}" for name in re.findall(r"EMU_ATOMIC\(([A-Z]\w+)", shim)}
    assert {"__syncthreads", "__ldg", "__dp4a", "atomicXor"} <= offered
    assert {name for name in offered - {"__attribute__"} if f"{name}(" not in SOURCE} == set()


def test_fmad_false_forbids_fusing(cupy):
    source = "__global__ void k(float a, float b, float* out) { *out = a * b - 1; }"
    out = cupy.empty(1, "float32")
    arguments = np.float32(1 + 2**-13), np.float32(1 - 2**-13), out
    kernel(source, options=("--fmad=false",))((1,), (1,), arguments)
    assert out.get() == [0]


def test_coordinates_and_warps_in_three_dimensions(cupy, gpu):
    source = """template <typename T> __global__ void k(T* out) {
        const T block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        const T thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        const T i = block * blockDim.x * blockDim.y * blockDim.z + thread;
        out[i] = 10000 * gridDim.z + __shfl_xor_sync(~0u, i, 31);
    }"""
    out = cupy.empty(24 * 64, "uint32")
    kernel(source, "k<unsigned>")((2, 3, 4), (8, 2, 4), (out,))
    np.testing.assert_array_equal(out.get(), 40000 + (np.arange(out.size) ^ 31))

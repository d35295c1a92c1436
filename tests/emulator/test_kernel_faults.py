"""Each fault in device code is caught, in either thread order, and its correct twin is not."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.emulator.kernels import kernel, switch

pytestmark = [pytest.mark.cuda, pytest.mark.emulator]

N = 1024  # a whole page of ints, so that nothing pads the arrays


class Fault(NamedTuple):
    """`body` is wrong where `bug` is 1. It runs in 64 threads; `t` is the thread's index."""

    message: str
    body: str
    blocks: int = 1


FAULTS = {
    "read past the end": Fault("out-of-bounds read", "out[t] = in[N - 64 + t + bug];"),
    "read before the start": Fault("out-of-bounds read", "out[t] = in[t - bug];"),
    "write past the end": Fault("out-of-bounds write", "out[N - 64 + t + bug] = 1;"),
    "write a page or two away": Fault("out-of-bounds write", "out[t + bug * 2 * N] = 1;"),
    "write to a const argument": Fault("out-of-bounds write", "(bug ? (int*)in : out)[t] = 1;"),
    "atomic past the end": Fault("out-of-bounds write", "atomicAdd(out + N - 1 + bug, 1);"),
    "vector past the end": Fault(
        "out-of-bounds write", "((int4*)out)[N / 4 - 64 + t + bug] = make_int4(t, t, t, t);"
    ),
    "struct returned past the end": Fault(
        "out-of-bounds write",
        "Row* rows = (Row*)out; rows[64 + t + bug] = scaled(rows[t], t);",
    ),
    "struct passed from past the end": Fault(
        "out-of-bounds read", "((Row*)out)[t] = scaled(((const Row*)in)[64 + t + bug], t);"
    ),
    "memcpy past the end": Fault(
        "out-of-bounds read", "if (!t) memcpy(out, in + N - 8, 32 + bug);"
    ),
    "memset past the end": Fault(
        "out-of-bounds write", "if (!t) memset(out + N - 8, 0, 32 + bug);"
    ),
    "static shared overrun": Fault(
        "out-of-bounds",
        "__shared__ int s[64]; s[t + bug] = t; __syncthreads(); out[t] = s[t ^ 1];",
    ),
    "shared row overrun": Fault(
        "out-of-bounds array index",
        "__shared__ int s[8][8]; s[t / 8][t % 8] = t; __syncthreads(); out[t] = s[0][t % 8 + bug];",
    ),
    "dynamic shared overrun": Fault("out-of-bounds write", "dynamic[t + bug] = t;"),
    "local array overrun": Fault(
        "out-of-bounds array index", "int a[4] = {t, 1, 2, 3}; out[t] = a[t % 4 + bug];"
    ),
    "misaligned vector load": Fault(
        "misaligned", "const int4 v = *(const int4*)(in + 4 - 2 * bug); out[t] = v.x + v.w;"
    ),
    "misaligned vector store": Fault(
        "misaligned", "((int2*)(out + 2 - bug))[t] = make_int2(t, t);"
    ),
    "misaligned word": Fault("misaligned", "out[t] = *(const int*)((const char*)in + 4 - bug);"),
    "global never written": Fault("never written", "if (t + 1 > bug) empty[t] = 1; empty[t] += 1;"),
    "atomic on memory never written": Fault(
        "never written", "if (!bug) empty[t] = 0; atomicAdd(empty + t, 1);"
    ),
    "shared never written": Fault(
        "never written",
        "__shared__ int s[64]; if (t >= bug) s[t] = t; __syncthreads(); out[t] = s[63 - t];",
    ),
    "shared left by another block": Fault(
        "never written",
        """if (!bug || blockIdx.x != 1) dynamic[t] = t;
           __syncthreads(); out[64 * blockIdx.x + t] = dynamic[t];""",
        blocks=3,
    ),
    "return before a barrier": Fault(
        "not all threads reach the barrier", "if (t < bug) return; __syncthreads();"
    ),
    "a barrier in each branch": Fault(
        "not all threads reach the same barrier",
        "if (t < 32 * bug) { out[t] = 1; __syncthreads(); } else { __syncthreads(); }",
    ),
    "barrier in an uneven loop": Fault(
        "not all threads reach", "for (int i = t; i < 128 - bug; i += 64) __syncthreads();"
    ),
    "shuffle that a lane skips": Fault(
        "not all threads reach the warp intrinsic",
        "if (t >= bug) out[t] = __shfl_down_sync(~0u, t, 1);",
    ),
    "ballot with too wide a mask": Fault(
        "not all threads reach the warp intrinsic",
        "if (t < 16) out[t] = __ballot_sync(bug ? ~0u : 0xffffu, t & 1);",
    ),
    "mask without its caller": Fault("mask omits", "if (t < 16 + bug) __syncwarp(0xffffu);"),
    "shuffle from outside the mask": Fault(
        "lane outside the mask", "if (t < 16) out[t] = __shfl_sync(0xffffu, t, 15 + bug);"
    ),
    "shared race between warps": Fault(
        "data race",
        """dynamic[t] = 0; __syncthreads(); dynamic[t] = t;
           if (bug) __syncwarp(); else __syncthreads();
           out[t] = dynamic[t ^ 32];""",
    ),
    "shared race within a warp": Fault(
        "data race",
        """dynamic[t] = 0; __syncthreads(); dynamic[t] = t;
           if (!bug) __syncwarp();
           out[t] = dynamic[t ^ 1];""",
    ),
    "shuffle taken for a memory fence": Fault(
        "data race",
        """dynamic[t] = t; if (bug) __shfl_sync(~0u, t, 0); else __syncwarp();
           out[t] = dynamic[t ^ 1];""",
    ),
    "first of many readers overwrites": Fault(
        "data race with a read",
        """out[1 + t] = out[0]; if (bug) __syncwarp(); else __syncthreads();
           if (t == 0) out[0] = 1;""",
    ),
    "first of a warp's readers overwrites": Fault(
        "data race with a read",
        """if (t < 32) out[1 + t] = out[0]; if (bug) __any_sync(~0u, 1); else __syncwarp();
           if (t == 0) out[0] = 1;""",
    ),
    "total read while others add": Fault(
        "data race with a write",
        """atomicAdd(out, 1); if (bug) __syncwarp(); else __syncthreads();
           if (t == 0) out[1] = out[0];""",
    ),
    "broken chain of __syncwarp": Fault(
        "data race",
        """if (t == 0) out[0] = 1;
           if (t < 2 && !bug) __syncwarp(3);
           if (t == 1 || t == 2) __syncwarp(6);
           if (t == 2) out[1] = out[0];""",
    ),
    "global sum without atomics": Fault(
        "data race .* the same block", "if (bug) out[0] += t; else atomicAdd(out, t);"
    ),
    "flag set without volatile": Fault(
        "data race", "if (bug) out[0] = 1; else *(volatile int*)out = 1;"
    ),
    "blocks write one place": Fault(
        "data race with a write .* another block", "out[t + 64 * blockIdx.x * !bug] = 1;", blocks=2
    ),
    "block reads what another writes": Fault(
        "data race .* another block",
        "const int i = t + 64 * blockIdx.x; out[i] = out[i ^ 64 * bug] + 1;",
        blocks=2,
    ),
    "one block clears what all add to": Fault(
        "data race .* another block",
        "if (bug && !t && !blockIdx.x) out[0] = 0; __syncthreads(); atomicAdd(out, 1);",
        blocks=2,
    ),
    "NaN to int": Fault("conversion of NaN", "out[t] = int(sqrtf(in[t] - bug));"),
    "NaN to int by intrinsic": Fault(
        "conversion of NaN", "out[t] = __float2int_rn(sqrtf(in[t] - bug));"
    ),
    "large float to int": Fault("out-of-range float", "out[t] = int(2e9f * (1 + bug));"),
    "negative float to unsigned": Fault("out-of-range float", "out[t] = unsigned(0.0f - bug);"),
    "signed sum overflows": Fault("signed overflow", "out[t] = 0x7fffffff - 63 + t + bug;"),
    "32-bit offset overflows": Fault("signed overflow", "out[t] = (t + bug) * (1 << 25);"),
    "division by zero": Fault("division by zero", "out[t] = 7 / (t + 1 - bug);"),
    "shift by the whole word": Fault("shift by too many", "out[t] = 1u << (t % 32 + bug);"),
}

SOURCE = f"""
constexpr int N = {N};
struct Row {{ int values[8]; }};
__device__ Row scaled(Row row, int factor) {{
    for (int i = 0; i < 8; ++i) row.values[i] = row.values[i] * factor / (factor + i + 1);
    return row;
}}
__global__ void k(int which, int bug, const int* __restrict__ in, int* out, int* empty) {{
    extern __shared__ int dynamic[];
    const int t = threadIdx.x;
    {switch(fault.body for fault in FAULTS.values())}
}}
"""


def run(cupy, name, bug):
    which = np.int32(list(FAULTS).index(name))
    arrays = cupy.zeros(N, "int32"), cupy.zeros(N, "int32"), cupy.empty(N, "int32")
    kernel(SOURCE)((FAULTS[name].blocks,), (64,), (which, np.int32(bug), *arrays), shared_mem=256)
    cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_on_its_line_and_its_twin_passes(cupy, caught, order, name):
    run(cupy, name, bug=0)
    with caught(FAULTS[name].message) as error:
        run(cupy, name, bug=1)
    before = SOURCE[: SOURCE.index(f"case {list(FAULTS).index(name)}:")]
    assert f"test.cu:{len(before.splitlines()) + 1}" in str(error.value).split()


def test_a_view_is_bounded_by_itself_not_by_its_allocation(cupy, caught):
    fill = kernel("__global__ void k(int* out) { out[threadIdx.x] = 1; }")
    whole = cupy.zeros(64, "int32")
    fill((1,), (9,), (whole[8:16],))
    with caught(r"out-of-bounds write of 4 bytes in thread 8 of block \(0, 0, 0\)"):
        whole.get()


def test_threads_and_blocks_run_in_the_order_asked_for(cupy, order):
    queue_up = kernel("""__global__ void k(int* next, int* places) {
        places[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(next, 1);
    }""")
    places = cupy.empty(120, "int32")
    queue_up((3,), (40,), (cupy.zeros(1, "int32"), places))
    assert places.get().tolist() == sorted(range(120), reverse=order == "descending")


def test_shared_memory_outside_a_function_is_refused(cupy, caught):
    with caught("inside a function"):
        kernel("extern __shared__ int s[];\n__global__ void k() { s[0] = 1; }")


def test_what_nvrtc_rejects_does_not_run_though_gcc_would_take_it(cupy):
    from gpu_emulator.nvrtc import CompileError

    with pytest.raises(CompileError, match=r"test\.cu\(1\).*uint16_t"):
        kernel("__global__ void k(uint16_t* out) { *out = 1; }")

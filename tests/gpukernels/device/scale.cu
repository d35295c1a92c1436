#include "../../../gpukernels/device/types.cuh"

// Not a kernel: __global__ void in_a_comment(int x)
template <typename Value>
__global__ void __launch_bounds__(128) scale(
    Value* __restrict__ values, u32 n_values, Value factor, bool negate
) {
    const u64 index = global_thread_index();
    if (index < n_values) values[index] *= negate ? -factor : factor;
}

__global__ void report_shape(u32* shape) {
    if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z) return;
    const u32 sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    for (u32 k = 0; k < 6; ++k) shape[k] = sizes[k];
}

__global__ void vague(long count) {}

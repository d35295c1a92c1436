#include "types.cuh"

// One thread per element. The answer depends on the input and on the thread's position, so
// it shows that compiling, both copies and the launch all work.
__global__ void add_squared_index(u32* values, u32 n_values) {
    const u64 index = global_thread_index();
    if (index < n_values) values[index] += u32(index * index);
}

// The pictures that the optical flow compares, and how well a flow fits the lines. tables.py
// describes the inputs. Distances are integers and no product is fused, so the bits are the CPU's.
//
//   runs   (n, 4)  a guide's: stop, territory, territory, and whether it is a line
//   marks  (side / 32, side)  where the view has a line: a word holds 32 rows of one column
//
// Floors, reasoned and not measured:
//   mark_lines, draw_view: 16 B per run; per pixel of the view 6 B out, and 2 shared loads for each
//       pixel of its distance from a line. Limit: shared loads, where the paper is blank. Host
//       waits: one for the distances and one for the pictures.
//   sum_hits: per pixel of an outline: 20 B, two gathers and two atomics. Limit: the link, which
//       carries the flow and the distances: 1.8 MB. Host waits: one for the sums.
#include "../device/types.cuh"

constexpr i32 STRAIGHT = 10000, DIAGONAL = 14000, KNIGHT = 21969, FINE_BITS = 10;
constexpr float HIT = 1 << 30;

// One warp per row of the drawing, a lane to a run.
__global__ void __launch_bounds__(256) mark_lines(
    const i32* __restrict__ row_starts, const i32* __restrict__ runs, u32 rows,
    const i32* __restrict__ seen_ys, const i32* __restrict__ seen_xs, u32 side, u32* marks
) {
    const u64 y = global_thread_index() / WARP_SIZE;
    if (y >= rows || seen_ys[y] < 0) return;
    const u32 seen_y = seen_ys[y];
    const i64 first = row_starts[y], last = row_starts[y + 1];
    for (i64 run = first + threadIdx.x % WARP_SIZE; run < last; run += WARP_SIZE) {
        if (!runs[4 * run + 3]) continue;
        i32 marked = -1;
        for (i32 x = run > first ? runs[4 * run - 4] : 0, stop = runs[4 * run]; x < stop; ++x) {
            const i32 seen_x = seen_xs[x];
            if (seen_x > marked) atomicOr(marks + seen_y / 32 * side + seen_x, 1u << seen_y % 32);
            marked = max(marked, seen_x);
        }
    }
}

// The shortest way in straight, diagonal and knight's moves. It grows with both offsets.
__device__ __forceinline__ i32 chamfer(i32 dx, i32 dy) {
    const i32 longer = max(dx, dy), shorter = min(dx, dy);
    if (2 * shorter <= longer) return KNIGHT * shorter + STRAIGHT * (longer - 2 * shorter);
    return KNIGHT * (longer - shorter) + DIAGONAL * (2 * shorter - longer);
}

__device__ __forceinline__ float faded(const float* fade, i32 distance) {
    return fade[distance & (1 << FINE_BITS) - 1] * fade[(1 << FINE_BITS) + (distance >> FINE_BITS)];
}

// One block per row of the view, a thread to a pixel. Each finds the nearest line in its own
// column, then looks at the other columns, outwards, until they are too far to be better.
__global__ void __launch_bounds__(1024) draw_view(
    const i32* __restrict__ row_starts, const i32* __restrict__ runs, const u32* __restrict__ marks,
    const i32* __restrict__ source_ys, const i32* __restrict__ source_xs,
    const float* __restrict__ weights, const float* __restrict__ fade,
    i32* __restrict__ distances, u8* __restrict__ pictures
) {
    extern __shared__ i32 heights[];
    const i32 side = blockDim.x, y = blockIdx.x, x = threadIdx.x;
    i32 height = side;
    for (i32 word = y / 32, top = 31 - y % 32; word >= 0; --word, top = 0) {
        if (const u32 above = marks[word * side + x] << top >> top) {
            height = y - (32 * word + 31 - __clz(above));
            break;
        }
    }
    for (i32 word = y / 32, low = y % 32; 32 * word < min(side, y + height); ++word, low = 0) {
        if (const u32 below = marks[word * side + x] >> low << low)
            height = min(height, 32 * word + __ffs(below) - 1 - y);
    }
    heights[x] = height;
    __syncthreads();

    i32 distance = height * STRAIGHT;
    for (i32 dx = 1; dx * STRAIGHT < distance; ++dx) {
        const i32 left = x >= dx ? heights[x - dx] : side;
        const i32 right = x + dx < side ? heights[x + dx] : side;
        distance = min(distance, chamfer(dx, min(left, right)));
    }

    const i32 source_y = source_ys[y], source_x = source_xs[x];
    i64 run = row_starts[source_y];
    for (i64 last = row_starts[source_y + 1] - 1; run < last;) {
        const i64 middle = (run + last) / 2;
        if (runs[4 * middle] > source_x) last = middle;
        else run = middle + 1;
    }
    const float glow = faded(fade, distance);
    distances[y * side + x] = distance;
    pictures[y * side + x] = u8(255 * glow);
    pictures[(side + y) * side + x] = u8(255 * (weights[runs[4 * run + 2]] + 0.3f * glow));
}

// One thread per point of an outline. `frames` has the x, y and scale of each of the two views.
__global__ void __launch_bounds__(256) sum_hits(
    const double* __restrict__ points, const i32* __restrict__ owners,
    const double* __restrict__ frames, const float* __restrict__ flow,
    const i32* __restrict__ distances, const float* __restrict__ fade, u32 n_points, i32 side,
    i64* sums
) {
    const u64 point = global_thread_index();
    if (point >= n_points) return;
    const auto nearest = [&](double at) { return at > 0 ? i32(rint(min(at, side - 1.0))) : 0; };
    const double to_x = frames[3], to_y = frames[4], to_scale = frames[5], back = 1 / to_scale;
    double x = (points[2 * point] - frames[0]) * frames[2];
    double y = (points[2 * point + 1] - frames[1]) * frames[2];
    const i32 seen = nearest(y) * side + nearest(x);
    const float2 moved = __ldg(reinterpret_cast<const float2*>(flow) + seen);
    x = (to_x + (x + moved.x) * back - to_x) * to_scale;
    y = (to_y + (y + moved.y) * back - to_y) * to_scale;
    u64* const sum = reinterpret_cast<u64*>(sums) + 2 * u64(owners[point]);
    atomicAdd(sum, u64(faded(fade, distances[nearest(y) * side + nearest(x)]) * HIT));
    atomicAdd(sum + 1, u64(1));
}

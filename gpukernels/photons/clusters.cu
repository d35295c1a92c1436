// Clusters in planes of signals (frames, rows, cols), in which -0.0 marks the invalid. It adds like
// zero, and cannot be a centre, whose signal is always positive.
//
// Centres are marked and counted by row, the counts are scanned, and each row then writes its
// clusters from its own start. An atomic append would make their order vary.
// A *line* is one of the searched rows of one frame.
//
// Floors for uint16 samples, reasoned and not measured:
//   mark_centres: 4 B per sample, with a halo of 13% (3 x 3) to 56% (9 x 9), a cached threshold,
//       and about 3 shared loads for each pixel of the window's side. Limit: memory bandwidth at 3
//       x 3, shared loads at 9 x 9.
//   scan_lines: 8 B per row. Limit: latency of one block. Host waits: two per batch, for the number
//       of clusters and the signs.
//   write_clusters: a bit per sample; per cluster, its window from cache twice, and 66 B (3 x 3) to
//       354 B (9 x 9) out. Limit: latency: a warp takes a row. In bright frames, the copy to the
//       host's pageable memory. Host waits: one for each of the nine arrays, if they go to the
//       host.
#include "../device/collectives.cuh"
#include "floats.cuh"

constexpr i32 TILE = 32;

struct Plane {
    const u32* signals;
    i32 rows, cols;

    __device__ __forceinline__ u32 bits(i32 row, i32 col) const {
        const bool is_inside = u32(row) < u32(rows) && u32(col) < u32(cols);
        return is_inside ? __ldg(signals + (row * cols + col)) : MINUS_ZERO;
    }
    __device__ __forceinline__ float operator()(i32 row, i32 col) const {
        const u32 found = bits(row, col);
        return __uint_as_float(found == MINUS_ZERO ? 0 : found);
    }
};

// A block owns a tile of 32 x 32 pixels of one frame, and reads it with its halo once. Columns are
// summed in shared memory. Then a warp takes a row at a time, and its vote is a word of `marks`.
template <int SIZE>
__global__ void __launch_bounds__(256) mark_centres(
    const u32* __restrict__ planes, i32 rows, i32 cols, i32 first_row, i32 stop_row,
    const float* __restrict__ thresholds, const i32* __restrict__ keys, bool has_keys,
    u32* __restrict__ marks, u32* __restrict__ counts
) {
    constexpr i32 HALF = SIZE / 2, SIDE = TILE + 2 * HALF;
    __shared__ float signals[SIDE * SIDE], sums[TILE * SIDE], largest[TILE * SIDE];
    const u32 n_rows = stop_row - first_row, n_words = (cols + TILE - 1) / TILE;
    const u32 n_bands = (n_rows + TILE - 1) / TILE;
    const u32 word = blockIdx.x % n_words, band = blockIdx.x / n_words % n_bands;
    const u64 frame = blockIdx.x / n_words / n_bands, n_pixels = u64(rows) * cols;
    const i32 top = first_row + band * TILE, left = word * TILE, height = min(TILE, stop_row - top);
    const Plane plane{planes + frame * n_pixels, rows, cols};

    for (i32 at = threadIdx.x; at < (height + 2 * HALF) * SIDE; at += blockDim.x)
        signals[at] = plane(top - HALF + at / SIDE, left - HALF + at % SIDE);
    __syncthreads();
    for (i32 at = threadIdx.x; at < height * SIDE; at += blockDim.x) {
        float sum = signals[at], most = sum;
#pragma unroll
        for (i32 down = 1; down < SIZE; ++down) {
            const float signal = signals[at + down * SIDE];
            sum += signal;
            most = fmaxf(most, signal);
        }
        sums[at] = sum;
        largest[at] = most;
    }
    __syncthreads();

    const i32 lane = lane_index(), col = left + lane;
    const float* const limits = thresholds + (has_keys ? keys[frame] * n_pixels : 0);
    for (i32 row = threadIdx.x / WARP_SIZE; row < height; row += blockDim.x / WARP_SIZE) {
        const i32 at = row * SIDE + lane;
        float total = sums[at], most = largest[at];
#pragma unroll
        for (i32 across = 1; across < SIZE; ++across) {
            total += sums[at + across];
            most = fmaxf(most, largest[at + across]);
        }
        const float signal = signals[at + HALF * SIDE + HALF];
        const float limit = col < cols ? limits[(top + row) * cols + col] : infinity();
        bool is_centre = signal >= most && (signal > limit || total > SIZE * limit);
        // Of equals the first counts.
#pragma unroll 1
        for (i32 earlier = 0; is_centre && earlier < SIZE * SIZE / 2; ++earlier)
            is_centre = signal > signals[at + earlier / SIZE * SIDE + earlier % SIZE];
        const u32 centres = __ballot_sync(WHOLE_WARP, is_centre);
        if (lane == 0) {
            const u64 line = frame * n_rows + (top - first_row + row);
            marks[line * n_words + word] = centres;
            if (centres) atomicAdd(counts + line, u32(__popc(centres)));
        }
    }
}

// One block turns the lines' counts into their starts, in place, and lists each frame's start.
// Both arrays end with one more entry, for the total.
__global__ void __launch_bounds__(1024) scan_lines(
    u32* __restrict__ counts, u32 n_lines, u32 n_rows, u32* __restrict__ frame_starts
) {
    u32 carried = 0;
    for (u32 first = 0; first <= n_lines; first += blockDim.x) {
        const u32 line = first + threadIdx.x;
        u32 total;
        const u32 start = carried + block_sum_before(line < n_lines ? counts[line] : 0, total);
        carried += total;
        if (line > n_lines) continue;
        counts[line] = start;
        if (line % n_rows == 0) frame_starts[line / n_rows] = start;
    }
}

__device__ __forceinline__ u32 share(float later, float earlier) {
    const float both = earlier + later;
    return both == 0 ? 0 : bits_with_plain_nan(significant(later / both));
}

// A warp owns a line. Its lanes take a word of marks each, then a cluster each, and then an element
// of the patches each, so that the largest writes coalesce. Floats are written as their bits.
__global__ void __launch_bounds__(128) write_clusters(
    const u32* __restrict__ planes, i32 rows, i32 cols, i32 size, i32 first_row, i32 stop_row,
    i32 top, i32 left, const u32* __restrict__ marks, const u32* __restrict__ starts, u32 n_lines,
    i64 first_frame, i64* __restrict__ cluster_frame, i32* __restrict__ y, i32* x,
    float* __restrict__ patch, u32* __restrict__ total, u8* __restrict__ corner,
    u32* __restrict__ eta_x, u32* __restrict__ eta_y, bool* __restrict__ incomplete
) {
    const u64 line = global_thread_index() / WARP_SIZE;
    if (line >= n_lines) return;
    const u32 start = starts[line], stop = starts[line + 1];
    if (start == stop) return;
    const u32 n_rows = stop_row - first_row, n_words = (cols + TILE - 1) / TILE;
    const u32 frame = u32(line) / n_rows, lane = lane_index();
    const i32 row = first_row + u32(line) % n_rows, half = size / 2;
    const Plane plane{planes + frame * (u64(rows) * cols), rows, cols};

    for (u32 word = lane, next = start; word - lane < n_words; word += WARP_SIZE) {
        u32 centres = word < n_words ? marks[line * n_words + word] : 0;
        const u32 through = warp_running_sum(__popc(centres));
        for (u32 at = next + through - __popc(centres); centres; centres &= centres - 1)
            x[at++] = left + i32(word) * TILE + (__ffs(centres) - 1);
        next += __shfl_sync(WHOLE_WARP, through, WARP_SIZE - 1);
    }
    __syncwarp();

    for (u32 at = start + lane; at < stop; at += WARP_SIZE) {
        const i32 col = x[at] - left;
        float sum = 0;
        bool lacks = false;
        for (i32 across = -half; across <= half; ++across) {
            float column = 0;
            for (i32 down = -half; down <= half; ++down) {
                const u32 bits = plane.bits(row + down, col + across);
                lacks |= bits == MINUS_ZERO;
                column += __uint_as_float(bits);
            }
            sum += column;
        }
        i32 chosen = 0;
        float best = 0;
#pragma unroll
        for (i32 block = 0; block < 4; ++block) {
            const i32 r = row - 1 + block / 2, c = col - 1 + block % 2;
            const float inside = (plane(r, c) + plane(r + 1, c)) + (plane(r, c + 1) + plane(r + 1, c + 1));
            if (block == 0 || inside > best) chosen = block, best = inside;
        }
        const i32 lower = row + chosen / 2, right = col + chosen % 2;
        cluster_frame[at] = first_frame + frame;
        y[at] = top + row;
        total[at] = bits_with_plain_nan(sum);
        corner[at] = chosen;
        eta_x[at] = share(plane(row, right), plane(row, right - 1));
        eta_y[at] = share(plane(lower, col), plane(lower - 1, col));
        incomplete[at] = lacks;
    }

    // A lane's cluster and element move on by 32 elements at a time.
    const u32 area = size * size;
    for (u32 at = start + lane / area, element = lane % area; at < stop;) {
        const i32 down = i32(element) / size - half, across = i32(element) % size - half;
        patch[u64(at) * area + element] = plane(row + down, x[at] - left + across);
        at += (element + WARP_SIZE) / area;
        element = (element + WARP_SIZE) % area;
    }
}

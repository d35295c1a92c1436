// Find shapes in a batch of frames and cut windows around them, with the bits of
// numba_kernels/sighting.py. Up to sum_blobs, a thread has one cell of one frame: neighbours in a
// warp read neighbouring cells, and all but the few near an animal leave after one load.
//
// Floors, reasoned and not measured:
//   bin_heights, mark_cells, erode_marks, dilate_cores, join_cells, count_cells, rank_blobs,
//       sum_blobs: about 45 B per cell of the arena in all. Only cells near an animal do more than
//       one load. Limit: memory bandwidth; coalesced. Host waits: one per batch of 256 frames, for
//       the blobs.
//   cut_patches, reproject_patches, measure_windows: 4 B out per pixel of a window, and a few dozen
//       cached loads. Limit: L1 loads. Host waits: one per batch, for the windows.
#include "../device/collectives.cuh"

constexpr i32 MOST_BLOBS = 4, BLOB_COLUMNS = 5, N_SUMS = 7, HEIGHT_BINS = 512;
// The entries of `limits` and of `sizes`; see Rules.
constexpr i32 LEAST = 0, LEVEL = 1, CEILING = 2, TOP = 3, STEP = 4;
constexpr i32 RADIUS = 0, MARGIN = 1, REACH = 2, SMALLEST = 3, LARGEST = 4;

// In a patch, a part of the outline whose height is unknown.
__device__ __forceinline__ float hole() { return infinity(); }

struct Cell {
    i32 rows, cols, row, col, at;
    i64 frame, first;  // `first` is the index of its frame's first cell
    bool exists;

    __device__ Cell(i32 n_frames, i32 n_rows, i32 n_cols) : rows(n_rows), cols(n_cols) {
        const i64 index = global_thread_index();
        frame = index / (rows * cols);
        first = frame * (rows * cols);
        at = i32(index - first);
        row = at / cols;
        col = at - row * cols;
        exists = frame < n_frames;
    }
    __device__ i64 index() const { return first + at; }
    __device__ bool has(i32 down, i32 across) const {
        return u32(row + down) < u32(rows) && u32(col + across) < u32(cols);
    }
};

__device__ __forceinline__ bool in_disc(i32 down, i32 across, i32 radius) {
    return down * down + across * across <= radius * radius + radius;
}

// The four ways through a cell: along its row, its column and its diagonals.
__device__ __forceinline__ i32 way_down(i32 way) { return way > 0; }
__device__ __forceinline__ i32 way_across(i32 way) { return way == 1 ? 0 : (way == 3 ? -1 : 1); }

template <typename Sample>
__global__ void bin_heights(i32 n_frames, i32 rows, i32 cols, const Sample* frames, i32 frame_rows,
                            i32 frame_cols, i32 top, i32 left, i32 binning, const float* reading,
                            const float* ground, const float* gain, float* heights) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const i64 first_row = cell.frame * frame_rows + top + cell.row * binning;
    const Sample* pixels = frames + first_row * frame_cols + left + cell.col * binning;
    float total = 0;
    i32 count = 0;
    for (i32 down = 0; down < binning; ++down)
        for (i32 across = 0; across < binning; ++across) {
            const float value = float(pixels[i64(down) * frame_cols + across]);
            if (fabsf(value) < infinity() && value != reading[1] && value != reading[2]) {
                total += value;
                ++count;
            }
        }
    const float height = (total / float(count) * reading[0] - ground[cell.at]) * gain[cell.at];
    heights[cell.index()] = count ? height : not_a_number();
}

__device__ __forceinline__ bool is_above(float height, float behind, const float* limits) {
    return height >= limits[LEVEL] && height - behind > limits[LEAST];
}

__device__ bool ends_above(const Cell& cell, i32 down, i32 across, i32 reach, const float* heights,
                           const float* scenery, const float* limits) {
    for (i32 step = 1; step <= reach && cell.has(step * down, step * across); ++step) {
        const i32 at = cell.at + step * (down * cell.cols + across);
        const float height = heights[cell.first + at];
        if (height <= limits[CEILING]) return is_above(height, scenery[at], limits);
    }
    return false;
}

// Marks what is high enough, and what is hidden between two such cells.
__global__ void mark_cells(i32 n_frames, i32 rows, i32 cols, const float* heights,
                           const float* scenery, const float* limits, const i32* sizes, u8* marks) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const float height = heights[cell.index()], behind = scenery[cell.at];
    bool marked = false;
    if (height <= limits[CEILING]) {
        marked = is_above(height, behind, limits);
    } else if (behind < limits[LEVEL]) {
        for (i32 way = 0; way < 4 && !marked; ++way) {
            const i32 down = way_down(way), across = way_across(way);
            marked = ends_above(cell, down, across, sizes[REACH], heights, scenery, limits) &&
                     ends_above(cell, -down, -across, sizes[REACH], heights, scenery, limits);
        }
    }
    marks[cell.index()] = marked;
}

// Whether a cell of the disc around this one has the value. Beyond the grid, all are 0.
__device__ bool disc_holds(const Cell& cell, i32 radius, const u8* flags, bool value) {
    for (i32 down = -radius; down <= radius; ++down)
        for (i32 across = -radius; across <= radius; ++across) {
            if (!in_disc(down, across, radius)) continue;
            const i64 at = cell.index() + down * cell.cols + across;
            if ((cell.has(down, across) && flags[at]) == value) return true;
        }
    return false;
}

__global__ void erode_marks(i32 n_frames, i32 rows, i32 cols, const u8* marks, const i32* sizes,
                            u8* cores) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    cores[cell.index()] = marks[cell.index()] && !disc_holds(cell, sizes[RADIUS], marks, false);
}

// Each cell of the opening starts as a tree of its own; the others get -1.
__global__ void dilate_cores(i32 n_frames, i32 rows, i32 cols, const u8* marks, const u8* cores,
                             const i32* sizes, i32* labels, i32* areas) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const bool kept = marks[cell.index()] && disc_holds(cell, sizes[RADIUS], cores, true);
    labels[cell.index()] = kept ? cell.at : -1;
    areas[cell.index()] = 0;
}

__device__ i32 root_of(const volatile i32* parents, i32 at) {
    for (i32 parent = parents[at]; parent != at; parent = parents[at]) at = parent;
    return at;
}

// The later root goes under the earlier, so a blob's root is its first cell in any order of work.
__device__ void unite(i32* parents, i32 one, i32 other) {
    while (true) {
        one = root_of(parents, one);
        other = root_of(parents, other);
        if (one == other) return;
        const i32 earlier = min(one, other), later = max(one, other);
        one = atomicMin(parents + later, earlier);
        if (one == later) return;
        other = earlier;
    }
}

__global__ void join_cells(i32 n_frames, i32 rows, i32 cols, i32* labels) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const volatile i32* parents = labels + cell.first;
    if (parents[cell.at] < 0) return;
    if (cell.col && parents[cell.at - 1] >= 0) unite(labels + cell.first, cell.at, cell.at - 1);
    if (cell.row && parents[cell.at - cols] >= 0)
        unite(labels + cell.first, cell.at, cell.at - cols);
}

__global__ void count_cells(i32 n_frames, i32 rows, i32 cols, i32* labels, i32* areas) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    volatile i32* parents = labels + cell.first;
    if (parents[cell.at] < 0) return;
    const i32 root = root_of(parents, cell.at);
    parents[cell.at] = root;
    atomicAdd(areas + cell.first + root, 1);
}

// A root's key sinks through its frame's places, and each keeps the greater.
__global__ void rank_blobs(i32 n_frames, i32 rows, i32 cols, const i32* areas, const i32* sizes,
                           u64* ranking) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const i32 area = areas[cell.index()];
    if (area < sizes[SMALLEST] || area > sizes[LARGEST]) return;
    u64 key = u64(area) << 32 | ~u32(cell.at);
    for (i32 place = 0; place < MOST_BLOBS && key; ++place)
        key = min(key, atomicMax(ranking + cell.frame * MOST_BLOBS + place, key));
}

__global__ void sum_blobs(i32 n_frames, i32 rows, i32 cols, const float* heights, const i32* labels,
                          const u64* ranking, const float* limits, u64* blobs) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const i32 label = labels[cell.index()];
    if (label < 0) return;
    for (i32 place = 0; place < MOST_BLOBS; ++place) {
        const u64 key = ranking[cell.frame * MOST_BLOBS + place];
        if (~u32(key) != u32(label)) continue;
        u64* blob = blobs + (cell.frame * MOST_BLOBS + place) * BLOB_COLUMNS;
        if (label == cell.at) {
            blob[0] = label;
            blob[1] = key >> 32;
        }
        atomicAdd(blob + 2, u64(cell.row));
        atomicAdd(blob + 3, u64(cell.col));
        const float height = heights[cell.index()];
        if (height <= limits[CEILING]) atomicMax(blob + 4, u64(i32(height) + 1));
    }
}

__device__ bool is_cable(const float* heights, i32 row, i32 col, i32 rows, i32 cols,
                         const float* limits, i32 apart) {
    const i32 at = row * cols + col;
    const float height = heights[at];
    if (height > limits[CEILING]) return true;
    if (!(height > limits[TOP]) || row < apart || row >= rows - apart || col < apart ||
        col >= cols - apart)
        return false;
    for (i32 way = 0; way < 4; ++way) {
        const i32 aside = apart * (way_down(way) * cols + way_across(way));
        const float one = heights[at + aside], other = heights[at - aside];
        if (!(height - one <= limits[STEP] || height - other <= limits[STEP])) return true;
    }
    return false;
}

__device__ bool is_beside(const i32* labels, i32 label, i32 row, i32 col, i32 rows, i32 cols,
                          i32 margin) {
    for (i32 r = max(0, row - margin); r <= min(rows - 1, row + margin); ++r)
        for (i32 c = max(0, col - margin); c <= min(cols - 1, col + margin); ++c)
            if (in_disc(r - row, c - col, margin) && labels[r * cols + c] == label) return true;
    return false;
}

// Whether a straight way leads to the blob without touching the floor, as from a low head.
__device__ bool is_attached(const float* heights, const i32* labels, const float* scenery,
                            float least, i32 label, i32 row, i32 col, i32 rows, i32 cols, i32 down,
                            i32 across, i32 reach) {
    const i32 n_steps = max(abs(down), abs(across));
    for (i32 step = 1; step <= min(n_steps, reach); ++step) {
        const i32 r = (2 * (row * n_steps + step * down) + n_steps) / (2 * n_steps);
        const i32 c = (2 * (col * n_steps + step * across) + n_steps) / (2 * n_steps);
        const i32 at = min(r, rows - 1) * cols + min(c, cols - 1);
        if (labels[at] >= 0) return labels[at] == label;
        if (heights[at] - scenery[at] <= 0.5f * least) return false;
    }
    return false;
}

// A thread for each pixel of each patch. A row of `places` is a frame, a label, a row and a column.
__global__ void cut_patches(i32 n_cuts, i32 side, i32 rows, i32 cols, const float* heights,
                            const i32* labels, const float* scenery, const float* limits,
                            const i32* sizes, const i32* places, float* patches) {
    const Cell pixel(n_cuts, side, side);
    if (!pixel.exists) return;
    const i32* place = places + 4 * pixel.frame;
    const i32 label = place[1], row = place[2] + pixel.row, col = place[3] + pixel.col;
    float value = not_a_number();
    if (u32(row) < u32(rows) && u32(col) < u32(cols)) {
        heights += i64(place[0]) * rows * cols;
        labels += i64(place[0]) * rows * cols;
        const i32 at = row * cols + col;
        const float height = heights[at], behind = scenery[at], least = limits[LEAST];
        const bool own = labels[at] == label;
        const float unknown = own ? hole() : not_a_number();
        if (height != height)
            value = !own && behind >= least ? 0.f : unknown;
        else if (behind >= least && !(height - behind > least))
            value = 0;
        else if (!own && labels[at] >= 0)
            value = 0;
        else if (!own && !is_beside(labels, label, row, col, rows, cols, sizes[MARGIN]) &&
                 !is_attached(heights, labels, scenery, least, label, row, col, rows, cols,
                              side / 2 - pixel.row, side / 2 - pixel.col, sizes[REACH]))
            value = 0;
        else if (is_cable(heights, row, col, rows, cols, limits, sizes[RADIUS] + (own ? 1 : 3)))
            value = unknown;
        else
            value = height;
    }
    patches[pixel.index()] = value;
}

// A thread lets a plumb line down over one pixel of a window, until it meets the patch.
__global__ void reproject_patches(i32 n_cuts, i32 side, const float* patches, const float* views,
                                  const i32* n_steps, const float* drops, const float* limits,
                                  float* windows) {
    const Cell pixel(n_cuts, side, side);
    if (!pixel.exists) return;
    const float* view = views + 12 * pixel.frame;
    const float c = float(pixel.col), r = float(pixel.row), drop = drops[pixel.frame];
    const float u = view[0] * c + view[1] * r + view[3];
    const float v = view[4] * c + view[5] * r + view[7];
    const float w = view[8] * c + view[9] * r + view[11];
    float found = not_a_number(), behind = 0;
    bool in_hole = false;
    for (i32 step = n_steps[pixel.frame]; step >= 0; --step) {
        const float z = float(step) * drop, inverse = 1.f / (w + view[10] * z);
        const float col = (u + view[2] * z) * inverse, row = (v + view[6] * z) * inverse;
        float seen = 0;
        if (row >= 0 && row < float(side) && col >= 0 && col < float(side))
            seen = patches[pixel.first + i32(row) * side + i32(col)];
        if (seen == hole()) {
            in_hole = in_hole || (limits[LEVEL] <= z && z <= limits[TOP]);
        } else if (seen >= z || step == 0) {
            // A surface far above the plumb line only hides it from the camera. What shows just
            // behind tells whether the hidden place is on the body.
            if (seen - z <= drop + 0.5f * limits[STEP])
                found = fminf(seen, z + drop);
            else if (behind >= limits[LEVEL])
                found = hole();
            break;
        } else {
            behind = seen;
        }
    }
    windows[pixel.index()] = in_hole && !(found >= limits[LEVEL]) ? hole() : found;
}

// A block for each window. The sums are whole numbers, so their order does not matter.
__global__ void measure_windows(i32 side, float* windows, const float* limits, i32* sums) {
    __shared__ i32 counts[HEIGHT_BINS];
    for (i32 bin = threadIdx.x; bin < HEIGHT_BINS; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    float* window = windows + i64(blockIdx.x) * side * side;
    sums += i64(blockIdx.x) * N_SUMS;
    const float per_mm = float(HEIGHT_BINS) / limits[CEILING];
    i32 own[N_SUMS - 1] = {};
    for (i32 at = threadIdx.x; at < side * side; at += blockDim.x) {
        const float height = window[at];
        if (!(height >= limits[LEVEL])) continue;
        const i32 r = at / side, c = at - r * side;
        own[0] += 1, own[1] += r, own[2] += c, own[3] += r * r, own[4] += r * c, own[5] += c * c;
        if (height == hole())
            window[at] = not_a_number();
        else
            atomicAdd(counts + min(i32(height * per_mm), HEIGHT_BINS - 1), 1);
    }
#pragma unroll
    for (i32 column = 0; column < N_SUMS - 1; ++column) {
        const i32 total = warp_sum(own[column]);
        if (lane_index() == 0) atomicAdd(sums + column, total);
    }
    __syncthreads();
    if (threadIdx.x) return;
    i32 n_known = 0, level = 0;
    for (i32 bin = 0; bin < HEIGHT_BINS; ++bin) n_known += counts[bin];
    for (i32 below = counts[0]; 10 * below < 9 * n_known; below += counts[level]) ++level;
    sums[N_SUMS - 1] = level;
}

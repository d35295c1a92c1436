// Find shapes in a batch of frames and cut windows around them, with the bits of
// numba_kernels/sighting.py. Up to sum_blobs, a thread has one cell of one frame: neighbours in a
// warp read neighbouring cells, and all but the few near an animal leave after one load.
#include "../device/collectives.cuh"

constexpr int MOST_BLOBS = 4, BLOB_COLUMNS = 5, N_SUMS = 7, HEIGHT_BINS = 512;
// The entries of `limits` and of `sizes`; see Rules.
constexpr int LEAST = 0, LEVEL = 1, CEILING = 2, TOP = 3, STEP = 4;
constexpr int RADIUS = 0, MARGIN = 1, REACH = 2, SMALLEST = 3, LARGEST = 4;

// In a patch, a part of the outline whose height is unknown.
__device__ __forceinline__ float hole() { return infinity(); }

struct Cell {
    int rows, cols, row, col, at;
    i64 frame, first;  // `first` is the index of its frame's first cell
    bool exists;

    __device__ Cell(int n_frames, int n_rows, int n_cols) : rows(n_rows), cols(n_cols) {
        const i64 index = global_thread_index();
        frame = index / (rows * cols);
        first = frame * (rows * cols);
        at = int(index - first);
        row = at / cols;
        col = at - row * cols;
        exists = frame < n_frames;
    }
    __device__ i64 index() const { return first + at; }
    __device__ bool has(int down, int across) const {
        return u32(row + down) < u32(rows) && u32(col + across) < u32(cols);
    }
};

__device__ __forceinline__ bool in_disc(int down, int across, int radius) {
    return down * down + across * across <= radius * radius + radius;
}

// The four ways through a cell: along its row, its column and its diagonals.
__device__ __forceinline__ int way_down(int way) { return way > 0; }
__device__ __forceinline__ int way_across(int way) { return way == 1 ? 0 : (way == 3 ? -1 : 1); }

template <typename Sample>
__global__ void bin_heights(int n_frames, int rows, int cols, const Sample* frames, int frame_rows,
                            int frame_cols, int top, int left, int binning, const float* reading,
                            const float* ground, const float* gain, float* heights) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const Sample* pixels = frames + (cell.frame * frame_rows + top + cell.row * binning) * frame_cols +
                           left + cell.col * binning;
    float total = 0;
    int count = 0;
    for (int down = 0; down < binning; ++down)
        for (int across = 0; across < binning; ++across) {
            const float value = float(pixels[i64(down) * frame_cols + across]);
            if (fabsf(value) < infinity() && value != reading[1] && value != reading[2]) {
                total += value;
                ++count;
            }
        }
    heights[cell.index()] =
        count ? (total / float(count) * reading[0] - ground[cell.at]) * gain[cell.at] : not_a_number();
}

__device__ __forceinline__ bool is_above(float height, float behind, const float* limits) {
    return height >= limits[LEVEL] && height - behind > limits[LEAST];
}

__device__ bool ends_above(const Cell& cell, int down, int across, int reach, const float* heights,
                           const float* scenery, const float* limits) {
    for (int step = 1; step <= reach && cell.has(step * down, step * across); ++step) {
        const int at = cell.at + step * (down * cell.cols + across);
        const float height = heights[cell.first + at];
        if (height <= limits[CEILING]) return is_above(height, scenery[at], limits);
    }
    return false;
}

// Marks what is high enough, and what is hidden between two such cells.
__global__ void mark_cells(int n_frames, int rows, int cols, const float* heights,
                           const float* scenery, const float* limits, const int* sizes, u8* marks) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const float height = heights[cell.index()], behind = scenery[cell.at];
    bool marked = false;
    if (height <= limits[CEILING]) {
        marked = is_above(height, behind, limits);
    } else if (behind < limits[LEVEL]) {
        for (int way = 0; way < 4 && !marked; ++way) {
            const int down = way_down(way), across = way_across(way);
            marked = ends_above(cell, down, across, sizes[REACH], heights, scenery, limits) &&
                     ends_above(cell, -down, -across, sizes[REACH], heights, scenery, limits);
        }
    }
    marks[cell.index()] = marked;
}

// Whether a cell of the disc around this one has the value. Beyond the grid, all are 0.
__device__ bool disc_holds(const Cell& cell, int radius, const u8* flags, bool value) {
    for (int down = -radius; down <= radius; ++down)
        for (int across = -radius; across <= radius; ++across) {
            if (!in_disc(down, across, radius)) continue;
            const bool set = cell.has(down, across) && flags[cell.index() + down * cell.cols + across];
            if (set == value) return true;
        }
    return false;
}

__global__ void erode_marks(int n_frames, int rows, int cols, const u8* marks, const int* sizes,
                            u8* cores) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    cores[cell.index()] = marks[cell.index()] && !disc_holds(cell, sizes[RADIUS], marks, false);
}

// Each cell of the opening starts as a tree of its own; the others get -1.
__global__ void dilate_cores(int n_frames, int rows, int cols, const u8* marks, const u8* cores,
                             const int* sizes, int* labels, int* areas) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const bool kept = marks[cell.index()] && disc_holds(cell, sizes[RADIUS], cores, true);
    labels[cell.index()] = kept ? cell.at : -1;
    areas[cell.index()] = 0;
}

__device__ int root_of(const volatile int* parents, int at) {
    for (int parent = parents[at]; parent != at; parent = parents[at]) at = parent;
    return at;
}

// The later root goes under the earlier, so a blob's root is its first cell in any order of work.
__device__ void unite(int* parents, int one, int other) {
    while (true) {
        one = root_of(parents, one);
        other = root_of(parents, other);
        if (one == other) return;
        const int earlier = min(one, other), later = max(one, other);
        one = atomicMin(parents + later, earlier);
        if (one == later) return;
        other = earlier;
    }
}

__global__ void join_cells(int n_frames, int rows, int cols, int* labels) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const volatile int* parents = labels + cell.first;
    if (parents[cell.at] < 0) return;
    if (cell.col && parents[cell.at - 1] >= 0) unite(labels + cell.first, cell.at, cell.at - 1);
    if (cell.row && parents[cell.at - cols] >= 0) unite(labels + cell.first, cell.at, cell.at - cols);
}

__global__ void count_cells(int n_frames, int rows, int cols, int* labels, int* areas) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    volatile int* parents = labels + cell.first;
    if (parents[cell.at] < 0) return;
    const int root = root_of(parents, cell.at);
    parents[cell.at] = root;
    atomicAdd(areas + cell.first + root, 1);
}

// A root's key sinks through its frame's places, and each keeps the greater.
__global__ void rank_blobs(int n_frames, int rows, int cols, const int* areas, const int* sizes,
                           u64* ranking) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const int area = areas[cell.index()];
    if (area < sizes[SMALLEST] || area > sizes[LARGEST]) return;
    u64 key = u64(area) << 32 | ~u32(cell.at);
    for (int place = 0; place < MOST_BLOBS && key; ++place)
        key = min(key, atomicMax(ranking + cell.frame * MOST_BLOBS + place, key));
}

__global__ void sum_blobs(int n_frames, int rows, int cols, const float* heights, const int* labels,
                          const u64* ranking, const float* limits, u64* blobs) {
    const Cell cell(n_frames, rows, cols);
    if (!cell.exists) return;
    const int label = labels[cell.index()];
    if (label < 0) return;
    for (int place = 0; place < MOST_BLOBS; ++place) {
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
        if (height <= limits[CEILING]) atomicMax(blob + 4, u64(int(height) + 1));
    }
}

__device__ bool is_cable(const float* heights, int row, int col, int rows, int cols,
                         const float* limits, int apart) {
    const int at = row * cols + col;
    const float height = heights[at];
    if (height > limits[CEILING]) return true;
    if (!(height > limits[TOP]) || row < apart || row >= rows - apart || col < apart ||
        col >= cols - apart)
        return false;
    for (int way = 0; way < 4; ++way) {
        const int aside = apart * (way_down(way) * cols + way_across(way));
        if (height - heights[at + aside] > limits[STEP] && height - heights[at - aside] > limits[STEP])
            return true;
    }
    return false;
}

__device__ bool is_beside(const int* labels, int label, int row, int col, int rows, int cols,
                          int margin) {
    for (int r = max(0, row - margin); r <= min(rows - 1, row + margin); ++r)
        for (int c = max(0, col - margin); c <= min(cols - 1, col + margin); ++c)
            if (in_disc(r - row, c - col, margin) && labels[r * cols + c] == label) return true;
    return false;
}

// A thread for each pixel of each patch. A row of `places` is a frame, a label, a row and a column.
__global__ void cut_patches(int n_cuts, int side, int rows, int cols, const float* heights,
                            const int* labels, const float* scenery, const float* limits,
                            const int* sizes, const int* places, float* patches) {
    const Cell pixel(n_cuts, side, side);
    if (!pixel.exists) return;
    const int* place = places + 4 * pixel.frame;
    const int label = place[1], row = place[2] + pixel.row, col = place[3] + pixel.col;
    float value = not_a_number();
    if (u32(row) < u32(rows) && u32(col) < u32(cols)) {
        heights += i64(place[0]) * rows * cols;
        labels += i64(place[0]) * rows * cols;
        const int at = row * cols + col;
        const float height = heights[at], behind = scenery[at], least = limits[LEAST];
        const bool own = labels[at] == label;
        const float unknown = own ? hole() : not_a_number();
        if (height != height)
            value = !own && behind >= least ? 0.f : unknown;
        else if (behind >= least && !(height - behind > least))
            value = 0;
        else if (!own && (labels[at] >= 0 || !is_beside(labels, label, row, col, rows, cols, sizes[MARGIN])))
            value = 0;
        else
            value = is_cable(heights, row, col, rows, cols, limits, sizes[RADIUS] + 1) ? unknown : height;
    }
    patches[pixel.index()] = value;
}

// A thread lets a plumb line down over one pixel of a window, until it meets the patch.
__global__ void reproject_patches(int n_cuts, int side, const float* patches, const float* views,
                                  const int* n_steps, const float* drops, const float* limits,
                                  float* windows) {
    const Cell pixel(n_cuts, side, side);
    if (!pixel.exists) return;
    const float* view = views + 12 * pixel.frame;
    const float c = float(pixel.col), r = float(pixel.row), drop = drops[pixel.frame];
    const float u = view[0] * c + view[1] * r + view[3];
    const float v = view[4] * c + view[5] * r + view[7];
    const float w = view[8] * c + view[9] * r + view[11];
    float found = not_a_number();
    bool in_hole = false;
    for (int step = n_steps[pixel.frame]; step >= 0; --step) {
        const float z = float(step) * drop, inverse = 1.f / (w + view[10] * z);
        const float col = (u + view[2] * z) * inverse, row = (v + view[6] * z) * inverse;
        float seen = 0;
        if (row >= 0 && row < float(side) && col >= 0 && col < float(side))
            seen = patches[pixel.first + int(row) * side + int(col)];
        if (seen == hole()) {
            in_hole = in_hole || (limits[LEVEL] <= z && z <= limits[TOP]);
        } else if (seen >= z || step == 0) {
            // A surface far above the plumb line only hides it from the camera.
            if (seen - z <= drop + 0.5f * limits[STEP]) found = fminf(seen, z + drop);
            break;
        }
    }
    windows[pixel.index()] = in_hole && !(found >= limits[LEVEL]) ? hole() : found;
}

// A block for each window. The sums are whole numbers, so their order does not matter.
__global__ void measure_windows(int side, float* windows, const float* limits, int* sums) {
    __shared__ int counts[HEIGHT_BINS];
    for (int bin = threadIdx.x; bin < HEIGHT_BINS; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    float* window = windows + i64(blockIdx.x) * side * side;
    sums += i64(blockIdx.x) * N_SUMS;
    const float per_mm = float(HEIGHT_BINS) / limits[CEILING];
    int own[N_SUMS - 1] = {};
    for (int at = threadIdx.x; at < side * side; at += blockDim.x) {
        const float height = window[at];
        if (!(height >= limits[LEVEL])) continue;
        const int r = at / side, c = at - r * side;
        own[0] += 1, own[1] += r, own[2] += c, own[3] += r * r, own[4] += r * c, own[5] += c * c;
        if (height == hole())
            window[at] = not_a_number();
        else
            atomicAdd(counts + min(int(height * per_mm), HEIGHT_BINS - 1), 1);
    }
#pragma unroll
    for (int column = 0; column < N_SUMS - 1; ++column) {
        const int total = warp_sum(own[column]);
        if (lane_index() == 0) atomicAdd(sums + column, total);
    }
    __syncthreads();
    if (threadIdx.x) return;
    int n_known = 0, level = 0;
    for (int bin = 0; bin < HEIGHT_BINS; ++bin) n_known += counts[bin];
    for (int below = counts[0]; 10 * below < 9 * n_known; below += counts[level]) ++level;
    sums[N_SUMS - 1] = level;
}

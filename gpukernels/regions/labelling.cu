// Labelling of many frames at once, on runs. The frames' rows are simply stacked.
//
//   pixels      (n_rows, cols)   bytes; zero is blocked
//   words       (n_rows, n_words, 2)  32 pixels as bits, and the runs that start earlier in the
//                                row. n_words = cols / 32 + 1, so every run ends within its row.
//   links       (n_rows, n_words, 4)  which open pixels may join (see tables.py), if `linked`
//   first_run   (n_rows + 1)     runs before each row
//   first_root  (n_rows + 1)     regions that begin before each row
//   runs        (n_runs, 3)      y within the frame, x0, x1
//
// The mask is read once and the labels are written once; all else works on bits and runs. The
// smaller root always wins, so a root is its region's first run and ranking the roots gives
// SciPy's numbering, whatever order the threads ran in.
//
// Floors, reasoned and not measured:
//   pack_rows: 1 B read and 0.25 B written per pixel; under 2 operations. Limit: memory bandwidth.
//       16-byte loads if rows are aligned, else coalesced bytes and a ballot.
//   scan_rows (twice): 8 B per row. Limit: latency of one block. Host waits: one after each, to
//       size the run and region tables: two per batch of 2^27 pixels.
//   list_runs, join_runs, weigh_roots: 0.25 B per pixel; 16 B per run, and a compare-and-swap per
//       merge. Limit: line art: reading the bits. Noise: dependent loads while climbing to roots.
//   rank_roots, number_roots, measure_regions: about 32 B per run; 4 atomics per label in each 32
//       runs. Limit: latency, and atomics on a frame's background.
//   write_labels: 4 B written and 0.25 B read per pixel; a popcount. Limit: memory bandwidth.
//       16-byte stores if the width is a multiple of 4.
#include "labelling.cuh"

constexpr u32 SCAN_ITEMS = 8;
constexpr u32 TOO_SMALL = ~0u;

struct Links {
    u32 left = ~0u, up = ~0u, falling = ~0u, rising = ~0u;

    __device__ __forceinline__ Links(const u32* links, bool linked, u64 index) {
        if (!linked) return;
        const uint4 packed = __ldg(reinterpret_cast<const uint4*>(links) + index);
        left = packed.x, up = packed.y, falling = packed.z, rising = packed.w;
    }
};

// One word of a row, and the means to name the run under any of its pixels. An end is the pixel
// after a run's last, and may be the start of the next.
struct Word {
    u32 bits, starts, ends, runs_before;
    Links to;

    __device__ __forceinline__ Word(
        const u32* words, const u32* links, bool linked, u64 index, u32 column, u32 first_run
    ) : to(links, linked, index) {
        const uint2 packed = __ldg(reinterpret_cast<const uint2*>(words) + index);
        bits = packed.x;
        const u32 shifted = bits << 1 | (column ? __ldg(words + 2 * index - 2) >> 31 : 0);
        starts = bits & ~(shifted & to.left);
        ends = shifted & ~(bits & to.left);
        runs_before = first_run + packed.y;
    }

    __device__ __forceinline__ u32 run_at(u32 bit) const {
        return runs_before + __popc(starts << (31 - bit)) - 1;
    }

    __device__ __forceinline__ u32 run_ending_at(u32 bit) const {
        return run_at(bit) - (starts >> bit & 1);
    }
};

// Four bytes to four bits: mark the top bit of each that is not zero, then gather by multiplying.
__device__ __forceinline__ u32 nonzero_bytes(u32 bytes) {
    const u32 tops = (((bytes & 0x7f7f7f7fu) + 0x7f7f7f7fu) | bytes) & 0x80808080u;
    return (tops >> 7) * 0x10204080u >> 28;
}

__device__ __forceinline__ u32 nonzero_bytes(uint4 bytes) {
    return nonzero_bytes(bytes.x) | nonzero_bytes(bytes.y) << 4 | nonzero_bytes(bytes.z) << 8 |
           nonzero_bytes(bytes.w) << 12;
}

// One warp per row, one lane per word. Rows aligned to 16 bytes are read with 16-byte loads,
// others a byte to a lane, gathered by ballot.
__global__ void __launch_bounds__(256) pack_rows(
    const u8* __restrict__ pixels, u32 n_rows, u32 cols, bool aligned,
    const u32* __restrict__ links, bool linked, u32* __restrict__ words,
    u32* __restrict__ runs_in_row
) {
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    const u8* const line = pixels + row * cols;
    const u32 lane = lane_index(), n_words = cols / 32 + 1;
    uint2* const packed = reinterpret_cast<uint2*>(words) + row * n_words;
    u32 n_runs = 0, last_word = 0;
    for (u32 first = 0; first < n_words; first += WARP_SIZE) {
        const u32 column = first + lane;
        u32 word = 0;
        if (aligned) {
            const uint4* const halves = reinterpret_cast<const uint4*>(line) + 2 * column;
            if (column * 32 < cols) word = nonzero_bytes(__ldg(halves));
            if (column * 32 + 16 < cols) word |= nonzero_bytes(__ldg(halves + 1)) << 16;
        } else {
#pragma unroll 8
            for (u32 owner = 0; owner < min(WARP_SIZE, n_words - first); ++owner) {
                const u32 x = (first + owner) * 32 + lane;
                const u32 voted = __ballot_sync(WHOLE_WARP, x < cols && line[x]);
                if (lane == owner) word = voted;
            }
        }
        const u32 neighbour = __shfl_up_sync(WHOLE_WARP, word, 1);
        const u32 shifted = word << 1 | (lane ? neighbour : last_word) >> 31;
        const Links to(links, linked && column < n_words, row * n_words + column);
        const u32 n_starts = __popc(word & ~(shifted & to.left));
        const u32 so_far = n_runs + warp_running_sum(n_starts);
        if (column < n_words) packed[column] = make_uint2(word, so_far - n_starts);
        n_runs = __shfl_sync(WHOLE_WARP, so_far, WARP_SIZE - 1);
        last_word = __shfl_sync(WHOLE_WARP, word, WARP_SIZE - 1);
    }
    if (lane == 0) runs_in_row[row] = n_runs;
}

// One block: n counts become n + 1 offsets, in place. Those at each frame's first row are also
// gathered for the host. There is one count per row, so this is a thousandth of the work.
__global__ void __launch_bounds__(1024) scan_rows(
    u32* __restrict__ counts, u32 n_rows, u32 rows_per_frame, u32* __restrict__ frame_offsets
) {
    u32 carried = 0;
    for (u64 first = 0; first <= n_rows; first += blockDim.x * SCAN_ITEMS) {
        const u64 mine = first + threadIdx.x * SCAN_ITEMS;
        u32 items[SCAN_ITEMS], sum = 0, total;
#pragma unroll
        for (u32 k = 0; k < SCAN_ITEMS; ++k)
            sum += items[k] = mine + k < n_rows ? counts[mine + k] : 0;
        u32 offset = carried + block_sum_before(sum, total);
#pragma unroll
        for (u32 k = 0; k < SCAN_ITEMS; ++k) {
            if (mine + k > n_rows) break;
            const u32 row = u32(mine + k);
            counts[row] = offset;
            if (row % rows_per_frame == 0) frame_offsets[row / rows_per_frame] = offset;
            offset += items[k];
        }
        carried += total;
    }
}

// One thread per word: writes the ends of runs that lie in it. A run that starts under an open
// pixel begins as the child of that pixel's run, which is most of the joining, with no atomic.
__global__ void __launch_bounds__(256) list_runs(
    const u32* __restrict__ words, const u32* __restrict__ links, bool linked,
    const u32* __restrict__ first_run, u32 n_rows, u32 rows_per_frame, u32 n_words,
    i32* __restrict__ runs, u32* __restrict__ parents
) {
    if (global_thread_index() >= u64(n_rows) * n_words) return;
    const u32 index = u32(global_thread_index());
    const u32 row = index / n_words, column = index % n_words, y = row % rows_per_frame;
    const Word here(words, links, linked, index, column, first_run[row]);
    for (u32 ends = here.ends; ends; ends &= ends - 1) {
        const u32 bit = __ffs(ends) - 1;
        runs[3 * u64(here.run_ending_at(bit)) + 2] = column * 32 + bit;
    }
    if (!here.starts) return;
    const Word above =
        y ? Word(words, links, linked, index - n_words, column, first_run[row - 1]) : here;
    const u32 hanging = above.bits & here.to.up;
    for (u32 starts = here.starts; starts; starts &= starts - 1) {
        const u32 bit = __ffs(starts) - 1, run = here.run_at(bit);
        runs[3 * u64(run)] = y;
        runs[3 * u64(run) + 1] = column * 32 + bit;
        parents[run] = hanging >> bit & 1 ? above.run_at(bit) : run;
    }
}

// Halves the path as it climbs. Parents only ever decrease and stay within the region, so a stale
// read costs a step and no more.
__device__ __forceinline__ u32 find_root(u32* parents, u32 run) {
    const volatile u32* const current = parents;
    for (u32 parent = current[run]; parent != run;) {
        const u32 grandparent = current[parent];
        if (grandparent != parent) atomicMin(parents + run, grandparent);
        run = parent;
        parent = grandparent;
    }
    return run;
}

__device__ __forceinline__ void unite(u32* parents, u32 first, u32 second) {
    u32 one = find_root(parents, first), other = find_root(parents, second);
    while (one != other) {
        // Only a root is linked. If another thread linked it first, climb on and try again.
        const u32 low = min(one, other), high = max(one, other);
        const u32 found = atomicCAS(parents + high, high, low);
        if (found == high) break;
        one = find_root(parents, found);
        other = find_root(parents, low);
    }
}

// One thread per word: joins runs at the contacts that list_runs left, where the upper run starts
// within the lower one. At `corners`, one run starts where the other ends.
__global__ void __launch_bounds__(256) join_runs(
    const u32* __restrict__ words, const u32* __restrict__ links, bool linked,
    const u32* __restrict__ first_run, u32 n_rows, u32 rows_per_frame, u32 n_words, bool corners,
    u32* parents
) {
    if (global_thread_index() >= u64(n_rows) * n_words) return;
    const u32 index = u32(global_thread_index());
    const u32 row = index / n_words, column = index % n_words;
    if (row % rows_per_frame == 0) return;
    const Word here(words, links, linked, index, column, first_run[row]);
    const Word above(words, links, linked, index - n_words, column, first_run[row - 1]);
    for (u32 at = above.starts & here.bits & ~here.starts & here.to.up; at; at &= at - 1)
        unite(parents, above.run_at(__ffs(at) - 1), here.run_at(__ffs(at) - 1));
    if (!corners) return;
    for (u32 at = above.ends & here.starts & here.to.falling; at; at &= at - 1)
        unite(parents, above.run_ending_at(__ffs(at) - 1), here.run_at(__ffs(at) - 1));
    for (u32 at = above.starts & here.ends & here.to.rising; at; at &= at - 1)
        unite(parents, above.run_at(__ffs(at) - 1), here.run_ending_at(__ffs(at) - 1));
}

// One thread per run: adds its length to its root's, until that is known to reach `min_area`. So
// a large region's threads only read.
__global__ void __launch_bounds__(256) weigh_roots(
    const i32* __restrict__ runs, u32 n_runs, u32 min_area, u32* parents, u32* weights
) {
    const u64 run = global_thread_index();
    if (run >= n_runs) return;
    const u32 root = find_root(parents, u32(run));
    const volatile u32* const current = weights;
    const u32 length = runs[3 * run + 2] - runs[3 * run + 1];
    if (current[root] < min_area) atomicAdd(weights + root, length);
}

// One warp per row: points each run at its root, and ranks the row's roots among themselves. With
// a `min_area`, `ranks` holds the roots' weights at first.
__global__ void __launch_bounds__(256) rank_roots(
    const u32* __restrict__ first_run, u32 n_rows, u32 min_area, u32* parents,
    u32* __restrict__ ranks, u32* __restrict__ roots_in_row
) {
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    const u32 lane = lane_index(), stop = first_run[row + 1];
    u32 n_roots = 0;
    for (u32 first = first_run[row]; first < stop; first += WARP_SIZE) {
        const u32 run = first + lane;
        bool is_root = false;
        if (run < stop) {
            const u32 root = find_root(parents, run);
            is_root = root == run;
            if (!is_root) atomicMin(parents + run, root);
            if (is_root && min_area > 1 && ranks[run] < min_area) {
                ranks[run] = TOO_SMALL;
                is_root = false;
            }
        }
        const u32 roots = __ballot_sync(WHOLE_WARP, is_root);
        if (is_root) ranks[run] = n_roots + __popc(roots & ((1u << lane) - 1));
        n_roots += __popc(roots);
    }
    if (lane == 0) roots_in_row[row] = n_roots;
}

// One warp per row: turns each root's rank into its label, and opens its box.
__global__ void __launch_bounds__(256) number_roots(
    const u32* __restrict__ first_run, const u32* __restrict__ first_root, u32 n_rows,
    u32 rows_per_frame, const i32* __restrict__ runs, const u32* __restrict__ parents,
    u32* __restrict__ ranks, i32* __restrict__ boxes
) {
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    const u32 frame = u32(row) / rows_per_frame;
    const u64 slots = first_slot(first_root, frame, rows_per_frame);
    const u32 first_label = u32(first_root[row] + frame - slots) + 1;
    int4* const frame_boxes = reinterpret_cast<int4*>(boxes) + slots;
    if (u32(row) % rows_per_frame == 0 && lane_index() == 0) frame_boxes[0] = make_int4(0, 0, 0, 0);
    for (u32 run = first_run[row] + lane_index(); run < first_run[row + 1]; run += WARP_SIZE) {
        if (parents[run] != run) continue;
        if (ranks[run] == TOO_SMALL) {
            ranks[run] = 0;
            continue;
        }
        const i32* const span = runs + 3 * u64(run);
        frame_boxes[ranks[run] += first_label] = make_int4(span[1], span[0], span[2], span[0] + 1);
    }
}

// One warp per row. Lanes with the same label first combine in a tree, so the background costs
// one set of atomics per 32 runs rather than one per run.
__global__ void __launch_bounds__(256) measure_regions(
    const u32* __restrict__ first_run, const u32* __restrict__ first_root, u32 n_rows,
    u32 rows_per_frame, u32 cols, const i32* __restrict__ runs, const u32* __restrict__ parents,
    const u32* __restrict__ root_labels, i32* __restrict__ run_labels, i64* areas, i32* boxes
) {
    const u64 row = global_thread_index() / WARP_SIZE;
    if (row >= n_rows) return;
    const u32 lane = lane_index(), stop = first_run[row + 1];
    const u64 slots = first_slot(first_root, u32(row) / rows_per_frame, rows_per_frame);
    u32 open = 0;
    for (u32 first = first_run[row]; first < stop; first += WARP_SIZE) {
        const u32 run = first + lane;
        u32 label = 0;
        i32 x0 = 0, x1 = 0;
        if (run < stop) {
            run_labels[run] = label = root_labels[parents[run]];
            x0 = runs[3 * u64(run) + 1];
            x1 = runs[3 * u64(run) + 2];
        }
        u32 length[1] = {label ? u32(x1 - x0) : 0};
        open += length[0];
        const Peers peers(label);
        peers.sum(length);
        x1 = __shfl_sync(WHOLE_WARP, x1, 31 - __clz(peers.lanes));
        if (label && peers.rank == 0) {
            i32* const box = boxes + 4 * (slots + label);
            atomicAdd(reinterpret_cast<u64*>(areas) + slots + label, u64(length[0]));
            atomicMin(box, x0);
            atomicMax(box + 2, x1);
            atomicMax(box + 3, i32(u32(row) % rows_per_frame) + 1);
        }
    }
    open = warp_sum(open);
    if (lane == 0) atomicAdd(reinterpret_cast<u64*>(areas) + slots, u64(cols - open));
}

// One thread per PIXELS neighbouring pixels, so that a warp's stores are contiguous.
// Four need rows aligned to 16 bytes.
template <u32 PIXELS>
__global__ void __launch_bounds__(256) write_labels(
    const u32* __restrict__ words, const u32* __restrict__ links, bool linked,
    const u32* __restrict__ first_run, u32 n_rows, u32 cols,
    const i32* __restrict__ run_labels, i32* __restrict__ labels
) {
    const u64 pixel = global_thread_index() * PIXELS;
    if (pixel >= u64(n_rows) * cols) return;
    const u32 row = u32(pixel) / cols, x = u32(pixel) % cols;
    const u64 index = u64(row) * (cols / 32 + 1) + x / 32;
    const Word word(words, links, linked, index, x / 32, first_run[row]);
    const auto label_at = [&](u32 bit) {
        return word.bits >> bit & 1 ? __ldg(run_labels + word.run_at(bit)) : 0;
    };
    const u32 bit = x % 32;
    if constexpr (PIXELS == 4) {
        reinterpret_cast<int4*>(labels)[pixel / 4] =
            make_int4(label_at(bit), label_at(bit + 1), label_at(bit + 2), label_at(bit + 3));
    } else {
        labels[pixel] = label_at(bit);
    }
}

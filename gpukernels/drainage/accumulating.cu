// Sums down the flow, in integers. One thread per cell, but in `spread_down`.
//
// Floors for each cell and launch, reasoned and not measured:
//   add_own_areas, double_sums, to_areas: 17 B; about 50 B and an atomic for each bit of the
//       longest river's length; 17 B. Limit: memory bandwidth, and atomics on the main rivers. Host
//       waits: one per two doublings.
//   start_spreading, spread_down, split_words, scale_by_width: about 60 B and two atomics in all.
//       Limit: latency: an atomic for each cell along the longest way, of which a launch does up to
//       32. Host waits: as for count_steps in flats.cu.
#include "cells.cuh"

__global__ void add_own_areas(const u8* direction, const i64* areas, i32 n_rows, i32 n_cols,
                              i64* sums) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (cell.exists() && direction[cell.place] <= LEAVES) sums[cell.place] += areas[cell.row];
}

// Pointer doubling. If a link is k steps long, `before` has the sum over the cells less than k
// steps upstream. Adding that to the link's end makes the same true of 2 k.
__global__ void double_sums(const i32* __restrict__ links, const i64* __restrict__ before, i32 n,
                            i32* new_links, i64* sums, u32* longest_turn, u32 turn) {
    const i32 place = thread_number();
    i32 link = place < n ? links[place] : -1;
    if (link >= 0) {
        atomicAdd(reinterpret_cast<u64*>(sums + link), u64(before[place]));
        link = links[link];
    }
    if (place < n) new_links[place] = link;
    if (__syncthreads_or(link >= 0) && threadIdx.x == 0) atomicMax(longest_turn, turn);
}

// The shape is that without the halo.
__global__ void to_areas(const i64* totals, i32 n_rows, i32 n_cols, double unit, double least,
                         double* areas, bool* channel) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const i64 total = totals[cell.in_window()];
    // As bits, since converting a NaN need not keep them.
    const double area = total ? total * unit : __longlong_as_double(0x7ff8000000000000ll);
    areas[cell.place] = area;
    channel[cell.place] = area >= least;
}

// Split flow is rounded, so a cell must wait for all of its own. Its word has the donors that it
// awaits in the top byte, above the flow. One atomic then both delivers and tells the last donor
// the total, so no fence is needed.
constexpr i32 FLOW_BITS = 56;
constexpr i64 ONE_DONOR = 1ll << FLOW_BITS;

__global__ void start_spreading(const u8* __restrict__ direction, const i8* __restrict__ shares,
                                const i64* areas, i32 n_rows, i32 n_cols, i64* words, i32* items,
                                u32* counts, u32 capacity) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    i64 word = 0;
    if (cell.is_within(1)) {
#pragma unroll
        for (i32 code = 0; code < 8; ++code) {
            const i32 donor = cell.beside(code ^ 4);
            const i32 first = direction[donor], share = shares[donor];
            if (first == code || (share && ((first + sign(share)) & 7) == code)) word += ONE_DONOR;
        }
        const i32 own = direction[cell.place];
        if (!word && own < LEAVES) Worklist{items, counts, capacity, 0}.add(cell.place);
        if (own <= LEAVES) word += areas[cell.row];
    }
    words[cell.place] = word;
}

// One thread per listed cell at a time. It goes on with the cells whose last donor it was, but soon
// lists those for others: threads end where ways meet, so the few left would do a slope alone.
__global__ void spread_down(const u8* __restrict__ direction, const i8* __restrict__ shares,
                            i32 n_cols, i64* words, i32* items, u32* counts, u32 capacity,
                            u32 turn) {
    constexpr i32 MOST_CELLS = 32;
    const Worklist work{items, counts, capacity, turn};
    const u32 n_items = work.begin();
    for (u32 index = thread_number(); index < n_items; index += gridDim.x * blockDim.x) {
        i32 ready[MOST_CELLS + 1], n_ready = 1;
        i64 flows[MOST_CELLS + 1];
        ready[0] = work[index];
        flows[0] = words[ready[0]];
        for (i32 done = 0; done < MOST_CELLS && n_ready; ++done) {
            const i32 place = ready[--n_ready], code = direction[place], share = shares[place];
            if (code >= LEAVES) continue;
            const i64 flow = flows[n_ready], aside = flow * (share * sign(share)) >> SHARE_BITS;
            const auto deliver = [&](i32 target, i64 amount) {
                const u64 change = amount - ONE_DONOR;
                return i64(atomicAdd(reinterpret_cast<u64*>(words + target), change) + change);
            };
            const auto go_on = [&](i32 target, i64 word) {
                if (word >> FLOW_BITS) return;
                ready[n_ready] = target;
                flows[n_ready++] = word;
            };
            // Both atomics are under way before either's answer is needed.
            const i32 first = place + offset(code, n_cols);
            const i32 second = place + offset((code + sign(share)) & 7, n_cols);
            const i64 at_first = deliver(first, flow - aside);
            if (share) go_on(second, deliver(second, aside));
            go_on(first, at_first);
        }
        while (n_ready) work.add(ready[--n_ready]);
    }
}

__global__ void split_words(i64* words, i32 n, i8* donors) {
    const i32 place = thread_number();
    if (place >= n) return;
    donors[place] = words[place] >> FLOW_BITS;
    words[place] &= ONE_DONOR - 1;
}

// The shape is that without the halo.
__global__ void scale_by_width(const i64* flow, const u8* direction, const i8* shares,
                               const double* scales, i32 n_rows, i32 n_cols, float* out) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const i32 place = cell.in_window(), code = direction[place];
    const i32 straight = (code + (code & 1 ? sign(shares[place]) : 0)) & 7;
    const i32 kind = code < LEAVES ? step_kind(straight) : DIAGONAL;
    const double scale = scales[3 * i64(cell.row + 1) + kind];
    out[cell.place] = code <= LEAVES ? float(flow[place] * scale) : not_a_number();
}

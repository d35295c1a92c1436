// From rasters to the nodes of the network, and back. One thread per cell, but in `walk_to_stops`.
//
// Floors for each cell and launch, reasoned and not measured:
//   mark_link_ends: 2 to 8 B, and up to 9 cached loads. Limit: L1 load rate.
//   walk_to_stops: 2 B and a cached length for each cell of a link. Limit: latency along the
//       longest link. Host waits: one.
//   look_up: 14 B. Limit: memory bandwidth.
//   finish_measures: 28 B. Limit: memory bandwidth.
#include "cells.cuh"

__global__ void mark_link_ends(const u8* __restrict__ direction, const bool* __restrict__ channel,
                               i32 n_rows, i32 n_cols, u8* kinds) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const auto channel_donors = [&](i32 place) {
        i32 count = 0;
#pragma unroll
        for (i32 code = 0; code < 8; ++code) {
            const i32 donor = place - offset(code, n_cols);
            count += channel[donor] && direction[donor] == code;
        }
        return count;
    };
    u32 kind = 0;
    if (cell.is_within(2) && channel[cell.place]) {
        const i32 code = direction[cell.place];
        if (channel_donors(cell.place) != 1) kind |= HEAD;
        if (code >= LEAVES || channel_donors(cell.beside(code)) > 1) kind |= TAIL;
    }
    kinds[cell.place] = kind;
}

// One thread per walk. They are few, and end at the next junction. `found` has three rows.
__global__ void walk_to_stops(const u8* __restrict__ direction, const bool* __restrict__ channel,
                              const i64* __restrict__ lengths, i32 n_cols, const i64* starts,
                              i32 n_walks, i64* found) {
    const i32 walk = thread_number();
    if (walk >= n_walks) return;
    i32 place = starts[walk], row = place / n_cols, first = -1, code = direction[place] & 7;
    i64 length = 0;
    do {
        if (first < 0 && channel[place]) first = place;
        length += lengths[3 * i64(row) + step_kind(code)];
        row += row_step(code);
        place += offset(code, n_cols);
        code = direction[place];
    } while (!(code & STOP));
    found[walk] = place;
    found[i64(n_walks) + walk] = length;
    found[2 * i64(n_walks) + walk] = first;
}

// `labels` has ~node, and becomes the basins. Nodes beyond `values` are outside.
__global__ void look_up(i32* labels, const bool* channel, i32 n, const i32* __restrict__ values,
                        i32 n_nodes, u8* order, i32* links) {
    const i32 place = thread_number();
    if (place >= n) return;
    const i64 node = ~labels[place];
    const bool is_channel = channel[place];
    labels[place] = node < n_nodes ? values[3 * node] : 0;
    order[place] = is_channel ? values[3 * node + 1] : 0;
    links[place] = is_channel ? values[3 * node + 2] : -1;
}

// `labels` has ~place of each cell's base.
__global__ void finish_measures(const i64* totals, double unit, const float* heights,
                                const float* bases, const i32* labels, i32 n, float* distances,
                                float* above) {
    const i32 place = thread_number();
    if (place >= n) return;
    distances[place] = totals[place] >= 0 ? float(totals[place] * unit) : not_a_number();
    const float height = heights[place] - bases[~labels[place]];
    above[place] = height == height ? height : not_a_number();  // CUDA's own NaN has other bits
}

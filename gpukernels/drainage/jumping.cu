// Pointer jumping. A link of 0 or more leads to another entry; one below 0 is ~label, and the end.
// Each launch makes every link at least JUMP times as long. One thread per entry throughout.
//
// Floors for each cell and launch, reasoned and not measured:
//   point_along, jump_to_labels: 5 B; 4 B and up to 7 scattered loads. Each launch makes links 8
//       times as long, so 100 million cells take 9. Limit: L2 loads in the first launches, then
//       memory bandwidth.
//   start_lengths, jump_with_lengths: 9 B; 24 B and up to 14 scattered loads. Limit: as
//       jump_to_labels.
#include "cells.cuh"

// Links along the flow. An end is labelled by its place, or else by the largest label there is.
__global__ void point_along(const u8* direction, const bool* channel, bool ends_at_channel,
                            bool labels_by_place, i32 n, i32 n_cols, i32* links) {
    const i32 place = thread_number();
    if (place >= n) return;
    const i32 code = direction[place];
    const bool ends = code >= LEAVES || (ends_at_channel && channel[place]);
    links[place] = ends ? ~(labels_by_place ? place : 0x7fffffff) : place + offset(code, n_cols);
}

// In place: whether another thread's link is read before or after its jump, it leads the same way.
__global__ void jump_to_labels(i32* links, i32 n) {
    const i32 place = thread_number();
    volatile i32* shared_links = links;
    if (place >= n) return;
    i32 link = shared_links[place];
    if (link < 0) return;
    for (i32 hop = 1; hop < JUMP && link >= 0; ++hop) link = shared_links[link];
    shared_links[place] = link;
}

// The length of each cell's own step, or -1 if it takes none.
__global__ void start_lengths(const u8* direction, const i64* lengths, i32 n_rows, i32 n_cols,
                              i64* totals) {
    const Cell cell(thread_number(), n_rows, n_cols);
    if (!cell.exists()) return;
    const i32 code = direction[cell.place];
    totals[cell.place] = code < LEAVES ? lengths[3 * i64(cell.row) + step_kind(code)] : -1;
}

// A link and its length must be read as a pair, so this jump goes from one copy to another.
__global__ void jump_with_lengths(const i32* __restrict__ links, const i64* __restrict__ totals,
                                  i32 n, i32* new_links, i64* new_totals) {
    const i32 place = thread_number();
    if (place >= n) return;
    i32 link = links[place];
    i64 total = totals[place];
    for (i32 hop = 1; hop < JUMP && link >= 0; ++hop) {
        total += totals[link];
        link = links[link];
    }
    new_links[place] = link;
    new_totals[place] = total;
}

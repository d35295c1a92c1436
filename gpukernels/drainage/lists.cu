// Between rasters and the short lists that the host works with.
//
// Floors for each cell and launch, reasoned and not measured:
//   recode: 2 B. Limit: memory bandwidth.
//   list_places, take, put: 1 B, twice where something is found; a sector for each item. Limit:
//       launch latency. Host waits: two for a list, one for a take.
#include "../device/collectives.cuh"
#include "cells.cuh"

// One thread per byte of the list, which serves every dtype.
__global__ void take(const u8* values, const i64* places, u64 n_bytes, u32 item_bytes, u8* list) {
    const u64 byte = global_thread_index();
    if (byte >= n_bytes) return;
    list[byte] = values[places[byte / item_bytes] * item_bytes + byte % item_bytes];
}

__global__ void put(u8* values, const i64* places, u64 n_bytes, u32 item_bytes, const u8* list) {
    const u64 byte = global_thread_index();
    if (byte >= n_bytes) return;
    values[places[byte / item_bytes] * item_bytes + byte % item_bytes] = list[byte];
}

// One warp per run of places. It counts those whose value is between `low` and `high` into
// `tallies`; or, given the sums of the counts before it there, it lists them.
__global__ void list_places(const u8* values, i32 n, u8 low, u8 high, i32 run, i32* tallies,
                            bool lists, i64* places) {
    const i32 warp = thread_number() / WARP_SIZE, start = warp * run, stop = min(n, start + run);
    if (start >= n) return;
    i32 count = lists ? tallies[warp] : 0;
    if (lists && count == tallies[warp + 1]) return;
    for (i32 first = start; first < stop; first += WARP_SIZE) {
        const i32 place = first + lane_index();
        const bool is_wanted = place < stop && values[place] >= low && values[place] <= high;
        const u32 wanted = __ballot_sync(WHOLE_WARP, is_wanted);
        if (lists && is_wanted) places[count + __popc(wanted & ((1u << lane_index()) - 1))] = place;
        count += __popc(wanted);
    }
    if (!lists && lane_index() == 0) tallies[warp] = count;
}

// One thread per cell.
__global__ void recode(const u8* direction, i32 n, const u8* __restrict__ codes, u8* out) {
    const i32 place = thread_number();
    if (place < n) out[place] = codes[direction[place]];
}

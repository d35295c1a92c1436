// One pass over a drawing's pixels, and the contacts between its regions from what that lists.
// tables.py describes the table of contacts.
//
//   changes  the pixels that start a run, and then those above a seam, each in raster order. A run
//            ends with its row, its territory, or its being paper or not.
//   places   (2, rows)  how many of each a row has, or where they go in `changes`
//
// Floors, reasoned and not measured:
//   list_changes (twice): 5 B and two votes per pixel. Limit: the link, which carries those 5 B;
//       then memory bandwidth. Host waits: one for the counts, and one for the list.
//   sum_contacts: per seam: a compare-and-swap and 4 atomics, in each direction. Limit: atomics on
//       the rows of long contacts. Host waits: one for the hash table, and again if it must grow.
#include "../device/collectives.cuh"

constexpr u32 CODE = 0, LENGTH = 1, X = 2, Y = 3, DX = 4, DY = 5, N_COLUMNS = 6, MOST_PROBES = 32;
constexpr u64 HASH = 0x1E3779B97F4A7C15;

// One warp per row, a lane to a pixel. It is launched to count, and again to write.
__global__ void __launch_bounds__(256) list_changes(
    const i32* __restrict__ territories, const u8* __restrict__ kinds, u32 rows, u32 cols,
    bool is_writing, i32* places, i32* changes
) {
    const u64 y = global_thread_index() / WARP_SIZE;
    if (y >= rows) return;
    const u32 lane = lane_index(), down = y + 1 < rows ? cols : 0;
    u32 n_starts = is_writing ? places[y] : 0, n_seams = is_writing ? places[rows + y] : 0;
    for (u32 first = 0; first < cols; first += WARP_SIZE) {
        const u32 x = first + lane, pixel = u32(y) * cols + x;
        const auto append = [&](bool is_listed, u32& count) {
            const u32 listed = __ballot_sync(WHOLE_WARP, is_listed);
            if (is_writing && is_listed)
                changes[count + __popc(listed & ((1u << lane) - 1))] = pixel;
            count += __popc(listed);
        };
        bool is_start = false, is_seam = false;
        if (x < cols) {
            const i32 here = territories[pixel];
            is_start = !x || here != territories[pixel - 1] || !kinds[pixel] != !kinds[pixel - 1];
            is_seam = here != territories[pixel + down];
        }
        append(is_start, n_starts);
        append(is_seam, n_seams);
    }
    if (!is_writing && lane == 0) places[y] = n_starts, places[rows + y] = n_seams;
}

// One thread per change, which adds its seam in both directions. The sums are integers, so their
// order is free. A code that finds no slot marks the row after the last.
__global__ void __launch_bounds__(256) sum_contacts(
    const i32* __restrict__ territories, const u8* __restrict__ kinds, i32 cols,
    const i32* __restrict__ changes, u32 n_starts, u32 n_changes, u32 slots, i64* table
) {
    const u64 change = global_thread_index();
    if (change >= n_changes) return;
    const i32 here = changes[change], y = here / cols, x = here % cols;
    const i32 dy = change >= n_starts, dx = dy ? 0 : -min(x, 1), there = here + dy * cols + dx;
    const u64 ours = territories[here], theirs = territories[there];
    if (ours == theirs) return;
    const u64 kind = max(u32(kinds[here]), u32(kinds[there]));
    u64* const rows = reinterpret_cast<u64*>(table);
    const auto add = [&](u64 code, i64 at_x, i64 at_y, i64 across_x, i64 across_y) {
        for (u32 probe = 0; probe < MOST_PROBES; ++probe) {
            u64* const row = rows + ((code * HASH >> 32) + probe & slots - 1) * N_COLUMNS;
            const u64 held = atomicCAS(row + CODE, u64(0), code);
            if (held && held != code) continue;
            atomicAdd(row + LENGTH, u64(1));
            atomicAdd(row + X, u64(at_x));
            atomicAdd(row + Y, u64(at_y));
            atomicAdd(row + (across_x ? DX : DY), u64(across_x + across_y));
            return;
        }
        atomicMax(rows + u64(slots) * N_COLUMNS, u64(1));
    };
    add(ours << 32 | theirs << 8 | kind, x, y, dx, dy);
    add(theirs << 32 | ours << 8 | kind, x + dx, y + dy, -dx, -dy);
}

// The two nearest descriptors, exactly, and the ratio test. A descriptor is 32 words of four bytes.
//
// Floors, reasoned and not measured:
//   two_nearest, accept_matches: 32 __dp4a per pair of descriptors, which serve both directions;
//       16-byte loads, each used 64 times. Limit: __dp4a rate. Host waits: none in Aligner; one in
//       match, for the number of matches.
//   pair_places: about 80 B a match, and two atomics in a hash table of places. Limit: launch
//       latency.
#include "set_pairs.cuh"
#include "../device/collectives.cuh"

constexpr u32 WORDS = 32, TILE = 64, SIDE = 16, EACH = TILE / SIDE;
constexpr u32 FAR = 1u << 30, BEYOND_BYTES = 128 * 255 * 255 + 1;

// Squared distances. Of two candidates that are equally near, the first is the best.
struct Nearest {
    u32 best = FAR, second = FAR, index = 0;

    __device__ void merge(const Nearest& other) {
        second = min(min(second, other.second), max(best, other.best));
        if (other.best < best || (other.best == best && other.index < index))
            best = other.best, index = other.index;
    }
};

// Rows are padded by one vector: eight neighbouring rows then cover all banks.
struct Tile {
    uint4 rows[TILE][WORDS / 4 + 1];
    u32 norms[TILE];

    // Eight lanes to a descriptor. Those past `count` are infinitely far from everything.
    __device__ void fill(const u32* descriptors, u32 first, u32 count) {
        for (u32 item = threadIdx.x; item < TILE * 8; item += SIDE * SIDE) {
            const u32 row = item / 8, part = item % 8;
            const bool exists = first + row < count;
            uint4 words = make_uint4(0, 0, 0, 0);
            if (exists)
                words = reinterpret_cast<const uint4*>(descriptors)[u64(first + row) * 8 + part];
            rows[row][part] = words;
            u32 norm = dot(words, words, 0);
            for (int flip = 4; flip; flip /= 2) norm += __shfl_xor_sync(WHOLE_WARP, norm, flip);
            if (part == 0) norms[row] = exists ? norm : FAR;
        }
    }

    __device__ static u32 dot(const uint4& a, const uint4& b, u32 sum) {
        return __dp4a(a.w, b.w, __dp4a(a.z, b.z, __dp4a(a.y, b.y, __dp4a(a.x, b.x, sum))));
    }
};

// A block of 256 threads holds a tile of the queries of pair blockIdx.z, and takes every
// gridDim.y-th tile of its candidates. Each thread has 4 x 4 of the distances. `nearest` is
// (gridDim.y, n_slots). The same distances give each candidate's nearest query, if `mutual`:
// `reverse` starts as zeros, and keeps the greatest complement of (distance, query).
__global__ void __launch_bounds__(SIDE* SIDE, 2) two_nearest(
    const u64* __restrict__ table, const u32* __restrict__ all_queries,
    const u32* __restrict__ all_candidates, u32* __restrict__ nearest, u64 n_slots, bool mutual,
    u64* __restrict__ reverse
) {
    __shared__ Tile ours;
    __shared__ Tile theirs;
    __shared__ u32 nearest_rows[TILE];  // distance * TILE + row
    const SetPair sets = set_pair(table, blockIdx.z);
    const u32 n_queries = u32(sets.n_queries), n_candidates = u32(sets.n_candidates);
    if (blockIdx.x * TILE >= n_queries) return;
    const u32* const candidates = all_candidates + sets.first_candidate * WORDS;
    const u32 row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    Nearest found[EACH];
    ours.fill(all_queries + sets.first_query * WORDS, blockIdx.x * TILE, n_queries);
    for (u32 first = blockIdx.y * TILE; first < n_candidates; first += gridDim.y * TILE) {
        theirs.fill(candidates, first, n_candidates);
        if (threadIdx.x < TILE) nearest_rows[threadIdx.x] = ~0u;
        __syncthreads();
        u32 dots[EACH][EACH] = {};
#pragma unroll 2
        for (u32 part = 0; part < 8; ++part) {
#pragma unroll
            for (u32 k = 0; k < EACH * EACH; ++k) {
                const u32 i = k / EACH, j = k % EACH;
                dots[i][j] = Tile::dot(
                    ours.rows[row + i * SIDE][part], theirs.rows[column + j * SIDE][part],
                    dots[i][j]
                );
            }
        }
#pragma unroll
        for (u32 j = 0; j < EACH; ++j) {
            const u32 candidate = column + j * SIDE;
            u32 nearest_row = ~0u;
#pragma unroll
            for (u32 i = 0; i < EACH; ++i) {
                const u32 query = row + i * SIDE;
                const u32 distance = ours.norms[query] + theirs.norms[candidate] - 2 * dots[i][j];
                found[i].merge({distance, FAR, first + candidate});
                nearest_row = min(nearest_row, min(distance, BEYOND_BYTES) * TILE + query);
            }
            if (mutual) atomicMin(&nearest_rows[candidate], nearest_row);
        }
        __syncthreads();
        if (mutual && threadIdx.x < TILE && first + threadIdx.x < n_candidates) {
            const u32 packed = nearest_rows[threadIdx.x];
            const u64 key = u64(packed / TILE) << 32 | (blockIdx.x * TILE + packed % TILE);
            atomicMax(&reverse[sets.candidate_slot + first + threadIdx.x], ~key);
        }
    }
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
        for (int flip = SIDE / 2; flip; flip /= 2) {
            const auto across = [&](u32 value) { return __shfl_xor_sync(WHOLE_WARP, value, flip); };
            found[i].merge(
                {across(found[i].best), across(found[i].second), across(found[i].index)}
            );
        }
        const u32 query = blockIdx.x * TILE + row + i * SIDE;
        const u64 slot = blockIdx.y * n_slots + sets.query_slot + query;
        if (column == 0 && query < n_queries) reinterpret_cast<Nearest*>(nearest)[slot] = found[i];
    }
}

// A block for each pair of sets lists the queries that pass, in order, from its first query's slot.
__global__ void __launch_bounds__(1024, 1) accept_matches(
    const u64* __restrict__ table, const u32* __restrict__ nearest, u32 n_shares, u64 n_slots,
    bool mutual, const u64* __restrict__ reverse, double ratio, i64* __restrict__ pairs,
    float* __restrict__ distances, u32* __restrict__ n_matches
) {
    const SetPair sets = set_pair(table, blockIdx.x);
    const u32 n_queries = sets.n_candidates < 2 ? 0 : u32(sets.n_queries);
    const Nearest* const shares = reinterpret_cast<const Nearest*>(nearest) + sets.query_slot;
    u32 total = 0;
    for (u32 start = 0; start < n_queries; start += blockDim.x) {
        const u32 query = start + threadIdx.x;
        Nearest found;
        for (u32 share = 0; share < n_shares && query < n_queries; ++share)
            found.merge(shares[share * n_slots + query]);
        const double distance = sqrt(double(found.best));
        bool passes = distance < ratio * sqrt(double(found.second));
        if (passes && mutual) passes = u32(~reverse[sets.candidate_slot + found.index]) == query;
        u32 added;
        const u64 slot = sets.query_slot + total + block_sum_before(passes, added);
        total += added;
        if (passes)
            pairs[2 * slot] = query, pairs[2 * slot + 1] = found.index,
                      distances[slot] = float(distance);
    }
    if (threadIdx.x == 0) n_matches[blockIdx.x] = total;
}

// A block for each pair of sets turns its matches into pairs of points. A place with several angles
// counts once, by its first match. `firsts`, two words to a slot, is a hash table of those.
__global__ void __launch_bounds__(1024, 1) pair_places(
    const u64* __restrict__ table, const float* __restrict__ places, const i64* __restrict__ pairs,
    const u32* __restrict__ n_matches, u32* __restrict__ firsts, double* __restrict__ points,
    u32* __restrict__ n_points
) {
    constexpr u32 FREE = ~0u;
    const SetPair sets = set_pair(table, blockIdx.x);
    const u32 count = n_matches[blockIdx.x], n_cells = 2 * count;
    const i64* const matches = pairs + 2 * sets.query_slot;
    const float2* const sources = reinterpret_cast<const float2*>(places) + sets.first_query;
    const float2* const targets = reinterpret_cast<const float2*>(places) + sets.first_candidate;
    u32* const cells = firsts + 2 * sets.query_slot;

    // The cell for the place of a match. `holder(cell)` gives the match in that cell.
    const auto probe = [&](u32 match, auto holder) {
        const float2 own = sources[matches[2 * match]];
        const u32 mixed = __float_as_uint(fabsf(own.x)) * 0x9e3779b1u +
                          __float_as_uint(fabsf(own.y)) * 0x85ebca6bu;
        for (u32 cell = u32(u64(mixed) * n_cells >> 32);; cell = (cell + 1) % n_cells) {
            const u32 other = holder(cell);
            if (other == FREE || other == match) return cell;
            const float2 place = sources[matches[2 * other]];
            if (place.x == own.x && place.y == own.y) return cell;
        }
    };
    for (u32 cell = threadIdx.x; cell < n_cells; cell += blockDim.x) cells[cell] = FREE;
    __syncthreads();
    for (u32 match = threadIdx.x; match < count; match += blockDim.x) {
        const auto claim = [&](u32 cell) { return atomicCAS(&cells[cell], FREE, match); };
        atomicMin(&cells[probe(match, claim)], match);
    }
    __syncthreads();
    u32 total = 0;
    for (u32 start = 0; start < count; start += blockDim.x) {
        const u32 match = start + threadIdx.x;
        const bool is_first =
            match < count && cells[probe(match, [&](u32 cell) { return cells[cell]; })] == match;
        u32 added;
        const u64 slot = sets.query_slot + total + block_sum_before(is_first, added);
        total += added;
        if (is_first) {
            const float2 source = sources[matches[2 * match]];
            const float2 target = targets[matches[2 * match + 1]];
            reinterpret_cast<PointPair*>(points)[slot] = {source.x, source.y, target.x, target.y};
        }
    }
    if (threadIdx.x == 0) n_points[blockIdx.x] = total;
}

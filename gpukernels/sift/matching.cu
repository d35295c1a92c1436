// The two nearest descriptors, exactly, and the ratio test. A descriptor is 32 words of four bytes.
#include "../device/collectives.cuh"

constexpr u32 WORDS = 32, TILE = 64, SIDE = 16, EACH = TILE / SIDE;
constexpr u32 FAR = 1u << 30;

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

// A block of 256 threads holds a tile of queries, and takes every gridDim.y-th tile of candidates.
// Each thread has 4 x 4 of the distances. `nearest` is (gridDim.y, n_queries).
__global__ void __launch_bounds__(SIDE* SIDE, 2) two_nearest(
    const u32* __restrict__ queries, u32 n_queries, const u32* __restrict__ candidates,
    u32 n_candidates, u32* __restrict__ nearest
) {
    __shared__ Tile ours;
    __shared__ Tile theirs;
    const u32 row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    Nearest found[EACH];
    ours.fill(queries, blockIdx.x * TILE, n_queries);
    for (u32 first = blockIdx.y * TILE; first < n_candidates; first += gridDim.y * TILE) {
        theirs.fill(candidates, first, n_candidates);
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
        for (u32 k = 0; k < EACH * EACH; ++k) {
            const u32 i = k / EACH, j = k % EACH, candidate = column + j * SIDE;
            found[i].merge(
                {ours.norms[row + i * SIDE] + theirs.norms[candidate] - 2 * dots[i][j], FAR,
                 first + candidate}
            );
        }
        __syncthreads();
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
        if (column == 0 && query < n_queries)
            reinterpret_cast<Nearest*>(nearest)[u64(blockIdx.y) * n_queries + query] = found[i];
    }
}

__device__ __forceinline__ Nearest
merged(const u32* nearest, u32 n_shares, u32 n_queries, u32 query) {
    Nearest found;
    for (u32 share = 0; share < n_shares; ++share)
        found.merge(reinterpret_cast<const Nearest*>(nearest)[u64(share) * n_queries + query]);
    return found;
}

// One block lists the queries that pass, in order. `reverse` is two_nearest with the sets swapped,
// or has no shares if the match need not be mutual.
__global__ void __launch_bounds__(1024, 1) accept_matches(
    const u32* __restrict__ nearest, u32 n_shares, u32 n_queries, const u32* __restrict__ reverse,
    u32 n_reverse_shares, u32 n_candidates, double ratio, i64* __restrict__ pairs,
    float* __restrict__ distances, u32* __restrict__ n_matches
) {
    u32 total = 0;
    for (u32 start = 0; start < n_queries; start += blockDim.x) {
        const u32 query = start + threadIdx.x;
        const Nearest found =
            query < n_queries ? merged(nearest, n_shares, n_queries, query) : Nearest{};
        const double distance = sqrt(double(found.best));
        bool passes = distance < ratio * sqrt(double(found.second));
        if (passes && n_reverse_shares)
            passes = merged(reverse, n_reverse_shares, n_candidates, found.index).index == query;
        u32 added;
        const u64 slot = total + block_sum_before(passes, added);
        total += added;
        if (passes)
            pairs[2 * slot] = query, pairs[2 * slot + 1] = found.index,
                      distances[slot] = float(distance);
    }
    if (threadIdx.x == 0) *n_matches = total;
}

// Decode Blosc and bitshuffle-LZ4 chunks. A chunk is cut into blocks, which were shuffled whole,
// and a block into parts, each of which is one LZ4 stream.
//
// The host has checked that every stream lies within its chunk. What a stream holds is not trusted:
// a bad one sets its chunk's entry of `damaged`, and writes nothing outside its own part.
//
// Floors, reasoned and not measured:
//   decode_small_blocks: the stored bytes in and the frames out. Blocks of up to 8 KiB are decoded
//       and unshuffled in shared memory. Limit: latency: a warp takes a block's sequences in turn.
//   decode_large_blocks: the stored bytes in and the shuffled ones out; long copies go in 16-byte
//       stores. Limit: latency of each match's read from L2. A chunk of 16 MiB of uint16 has only
//       128 streams, so three batches of 16 chunks are under way at once.
//   unshuffle_large_blocks: a byte in and out, and about 6 operations. Limit: memory bandwidth;
//       whole sectors in, 16-byte stores out.
#include "lz4.cuh"
#include "unshuffle.cuh"

constexpr u32 RAW = 0xffffffffu;
constexpr u32 SMALL_BLOCK_BYTES = 8192;
constexpr u32 WARPS = 4;

// LAYOUT in formats.py. `content` and `streams` are offsets into the staged bytes.
struct Layout {
    i64 content, streams, n_blocks, block_bytes, blocked_bytes, n_parts, width, shuffle;
};

struct Block {
    u32 start, size, n_parts;

    // Whatever follows the blocked bytes is a block of its own.
    __device__ Block(const Layout& layout, u32 index, u32 chunk_bytes) {
        const i64 first = index * layout.block_bytes;
        const bool is_loose = first >= layout.blocked_bytes;
        start = u32(is_loose ? layout.blocked_bytes : first);
        size = is_loose ? chunk_bytes - start
                        : u32(min(layout.block_bytes, layout.blocked_bytes - first));
        n_parts = size == layout.block_bytes ? u32(layout.n_parts) : 1;
    }
};

__device__ __forceinline__ const Layout& layout_of(const i64* layouts, u32 chunk) {
    return reinterpret_cast<const Layout*>(layouts)[chunk];
}

// Decode one part into its place within `block_out`.
__device__ __forceinline__ bool decode_part(const u8* staged, const Layout& layout, u32 index,
                                            const Block& block, u32 part, u8* block_out) {
    const uint2* streams = reinterpret_cast<const uint2*>(staged + layout.streams);
    const uint2 stream = streams[index * layout.n_parts + part];
    const u8* from = staged + layout.content + stream.x;
    const u32 size = block.size / block.n_parts;
    if (stream.y != RAW) return decode_lz4(from, stream.y, block_out + part * size, size);
    warp_copy(block_out + part * size, from, size);
    return true;
}

// One warp per block of up to 8 KiB, which it decodes into shared memory and unshuffles from
// there. Matches then never wait for global memory, and the output is written once.
__global__ void __launch_bounds__(WARPS * WARP_SIZE)
decode_small_blocks(const u8* __restrict__ staged, const i64* __restrict__ layouts, u32 n_chunks,
                    u32 chunk_bytes, u32 most_blocks, u8* __restrict__ out, u32* damaged) {
    __shared__ __align__(16) u8 shuffled[WARPS][SMALL_BLOCK_BYTES];
    const u64 warp = global_thread_index() / WARP_SIZE;
    const u32 chunk = u32(warp / most_blocks), index = u32(warp % most_blocks);
    if (chunk >= n_chunks) return;
    const Layout& layout = layout_of(layouts, chunk);
    if (index >= layout.n_blocks || layout.block_bytes > SMALL_BLOCK_BYTES) return;
    const Block block(layout, index, chunk_bytes);
    u8* own = shuffled[threadIdx.x / WARP_SIZE];
    for (u32 part = 0; part < block.n_parts; ++part) {
        if (decode_part(staged, layout, index, block, part, own)) continue;
        if (!lane_index()) atomicOr(damaged + chunk, 1u);
        return;
    }
    __syncwarp();
    unshuffle(own, block.size, u32(layout.width), Shuffle(layout.shuffle),
              out + u64(chunk) * chunk_bytes + block.start, {lane_index(), WARP_SIZE});
}

// One warp per part of a larger block. It goes to `shuffled`, or to `out` if that is all it needs.
__global__ void __launch_bounds__(WARPS * WARP_SIZE, 8)
decode_large_blocks(const u8* __restrict__ staged, const i64* __restrict__ layouts, u32 n_chunks,
                    u32 chunk_bytes, u32 most_parts, u8* shuffled, u8* out, u32* damaged) {
    const u64 warp = global_thread_index() / WARP_SIZE;
    const u32 chunk = u32(warp / most_parts), stream = u32(warp % most_parts);
    if (chunk >= n_chunks) return;
    const Layout& layout = layout_of(layouts, chunk);
    if (stream >= layout.n_blocks * layout.n_parts || layout.block_bytes <= SMALL_BLOCK_BYTES)
        return;
    const u32 index = stream / u32(layout.n_parts), part = stream % u32(layout.n_parts);
    const Block block(layout, index, chunk_bytes);
    if (part >= block.n_parts) return;
    u8* chunk_out = (layout.shuffle == NO_SHUFFLE ? out : shuffled) + u64(chunk) * chunk_bytes;
    if (!decode_part(staged, layout, index, block, part, chunk_out + block.start) && !lane_index())
        atomicOr(damaged + chunk, 1u);
}

// A row of thread blocks, along y, shares each of the larger blocks.
__global__ void __launch_bounds__(256, 4)
unshuffle_large_blocks(const u8* __restrict__ shuffled, const i64* __restrict__ layouts,
                       u32 chunk_bytes, u32 most_blocks, const u32* __restrict__ damaged,
                       u8* __restrict__ out) {
    const u32 chunk = blockIdx.x / most_blocks, index = blockIdx.x % most_blocks;
    const Layout& layout = layout_of(layouts, chunk);
    if (index >= layout.n_blocks || layout.block_bytes <= SMALL_BLOCK_BYTES) return;
    if (layout.shuffle == NO_SHUFFLE || damaged[chunk]) return;
    const Block block(layout, index, chunk_bytes);
    const u64 start = u64(chunk) * chunk_bytes + block.start;
    const Team team = {blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x};
    unshuffle(shuffled + start, block.size, u32(layout.width), Shuffle(layout.shuffle), out + start,
              team);
}

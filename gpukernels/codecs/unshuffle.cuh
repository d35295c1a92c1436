// Undo the shuffle of one block. A thread takes 8 items at a time: a byte of each bit plane, which
// its warp reads as one sector, and 8 to 64 consecutive bytes of output.
#ifndef GPUKERNELS_UNSHUFFLE_CUH
#define GPUKERNELS_UNSHUFFLE_CUH
#include "../device/types.cuh"

enum Shuffle { NO_SHUFFLE, BYTE_SHUFFLE, BIT_SHUFFLE };

// The threads that share a block, and this one's place among them.
struct Team {
    u32 rank, size;
};

// Swap the bits under `mask` with those `distance` above them.
__device__ __forceinline__ u64 swap_bits(u64 bits, u64 mask, u32 distance) {
    const u64 differing = (bits ^ bits >> distance) & mask;
    return bits ^ differing ^ differing << distance;
}

// One byte of each item of a group of 8, from the `n_items` bytes that hold that byte of all items.
__device__ __forceinline__ u64 gather_group(const u8* plane, u32 n_items, u32 group, bool by_bits) {
    const u8* first = plane + (by_bits ? group : 8 * group);
    const u32 stride = by_bits ? n_items / 8 : 1;
    u64 bytes = 0;
#pragma unroll
    for (u32 k = 0; k < 8; ++k) bytes |= u64(first[k * stride]) << 8 * k;
    if (!by_bits) return bytes;
    // An 8 x 8 matrix of bits is transposed in squares of 2, then 4, then 8.
    bytes = swap_bits(bytes, 0x00aa00aa00aa00aaull, 7);
    bytes = swap_bits(bytes, 0x0000cccc0000ccccull, 14);
    return swap_bits(bytes, 0x00000000f0f0f0f0ull, 28);
}

// `out` is aligned to an Item.
template <typename Item>
__device__ __forceinline__ void unshuffle_items(const u8* block, u32 n_items, bool by_bits, u8* out,
                                                Team team) {
    constexpr u32 WIDTH = sizeof(Item);
    const bool takes_vectors = u64(out) % min(16u, 8 * WIDTH) == 0;
    for (u32 group = team.rank; group < n_items / 8; group += team.size) {
        u32 words[2 * WIDTH] = {};
#pragma unroll
        for (u32 byte = 0; byte < WIDTH; ++byte) {
            const u64 bytes = gather_group(block + byte * n_items, n_items, group, by_bits);
#pragma unroll
            for (u32 item = 0; item < 8; ++item) {
                const u32 at = item * WIDTH + byte;
                words[at / 4] |= u32(bytes >> 8 * item & 255) << at % 4 * 8;
            }
        }
        u8* to = out + 8 * WIDTH * group;
        if (!takes_vectors) {
#pragma unroll
            for (u32 item = 0; item < 8; ++item) {
                const u32 at = item * WIDTH;
                const u64 low = words[at / 4], high = words[(at + WIDTH - 1) / 4];
                reinterpret_cast<Item*>(to)[item] = Item((high << 32 | low) >> at % 4 * 8);
            }
        } else if constexpr (WIDTH == 1) {
            *reinterpret_cast<uint2*>(to) = make_uint2(words[0], words[1]);
        } else {
#pragma unroll
            for (u32 v = 0; v < WIDTH / 2; ++v)
                reinterpret_cast<uint4*>(to)[v] =
                    make_uint4(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]);
        }
    }
}

__device__ __forceinline__ void unshuffle_any_width(const u8* block, u32 n_items, u32 width,
                                                    bool by_bits, u8* out, Team team) {
    for (u32 group = team.rank; group < n_items / 8; group += team.size) {
        for (u32 byte = 0; byte < width; ++byte) {
            const u64 bytes = gather_group(block + byte * n_items, n_items, group, by_bits);
#pragma unroll
            for (u32 item = 0; item < 8; ++item)
                out[(8 * group + item) * width + byte] = u8(bytes >> 8 * item);
        }
    }
}

__device__ __forceinline__ void unshuffle(const u8* block, u32 size, u32 width, Shuffle shuffle,
                                          u8* out, Team team) {
    const u32 n_items = size / width;
    const bool by_bits = shuffle == BIT_SHUFFLE;
    if (shuffle == NO_SHUFFLE || (by_bits && n_items % 8)) {  // Bits are shuffled only in eights.
        for (u32 at = team.rank; at < size; at += team.size) out[at] = block[at];
        return;
    }
    switch (u64(out) % width ? 0 : width) {
        case 1: unshuffle_items<u8>(block, n_items, by_bits, out, team); break;
        case 2: unshuffle_items<u16>(block, n_items, by_bits, out, team); break;
        case 4: unshuffle_items<u32>(block, n_items, by_bits, out, team); break;
        case 8: unshuffle_items<u64>(block, n_items, by_bits, out, team); break;
        default: unshuffle_any_width(block, n_items, width, by_bits, out, team);
    }
    for (u32 at = n_items / 8 * 8 * width + team.rank; at < size; at += team.size)
        out[at] = block[at % width * n_items + at / width];
}

#endif

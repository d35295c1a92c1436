// One warp decodes one LZ4 stream. Every lane follows the tokens, which are broadcast loads, so
// the warp never diverges on them; the lanes then share each copy.
#ifndef GPUKERNELS_LZ4_CUH
#define GPUKERNELS_LZ4_CUH
#include "../device/collectives.cuh"

constexpr u32 SHORTEST_MATCH = 4;
// The format keeps matches away from the end of the output.
constexpr u32 MARGIN_OF_MATCH_START = 12, MARGIN_OF_MATCH_END = 5;
constexpr u32 LONG_COPY = 4 * WARP_SIZE;
constexpr u32 TOO_LONG = 0x80000000u;

// A long run of bytes as 16-byte vectors between two ends of 4 to 19 bytes. The ends leave room
// to read a misaligned source in whole words.
struct Vectors {
    u32 head, count, tail_start;

    __device__ Vectors(const u8* to, u32 n) {
        head = 4 + u32(-(u64(to) + 4) % 16);
        count = (n - head - 4) / 16;
        tail_start = head + 16 * count;
    }
};

__device__ __forceinline__ u32 word_across(u32 low, u32 high, u32 bits) {
    return u32((u64(high) << 32 | low) >> bits);
}

// The two ranges must not overlap. No byte outside them is touched.
__device__ __forceinline__ void warp_copy(u8* to, const u8* from, u32 n) {
    const u32 lane = lane_index();
    if (n < LONG_COPY) {
        for (u32 at = lane; at < n; at += WARP_SIZE) to[at] = from[at];
        return;
    }
    const Vectors body(to, n);
    if (lane < body.head) to[lane] = from[lane];
    if (const u32 at = body.tail_start + lane; at < n) to[at] = from[at];
    const u32 skew = u32(u64(from + body.head) % 4), bits = 8 * skew;
    const u32* words = reinterpret_cast<const u32*>(from + body.head - skew);
    uint4* vectors = reinterpret_cast<uint4*>(to + body.head);
    for (u32 v = lane; v < body.count; v += WARP_SIZE) {
        const u32* own = words + 4 * v;
        const u32 a = own[0], b = own[1], c = own[2], d = own[3], e = own[4];
        vectors[v] = make_uint4(word_across(a, b, bits), word_across(b, c, bits),
                                word_across(c, d, bits), word_across(d, e, bits));
    }
}

__device__ __forceinline__ void warp_fill(u8* to, u8 value, u32 n) {
    const u32 lane = lane_index();
    if (n < LONG_COPY) {
        for (u32 at = lane; at < n; at += WARP_SIZE) to[at] = value;
        return;
    }
    const Vectors body(to, n);
    if (lane < body.head) to[lane] = value;
    if (const u32 at = body.tail_start + lane; at < n) to[at] = value;
    const u32 word = 0x01010101u * value;
    uint4* vectors = reinterpret_cast<uint4*>(to + body.head);
    for (u32 v = lane; v < body.count; v += WARP_SIZE)
        vectors[v] = make_uint4(word, word, word, word);
}

// Continue the `distance` bytes before `to` for `n` more.
__device__ __forceinline__ void warp_repeat(u8* to, u32 distance, u32 n) {
    const u8* pattern = to - distance;
    if (distance == 1) return warp_fill(to, *pattern, n);  // the empty bit planes of most frames
    u32 done = 0;
    if (distance < n && distance < WARP_SIZE) {
        done = min(n, WARP_SIZE);
        if (lane_index() < done) to[lane_index()] = pattern[lane_index() % distance];
    }
    // Each round copies all the whole periods that there are so far, which doubles them.
    while (done < n) {
        u32 reach = distance;
        if (done) {
            reach += done - done % distance;
            __syncwarp();
        }
        const u32 count = min(n - done, reach);
        warp_copy(to + done, to + done - reach, count);
        done += count;
    }
}

// A nibble of 15 plus the bytes from `at` through the first below 255, or TOO_LONG.
__device__ __forceinline__ u32 extended_length(const u8* stream, u32 stored, u32& at) {
    if (at < stored && stream[at] < 255) return 15 + stream[at++];
    for (u32 length = 15; length < TOO_LONG; length += 255 * WARP_SIZE, at += WARP_SIZE) {
        const u32 own = at + lane_index();
        const u32 ends = __ballot_sync(WHOLE_WARP, own >= stored || stream[own] < 255);
        if (!ends) continue;
        const u32 n_full = __ffs(ends) - 1;
        at += n_full;
        return at < stored ? length + 255 * n_full + stream[at++] : TOO_LONG;
    }
    return TOO_LONG;
}

// Whether the stream is valid and fills `out` exactly. Sizes are below TOO_LONG.
__device__ __forceinline__ bool decode_lz4(const u8* stream, u32 stored, u8* out, u32 size) {
    for (u32 at = 0, done = 0; at < stored;) {
        const u32 token = stream[at++];
        const u32 literals = token >> 4 == 15 ? extended_length(stream, stored, at) : token >> 4;
        if (literals >= TOO_LONG || literals > stored - at || literals > size - done) return false;
        warp_copy(out + done, stream + at, literals);
        at += literals;
        done += literals;
        if (at == stored) return done == size;

        if (stored - at < 2 || size - done < MARGIN_OF_MATCH_START) return false;
        const u32 distance = stream[at] | stream[at + 1] << 8;
        at += 2;
        const u32 length =
            SHORTEST_MATCH + (token % 16 == 15 ? extended_length(stream, stored, at) : token % 16);
        if (!distance || distance > done || length > size - done - MARGIN_OF_MATCH_END) return false;
        __syncwarp();
        warp_repeat(out + done, distance, length);
        done += length;
    }
    return false;
}

#endif

// A block draws one mesh into a tile of shared memory. Blocks must be whole warps.
//
// Snapped coordinates are in 1/256 pixel from the centre of the first pixel, so samples lie on
// multiples of 256. A tile holds the bits of q, or 0. Positive floats order as their bits do and
// negative ones lose to 0, so an integer atomicMax gives the same image in any order.
#include "../device/collectives.cuh"

constexpr i32 MAX_SUBPIXELS = 16384 * 256;
constexpr float LARGEST_Q = 1e30f;
// A small face is walked by one thread, and its edge functions fit 32 bits.
constexpr i32 SMALL_SAMPLES = 32;
constexpr i32 SMALL_EXTENT = 1 << 15;
constexpr i32 WIDEST_TILE = 128;

// Pixels, with both ends included.
struct Box {
    i32 left, top, right, bottom;

    __device__ __forceinline__ i32 width() const { return max(right - left + 1, 0); }
    __device__ __forceinline__ i32 size() const { return width() * max(bottom - top + 1, 0); }

    __device__ __forceinline__ Box within(const Box& outer) const {
        return {
            max(left, outer.left), max(top, outer.top),
            min(right, outer.right), min(bottom, outer.bottom),
        };
    }

    // Calls visit(index, column, row) for pixels first, first + step, ... of a box that has some.
    template <typename Visit>
    __device__ __forceinline__ void for_each_pixel(u32 first, u32 step, Visit visit) const {
        const u32 across = width();
        const i32 rows_a_step = step / across, columns_a_step = step % across;
        i32 column = left + i32(first % across), row = top + i32(first / across);
        for (u32 index = first; row <= bottom; index += step) {
            visit(index, column, row);
            column += columns_a_step;
            const bool wraps = column > right;
            column -= wraps ? i32(across) : 0;
            row += rows_a_step + wraps;
        }
    }
};

// The pixels whose samples lie within a box of subpixels.
__device__ __forceinline__ Box samples_in(const Box& subpixels) {
    return {
        (subpixels.left + 255) >> 8, (subpixels.top + 255) >> 8,
        subpixels.right >> 8, subpixels.bottom >> 8,
    };
}

struct Camera {
    const float* __restrict__ lens;        // fx, fy, cx, cy, near
    const float4* __restrict__ transform;  // world to camera
    bool pinhole, cull;
    i32 rows, cols;

    // Returns whether the point is valid.
    __device__ __forceinline__ bool project(float3 p, int2& snapped, float& q) const {
        bool valid = true;
        if (pinhole) {
            const auto dot = [&](float4 m) {
                return fmaf(p.z, m.z, fmaf(p.y, m.y, fmaf(p.x, m.x, m.w)));
            };
            const float z = dot(transform[2]), nearness = 1.0f / z;
            valid = z >= lens[4] && z < LARGEST_Q;
            p = {dot(transform[0]) * nearness, dot(transform[1]) * nearness, nearness};
        }
        const float u = fmaf(p.x, lens[0], lens[2]), v = fmaf(p.y, lens[1], lens[3]);
        valid &= fabsf(u) <= MAX_SUBPIXELS && fabsf(v) <= MAX_SUBPIXELS && fabsf(p.z) < LARGEST_Q;
        snapped = {__float2int_rn(valid ? u : 0) - 128, __float2int_rn(valid ? v : 0) - 128};
        q = p.z;
        return valid;
    }

    // What is seen at a pixel that the mesh covers.
    __device__ __forceinline__ float depth(i32 q_bits, float behind) const {
        const float q = __int_as_float(q_bits);
        return pinhole ? fminf(1.0f / q, behind) : q;
    }
};

template <typename Int>
struct Edge {
    Int value;
    i32 du, dv;
    i32 least;  // to be exceeded: -1 on top and left edges, else 0

    __device__ __forceinline__ Edge(int2 from, int2 to, const Box& box) {
        du = to.x - from.x;
        dv = to.y - from.y;
        value = Int(du) * (box.top * 256 - from.y) - Int(dv) * (box.left * 256 - from.x);
        least = (dv - (du > 0)) >> 31;
    }

    // At a pixel counted from the box's corner.
    __device__ __forceinline__ Int at(i32 x, i32 y) const {
        return value + Int(du) * (y * 256) + Int(dv) * (x * -256);
    }
};

struct Face {
    int3 index;
    int2 a, b, c;
    Box extent;  // in subpixels
};

// The vertices of one pose, in shared memory or, for a large mesh, in global memory.
struct Mesh {
    const i32* __restrict__ faces;
    u32 n_faces;
    int2* snapped;
    float* q;

    __device__ __forceinline__ Face face(u32 number) const {
        const i32* const corners = faces + 3 * u64(number);
        const int3 index{corners[0], corners[1], corners[2]};
        const int2 a = snapped[index.x], b = snapped[index.y], c = snapped[index.z];
        const Box extent{
            min(a.x, min(b.x, c.x)), min(a.y, min(b.y, c.y)),
            max(a.x, max(b.x, c.x)), max(a.y, max(b.y, c.y)),
        };
        return {index, a, b, c, extent};
    }
};

struct Tile {
    Box box;
    i32* q_bits;

    __device__ __forceinline__ i32* at(i32 column, i32 row) const {
        return q_bits + ((row - box.top) * box.width() + column - box.left);
    }
};

// With 32-bit integers one thread draws the face; with 64-bit ones a whole warp does.
template <typename Int>
__device__ __forceinline__ void draw_face(const Mesh& mesh, Face f, bool cull, const Tile& tile) {
    const Int area = Int(f.b.x - f.a.x) * (f.c.y - f.a.y) - Int(f.b.y - f.a.y) * (f.c.x - f.a.x);
    if (area == 0 || (cull && area > 0)) return;
    const bool swap = area < 0;
    const int2 b = swap ? f.c : f.b, c = swap ? f.b : f.c;
    const float qa = mesh.q[f.index.x], per_area = 1.0f / fabsf(float(area));
    const float slope_b = (mesh.q[swap ? f.index.z : f.index.y] - qa) * per_area;
    const float slope_c = (mesh.q[swap ? f.index.y : f.index.z] - qa) * per_area;
    const Box box = samples_in(f.extent).within(tile.box);
    // Each edge is named after the corner that it weighs. The three add up to the area.
    const Edge<Int> edge_b(c, f.a, box), edge_c(f.a, b, box);
    const Int limit = (swap ? -area : area) - Edge<Int>(b, c, box).least;
    i32* const corner = tile.at(box.left, box.top);
    const i32 pitch = tile.box.width();

    const auto sample = [&](i32 x, i32 y) {
        const Int eb = edge_b.at(x, y), ec = edge_c.at(x, y);
        if (eb > edge_b.least && ec > edge_c.least && eb + ec < limit) {
            const float q = fmaf(float(ec), slope_c, fmaf(float(eb), slope_b, qa));
            atomicMax(corner + (y * pitch + x), __float_as_int(q));
        }
    };
    if constexpr (sizeof(Int) == 8) {
        // The warp moves as a patch of 8 by 4.
        const i32 lane = lane_index(), last_x = box.right - box.left;
#pragma unroll 1
        for (i32 y = lane / 8; y <= box.bottom - box.top; y += 4) {
#pragma unroll 1
            for (i32 x = lane % 8; x <= last_x; x += 8) sample(x, y);
        }
    } else {
        // One flat loop: a warp then waits for its largest box, not its widest times its tallest.
        const i32 width = box.width();
        i32 x = 0, y = 0;
#pragma unroll 1
        for (i32 remaining = box.size(); remaining; --remaining) {
            sample(x, y);
            const bool wraps = ++x == width;
            x = wraps ? 0 : x;
            y += wraps;
        }
    }
}

// A thread per face. Large faces are voted on and drawn by the warp, so no queue can overflow.
__device__ __forceinline__ void draw_faces(const Mesh& mesh, bool cull, const Tile& tile) {
    const u32 lane = lane_index();
    for (u32 first = threadIdx.x - lane; first < mesh.n_faces; first += blockDim.x) {
        bool large = false;
        if (first + lane < mesh.n_faces) {
            const Face face = mesh.face(first + lane);
            const i32 samples = samples_in(face.extent).within(tile.box).size();
            const i32 extent = max(face.extent.width(), face.extent.bottom - face.extent.top);
            large = samples && (samples > SMALL_SAMPLES || extent >= SMALL_EXTENT);
            if (samples && !large) draw_face<i32>(mesh, face, cull, tile);
        }
        for (u32 waiting = __ballot_sync(WHOLE_WARP, large); waiting; waiting &= waiting - 1) {
            draw_face<i64>(mesh, mesh.face(first + __ffs(waiting) - 1), cull, tile);
        }
    }
}

// Snaps point(vertex) into `mesh`, and finds the pixels it can cover. Returns whether it is valid.
// Its first barrier also publishes whatever the block wrote before the call.
template <typename Point>
__device__ __forceinline__ bool snap_mesh(
    const Camera& camera, const Mesh& mesh, u32 n_vertices, Box& covered, Point point
) {
    __shared__ Box extent;
    Box own{MAX_SUBPIXELS, MAX_SUBPIXELS, -MAX_SUBPIXELS, -MAX_SUBPIXELS};
    if (threadIdx.x == 0) extent = own;
    __syncthreads();
    bool valid = true;
    for (u32 vertex = threadIdx.x; vertex < n_vertices; vertex += blockDim.x) {
        int2 at;
        valid &= camera.project(point(vertex), at, mesh.q[vertex]);
        mesh.snapped[vertex] = at;
        own = {
            min(own.left, at.x), min(own.top, at.y), max(own.right, at.x), max(own.bottom, at.y),
        };
    }
    // The compiler reduces each of these over the warp first, where the GPU can.
    atomicMin(&extent.left, own.left);
    atomicMin(&extent.top, own.top);
    atomicMax(&extent.right, own.right);
    atomicMax(&extent.bottom, own.bottom);
    valid = __syncthreads_and(valid);
    covered = samples_in(extent).within({0, 0, camera.cols - 1, camera.rows - 1});
    return valid;
}

// Draws `region` in as few tiles of `capacity` pixels as it can, and calls visit(tile) on each.
// `capacity` is a multiple of 4. It ends with a barrier.
template <typename Visit>
__device__ __forceinline__ void for_each_tile(
    const Mesh& mesh, bool cull, const Box& region, i32* q_bits, i32 capacity, Visit visit
) {
    if (region.size() == 0) {
        __syncthreads();
        return;
    }
    const i32 width = min(region.width(), region.size() <= capacity ? capacity : WIDEST_TILE);
    const i32 height = capacity / width;
    for (i32 top = region.top; top <= region.bottom; top += height) {
        for (i32 left = region.left; left <= region.right; left += width) {
            const Box box{left, top, left + width - 1, top + height - 1};
            const Tile tile{box.within(region), q_bits};
#pragma unroll 1
            for (i32 quad = threadIdx.x; 4 * quad < tile.box.size(); quad += blockDim.x) {
                ((int4*)q_bits)[quad] = {0, 0, 0, 0};
            }
            __syncthreads();
            draw_faces(mesh, cull, tile);
            __syncthreads();
            visit(tile);
            __syncthreads();
        }
    }
}

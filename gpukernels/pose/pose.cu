// Poses to depth images and costs. rig.py, cameras.py and records.py describe the arrays.
//
// Costs are summed as integer ticks, so no launch shape changes a bit of them.
// Three blocks of 256 allow the drawing kernels 80 registers; at 64 they spill.
//
// Floors, reasoned and not measured:
//   score_poses: 240 B read and 8 B written per pose of a 5-joint mouse; mesh and frame stay in
//       cache. 23,000 multiply-adds to skin, 940 face set-ups, about 2,400 samples. Limit:
//       instruction issue, and divergence in the sample loop (16 instructions a sample). Joint rows
//       and weighted points are 16-byte loads. Host waits: none with CuPy inputs; one per pass with
//       NumPy.
//   pose_joints: 96 B read and 480 B written per pose; 18 sines and cosines, 15 matrix products.
//       Limit: latency. 16-byte stores, a thread apart by 240 B.
//   draw_images, skin_vertices: 4 B written per pixel; 12 B per vertex each way. Limit: as
//       score_poses, then memory bandwidth. Host waits: none with CuPy inputs.
//   observe_frames, compare_images, count_overlap, shortlist_costs: 8 B per pixel or per cost.
//       Limit: memory bandwidth; coalesced. Host waits: one to size the shortlist, per pass of up
//       to 256 MiB.
#include "posing.cuh"
#include "raster.cuh"

constexpr float TICKS_PER_UNIT = 1 << 20;
// One drawing of a pose is compared with this many frames.
constexpr u32 FRAMES_PER_DRAWING = 256;

// A missing (NaN) pixel counts as tau, which cancels between a pose and the empty scene.
__device__ __forceinline__ i64 ticks(float drawn, float seen, float tau) {
    return i64(rintf(fminf(fabsf(drawn - seen), tau) * TICKS_PER_UNIT));
}

// The whole warp must call this.
__device__ __forceinline__ void add_from_warp(u64* total, i64 own) {
    const i64 sum = warp_sum(own);
    if (lane_index() == 0 && sum) atomicAdd(total, u64(sum));
}

// Room for a block's vertices: `spill` (blocks, 4 V) if the mesh is too large for `shared`.
template <bool Spilled>
__device__ __forceinline__ Mesh place_mesh(
    const i32* faces, u32 n_faces, u32 n_vertices, i32* shared, i32* spill
) {
    i32* const memory = Spilled ? spill + u64(blockIdx.x) * 4 * n_vertices : shared;
    return {faces, n_faces, (int2*)memory, (float*)memory + 2 * u64(n_vertices)};
}

// One thread per pose, going down the tree. In the block that draws a pose, this chain would
// leave all threads but one waiting.
__global__ void __launch_bounds__(128) pose_joints(
    const float* __restrict__ poses, u64 n_poses, const i32* __restrict__ parents, u32 n_joints,
    const float* __restrict__ rest_local, const float* __restrict__ inverse_bind,
    float* __restrict__ world, float* __restrict__ skinning
) {
    const u64 index = global_thread_index();
    if (index >= n_poses) return;
    const u32 length = FIRST_JOINT + 3 * n_joints;
    const float* const pose = poses + index * length;
    Matrix* const own_world = (Matrix*)world + index * n_joints;
    Matrix* const own_skinning = (Matrix*)skinning + index * n_joints;
    const Matrix root = root_matrix(pose, length);
    Matrix latest = root;
    for (i32 joint = 0; joint < i32(n_joints); ++joint) {
        const i32 parent = parents[joint];
        if (parent != joint - 1) latest = parent < 0 ? root : own_world[parent];
        latest = times(latest, ((const Matrix*)rest_local)[joint]);
        latest = times(latest, rotation(pose + FIRST_JOINT + 3 * joint));
        own_world[joint] = latest;
        own_skinning[joint] = times(latest, ((const Matrix*)inverse_bind)[joint]);
    }
}

// One thread per vertex of each pose.
__global__ void skin_vertices(
    const float* __restrict__ skinning, u64 n_poses, u32 n_joints,
    const i32* __restrict__ influence_joint, const float* __restrict__ influence_point,
    u32 n_influences, u32 n_vertices, float* __restrict__ vertices
) {
    const u64 index = global_thread_index();
    if (index >= n_poses * n_vertices) return;
    const Skin skin{influence_joint, (const float4*)influence_point, n_influences, n_vertices};
    const Matrix* const matrices = (const Matrix*)skinning + index / n_vertices * n_joints;
    ((float3*)vertices)[index] = skin.vertex(matrices, index % n_vertices);
}

// One block per mesh. Shared memory holds the tile, then the vertices unless they are spilled.
template <bool Spilled>
__global__ void __launch_bounds__(256, 3) draw_images(
    const float* __restrict__ vertices, u64 n_meshes, u32 n_vertices,
    const i32* __restrict__ faces, u32 n_faces,
    const float* __restrict__ lens, const float* __restrict__ transform, bool pinhole, bool cull,
    const float* __restrict__ background, i32 rows, i32 cols,
    i32 tile_pixels, i32* spill, float* __restrict__ images
) {
    extern __shared__ __align__(16) i32 shared[];
    const Camera camera{lens, (const float4*)transform, pinhole, cull, rows, cols};
    const Mesh mesh = place_mesh<Spilled>(faces, n_faces, n_vertices, shared + tile_pixels, spill);
    for (u64 index = blockIdx.x; index < n_meshes; index += gridDim.x) {
        const float3* const points = (const float3*)vertices + index * n_vertices;
        float* const image = images + index * rows * cols;
        Box covered;
        const bool valid = snap_mesh(camera, mesh, n_vertices, covered, [&](u32 vertex) {
            return points[vertex];
        });
        if (!valid) covered.bottom = -1;
        const Box whole{0, 0, cols - 1, rows - 1};
        whole.for_each_pixel(threadIdx.x, blockDim.x, [&](u32 at, i32 column, i32 row) {
            if (Box{column, row, column, row}.within(covered).size()) return;
            image[at] = valid ? background[at] : not_a_number();
        });
        for_each_tile(mesh, cull, covered, shared, tile_pixels, [&](const Tile& tile) {
            tile.box.for_each_pixel(threadIdx.x, blockDim.x, [&](u32 in_tile, i32 column, i32 row) {
                const i32 at = row * cols + column, q_bits = tile.q_bits[in_tile];
                image[at] = q_bits ? camera.depth(q_bits, background[at]) : background[at];
            });
        });
    }
}

// One block per pose: skin, draw and compare, with no image written.
// Group g has `group_poses` poses, and `group_frames` frames from first_frame[g] on; `cost` is
// (groups, group_frames, group_poses). Shared memory holds the tile and then, unless they are
// spilled, the joints and the vertices.
template <bool Spilled>
__global__ void __launch_bounds__(256, 3) score_poses(
    const float* __restrict__ skinning, u32 n_joints,
    const i32* __restrict__ influence_joint, const float* __restrict__ influence_point,
    u32 n_influences, u32 n_vertices, const i32* __restrict__ faces, u32 n_faces,
    const float* __restrict__ lens, const float* __restrict__ transform, bool pinhole, bool cull,
    const float* __restrict__ background, i32 rows, i32 cols,
    const float* __restrict__ observed, const u64* __restrict__ empty_ticks, float tau,
    const i32* __restrict__ first_frame, u32 n_poses, u32 group_poses, u32 group_frames,
    i32 tile_pixels, i32* spill, double* __restrict__ cost
) {
    extern __shared__ __align__(16) i32 shared[];
    __shared__ u64 totals[FRAMES_PER_DRAWING];
    const Camera camera{lens, (const float4*)transform, pinhole, cull, rows, cols};
    const Skin skin{influence_joint, (const float4*)influence_point, n_influences, n_vertices};
    float4* const joint_rows = (float4*)(shared + tile_pixels);
    i32* const after_joints = shared + tile_pixels + (Spilled ? 0 : 12 * n_joints);
    const Mesh mesh = place_mesh<Spilled>(faces, n_faces, n_vertices, after_joints, spill);

    for (u32 pose = blockIdx.x; pose < n_poses; pose += gridDim.x) {
        const Matrix* matrices = (const Matrix*)skinning + u64(pose) * n_joints;
        if constexpr (!Spilled) {
            for (u32 row = threadIdx.x; row < 3 * n_joints; row += blockDim.x) {
                joint_rows[row] = ((const float4*)matrices)[row];
            }
            matrices = (const Matrix*)joint_rows;
        }
        Box covered;
        const bool valid = snap_mesh(camera, mesh, n_vertices, covered, [&](u32 vertex) {
            return skin.vertex(matrices, vertex);
        });
        if (!valid) covered.bottom = -1;

        const u32 group = pose / group_poses;
        for (u32 done = 0; done < group_frames; done += FRAMES_PER_DRAWING) {
            const u32 n_frames = min(group_frames - done, FRAMES_PER_DRAWING);
            const u32 first = first_frame[group] + done;
            for (u32 frame = threadIdx.x; frame < n_frames; frame += blockDim.x) {
                totals[frame] = empty_ticks[first + frame];
            }
            for_each_tile(mesh, cull, covered, shared, tile_pixels, [&](const Tile& tile) {
                // Teams of warps take a frame each, so that many frames need few reductions.
                const u32 team_size = max(blockDim.x / WARP_SIZE / n_frames, 1u) * WARP_SIZE;
                const u32 n_teams = blockDim.x / team_size, team = threadIdx.x / team_size;
                for (u32 frame = team; team < n_teams && frame < n_frames; frame += n_teams) {
                    const float* const seen = observed + u64(first + frame) * rows * cols;
                    i64 change = 0;
                    const auto compare = [&](u32 in_tile, i32 column, i32 row) {
                        const i32 q_bits = tile.q_bits[in_tile], at = row * cols + column;
                        if (!q_bits) return;
                        const float behind = pinhole ? background[at] : 0.0f;
                        change += ticks(camera.depth(q_bits, behind), seen[at], tau);
                        change -= ticks(behind, seen[at], tau);
                    };
                    tile.box.for_each_pixel(threadIdx.x % team_size, team_size, compare);
                    add_from_warp(totals + frame, change);
                }
            });
            for (u32 frame = threadIdx.x; frame < n_frames; frame += blockDim.x) {
                const u64 row = u64(group) * group_frames + done + frame;
                cost[row * group_poses + pose % group_poses] =
                    valid ? double(i64(totals[frame])) / TICKS_PER_UNIT : double(infinity());
            }
        }
    }
}

// Blocks are (frame, part of it). Scales `depth` in place, sets what is missing to NaN, and adds
// to each frame's cost of the empty scene and its count of valid pixels.
__global__ void observe_frames(
    float* __restrict__ depth, u32 n_pixels, const bool* __restrict__ mask, u32 n_masks, float unit,
    bool pinhole, const float* __restrict__ background, float tau,
    u64* __restrict__ empty_ticks, u64* __restrict__ n_valid
) {
    const u64 start = u64(blockIdx.x) * n_pixels;
    i64 sum = 0, count = 0;
    const u32 stride = gridDim.y * blockDim.x;
    for (u32 at = blockIdx.y * blockDim.x + threadIdx.x; at < n_pixels; at += stride) {
        const float seen = depth[start + at] * unit;
        const bool masked = n_masks && !mask[(n_masks > 1 ? start : 0) + at];
        const bool valid = fabsf(seen) < infinity() && !masked && !(pinhole && seen == 0);
        depth[start + at] = valid ? seen : not_a_number();
        sum += valid ? ticks(background[at], seen, tau) : 0;
        count += valid;
    }
    add_from_warp(empty_ticks + blockIdx.x, sum);
    add_from_warp(n_valid + blockIdx.x, count);
}

// One block per cost, which is laid out as in `score_poses`.
__global__ void compare_images(
    const float* __restrict__ images, u32 group_images, const float* __restrict__ observed,
    u32 group_frames, u32 n_pixels, float tau, double* __restrict__ cost
) {
    __shared__ u64 total;
    if (threadIdx.x == 0) total = 0;
    const u64 frame = blockIdx.x / group_images;
    const u64 image = frame / group_frames * group_images + blockIdx.x % group_images;
    bool valid = true;
    i64 sum = 0;
    for (u32 at = threadIdx.x; at < n_pixels; at += blockDim.x) {
        const float drawn = images[image * n_pixels + at], seen = observed[frame * n_pixels + at];
        valid &= drawn == drawn;
        sum += seen == seen ? ticks(drawn, seen, tau) : 0;
    }
    valid = __syncthreads_and(valid);
    add_from_warp(&total, sum);
    __syncthreads();
    if (threadIdx.x == 0) {
        cost[blockIdx.x] = valid ? double(i64(total)) / TICKS_PER_UNIT : double(infinity());
    }
}

// One block per frame and its drawing. `counts` is (frames, 3), as `Overlap`.
__global__ void count_overlap(
    const float* __restrict__ images, const float* __restrict__ observed, u32 n_pixels, float above,
    double* __restrict__ counts
) {
    __shared__ u64 all_both, all_either;
    __shared__ i32 top_bits;
    if (threadIdx.x == 0) all_both = all_either = top_bits = 0;
    __syncthreads();
    const u64 start = u64(blockIdx.x) * n_pixels;
    i64 both = 0, either = 0;
    float top = 0;
    for (u32 at = threadIdx.x; at < n_pixels; at += blockDim.x) {
        const float drawn = images[start + at], seen = observed[start + at];
        both += drawn > above && seen > above;
        either += (drawn > above && seen == seen) || seen > above;
        top = drawn > top ? drawn : top;
    }
    add_from_warp(&all_both, both);
    add_from_warp(&all_either, either);
    atomicMax(&top_bits, __float_as_int(top));
    __syncthreads();
    if (threadIdx.x == 0) {
        double* const own = counts + 3 * u64(blockIdx.x);
        own[0] = double(all_both);
        own[1] = double(all_either);
        own[2] = __int_as_float(top_bits);
    }
}

// One thread per cost. counts[0] is the length of the list, and counts[1 + frame] that frame's
// invalid poses.
__global__ void shortlist_costs(
    const double* __restrict__ cost, u64 n_costs, u64 n_poses, const double* __restrict__ cutoff,
    i64* __restrict__ places, double* __restrict__ values, u64* __restrict__ counts
) {
    const u64 at = global_thread_index(), frame = at / n_poses;
    if (at >= n_costs) return;
    if (cost[at] == infinity()) {
        atomicAdd(counts + 1 + frame, 1ull);
    } else if (cost[at] <= cutoff[frame]) {
        const u64 slot = atomicAdd(counts, 1ull);
        places[slot] = at;
        values[slot] = cost[at];
    }
}

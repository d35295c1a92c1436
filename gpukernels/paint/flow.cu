// Optical flow by dense inverse search, for a batch: picture n flows to picture n ^ 1. flow.py
// describes the method. Every sum is formed in the order of the Numba kernels and no product is
// fused, so the bits are the CPU's.
//
//   pictures  (n, side + 2 BORDER, side + 2 BORDER)  with copies of the edge round them
//   shifts    (n, patches, patches, 2)               x first, as in `flows`
//   flows     (n, side, side, 2)
//   work      (n, N_PLANES, side, side)
//
// Floors, reasoned and not measured:
//   halve, enlarge: 9 B and 10 B per pixel written. Limit: launches. Host waits: one for the flows
//       of a pair of drawings: 20 launches, and 7 MB.
//   search_patches: per patch, twice: up to 15 comparisons, each of 18 cached loads and 6 or 12
//       shuffles a lane. Limit: latency: a patch waits for its neighbours, so the finest level is a
//       chain of 138. A pair of drawings has 48 blocks.
//   blend_patches: per pixel: up to 9 patches of 6 cached loads and a division; 24 B out. Limit: L1
//       load rate.
//   refine: per pixel: 25 updates of 18 loads, and 5 set-ups with 3 roots. Limit: one
//       multiprocessor's path to L2: a flow has one block, and 60 barriers in place of launches.
#include "../device/collectives.cuh"

constexpr i32 PATCH = 8, STRIDE = 3, BANDS = 8, BORDER = 8, DESCENTS = 12;
constexpr i32 ROUNDS = 5, HALF_SWEEPS = 10;
constexpr float LEAST_DETERMINANT = 0.001f, PER_PIXEL = 1.0f / (PATCH * PATCH);
constexpr float SMOOTHNESS = 10, BRIGHTNESS = 2.5f, GRADIENTS = 5;
constexpr float FLAT = 0.01f, SMALL = 1e-4f, OVERSHOOT = 1.6f, STEPS_IN_A_PIXEL = 1 << 16;
// The flow and the change to it; the pictures' mean and difference; the bond with the pixels to
// the right and below; the two equations.
enum Plane { U, V, DU, DV, MEAN, CHANGE, BOND, UU, VV, UV, FOR_U, FOR_V, N_PLANES };

__device__ __forceinline__ i32 within(i32 at, i32 side) { return min(max(at, 0), side - 1); }
__device__ __forceinline__ i32 patches_along(i32 side) { return (side - PATCH) / STRIDE + 1; }

struct Place {
    i32 whole;
    float rest;
};

struct Picture {
    const float* pixels;
    i32 side;

    __device__ __forceinline__ Picture(const float* pictures, u32 number, i32 side)
        : pixels(pictures + u64(number) * (side + 2 * BORDER) * (side + 2 * BORDER)), side(side) {}

    __device__ __forceinline__ float at(i32 y, i32 x) const {
        return __ldg(pixels + (y + BORDER) * (side + 2 * BORDER) + x + BORDER);
    }

    __device__ __forceinline__ Place locate(i32 start, float shift) const {
        const float place = min(max(float(start + BORDER) + shift, 1.0f), float(side + BORDER - 1));
        return {i32(place) - BORDER, place - float(i32(place))};
    }

    __device__ __forceinline__ float between(i32 y, i32 x, float right) const {
        const float first = at(y, x);
        return first + (at(y, x + 1) - first) * right;
    }

    __device__ __forceinline__ float sample(Place y, Place x) const {
        const float upper = between(y.whole, x.whole, x.rest);
        return upper + (between(y.whole + 1, x.whole, x.rest) - upper) * y.rest;
    }
};

// One thread per pixel of `pictures`; the grid's y is the picture. `halves` has the same as bytes.
__global__ void __launch_bounds__(256) halve(
    const u8* __restrict__ sources, i32 side, u8* __restrict__ halves, float* __restrict__ pictures
) {
    const i32 pitch = side + 2 * BORDER, pixel = i32(global_thread_index());
    if (pixel >= pitch * pitch) return;
    const i32 y = within(pixel / pitch - BORDER, side), x = within(pixel % pitch - BORDER, side);
    const u64 row = u64(blockIdx.y) * side + y;
    const u8* const four = sources + 4 * row * side + 2 * x;
    const u8 mean = (four[0] + four[1] + four[2 * side] + four[2 * side + 1] + 2) >> 2;
    pictures[u64(blockIdx.y) * pitch * pitch + pixel] = mean;
    if (pixel == (y + BORDER) * pitch + x + BORDER) halves[row * side + x] = mean;
}

// One column of a patch, in the registers of one of the eight lanes that share it.
struct Patch {
    i32 top, left, lane;
    u32 lanes;
    float ours[PATCH], slope_x[PATCH], slope_y[PATCH];

    __device__ __forceinline__ Patch(const Picture& origin, i32 top, i32 left)
        : top(top), left(left), lane(threadIdx.x % PATCH), lanes(0xffu << (lane_index() - lane)) {
        const i32 x = left + lane, last = origin.side - 1;
        const i32 before = abs(x - 1), after = last - abs(last - 1 - x);
#pragma unroll
        for (i32 row = 0; row < PATCH; ++row) {
            const i32 y = top + row, up = abs(y - 1), down = last - abs(last - 1 - y);
            const float falling = origin.at(down, after) - origin.at(up, before);
            const float rising = origin.at(up, after) - origin.at(down, before);
            ours[row] = origin.at(y, x);
            slope_x[row] = falling + rising + 2 * (origin.at(y, after) - origin.at(y, before));
            slope_y[row] = falling - rising + 2 * (origin.at(down, x) - origin.at(up, x));
        }
    }

    __device__ __forceinline__ float total(float value) const {
#pragma unroll
        for (i32 half = PATCH / 2; half; half /= 2) value += __shfl_xor_sync(lanes, value, half);
        return value;
    }

    // The squares of the differences about their mean; their sum; this lane's sums with the slopes.
    __device__ __forceinline__ float4 compare(const Picture& goal, float2 shift) const {
        const Place y = goal.locate(top, shift.y), x = goal.locate(left, shift.x);
        float upper = goal.between(y.whole, x.whole + lane, x.rest);
        float squares = 0, plain = 0, by_x = 0, by_y = 0;
#pragma unroll
        for (i32 row = 0; row < PATCH; ++row) {
            const float lower = goal.between(y.whole + row + 1, x.whole + lane, x.rest);
            const float difference = upper + (lower - upper) * y.rest - ours[row];
            squares += difference * difference;
            plain += difference;
            by_x += difference * slope_x[row];
            by_y += difference * slope_y[row];
            upper = lower;
        }
        const float offset = total(plain);
        return make_float4(total(squares) - offset * offset * PER_PIXEL, offset, by_x, by_y);
    }

    __device__ __forceinline__ float2 descend(const Picture& goal, float2 start) const {
        float xx = 0, xy = 0, yy = 0, sum_x = 0, sum_y = 0;
#pragma unroll
        for (i32 row = 0; row < PATCH; ++row) {
            const float gx = slope_x[row], gy = slope_y[row];
            xx += gx * gx, xy += gx * gy, yy += gy * gy, sum_x += gx, sum_y += gy;
        }
        xx = total(xx), xy = total(xy), yy = total(yy);
        float determinant = xx * yy - xy * xy;
        if (fabsf(determinant) < LEAST_DETERMINANT) determinant = LEAST_DETERMINANT;
        const float a = yy / determinant, b = -xy / determinant, c = xx / determinant;
        const float mean_x = total(sum_x) * PER_PIXEL, mean_y = total(sum_y) * PER_PIXEL;
        float2 shift = start;
        float before = infinity();
        for (i32 descent = 0; descent < DESCENTS; ++descent) {
            const float4 found = compare(goal, shift);
            const float x = total(found.z) - found.y * mean_x;
            const float y = total(found.w) - found.y * mean_y;
            shift.x -= a * x + b * y;
            shift.y -= b * x + c * y;
            if (!(found.x < before)) break;
            before = found.x;
        }
        const float dx = shift.x - start.x, dy = shift.y - start.y;
        return dx * dx + dy * dy <= PATCH * PATCH ? shift : start;
    }
};

// One block per band (x) and picture (y), and eight lanes per row of patches. A patch needs those
// before and above it, so each row runs a patch behind the one above, with a barrier at each step.
__global__ void __launch_bounds__(256) search_patches(
    const float* __restrict__ pictures, const float* __restrict__ flows, i32 side, float* shifts
) {
    const Picture origin(pictures, blockIdx.y, side), goal(pictures, blockIdx.y ^ 1, side);
    const i32 n = patches_along(side), height = (n + BANDS - 1) / BANDS, down = threadIdx.x / PATCH;
    const i32 first = blockIdx.x * height, rows = min(height, n - first);
    const auto* const flow = reinterpret_cast<const float2*>(flows) + u64(blockIdx.y) * side * side;
    float2* const grid = reinterpret_cast<float2*>(shifts) + u64(blockIdx.y) * n * n;
    for (i32 way = 1; way >= -1 && rows > 0; way -= 2) {
        for (i32 step = 0; step < n + rows - 1; ++step) {
            const i32 along = step - down;
            if (down < rows && 0 <= along && along < n) {
                const i32 row = first + (way > 0 ? down : rows - 1 - down);
                const i32 column = way > 0 ? along : n - 1 - along;
                const Patch patch(origin, STRIDE * row, STRIDE * column);
                float2* const own = grid + row * n + column;
                const i32 centre = (patch.top + PATCH / 2) * side + patch.left + PATCH / 2;
                float2 best = *(way > 0 ? flow + centre : own);
                float least = patch.compare(goal, best).x;
                for (i32 is_above = 0; is_above < 2; ++is_above) {
                    if (!(is_above ? down : along)) continue;
                    const float2 offered = own[is_above ? -way * n : -way];
                    const float cost = patch.compare(goal, offered).x;
                    if (cost < least) least = cost, best = offered;
                }
                best = patch.descend(goal, best);
                __syncwarp(patch.lanes);
                if (patch.lane == 0) *own = best;
            }
            __syncthreads();
        }
    }
}

// One thread per pixel, which gathers the up to nine patches over it, and then looks where the
// flow leads. The last rows and columns may be under no patch, and follow their neighbours.
__global__ void __launch_bounds__(256) blend_patches(
    const float* __restrict__ pictures, const float* __restrict__ shifts, i32 side,
    float* __restrict__ work
) {
    const i32 pixel = i32(global_thread_index()), size = side * side;
    if (pixel >= size) return;
    const Picture origin(pictures, blockIdx.y, side), goal(pictures, blockIdx.y ^ 1, side);
    const i32 n = patches_along(side), covered = STRIDE * (n - 1) + PATCH;
    const i32 y = min(pixel / side, covered - 1), x = min(pixel % side, covered - 1);
    const float2* const grid = reinterpret_cast<const float2*>(shifts) + u64(blockIdx.y) * n * n;
    const auto first_over = [](i32 at) { return max(at - PATCH + STRIDE, 0) / STRIDE; };
    float u = 0, v = 0, weights = 0;
    for (i32 row = first_over(y); row <= min(y / STRIDE, n - 1); ++row) {
        for (i32 column = first_over(x); column <= min(x / STRIDE, n - 1); ++column) {
            const float2 shift = __ldg(grid + row * n + column);
            Place down = goal.locate(STRIDE * row, shift.y);
            Place along = goal.locate(STRIDE * column, shift.x);
            down.whole += y - STRIDE * row, along.whole += x - STRIDE * column;
            const float weight = 1 / max(fabsf(goal.sample(down, along) - origin.at(y, x)), 1.0f);
            u += weight * shift.x, v += weight * shift.y, weights += weight;
        }
    }
    u /= weights, v /= weights;
    const float theirs = goal.sample(goal.locate(pixel / side, v), goal.locate(pixel % side, u));
    const float ours = origin.at(pixel / side, pixel % side);
    float* const planes = work + u64(blockIdx.y) * N_PLANES * size + pixel;
    planes[U * size] = u, planes[V * size] = v, planes[DU * size] = planes[DV * size] = 0;
    planes[MEAN * size] = 0.5f * (theirs + ours), planes[CHANGE * size] = theirs - ours;
}

// A pixel of `work`. Beyond the border it is its own neighbour, with no bond.
struct Pixel {
    float* planes;
    i32 side, y, x;

    __device__ __forceinline__ float& operator[](i32 plane) const {
        return planes[(plane * side + y) * side + x];
    }

    __device__ __forceinline__ Pixel step(i32 dy, i32 dx) const {
        return {planes, side, within(y + dy, side), within(x + dx, side)};
    }

    __device__ __forceinline__ float slope_x(i32 plane) const {
        return step(0, 1)[plane] - step(0, -1)[plane];
    }

    __device__ __forceinline__ float slope_y(i32 plane) const {
        return step(1, 0)[plane] - step(-1, 0)[plane];
    }

    // Left, right, above and below.
    __device__ __forceinline__ float4 bonds() const {
        const float own = (*this)[BOND];
        return make_float4(
            x ? step(0, -1)[BOND] : 0, x + 1 < side ? own : 0, y ? step(-1, 0)[BOND] : 0,
            y + 1 < side ? own : 0
        );
    }

    __device__ __forceinline__ float pull(float4 bond, i32 plane, float here) const {
        const auto from = [&](i32 dy, i32 dx) { return step(dy, dx)[plane] - here; };
        const float across = bond.x * from(0, -1) + bond.y * from(0, 1);
        return across + (bond.z * from(-1, 0) + bond.w * from(1, 0));
    }
};

__device__ __forceinline__ void bond(const Pixel& p) {
    float squares = SMALL;
    for (i32 axis = 0; axis < 2; ++axis) {
        const auto so_far = [&](const Pixel& at) { return at[U + axis] + at[DU + axis]; };
        const float across = so_far(p.step(0, 1)) - so_far(p);
        const float down = so_far(p.step(1, 0)) - so_far(p);
        squares += across * across + down * down;
    }
    p[BOND] = SMOOTHNESS / sqrtf(squares);
}

__device__ __forceinline__ void set_up(const Pixel& p) {
    const float du = p[DU], dv = p[DV], gx = p.slope_x(MEAN), gy = p.slope_y(MEAN), gt = p[CHANGE];
    const float xx = p.step(0, 1).slope_x(MEAN) - p.step(0, -1).slope_x(MEAN);
    const float xy = p.step(1, 0).slope_x(MEAN) - p.step(-1, 0).slope_x(MEAN);
    const float yy = p.step(1, 0).slope_y(MEAN) - p.step(-1, 0).slope_y(MEAN);
    const float xt = p.slope_x(CHANGE), yt = p.slope_y(CHANGE);
    const float off = gt + gx * du + gy * dv;
    const float off_x = xt + xx * du + xy * dv, off_y = yt + xy * du + yy * dv;
    float a = 1 / (gx * gx + gy * gy + FLAT);
    float b = 1 / (xx * xx + xy * xy + FLAT), c = 1 / (xy * xy + yy * yy + FLAT);
    a *= BRIGHTNESS / sqrtf(off * off * a + SMALL);
    const float trust = GRADIENTS / sqrtf(off_x * off_x * b + off_y * off_y * c + SMALL);
    b *= trust, c *= trust;

    const float4 bonds = p.bonds();
    const float held = bonds.x + bonds.y + bonds.z + bonds.w + FLAT;
    p[UU] = 1 / (a * gx * gx + b * xx * xx + c * xy * xy + held);
    p[VV] = 1 / (a * gy * gy + b * xy * xy + c * yy * yy + held);
    p[UV] = a * gx * gy + b * xx * xy + c * xy * yy;
    p[FOR_U] = p.pull(bonds, U, p[U]) - (a * gx * gt + b * xx * xt + c * xy * yt);
    p[FOR_V] = p.pull(bonds, V, p[V]) - (a * gy * gt + b * xy * xt + c * yy * yt);
}

__device__ __forceinline__ void relax(const Pixel& p) {
    const float4 bonds = p.bonds();
    float other = p[DV];
    for (i32 axis = 0; axis < 2; ++axis) {
        const float old = p[DU + axis];
        const float wanted = p.pull(bonds, DU + axis, 0) + p[FOR_U + axis] - other * p[UV];
        p[DU + axis] = other = old + (wanted * p[UU + axis] - old) * OVERSHOOT;
    }
}

// One block per picture, so that the 60 stages cost a barrier each and not a launch. A half-sweep
// changes one colour of the chequerboard, and reads only the other.
__global__ void __launch_bounds__(1024) refine(float* work, i32 side) {
    float* const planes = work + u64(blockIdx.x) * N_PLANES * side * side;
    const auto for_each_pixel = [&](auto visit) {
        for (i32 pixel = threadIdx.x; pixel < side * side; pixel += blockDim.x)
            visit(Pixel{planes, side, pixel / side, pixel % side});
        __syncthreads();
    };
    for (i32 round = 0; round < ROUNDS; ++round) {
        for_each_pixel([](const Pixel& p) { bond(p); });
        for_each_pixel([](const Pixel& p) { set_up(p); });
        for (i32 sweep = 0; sweep < HALF_SWEEPS; ++sweep) {
            for (i32 pair = 2 * threadIdx.x; pair < side * side; pair += 2 * blockDim.x)
                relax(Pixel{planes, side, pair / side, pair % side + (pair / side + sweep & 1)});
            __syncthreads();
        }
    }
    for_each_pixel([](const Pixel& p) {
        for (i32 axis = 0; axis < 2; ++axis)
            p[U + axis] = rintf((p[U + axis] + p[DU + axis]) * STEPS_IN_A_PIXEL) / STEPS_IN_A_PIXEL;
    });
}

// One thread per pixel of `flows`, which has twice the side, and so twice the lengths.
__global__ void __launch_bounds__(256) enlarge(
    const float* __restrict__ work, i32 side, float* __restrict__ flows
) {
    const i32 pixel = i32(global_thread_index()), y = pixel / (2 * side), x = pixel % (2 * side);
    if (y >= 2 * side) return;
    const auto farther = [&](i32 at) { return within(at / 2 + 2 * (at & 1) - 1, side); };
    const auto blended = [&](i32 axis) {
        const float* const plane = work + (u64(blockIdx.y) * N_PLANES + U + axis) * side * side;
        const auto in_column = [&](i32 at) {
            return 1.5f * plane[y / 2 * side + at] + 0.5f * plane[farther(y) * side + at];
        };
        return 0.75f * in_column(x / 2) + 0.25f * in_column(farther(x));
    };
    float2* const flow = reinterpret_cast<float2*>(flows) + u64(blockIdx.y) * 4 * side * side;
    flow[pixel] = make_float2(blended(0), blended(1));
}

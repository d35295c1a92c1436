// Kinematics and skinning. A matrix is three float4 rows.
//
// The build turns fusing off and these files call fmaf themselves, in the order that the Numba
// kernels do. So no result depends on which kernel a function was inlined into.
#include "../device/types.cuh"

constexpr u32 FIRST_JOINT = 9;

struct Matrix {
    float4 x, y, z;
};

struct Angle {
    float sine, cosine;
};

// Taylor series around the nearest right angle, so those are exact.
__device__ __forceinline__ Angle angle_of(float degrees) {
    const float quarters = rintf(degrees * float(1.0 / 90));
    const float x = fmaf(quarters, -90.0f, degrees) * float(3.141592653589793 / 180);
    const float xx = x * x;
    float sine = fmaf(fmaf(xx, float(1.0 / 362880), float(-1.0 / 5040)), xx, float(1.0 / 120));
    sine = fmaf(fmaf(sine, xx, float(-1.0 / 6)), xx * x, x);
    float cosine = fmaf(fmaf(xx, float(1.0 / 40320), float(-1.0 / 720)), xx, float(1.0 / 24));
    cosine = fmaf(fmaf(cosine, xx, -0.5f), xx, 1.0f);
    const float quadrant = fmaf(floorf(quarters * 0.25f), -4.0f, quarters);
    const Angle angle = quadrant == 1 || quadrant == 3 ? Angle{cosine, -sine} : Angle{sine, cosine};
    return quadrant >= 2 ? Angle{-angle.sine, -angle.cosine} : angle;
}

// Rz Ry Rx.
__device__ __forceinline__ Matrix rotation(const float* __restrict__ degrees) {
    const auto [sx, cx] = angle_of(degrees[0]);
    const auto [sy, cy] = angle_of(degrees[1]);
    const auto [sz, cz] = angle_of(degrees[2]);
    return {
        {cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx, 0},
        {sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx, 0},
        {-sy, cy * sx, cy * cx, 0},
    };
}

__device__ __forceinline__ float4 times(float4 row, const Matrix& m) {
    return {
        fmaf(row.z, m.z.x, fmaf(row.y, m.y.x, row.x * m.x.x)),
        fmaf(row.z, m.z.y, fmaf(row.y, m.y.y, row.x * m.x.y)),
        fmaf(row.z, m.z.z, fmaf(row.y, m.y.z, row.x * m.x.z)),
        fmaf(row.z, m.z.w, fmaf(row.y, m.y.w, fmaf(row.x, m.x.w, row.w))),
    };
}

__device__ __forceinline__ Matrix times(const Matrix& left, const Matrix& right) {
    return {times(left.x, right), times(left.y, right), times(left.z, right)};
}

// T R diag(s). For an invalid pose, a NaN in it reaches every element of every joint.
__device__ __forceinline__ Matrix root_matrix(const float* __restrict__ pose, u32 length) {
    bool valid = pose[6] > 0 && pose[7] > 0 && pose[8] > 0;
    for (u32 entry = 0; entry < length; ++entry) valid &= fabsf(pose[entry]) < infinity();
    const float sx = valid ? pose[6] : not_a_number(), sy = pose[7], sz = pose[8];
    const Matrix r = rotation(pose + 3);
    return {
        {r.x.x * sx, r.x.y * sy, r.x.z * sz, pose[0]},
        {r.y.x * sx, r.y.y * sy, r.y.z * sz, pose[1]},
        {r.z.x * sx, r.z.y * sy, r.z.z * sz, pose[2]},
    };
}

__device__ __forceinline__ float add_dot(float4 row, float4 point, float sum) {
    sum = fmaf(row.y, point.y, fmaf(row.x, point.x, sum));
    return fmaf(row.w, point.w, fmaf(row.z, point.z, sum));
}

// Influences are stored (K, V), so that neighbouring threads read neighbouring vertices.
struct Skin {
    const i32* __restrict__ joint;
    const float4* __restrict__ point;  // weight * (x, y, z, 1)
    u32 n_influences, n_vertices;

    __device__ __forceinline__ float3 vertex(const Matrix* matrices, u32 index) const {
        float3 sum{0, 0, 0};
#pragma unroll 2
        for (u32 k = 0; k < n_influences; ++k) {
            const u64 at = u64(k) * n_vertices + index;
            const Matrix m = matrices[joint[at]];
            const float4 p = point[at];
            sum = {add_dot(m.x, p, sum.x), add_dot(m.y, p, sum.y), add_dot(m.z, p, sum.z)};
        }
        return sum;
    }
};

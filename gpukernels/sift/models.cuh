// Weighted least squares for each motion model, as _solve in fitting.py has it.
#ifndef GPUKERNELS_SIFT_MODELS_CUH
#define GPUKERNELS_SIFT_MODELS_CUH
#include "eigen.cuh"
#include "set_pairs.cuh"
#include "statistics.cuh"

// In the order of fitting.MINIMAL_PAIRS.
enum Model : u32 { TRANSLATION, RIGID, SIMILARITY, AFFINE, HOMOGRAPHY };

constexpr u32 LARGEST_SAMPLE = 4;
constexpr double DEGENERATE = 1e-6;

// Points that fix nothing give a matrix of NaN, and so no inliers.
struct Matrix {
    double at[3][3];

    __device__ static Matrix identity() { return {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}}; }

    __device__ static Matrix unknown() {
        const double none = not_a_number();
        return {{{none, none, none}, {none, none, none}, {none, none, none}}};
    }

    __device__ double determinant() const {
        return at[0][0] * (at[1][1] * at[2][2] - at[1][2] * at[2][1]) -
               at[0][1] * (at[1][0] * at[2][2] - at[1][2] * at[2][0]) +
               at[0][2] * (at[1][0] * at[2][1] - at[1][1] * at[2][0]);
    }

    __device__ double squared_distance(const PointPair& pair, u32 model) const {
        double u = at[0][0] * pair.x + at[0][1] * pair.y + at[0][2];
        double v = at[1][0] * pair.x + at[1][1] * pair.y + at[1][2];
        if (model == HOMOGRAPHY) {
            const double shrink = 1 / (at[2][0] * pair.x + at[2][1] * pair.y + at[2][2]);
            u *= shrink, v *= shrink;
        }
        return (u - pair.u) * (u - pair.u) + (v - pair.v) * (v - pair.v);
    }
};

// The weighted means of the points, and of their products about those.
struct Moments {
    PointPair centre;
    double weight, xx, xy, yy, ux, uy, vx, vy, target_spread;

    // `for_each(visit)` calls `visit(pair, weight)`; `total(sums)` adds what other threads hold.
    template <typename ForEach, typename Total>
    __device__ Moments(ForEach for_each, Total total) {
        double first[5] = {}, second[8] = {};
        for_each([&](const PointPair& p, double w) {
            first[0] += w * p.x, first[1] += w * p.y, first[2] += w * p.u, first[3] += w * p.v;
            first[4] += w;
        });
        total(first);
        weight = first[4];
        const double share = 1 / weight;
        centre = {first[0] * share, first[1] * share, first[2] * share, first[3] * share};
        for_each([&](const PointPair& pair, double w) {
            const PointPair p = centred(pair);
            second[0] += w * p.x * p.x, second[1] += w * p.x * p.y, second[2] += w * p.y * p.y;
            second[3] += w * p.u * p.x, second[4] += w * p.u * p.y;
            second[5] += w * p.v * p.x, second[6] += w * p.v * p.y;
            second[7] += w * (p.u * p.u + p.v * p.v);
        });
        total(second);
        xx = second[0] * share, xy = second[1] * share, yy = second[2] * share;
        ux = second[3] * share, uy = second[4] * share;
        vx = second[5] * share, vy = second[6] * share;
        target_spread = second[7] * share;
    }

    __device__ PointPair centred(const PointPair& p) const {
        return {p.x - centre.x, p.y - centre.y, p.u - centre.u, p.v - centre.v};
    }

    // From a matrix between the centred points to one between the points themselves.
    __device__ Matrix uncentred(Matrix m) const {
#pragma unroll
        for (u32 k = 0; k < 3; ++k)
            m.at[0][k] += centre.u * m.at[2][k], m.at[1][k] += centre.v * m.at[2][k];
#pragma unroll
        for (u32 k = 0; k < 3; ++k) m.at[k][2] -= m.at[k][0] * centre.x + m.at[k][1] * centre.y;
        const double shrink = 1 / m.at[2][2];
#pragma unroll
        for (u32 k = 0; k < 8; ++k) m.at[k / 3][k % 3] *= shrink;
        m.at[2][2] = 1;
        const double determinant = m.determinant();
        return is_finite(determinant) && fabs(determinant) > DEGENERATE ? m : Matrix::unknown();
    }
};

// Any model but a homography.
__device__ __forceinline__ Matrix affine_fit(const Moments& of, u32 model) {
    Matrix m = Matrix::identity();
    const double spread = of.xx + of.yy;
    if (model == AFFINE) {
        const double determinant = of.xx * of.yy - of.xy * of.xy;
        if (determinant <= DEGENERATE * spread * spread) return Matrix::unknown();
        m.at[0][0] = (of.ux * of.yy - of.uy * of.xy) / determinant;
        m.at[0][1] = (of.uy * of.xx - of.ux * of.xy) / determinant;
        m.at[1][0] = (of.vx * of.yy - of.vy * of.xy) / determinant;
        m.at[1][1] = (of.vy * of.xx - of.vx * of.xy) / determinant;
    } else if (model != TRANSLATION) {
        if (spread < DEGENERATE) return Matrix::unknown();
        const double cosine = of.ux + of.vy, sine = of.vx - of.uy;
        const double length = model == RIGID ? sqrt(cosine * cosine + sine * sine) : spread;
        m.at[0][0] = m.at[1][1] = cosine / length;
        m.at[1][0] = sine / length;
        m.at[0][1] = -m.at[1][0];
    }
    return of.uncentred(m);
}

// A homography is fitted to centred points of unit spread.
struct UnitSpread {
    const Moments& moments;
    double source_shrink, target_shrink;

    __device__ explicit UnitSpread(const Moments& of)
        : moments(of),
          source_shrink(1 / (sqrt(of.xx + of.yy) + DEGENERATE)),
          target_shrink(1 / (sqrt(of.target_spread) + DEGENERATE)) {}

    __device__ PointPair scaled(const PointPair& pair) const {
        const PointPair p = moments.centred(pair);
        return {p.x * source_shrink, p.y * source_shrink, p.u * target_shrink, p.v * target_shrink};
    }

    __device__ Matrix unscaled(Matrix m) const {
        const double target_size = 1 / target_shrink;
#pragma unroll
        for (u32 k = 0; k < 3; ++k) m.at[0][k] *= target_size, m.at[1][k] *= target_size;
#pragma unroll
        for (u32 k = 0; k < 3; ++k) m.at[k][0] *= source_shrink, m.at[k][1] *= source_shrink;
        return moments.uncentred(m);
    }
};

// Four pairs need no eigenvector. The line through two of the first three points is zero at both,
// so the sum of each target times its opposite line maps all three, and weights map the fourth.
__device__ __forceinline__ Matrix
exact_homography(const Moments& moments, const PointPair (&sample)[LARGEST_SAMPLE]) {
    const UnitSpread unit(moments);
    const PointPair last = unit.scaled(sample[3]);
    Matrix m = {};
    double least_area = infinity(), first_area = 0;
#pragma unroll
    for (u32 k = 0; k < 3; ++k) {
        const PointPair own = unit.scaled(sample[k]), a = unit.scaled(sample[(k + 1) % 3]),
                        b = unit.scaled(sample[(k + 2) % 3]);
        const double line[] = {a.y - b.y, b.x - a.x, a.x * b.y - a.y * b.x};
        const double area = line[0] * last.x + line[1] * last.y + line[2];
        const double target_area =
            (a.v - b.v) * last.u + (b.u - a.u) * last.v + a.u * b.v - a.v * b.u;
        least_area = fmin(least_area, fmin(fabs(area), fabs(target_area)));
        first_area += line[2];
        const double weight = target_area / area;
#pragma unroll
        for (u32 j = 0; j < 3; ++j) {
            const double part = weight * line[j];
            m.at[0][j] += own.u * part, m.at[1][j] += own.v * part, m.at[2][j] += part;
        }
    }
    const bool has_three_in_line = !(fmin(least_area, fabs(first_area)) > DEGENERATE);
    return has_three_in_line ? Matrix::unknown() : unit.unscaled(m);
}

// The direct linear transform, by a whole block. With l = (x, y, 1), its 9 x 9 matrix is made of
// the means of l l' times 1, -u, -v and u u + v v.
template <typename ForEach, typename Total>
__device__ __forceinline__ Matrix
fitted_homography(const Moments& moments, ForEach for_each, Total total) {
    __shared__ Eigenproblem problem;
    __shared__ double means[4][6];
    const UnitSpread unit(moments);
    double sums[24] = {};
    for_each([&](const PointPair& pair, double w) {
        const PointPair p = unit.scaled(pair);
        const double factors[] = {w, -w * p.u, -w * p.v, w * (p.u * p.u + p.v * p.v)};
        const double products[] = {p.x * p.x, p.x * p.y, p.y * p.y, p.x, p.y, 1};
#pragma unroll
        for (u32 k = 0; k < 24; ++k) sums[k] += factors[k / 6] * products[k % 6];
    });
    total(sums);
    if (threadIdx.x == 0) {
        const double share = 1 / moments.weight;
#pragma unroll
        for (u32 k = 0; k < 24; ++k) means[k / 6][k % 6] = sums[k] * share;
    }
    __syncthreads();
    if (const u32 row = threadIdx.x; row < 9) {
        for (u32 column = 0; column < 9; ++column) {
            const u32 upper = min(row, column) / 3, lower = max(row, column) / 3;
            const u32 i = min(row % 3, column % 3), j = max(row % 3, column % 3);
            const double mean = means[lower == 2 ? upper + 1 : 0][j * (j + 1) / 2 + i];
            problem.matrix[row][column] = upper == 0 && lower == 1 ? 0 : mean;
        }
        problem.solve(9);
    }
    __syncthreads();
    u32 least = 0, n_null = 0;
    for (u32 k = 0; k < 9; ++k) {
        if (problem.matrix[k][k] < problem.matrix[least][least]) least = k;
        n_null += problem.matrix[k][k] < DEGENERATE * DEGENERATE;
    }
    Matrix m;
#pragma unroll
    for (u32 k = 0; k < 9; ++k) m.at[k / 3][k % 3] = problem.vectors[k][least];
    return n_null > 1 ? Matrix::unknown() : unit.unscaled(m);
}

#endif

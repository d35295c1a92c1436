// The eigenvalues and eigenvectors of a small symmetric matrix, by cyclic Jacobi rotations.
#ifndef GPUKERNELS_SIFT_EIGEN_CUH
#define GPUKERNELS_SIFT_EIGEN_CUH
#include "../device/collectives.cuh"

// It lives in shared memory.
struct Eigenproblem {
    static constexpr u32 LARGEST = 9, MOST_SWEEPS = 30;
    double matrix[LARGEST][LARGEST], vectors[LARGEST][LARGEST];

    // The first `size` lanes of a warp call this, each having written its row of `matrix`. That
    // then has the eigenvalues on its diagonal, in no order, for the columns of `vectors`.
    __device__ void solve(u32 size) {
        const u32 row = lane_index(), lanes = (1u << size) - 1;
        for (u32 column = 0; column < size; ++column) vectors[row][column] = row == column;
        __syncwarp(lanes);
        bool has_turned = true;
        for (u32 sweep = 0; sweep < MOST_SWEEPS && has_turned; ++sweep) {
            has_turned = false;
            for (u32 p = 0; p < size; ++p) {
                for (u32 q = p + 1; q < size; ++q) has_turned |= rotate(p, q, row, lanes);
            }
        }
    }

    // Clears element (p, q), unless it is already lost in rounding.
    __device__ bool rotate(u32 p, u32 q, u32 row, u32 lanes) {
        const double pp = matrix[p][p], qq = matrix[q][q], pq = matrix[p][q];
        if (!(fabs(pq) > 1e-17 * (fabs(pp) + fabs(qq)))) return false;
        const double cotangent = (qq - pp) / (2 * pq);
        const double tangent =
            copysign(1.0, cotangent) / (fabs(cotangent) + sqrt(cotangent * cotangent + 1));
        const double cosine = 1 / sqrt(tangent * tangent + 1), sine = tangent * cosine;
        const double at_p = matrix[row][p], at_q = matrix[row][q];
        __syncwarp(lanes);
        if (row == p) {
            matrix[p][p] = pp - tangent * pq, matrix[p][q] = 0;
        } else if (row == q) {
            matrix[q][q] = qq + tangent * pq, matrix[q][p] = 0;
        } else {
            matrix[row][p] = matrix[p][row] = cosine * at_p - sine * at_q;
            matrix[row][q] = matrix[q][row] = sine * at_p + cosine * at_q;
        }
        const double along_p = vectors[row][p], along_q = vectors[row][q];
        vectors[row][p] = cosine * along_p - sine * along_q;
        vectors[row][q] = sine * along_p + cosine * along_q;
        __syncwarp(lanes);
        return true;
    }
};

#endif

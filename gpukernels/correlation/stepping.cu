// A block for each frame turns the sums of its cells into a step of its matrix or of its field, and
// decides whether it goes on to the next level. Sums are float64, and in a fixed order.
//
// Floors for a pixel of the level at work, reasoned and not measured:
//   step_matrices (with begin_fits): per step and cell of 8 x 8: 150 cached loads, a median and
//       about 200 float64 operations. One thread solves up to 8 equations. Limit: latency: a frame
//       has one block. All 30 steps of each level are queued, and a frame that has settled skips
//       the rest.
//   step_fields: the weights of step_matrices; then up to 60 conjugate-gradient steps over the
//       nodes. Limit: latency of five barriers for each of those. Host waits: one per batch, for
//       the fields.
#include "cells.cuh"

// It starts as zeros. cuda_fitting.py knows its size.
struct Progress {
    double steps;     // taken at this level
    double variance;  // of the best level so far
    double stride, last[8];
};

// Coordinates about the centre of the frame, in which its longer side spans -1 to 1.
struct Unit {
    double scale, centre_x, centre_y, size;

    __device__ Unit(i32 rows, i32 cols, i32 level)
        : scale(2.0 / max(rows, cols)), centre_x((cols - 1) / 2.0), centre_y((rows - 1) / 2.0),
          size(1 << level) {}

    __device__ double of_cell(i32 index, double centre) const {
        return scale * (size * cell_centre(index) + (size - 1) / 2 - centre);
    }
};

// The normal equations for a matrix's first `n_used` numbers, a row at a time. The Hessian is of
// the three sums from `first` on.
__device__ __forceinline__ void matrix_equations(const Cells& cells, i32 first, const Unit& unit,
                                                 i32 n_used, double (*equations)[9]) {
#pragma unroll 1
    for (i32 i = 0; i < n_used; ++i) {
        double line[9] = {};
        for (i32 at = threadIdx.x; at < cells.count; at += blockDim.x) {
            const double x = unit.of_cell(at % cells.cols, unit.centre_x);
            const double y = unit.of_cell(at / cells.cols, unit.centre_y);
            const double own = cells.weights[at] * (i % 3 == 0 ? x : i % 3 == 1 ? y : 1);
            const double u = i < 3 ? own : i < 6 ? 0 : -own * x;
            const double v = i < 3 ? 0 : i < 6 ? own : -own * y;
            const double along_x = u * cells.sum(first, at) + v * cells.sum(first + 1, at);
            const double along_y = u * cells.sum(first + 1, at) + v * cells.sum(first + 2, at);
            const double outwards = along_x * x + along_y * y;
            line[0] += along_x * x, line[1] += along_x * y, line[2] += along_x;
            line[3] += along_y * x, line[4] += along_y * y, line[5] += along_y;
            line[6] -= outwards * x, line[7] -= outwards * y;
            line[8] += u * cells.sum(PULL_X, at) + v * cells.sum(PULL_Y, at);
        }
        block_sums(line, cells.count);
        if (threadIdx.x == 0) {
#pragma unroll
            for (i32 j = 0; j < 9; ++j) equations[i][j] = line[j];
        }
    }
}

// Damps n equations and leaves their solution in the last column. False unless they are positive
// definite, which is when every pivot is positive.
__device__ __forceinline__ bool solve(double (*system)[9], i32 n) {
    double trace = 0;
    for (i32 i = 0; i < n; ++i) trace += system[i][i];
    for (i32 i = 0; i < n; ++i) system[i][i] += DAMPING * trace / n;
    for (i32 i = 0; i < n; ++i) {
        if (!(system[i][i] > 0)) return false;
        for (i32 row = i + 1; row < n; ++row) {
            const double factor = system[row][i] / system[i][i];
            for (i32 j = i + 1; j < n; ++j) system[row][j] -= factor * system[i][j];
            system[row][8] -= factor * system[i][8];
        }
    }
    for (i32 i = n - 1; i >= 0; --i) {
        for (i32 j = i + 1; j < n; ++j) system[i][8] -= system[i][j] * system[j][8];
        system[i][8] /= system[i][i];
    }
    return true;
}

__device__ __forceinline__ void multiply_by(double* matrix, const double (&right)[9]) {
#pragma unroll 1
    for (double* row = matrix; row < matrix + 9; row += 3) {
        const double a = row[0], b = row[1], c = row[2];
#pragma unroll
        for (i32 j = 0; j < 3; ++j) row[j] = a * right[j] + b * right[3 + j] + c * right[6 + j];
    }
}

// Moves `matrix` along `change`, and returns the most that a whole step would move a corner.
__device__ __forceinline__ double take_step(const double* change, const Unit& unit, bool is_rigid,
                                            Progress& progress, double* matrix) {
    double longest = 0, along = 0, before = 0;
#pragma unroll 1
    for (i32 k = 0; k < 8; ++k) {
        const double x = unit.scale * (k & 1 ? unit.centre_x + 1 : -unit.centre_x);
        const double y = unit.scale * (k & 2 ? unit.centre_y + 1 : -unit.centre_y);
        const double* line = change + k / 4 * 3;
        const double moved = line[0] * x + line[1] * y + line[2];
        const double travel =
            (moved - (k < 4 ? x : y) * (change[6] * x + change[7] * y)) / (unit.scale * unit.size);
        longest = max(longest, fabs(travel));
        along += travel * progress.last[k];
        before += progress.last[k] * progress.last[k];
        progress.last[k] = travel;
    }
    if (!(longest > 0)) return 0;
    double stride = FIRST_STRIDE;
    if (progress.steps) {
        const double left_over = along / before;
        stride = min(max(progress.stride / max(1 - left_over, 0.5), LEAST_STRIDE), MOST_STRIDE);
    }
    progress.stride = stride = min(stride, 1 / longest);

    double motion[9];
#pragma unroll
    for (i32 k = 0; k < 9; ++k) motion[k] = (k % 4 == 0) + (k < 8 ? stride * change[k] : 0);
    if (is_rigid) {
        const double length = sqrt(motion[0] * motion[0] + motion[1] * motion[1]);
        motion[0] /= length, motion[1] /= length, motion[3] /= length, motion[4] /= length;
    }
    const double s = unit.scale;
    multiply_by(matrix, {1 / s, 0, unit.centre_x, 0, 1 / s, unit.centre_y, 0, 0, 1});
    multiply_by(matrix, motion);
    multiply_by(matrix, {s, 0, -s * unit.centre_x, 0, s, -s * unit.centre_y, 0, 0, 1});
    for (i32 k = 0; k < 9; ++k) matrix[k] /= matrix[8];
    return longest;
}

// `trials` are stepped, and become `matrices` when a level ends well. `directions` is (n_free, 8).
__global__ void __launch_bounds__(512, 1)
step_matrices(i32* due, i32 level, const float* sums, float* weights, i32 rows, i32 cols,
              const double* directions, i32 n_free, bool is_rigid, double* progresses,
              double* trials, double* matrices) {
    __shared__ double equations[8][9], system[8][9], change[8];
    const u64 frame = blockIdx.x;
    if (due[frame] != level) return;
    Cells cells(sums, weights, ceil_div(rows >> level, CELL), ceil_div(cols >> level, CELL));
    const Unit unit(rows, cols, level);
    const bool overlaps = cells.weigh();
    const i32 n_used = n_free == 8 ? 8 : 6;

    // The reference's own Hessian serves where the cross one is not positive.
    bool is_solved = false;
#pragma unroll 1
    for (i32 attempt = 0; attempt < 2 && overlaps && !is_solved; ++attempt) {
        matrix_equations(cells, attempt ? OWN_XX : CROSS_XX, unit, n_used, equations);
        __syncthreads();
        for (i32 k = threadIdx.x; k < n_free * 9; k += blockDim.x) {
            const i32 row = k / 9, col = k % 9;
            if (col >= n_free && col < 8) continue;
            double total = 0;
            for (i32 i = 0; i < n_used; ++i) {
                double line = col == 8 ? equations[i][8] : 0;
                for (i32 j = 0; j < n_used && col < 8; ++j)
                    line += equations[i][j] * directions[8 * col + j];
                total += directions[8 * row + i] * line;
            }
            system[row][col] = attempt && col < 8 ? total * cells.gain / cells.agreement : total;
        }
        __syncthreads();
        is_solved = __syncthreads_or(threadIdx.x == 0 && solve(system, n_free));
    }
    if (threadIdx.x) return;

    Progress& progress = reinterpret_cast<Progress*>(progresses)[frame];
    double *trial = trials + 9 * frame, *matrix = matrices + 9 * frame;
    double longest = 0;
    if (is_solved) {
        for (i32 k = 0; k < 8; ++k) {
            double total = 0;
            for (i32 i = 0; i < n_free; ++i) total -= system[i][8] * directions[8 * i + k];
            change[k] = unit.scale * unit.size * total;
        }
        longest = take_step(change, unit, is_rigid, progress, trial);
    }
    if (longest >= (level ? ROUGHLY_SETTLED : SETTLED) && ++progress.steps < MOST_STEPS) return;

    progress.steps = 0;
    due[frame] = level - 1;
    if (cells.agreement > 0) {
        const double noise = 1 / (cells.agreement * cells.agreement) - 1 + 1e-6;
        const double own = noise * (1ull << 4 * level);
        if (progress.variance && own > WORSE * progress.variance) {
            due[frame] = FINISHED;
            return;
        }
        progress.variance = progress.variance ? min(own, progress.variance) : own;
        for (i32 k = 0; k < 9; ++k) matrix[k] = trial[k];
    }
    for (i32 k = 0; k < 9; ++k) trial[k] = matrix[k];
}

// A frame's nodes, and its scratch: for each node 27 couplings, and an x and a y in five vectors.
struct Nodes {
    i32 rows, cols, count;
    double *hessian, *field, *step, *residual, *direction, *force;

    __device__ Nodes(double* scratch, i32 rows, i32 cols)
        : rows(rows), cols(cols), count(rows * cols),
          hessian(scratch + u64(blockIdx.x) * NUMBERS_PER_NODE * count),
          field(hessian + 27 * count), step(field + 2 * count), residual(step + 2 * count),
          direction(residual + 2 * count), force(direction + 2 * count) {}

    // Nodes come last, so that a warp's loads coalesce. `near` counts through the 3 x 3 around one.
    __device__ double& coupling(i32 node, i32 near, i32 k) const {
        return hessian[(3 * near + k) * count + node];
    }

    // Element `at` of the Hessian times a vector.
    __device__ double pushed(const double* vector, i32 at) const {
        const i32 node = at / 2, axis = at % 2;
        double total = 0;
        for (i32 near = 0; near < 9; ++near) {
            const i32 row = node / cols + near / 3 - 1, col = node % cols + near % 3 - 1;
            if (row < 0 || row >= rows || col < 0 || col >= cols) continue;
            const double* other = vector + 2 * (row * cols + col);
            total += coupling(node, near, axis) * other[0];
            total += coupling(node, near, axis + 1) * other[1];
        }
        return total;
    }

    // Element `at` of the slope of the penalty on curvature.
    __device__ double curved(const double* vector, i32 at) const {
        double total = 0;
        for (i32 way = 0; way < 2; ++way) {
            const i32 place = way ? at / 2 % cols : at / 2 / cols, length = way ? cols : rows;
            const i32 apart = way ? 2 : 2 * cols;
            for (i32 offset = -1; offset <= 1; ++offset) {
                if (place + offset < 1 || place + offset >= length - 1) continue;
                const double* middle = vector + at + offset * apart;
                total += (offset ? 1 : -2) * (middle[-apart] + middle[apart] - 2 * middle[0]);
            }
        }
        return total;
    }
};

// A thread for each node and neighbour gathers from the cells between them, with no atomics.
// The pull goes into `residual`, with its sign turned.
__device__ __forceinline__ void node_equations(const Cells& cells, const Nodes& nodes,
                                               double node_step, double node_start) {
    const auto share = [&](i32 cell, i32 node, i32 n_nodes) {
        const double place = min(node_step * cell_centre(cell) + node_start, n_nodes - 1.0);
        return max(1 - fabs(place - node), 0.0);
    };
    const auto cell_at = [&](i32 node) { return i32((node - node_start) / node_step / CELL); };
    for (i32 k = threadIdx.x; k < 9 * nodes.count; k += blockDim.x) {
        const i32 node = k % nodes.count, near = k / nodes.count;
        const i32 i = node / nodes.cols, j = node % nodes.cols;
        const i32 m = i + near / 3 - 1, n = j + near % 3 - 1;
        const i32 bottom = min(cell_at(min(i, m) + 1) + 1, cells.rows);
        const i32 left = max(cell_at(max(j, n) - 1), 0);
        const i32 right = min(cell_at(min(j, n) + 1) + 1, cells.cols);
        double xx = 0, xy = 0, yy = 0, pull_x = 0, pull_y = 0;
        for (i32 row = max(cell_at(max(i, m) - 1), 0); row < bottom; ++row) {
            const double our_row = share(row, i, nodes.rows), their_row = share(row, m, nodes.rows);
            for (i32 col = left; col < right; ++col) {
                const i32 at = row * cells.cols + col;
                const double own = cells.weights[at] * our_row * share(col, j, nodes.cols);
                const double both = own * their_row * share(col, n, nodes.cols);
                xx += both * cells.sum(OWN_XX, at);
                xy += both * cells.sum(OWN_XY, at);
                yy += both * cells.sum(OWN_YY, at);
                if (near == 4)
                    pull_x += own * cells.sum(PULL_X, at), pull_y += own * cells.sum(PULL_Y, at);
            }
        }
        const double scale = cells.gain / FIRST_STRIDE;
        nodes.coupling(node, near, 0) = scale * xx;
        nodes.coupling(node, near, 1) = scale * xy;
        nodes.coupling(node, near, 2) = scale * yy;
        if (near == 4) nodes.residual[2 * node] = -pull_x, nodes.residual[2 * node + 1] = -pull_y;
    }
}

// The sum of `term(at)` over a vector. Its barriers also publish what the terms have written.
template <typename Term>
__device__ __forceinline__ double over_vector(const Nodes& nodes, Term term) {
    double total[1] = {};
    for (i32 at = threadIdx.x; at < 2 * nodes.count; at += blockDim.x) total[0] += term(at);
    block_sums(total, 2 * nodes.count);
    return total[0];
}

// By conjugate gradients. `steps` counts those taken at this level.
__global__ void __launch_bounds__(512, 1)
step_fields(i32* due, i32 level, const float* sums, float* weights, i32 cell_rows, i32 cell_cols,
            i32 node_rows, i32 node_cols, double node_step, double node_start, double* scratch,
            i32* steps, float* fields) {
    const u64 frame = blockIdx.x;
    if (due[frame] != level) return;
    Cells cells(sums, weights, cell_rows, cell_cols);
    double mean_step = 0;
    if (cells.weigh() && cells.agreement > 0) {
        const Nodes nodes(scratch, node_rows, node_cols);
        const double pixel = 1 << level;
        fields += frame * 2 * nodes.count;
        node_equations(cells, nodes, node_step, node_start);
        __syncthreads();
        const double diagonal = over_vector(nodes, [&](i32 at) {
            nodes.field[at] = fields[at] / pixel;
            nodes.step[at] = 0;
            return nodes.coupling(at / 2, 4, at % 2 * 2);
        }) / (2 * nodes.count);
        const double stiffness =
            min(LEAST_STIFFNESS + NOISE_STIFFNESS * (1 - cells.agreement), MOST_STIFFNESS);
        const auto penalty = [&](const double* vector, i32 at) {
            return diagonal * (stiffness * nodes.curved(vector, at) + ANCHORING * vector[at]);
        };
        double size = over_vector(nodes, [&](i32 at) {
            const double rest = nodes.residual[at] -= penalty(nodes.field, at);
            nodes.direction[at] = rest;
            return rest * rest;
        });
        const double enough = 1e-6 * size;
        for (i32 done = 0; done < CONJUGATE_STEPS && size > enough; ++done) {
            const double length = size / over_vector(nodes, [&](i32 at) {
                nodes.force[at] = nodes.pushed(nodes.direction, at) + penalty(nodes.direction, at);
                return nodes.direction[at] * nodes.force[at];
            });
            const double before = size;
            size = over_vector(nodes, [&](i32 at) {
                nodes.step[at] += length * nodes.direction[at];
                const double rest = nodes.residual[at] -= length * nodes.force[at];
                return rest * rest;
            });
            for (i32 at = threadIdx.x; at < 2 * nodes.count; at += blockDim.x)
                nodes.direction[at] = nodes.residual[at] + size / before * nodes.direction[at];
            __syncthreads();
        }
        mean_step = over_vector(nodes, [&](i32 at) {
            fields[at] += min(max(nodes.step[at], -1.0), 1.0) * pixel;
            return fabs(nodes.step[at]);
        }) / (2 * nodes.count);
    }
    if (threadIdx.x || (mean_step >= BEND_SETTLED && ++steps[frame] < MOST_BENDING_STEPS)) return;
    steps[frame] = 0;
    due[frame] = level - 1;
}

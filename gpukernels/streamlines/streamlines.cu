// Streamlines across one window of a field. layout.py defines the formats.
//
//   lines    (n_lines, LINE_WORDS)  all that is needed to resume a line
//   vectors  (rows, cols, 2)        unit vectors; rows and cols count the halo
//   cells    (rows, cols, 2)        height as an ordered integer, and flags
//   scales   (rows, 2)              the sides of each row's pixels, over the longest
//   sums     (rows, cols, 2)        line length in each cell, and its moment about the seed
//
// Near a divide one bit picks the valley, so the arithmetic is that of the Numba kernels,
// operation for operation, and is compiled with --fmad=false.
//
// Floors, reasoned and not measured:
//   advance_lines: per step: 80 bytes through the read-only cache (nine float2, one int2), two
//       8-byte atomics when the cell changes, and about 65 float operations, 3 square roots and 2
//       divisions. Per line: 112 bytes in, 80 out. Limit: L1 look-ups for ten scattered loads:
//       lines in a warp lie apart, though each rereads its own cells. Host waits: one per launch of
//       2,048 steps a thread, for progress and cancelling.
//   start_lines, finish_lines, make_rasters: 128 bytes a seed, 69 a line, 28 a cell. Limit: memory.
//       Rows of 112 bytes are not coalesced, but are touched once for a line's hundreds of steps.
//       Host waits: one per batch of up to 8 million seeds; four more to copy results to the host.
#include "../device/collectives.cuh"

constexpr i32 FRACTION_BITS = 16, ONE = 1 << FRACTION_BITS, HALF = ONE / 2;
constexpr i32 HALO = 2, PATH_SHIFT = FRACTION_BITS - 7, MOMENT_SHIFT = 20;

enum LineStatus { RUNNING = -1, EDGE, NODATA, PIT, PEAK, STOP_MASK, MAX_LENGTH, BAD_SEED };
enum Word { X, Y, LENGTH, STEPS, STATUS, INDEX, MARK, COUNTDOWN, AIM_X, AIM_Y, PATH, PATH_END,
            WEIGHT, DOUBLINGS, LINE_WORDS };
constexpr i32 MOST_DOUBLINGS = 24, STEP_COST = 1024;

constexpr i32 BEYOND_EDGE = 1, NO_DATA = 2, STOP = 4, BLOCKED = BEYOND_EDGE | NO_DATA | STOP;
constexpr i32 BESIDE_SHIFT = 3, BESIDE_BLOCKED = BLOCKED << BESIDE_SHIFT, LEVEL = 1 << 6;
constexpr i32 BESIDE_OUTSIDE = (BEYOND_EDGE | NO_DATA) << BESIDE_SHIFT;
constexpr i32 DOWN_SHIFT = 8, UP_SHIFT = 19, WAY_BITS = 5;
constexpr i32 WAY_ZERO = 1 << (WAY_BITS - 1), WAY_MASK = (1 << WAY_BITS) - 1;
constexpr i32 NO_WAY = WAY_ZERO << WAY_BITS | WAY_ZERO, GUIDED = 1 << 2 * WAY_BITS;

// A sample whose squared length is below this has no direction.
constexpr float VANISHING = 0x1p-80f;
constexpr i32 NO_LINE = -1;

struct Rules {
    float step;
    i32 sign, check_interval;
    float least_sum, weight_scale;
    i64 max_length;
    bool thins;
    float jitter;
    u64 random_key;

    __device__ i32 way(i32 flags) const { return flags >> (sign > 0 ? DOWN_SHIFT : UP_SHIFT); }
};

// Loads go through the read-only cache. Texture filtering would round the weights to 8 bits.
struct Window {
    const float2* vectors;
    const int2* cells;
    const float2* scales;
    i32 rows, cols;
    i64 origin_x, origin_y;

    __device__ u32 index(i32 x, i32 y) const {
        return (y >> FRACTION_BITS) * cols + (x >> FRACTION_BITS);
    }
    __device__ int2 cell(i32 x, i32 y) const { return __ldg(cells + index(x, y)); }
    __device__ float2 scale(i32 y) const { return __ldg(scales + (y >> FRACTION_BITS)); }
    __device__ bool holds(i32 x, i32 y) const {
        return u32(x - HALO * ONE) < u32(cols - 2 * HALO) * ONE
            && u32(y - HALO * ONE) < u32(rows - 2 * HALO) * ONE;
    }
};

struct Line {
    i32 x, y, aim_x, aim_y, countdown, mark, flags, status;
    u32 steps, weight, doublings;
    i64 length;
    u64 key;
};

// A line stays in a cell for about two steps, so its pieces are added up in registers until the
// cell changes. The lines of a warp are at unrelated stages of their way, so they seldom share a
// cell, and searching the warp for one that does would cost more than the atomic it saves.
struct Deposit {
    u32 cell = 0;
    u64 length = 0, moment = 0;

    __device__ void flush(u64* sums) {
        if (!length) return;
        atomicAdd(sums + 2 * u64(cell), length);
        atomicAdd(sums + 2 * u64(cell) + 1, moment);
        length = moment = 0;
    }
    __device__ void add(u64* sums, u32 middle_cell, u32 piece, const Line& line) {
        if (middle_cell != cell) flush(sums);
        cell = middle_cell;
        const u64 share = (u64(piece) * line.weight + HALF) >> FRACTION_BITS << line.doublings;
        length += share;
        moment += (share * (2 * line.length + piece) + (1 << MOMENT_SHIFT)) >> (MOMENT_SHIFT + 1);
    }
};

__device__ u64 split_mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

// MurmurHash3's finaliser.
__device__ u32 scramble(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
}

__device__ float2 with_length(float u, float v, float length) {
    const float squared = u * u + v * v;
    // The guard keeps flat ground off the slow paths of the square root and the division.
    const float scale = squared > VANISHING ? length / sqrtf(fmaxf(squared, VANISHING)) : 0.0f;
    return make_float2(u * scale, v * scale);
}

__device__ float mix(float from, float to, float share) { return from + (to - from) * share; }

__device__ __forceinline__ float2 sample(
    const Window& window, const Rules& rules, const Line& line, i32 x, i32 y, u32 stage) {
    const float right = float((x - HALF) & (ONE - 1)) * (1.0f / ONE);
    const float down = float((y - HALF) & (ONE - 1)) * (1.0f / ONE);
    const float2* corner = window.vectors + window.index(x - HALF, y - HALF);
    const float2 a = __ldg(corner), b = __ldg(corner + 1);
    const float2 c = __ldg(corner + window.cols), d = __ldg(corner + window.cols + 1);
    const float2 unit = with_length(mix(mix(a.x, c.x, down), mix(b.x, d.x, down), right),
                                    mix(mix(a.y, c.y, down), mix(b.y, d.y, down), right),
                                    float(rules.sign));
    if (!(rules.jitter > 0)) return unit;
    const u32 counter = 2 * line.steps + stage + u32(line.key);
    const u32 noise = scramble(scramble(counter) ^ u32(line.key >> 32));
    return with_length(unit.x + (float(noise & 0xFFFF) - 32767.5f) * 0x1p-16f * rules.jitter,
                       unit.y + (float(noise >> 16) - 32767.5f) * 0x1p-16f * rules.jitter, 1.0f);
}

__device__ int2 rounded(float x, float y) {
    return make_int2(__float2int_rn(x), __float2int_rn(y));
}

__device__ i32 to_centre(i32 way, i32 position) {
    return ((way & WAY_MASK) - WAY_ZERO) * ONE + HALF - (position & (ONE - 1));
}

// Heun's step or a piece of a way. A line that needs a way and has none gives no move.
__device__ __forceinline__ int2 choose_move(const Window& window, const Rules& rules, Line& line) {
    const i32 way = rules.way(line.flags);
    if (line.countdown && !(way & GUIDED)) {
        const float2 first = sample(window, rules, line, line.x, line.y, 0);
        const int2 probe = rounded(first.x * rules.step, first.y * rules.step);
        const float2 second = sample(window, rules, line, line.x + probe.x, line.y + probe.y, 1);
        const float u = first.x + second.x, v = first.y + second.y;
        if (u * u + v * v >= rules.least_sum) {
            const i32 cost = line.flags & LEVEL ? 1 : STEP_COST;
            if (line.countdown > 0) line.countdown = max(line.countdown - cost, 0);
            return rounded(u * (rules.step * 0.5f), v * (rules.step * 0.5f));
        }
    }
    line.countdown = 0;
    if (!(line.aim_x | line.aim_y) && (way & (2 * GUIDED - 1)) != NO_WAY) {
        line.aim_x = to_centre(way, line.x);
        line.aim_y = to_centre(way >> WAY_BITS, line.y);
    }
    const float to_x = float(line.aim_x), to_y = float(line.aim_y);
    const float distance = sqrtf(to_x * to_x + to_y * to_y);
    const float share = distance > rules.step ? rules.step / distance : 1.0f;
    const int2 move = rounded(to_x * share, to_y * share);
    line.aim_x -= move.x;
    line.aim_y -= move.y;
    return move;
}

__device__ i32 status_at(i32 obstacle) {
    return obstacle == STOP ? STOP_MASK : obstacle & BEYOND_EDGE ? EDGE : NODATA;
}

// Rounded towards zero, so that a cut move stays on its own side of a boundary. No factor is
// much over 2^15, so the products fit.
__device__ int2 part_of(int2 move, i32 share, i32 whole) {
    return make_int2(move.x * share / whole, move.y * share / whole);
}

// Cuts `move` at the first blocked cell that it meets, and returns that cell's BLOCKED bits.
__device__ __forceinline__ i32 cut_at_obstacle(const Window& window, i32 x, i32 y, int2& move) {
    const i32 next_x = x + move.x, next_y = y + move.y;
    const i32 gap_x = abs((max(x, next_x) & -ONE) - x), gap_y = abs((max(y, next_y) & -ONE) - y);
    const i32 span_x = abs(move.x), span_y = abs(move.y);
    bool at_column = (x ^ next_x) >= ONE;
    i32 obstacle = window.cell(next_x, next_y).y & BLOCKED;
    if (at_column && (y ^ next_y) >= ONE) {
        // A move that passes within rounding of a corner touches the cells on both sides.
        const i32 lead = gap_y * span_x - gap_x * span_y, slack = 2 * (span_x + span_y);
        const i32 sideways = lead >= -slack ? window.cell(next_x, y).y & BLOCKED : 0;
        const i32 lengthways = lead <= slack ? window.cell(x, next_y).y & BLOCKED : 0;
        at_column = sideways || (!lengthways && lead < 0);
        obstacle = sideways ? sideways : lengthways ? lengthways : obstacle;
    }
    if (obstacle) move = at_column ? part_of(move, gap_x, span_x) : part_of(move, gap_y, span_y);
    return obstacle;
}

// Shortens `move` and sets the status if it ends the line. Returns its length.
__device__ __forceinline__ u32 settle(
    const Window& window, const Rules& rules, Line& line, i32 next_flags, int2& move) {
    if (!(move.x | move.y)) {
        const i32 beside = line.flags >> BESIDE_SHIFT & (BEYOND_EDGE | NO_DATA);
        const i32 dead_end = rules.sign > 0 ? PIT : PEAK;
        line.status = beside && rules.check_interval > 0 ? status_at(beside) : dead_end;
        return 0;
    }
    if (next_flags & BESIDE_BLOCKED)
        if (const i32 obstacle = cut_at_obstacle(window, line.x, line.y, move))
            line.status = status_at(obstacle);
    const float2 scale = window.scale(line.y);
    const float across = float(move.x) * scale.x, along = float(move.y) * scale.y;
    const i32 piece = __float2int_rn(sqrtf(across * across + along * along));
    i64 left = (rules.max_length << line.doublings) - line.length;
    // Each thinning takes the next bit of the line's key.
    while (rules.thins && piece >= left && line.doublings < MOST_DOUBLINGS
           && line.key >> (32 + line.doublings) & 1)
        left = (rules.max_length << ++line.doublings) - line.length;
    if (piece < left || (piece == left && line.status != RUNNING)) return piece;
    line.status = MAX_LENGTH;
    move = part_of(move, i32(left), piece);
    return u32(left);
}

// False if the line has ended already, or does so where it was seeded.
__device__ __forceinline__ bool enter(
    const Window& window, const Rules& rules, i64* words, Line& line) {
    if (words[STATUS] != RUNNING) return false;
    line.x = i32(words[X] - window.origin_x);
    line.y = i32(words[Y] - window.origin_y);
    const int2 cell = window.cell(line.x, line.y);
    line.steps = u32(words[STEPS]);
    if (!line.steps && cell.y & BLOCKED) {
        words[STATUS] = cell.y & NO_DATA ? BAD_SEED : STOP_MASK;
        return false;
    }
    if (!line.steps) {
        const float2 scale = window.scale(line.y);
        words[WEIGHT] = __float2int_rn(scale.x * scale.y * rules.weight_scale);
    }
    line.weight = u32(words[WEIGHT]);
    line.doublings = u32(words[DOUBLINGS]);
    line.mark = line.steps ? i32(words[MARK]) : cell.x * rules.sign;
    line.countdown = line.steps ? i32(words[COUNTDOWN]) : rules.check_interval;
    line.aim_x = i32(words[AIM_X]);
    line.aim_y = i32(words[AIM_Y]);
    line.length = words[LENGTH];
    line.flags = cell.y;
    line.status = RUNNING;
    line.key = split_mix(rules.random_key + u64(words[INDEX]) * 0x9E3779B97F4A7C15);
    return true;
}

__device__ __forceinline__ void leave(const Window& window, const Line& line, i64* words) {
    words[X] = line.x + window.origin_x;
    words[Y] = line.y + window.origin_y;
    words[LENGTH] = line.length;
    words[STEPS] = line.steps;
    words[STATUS] = line.status;
    words[MARK] = line.mark;
    words[COUNTDOWN] = line.countdown;
    words[AIM_X] = line.aim_x;
    words[AIM_Y] = line.aim_y;
    words[DOUBLINGS] = line.doublings;
}

// Differences of rounded positions, so that decoding never drifts.
__device__ void record(const Line& line, int2 move, const i64* words, char2* deltas) {
    const i64 at = words[PATH] + line.steps;
    if (!(move.x | move.y) || at >= words[PATH_END]) return;
    const i32 x = line.x + (1 << (PATH_SHIFT - 1)), y = line.y + (1 << (PATH_SHIFT - 1));
    deltas[at] = make_char2(((x + move.x) >> PATH_SHIFT) - (x >> PATH_SHIFT),
                            ((y + move.y) >> PATH_SHIFT) - (y >> PATH_SHIFT));
}

// One thread per line in flight. A thread whose line ends, or leaves the window, takes the next
// from counters[0], so warps stay full however much lengths differ. A launch stops after `turns`
// steps a thread; `held` says which line each resumes. counters[1] counts the lines that are done.
__global__ void __launch_bounds__(256, 4) advance_lines(
    i64* __restrict__ lines, u32 n_lines, i32* __restrict__ held, u64* __restrict__ counters,
    bool resumes, u32 turns, const float* __restrict__ vectors, const i32* __restrict__ cells,
    const float* __restrict__ scales, i32 rows, i32 cols, i64 origin_x, i64 origin_y, float step,
    i32 sign, i32 check_interval, float least_sum, float weight_scale, i64 max_length, bool thins,
    float jitter, u64 random_key, u64* __restrict__ sums, bool deposits, i8* __restrict__ deltas,
    bool records) {
    const Window window{reinterpret_cast<const float2*>(vectors),
                        reinterpret_cast<const int2*>(cells),
                        reinterpret_cast<const float2*>(scales), rows, cols, origin_x, origin_y};
    const Rules rules{step,       sign,  check_interval, least_sum, weight_scale,
                      max_length, thins, jitter,         random_key};
    const auto words = [&](i32 row) { return lines + i64(row) * LINE_WORDS; };

    Line line{};
    Deposit deposit;
    u32 done = 0;
    i32 row = resumes ? held[global_thread_index()] : NO_LINE;
    if (row != NO_LINE) enter(window, rules, words(row), line);

    bool queue_is_empty = false;
    for (u32 turn = 0; turn < turns; ++turn) {
        if (row == NO_LINE && !queue_is_empty) {
            const u64 next = atomicAdd(counters, 1);
            if (next >= n_lines) queue_is_empty = true;
            else if (enter(window, rules, words(i32(next)), line)) row = i32(next);
            else ++done;
        }
        // The vote also brings the warp together, or a lane with a new line could step alone.
        if (__all_sync(WHOLE_WARP, row == NO_LINE && queue_is_empty)) break;
        if (row == NO_LINE) continue;

        int2 move = choose_move(window, rules, line);
        const int2 next_cell = window.cell(line.x + move.x, line.y + move.y);
        const u32 piece = settle(window, rules, line, next_cell.y, move);
        if (deposits) {
            const u32 middle = window.index(line.x + (move.x >> 1), line.y + (move.y >> 1));
            deposit.add(sums, middle, piece, line);
        }
        if (records) record(line, move, words(row), reinterpret_cast<char2*>(deltas));

        line.x += move.x;
        line.y += move.y;
        line.length += piece;
        line.steps += (move.x | move.y) != 0;
        line.flags = next_cell.y;
        // A line on its way aims anew from each lower cell of a valley, which rounds its corners.
        const bool check_is_due = !(line.aim_x | line.aim_y) || rules.way(line.flags) & GUIDED;
        if (check_is_due && next_cell.x * sign < line.mark) {
            line.aim_x = line.aim_y = 0;
            line.mark = next_cell.x * sign;
            // It also stays on the ways to leave the DEM, or it might turn within its last cell.
            if (line.countdown > 0 || !(line.flags & BESIDE_OUTSIDE))
                line.countdown = check_interval;
        }
        if (line.status != RUNNING || !window.holds(line.x, line.y)) {
            leave(window, line, words(row));
            row = NO_LINE;
            ++done;
        }
    }
    deposit.flush(sums);
    if (row != NO_LINE) leave(window, line, words(row));
    held[global_thread_index()] = row;
    if (done) atomicAdd(counters + 1, done);
}

// One thread per seed. Those off the raster have ended already.
__global__ void start_lines(const double* __restrict__ seeds, u32 n_lines, i64 first_index,
                            i32 rows, i32 cols, i64* __restrict__ lines) {
    const u64 row = global_thread_index();
    if (row >= n_lines) return;
    const double x = seeds[2 * row] + 0.5, y = seeds[2 * row + 1] + 0.5;
    const bool on_raster = x >= 0 && x <= cols && y >= 0 && y <= rows;
    i64* words = lines + row * LINE_WORDS;
    for (i32 word = 0; word < LINE_WORDS; ++word) words[word] = 0;
    words[STATUS] = on_raster ? RUNNING : BAD_SEED;
    words[INDEX] = first_index + row;
    if (!on_raster) return;
    words[X] = min(i64(rint(x * ONE)), i64(cols) * ONE - 1);
    words[Y] = min(i64(rint(y * ONE)), i64(rows) * ONE - 1);
}

// One thread per line.
__global__ void finish_lines(
    const i64* __restrict__ lines, const double* __restrict__ seeds, u32 n_lines,
    double length_unit, double max_length, double* __restrict__ length, u32* __restrict__ steps,
    double* __restrict__ end, u8* __restrict__ status) {
    const u64 row = global_thread_index();
    if (row >= n_lines) return;
    const i64* words = lines + row * LINE_WORDS;
    const i64 ending = words[STATUS];
    status[row] = u8(ending);
    steps[row] = u32(words[STEPS]);
    length[row] = ending == MAX_LENGTH ? max_length : double(words[LENGTH]) * length_unit;
    for (i32 axis = 0; axis < 2; ++axis)
        end[2 * row + axis] =
            ending == BAD_SEED ? seeds[2 * row + axis] : double(words[X + axis]) / ONE - 0.5;
}

// One thread per cell of the raster. Here rows and cols leave out the halo.
__global__ void make_rasters(
    const u64* __restrict__ sums, const i32* __restrict__ cells, u32 rows, u32 cols,
    const double* __restrict__ sca_scales, double mean_scale, float* __restrict__ sca,
    float* __restrict__ mean_length) {
    const u64 cell = global_thread_index();
    if (cell >= u64(rows) * cols) return;
    const u64 at = 2 * ((cell / cols + HALO) * (cols + 2 * HALO) + cell % cols + HALO);
    const bool inside = !(cells[at + 1] & NO_DATA);
    const double weight = double(sums[at]);
    sca[cell] = inside ? float(weight * sca_scales[cell / cols]) : not_a_number();
    mean_length[cell] =
        inside && weight ? float(double(sums[at + 1]) / weight * mean_scale) : not_a_number();
}

"""Trace lines across one window on one thread.

A line is one long chain of dependent operations, so `N_LANES` of them advance together, a *turn*
at a time. A turn is a few short passes over the lanes, which the processor can overlap. No pass
branches on what a line is doing: every lane works out both a Heun step and a piece of a way,
and keeps one. Lanes from `live` up are idle, and stay where they are.
"""

from numpy import float32, int32, int64, uint64

from gpukernels._jit import lean_helper, lean_inline, lean_kernel
from gpukernels._simd import (
    WIDTH,
    Lanes,
    bits,
    convert,
    gather,
    load,
    lowest_bit,
    maximum,
    round_to_even,
    select,
    sqrt,
    store,
)
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import (
    BESIDE_BLOCKED,
    BESIDE_OUTSIDE,
    BLOCKED,
    DOWN_SHIFT,
    FRACTION_BITS,
    GUIDED,
    HALF,
    HALO,
    LEVEL,
    MOMENT_SHIFT,
    NO_WAY,
    ONE,
    PATH_SHIFT,
    RUNNING,
    STATUS,
    STEP_COST,
    UP_SHIFT,
    WAY_BITS,
    WAY_MASK,
    WAY_ZERO,
    Rules,
)
from gpukernels.streamlines.numba_kernels.flight import N_LANES, Flight, enter, leave, settle

# A sample whose squared length is below this has no direction.
_VANISHING = 2.0**-80


@lean_kernel
def advance(
    lines: HostArray,
    origin: tuple[int, int],
    vectors: HostArray,
    cells: HostArray,
    scales: HostArray,
    rules: Rules,
    sums: HostArray,
    deltas: HostArray,
    scratch: HostArray,
) -> None:
    """Advance the running `lines`, all in the window, until each ends or leaves it.

    `origin` is the position of the halo's corner. `sums` (cells, 2) and `deltas` (steps, 2) are
    left out if empty. `scratch` is one zeroed record of `FLIGHT_DTYPE`.
    """
    lanes = scratch[0]
    for lane in range(N_LANES):
        lanes.x[lane] = lanes.y[lane] = HALO * ONE
    live = waiting = 0
    while True:
        while live < N_LANES and waiting < len(lines):
            line = lines[waiting]
            if line[STATUS] == RUNNING and enter(lanes, live, line, origin, cells, scales, rules):
                lanes.line[live] = waiting
                live += 1
            waiting += 1
        if not live:
            return

        for stage in range(2):
            _sample(lanes, live, vectors, rules, stage)
            if stage == 0:
                _probe(lanes, live, vectors, rules)
        _choose_moves(lanes, live, vectors, rules)
        doubtful = _look_ahead(lanes, live, cells, scales, rules)
        while doubtful:
            settle(lanes, int(int64(lowest_bit(doubtful))), cells, scales, rules)
            doubtful &= doubtful - uint64(1)
        if len(deltas):
            _record(lanes, live, deltas)
        done = _move(lanes, live, cells, rules)
        _deposit(lanes, live, sums)

        # The last lane fills each gap. Going down, it has always been seen to already.
        lane = live
        while done:
            lane -= 1
            if done >> uint64(lane):
                done ^= uint64(1) << uint64(lane)
                leave(lanes, lane, lines[lanes.line[lane]], origin)
                live -= 1
                if lane < live:
                    last = lines[lanes.line[live]]
                    leave(lanes, live, last, origin)
                    enter(lanes, lane, last, origin, cells, scales, rules)
                    lanes.line[lane] = lanes.line[live]
                lanes.status[live] = 0


@lean_inline
def _probe(lanes: Flight, live: int, vectors: HostArray, rules: Rules) -> None:
    """Keep Heun's first sample, and find the place of the second."""
    for at in range(0, live, WIDTH):
        u, v = load(lanes.u, at), load(lanes.v, at)
        x = load(lanes.x, at) + _nearest(u * rules.step)
        y = load(lanes.y, at) + _nearest(v * rules.step)
        store(lanes.first_u, at, u)
        store(lanes.first_v, at, v)
        store(lanes.probe_x, at, x)
        store(lanes.probe_y, at, y)
        store(lanes.corner, at, _pair(x - HALF, y - HALF, vectors))


@lean_inline
def _choose_moves(lanes: Flight, live: int, vectors: HostArray, rules: Rules) -> None:
    """Heun's step or a piece of a way. A line that needs a way and has none gives no move."""
    way_shift = DOWN_SHIFT if rules.sign > 0 else UP_SHIFT
    for at in range(0, live, WIDTH):
        x, y, countdown = load(lanes.x, at), load(lanes.y, at), load(lanes.countdown, at)
        u = load(lanes.first_u, at) + load(lanes.u, at)
        v = load(lanes.first_v, at) + load(lanes.v, at)
        flags = load(lanes.flags, at)
        way = flags >> way_shift
        on_way = (countdown == 0) | (way & GUIDED > 0) | (u * u + v * v < rules.least_sum)

        aim_x, aim_y = load(lanes.aim_x, at), load(lanes.aim_y, at)
        takes_aim = ((aim_x | aim_y) == 0) & ((way ^ NO_WAY) & 2 * GUIDED - 1 > 0)
        aim_x = select(takes_aim, _to_centre(way, x), aim_x)
        aim_y = select(takes_aim, _to_centre(way >> WAY_BITS, y), aim_y)
        to_x, to_y = _real(aim_x), _real(aim_y)
        distance = sqrt(to_x * to_x + to_y * to_y)
        share = select(distance > rules.step, rules.step / distance, 1)

        half_step = rules.step * float32(0.5)
        running = load(lanes.status, at) == RUNNING
        move_x = select(running, _nearest(select(on_way, to_x * share, u * half_step)), 0)
        move_y = select(running, _nearest(select(on_way, to_y * share, v * half_step)), 0)
        store(lanes.move_x, at, move_x)
        store(lanes.move_y, at, move_y)
        store(lanes.aim_x, at, select(on_way, aim_x - move_x, 0))
        store(lanes.aim_y, at, select(on_way, aim_y - move_y, 0))
        # A negative countdown, as on a field without heights, never reaches a check.
        left = maximum(select(flags & LEVEL > 0, countdown - 1, countdown - STEP_COST), 0)
        store(lanes.countdown, at, select(on_way, 0, select(countdown > 0, left, -1)))
        store(lanes.next_pair, at, _pair(x + move_x, y + move_y, vectors))


@lean_inline
def _look_ahead(
    lanes: Flight, live: int, cells: HostArray, scales: HostArray, rules: Rules
) -> uint64:
    """Measure each move and read the cell it ends in. Returns the lanes to `settle`, as bits."""
    doubtful = uint64(0)
    for at in range(0, live, WIDTH):
        x, y = load(lanes.x, at), load(lanes.y, at)
        move_x, move_y = load(lanes.move_x, at), load(lanes.move_y, at)
        x_scale, y_scale = gather(scales, y >> FRACTION_BITS << 1, 0, 2)
        across, along = _real(move_x) * x_scale, _real(move_y) * y_scale
        piece = _nearest(sqrt(across * across + along * along))
        height, flags = gather(cells, load(lanes.next_pair, at), 0, 2)
        store(lanes.piece, at, piece)
        store(lanes.next_height, at, height * rules.sign)
        store(lanes.next_flags, at, flags)

        diagonal = ((x ^ (x + move_x)) >= ONE) & ((y ^ (y + move_y)) >= ONE)
        obstacles = flags & BLOCKED | select(diagonal, flags & BESIDE_BLOCKED, 0)
        may_end = (obstacles > 0) | ((move_x | move_y) == 0) | (piece >= load(lanes.room, at))
        doubtful |= uint64(bits(may_end)) << uint64(at)
    return doubtful & ~uint64(0) >> uint64(N_LANES - live)


@lean_inline
def _move(lanes: Flight, live: int, cells: HostArray, rules: Rules) -> uint64:
    """Move, and see who has got lower. Returns the lanes that are done, as bits."""
    guided = GUIDED << (DOWN_SHIFT if rules.sign > 0 else UP_SHIFT)
    done = uint64(0)
    right, bottom = (cells.shape[1] - HALO) * ONE, (cells.shape[0] - HALO) * ONE
    for at in range(0, live, WIDTH):
        x, y = load(lanes.x, at), load(lanes.y, at)
        move_x, move_y = load(lanes.move_x, at), load(lanes.move_y, at)
        store(lanes.middle_cell, at, _cell(x + (move_x >> 1), y + (move_y >> 1), cells))
        x += move_x
        y += move_y
        store(lanes.x, at, x)
        store(lanes.y, at, y)
        store(lanes.corner, at, _pair(x - HALF, y - HALF, cells))
        store(lanes.flags, at, load(lanes.next_flags, at))
        store(lanes.room, at, load(lanes.room, at) - load(lanes.piece, at))
        steps = load(lanes.steps, at)
        store(lanes.steps, at, select((move_x | move_y) == 0, steps, steps + 1))

        countdown, mark = load(lanes.countdown, at), load(lanes.mark, at)
        height = load(lanes.next_height, at)
        aim_x, aim_y = load(lanes.aim_x, at), load(lanes.aim_y, at)
        # A line on its way aims anew from each lower cell of a valley, which rounds its corners.
        due = ((aim_x | aim_y) == 0) | (load(lanes.next_flags, at) & guided > 0)
        lower = due & (height < mark)
        store(lanes.aim_x, at, select(lower, 0, aim_x))
        store(lanes.aim_y, at, select(lower, 0, aim_y))
        store(lanes.mark, at, select(lower, height, mark))
        # It also stays on the ways to leave the DEM, or it might turn within its last cell.
        is_free = lower & ((countdown > 0) | (load(lanes.next_flags, at) & BESIDE_OUTSIDE == 0))
        store(lanes.countdown, at, select(is_free, rules.check_interval, countdown))

        away = (x < HALO * ONE) | (y < HALO * ONE) | (x >= right) | (y >= bottom)
        done |= uint64(bits(away | (load(lanes.status, at) > RUNNING))) << uint64(at)
    return done & ~uint64(0) >> uint64(N_LANES - live)


@lean_inline
def _deposit(lanes: Flight, live: int, sums: HostArray) -> None:
    """Credit each piece, and its moment about the seed, to the cell of its midpoint."""
    if len(sums):
        for lane in range(uint64(live)):
            piece, cell = uint64(lanes.piece[lane]), uint64(lanes.middle_cell[lane])
            share = piece * uint64(lanes.weight[lane]) + uint64(HALF) >> uint64(FRACTION_BITS)
            share <<= uint64(lanes.doublings[lane])
            moment = share * (uint64(2 * lanes.length[lane]) + piece)
            sums[cell, 0] += share
            sums[cell, 1] += moment + uint64(1 << MOMENT_SHIFT) >> uint64(MOMENT_SHIFT + 1)
    for lane in range(uint64(live)):
        lanes.length[lane] += lanes.piece[lane]


@lean_helper
def _record(lanes: Flight, live: int, deltas: HostArray) -> None:
    """Differences of rounded positions, so that decoding never drifts."""
    for lane in range(live):
        move_x, move_y = lanes.move_x[lane], lanes.move_y[lane]
        at = lanes.path[lane] + lanes.steps[lane]
        if (move_x or move_y) and at < lanes.path_end[lane]:
            x, y = lanes.x[lane] + (1 << PATH_SHIFT - 1), lanes.y[lane] + (1 << PATH_SHIFT - 1)
            deltas[at, 0] = (x + move_x >> PATH_SHIFT) - (x >> PATH_SHIFT)
            deltas[at, 1] = (y + move_y >> PATH_SHIFT) - (y >> PATH_SHIFT)


@lean_inline
def _sample(lanes: Flight, live: int, vectors: HostArray, rules: Rules, stage: int) -> None:
    """Put the field's direction in `u` and `v`: at each line, or in stage 1 at its probe."""
    xs, ys = (lanes.probe_x, lanes.probe_y) if stage else (lanes.x, lanes.y)
    for at in range(0, live, WIDTH):
        right = _real(load(xs, at) - HALF & ONE - 1) * (1 / ONE)
        down = _real(load(ys, at) - HALF & ONE - 1) * (1 / ONE)
        corner = load(lanes.corner, at)
        u00, v00, u01, v01 = gather(vectors, corner, 0, 4)
        u10, v10, u11, v11 = gather(vectors, corner, 2 * vectors.shape[1], 4)
        u0, v0 = u00 + (u10 - u00) * down, v00 + (v10 - v00) * down
        u1, v1 = u01 + (u11 - u01) * down, v01 + (v11 - v01) * down
        store(lanes.u, at, u0 + (u1 - u0) * right)
        store(lanes.v, at, v0 + (v1 - v0) * right)
    _set_lengths(lanes, live, float32(rules.sign))
    if rules.jitter > 0:
        for at in range(0, live, WIDTH):
            counter = (load(lanes.steps, at) << 1) + stage + load(lanes.key_low, at)
            noise = _scramble(_scramble(counter) ^ load(lanes.key_high, at))
            across, along = _real(noise & 0xFFFF) - 32767.5, _real(noise >> 16 & 0xFFFF) - 32767.5
            store(lanes.u, at, load(lanes.u, at) + across * 2.0**-16 * rules.jitter)
            store(lanes.v, at, load(lanes.v, at) + along * 2.0**-16 * rules.jitter)
        _set_lengths(lanes, live, float32(1))


@lean_inline
def _set_lengths(lanes: Flight, live: int, length: float32) -> None:
    for at in range(0, live, WIDTH):
        u, v = load(lanes.u, at), load(lanes.v, at)
        squared = u * u + v * v
        scale = select(squared > _VANISHING, length / sqrt(squared), 0)
        store(lanes.u, at, u * scale)
        store(lanes.v, at, v * scale)


@lean_inline
def _scramble(word: Lanes) -> Lanes:
    """MurmurHash3's finaliser. The masks undo the sign that shifting lanes brings in."""
    word = (word ^ word >> 16 & 0xFFFF) * 0x85EBCA6B
    word = (word ^ word >> 13 & 0x7FFFF) * 0xC2B2AE35
    return word ^ word >> 16 & 0xFFFF


@lean_inline
def _to_centre(way: Lanes, position: Lanes) -> Lanes:
    return ((way & WAY_MASK) - WAY_ZERO << FRACTION_BITS) + HALF - (position & ONE - 1)


@lean_inline
def _cell(x: Lanes, y: Lanes, raster: HostArray) -> Lanes:
    return (y >> FRACTION_BITS) * raster.shape[1] + (x >> FRACTION_BITS)


@lean_inline
def _pair(x: Lanes, y: Lanes, raster: HostArray) -> Lanes:
    """Where a cell's two numbers lie in the flattened raster."""
    return _cell(x, y, raster) << 1


@lean_inline
def _real(whole: Lanes) -> Lanes:
    return convert(whole, float32)


@lean_inline
def _nearest(real: Lanes) -> Lanes:
    return convert(round_to_even(real), int32)

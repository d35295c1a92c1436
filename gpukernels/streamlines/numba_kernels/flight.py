"""The lines in flight on one thread, and what happens to them one at a time.

Each line has a *lane*. `advance` moves all lanes at once; here lines enter and leave their lanes,
and the rare moves that end a line are cut short. ``streamlines.cu`` does the same arithmetic.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy import float32, int64, uint64

from gpukernels._jit import lean_helper
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import (
    AIM_X,
    AIM_Y,
    BESIDE_SHIFT,
    BEYOND_EDGE,
    BLOCKED,
    COUNTDOWN,
    DOUBLINGS,
    FRACTION_BITS,
    HALF,
    INDEX,
    LENGTH,
    MARK,
    MOST_DOUBLINGS,
    NO_DATA,
    PATH,
    PATH_END,
    RUNNING,
    STATUS,
    STEPS,
    STOP,
    WEIGHT,
    LineStatus,
    Rules,
    X,
    Y,
)

#: Enough to hide a step's latency, and one bit of a uint64 each.
N_LANES = 64

_COLUMNS = {
    "int64": "line length path path_end",
    "int32": "x y aim_x aim_y countdown mark flags room status probe_x probe_y "
    "move_x move_y piece next_height next_flags corner next_pair middle_cell",
    "uint32": "steps key_low key_high weight doublings",
    "float32": "u v first_u first_v",
}
#: One record holds all lanes, so that every column lies at a fixed offset from one pointer.
FLIGHT_DTYPE = np.dtype(
    [(name, dtype, N_LANES) for dtype, names in _COLUMNS.items() for name in names.split()],
    align=True,
)
Flight: TypeAlias = Any

# `room` is the length left to a line, as far as an int32 can say.
_MOST_ROOM = 1 << 30


@lean_helper
def enter(
    lanes: Flight,
    lane: int,
    line: HostArray,
    origin: tuple[int, int],
    cells: HostArray,
    scales: HostArray,
    rules: Rules,
) -> bool:
    """Put a running `line` in a lane. False if it ends where it was seeded."""
    x, y = line[X] - origin[0], line[Y] - origin[1]
    row, col = y >> FRACTION_BITS, x >> FRACTION_BITS
    flags = cells[row, col, 1]
    if line[STEPS] == 0:
        if flags & BLOCKED:
            line[STATUS] = (
                LineStatus.BAD_SEED.value if flags & NO_DATA else LineStatus.STOP_MASK.value
            )
            return False
        line[MARK], line[COUNTDOWN] = cells[row, col, 0] * rules.sign, rules.check_interval
        line[WEIGHT] = np.rint(scales[row, 0] * scales[row, 1] * rules.weight_scale)
    lanes.x[lane], lanes.y[lane], lanes.flags[lane] = x, y, flags
    corner = (y - HALF >> FRACTION_BITS) * cells.shape[1] + (x - HALF >> FRACTION_BITS)
    lanes.corner[lane] = 2 * corner
    lanes.length[lane], lanes.steps[lane] = line[LENGTH], line[STEPS]
    lanes.path[lane], lanes.path_end[lane] = line[PATH], line[PATH_END]
    lanes.mark[lane], lanes.countdown[lane] = line[MARK], line[COUNTDOWN]
    lanes.aim_x[lane], lanes.aim_y[lane] = line[AIM_X], line[AIM_Y]
    lanes.weight[lane], lanes.doublings[lane] = line[WEIGHT], line[DOUBLINGS]
    lanes.room[lane] = min(_length_left(lanes, lane, rules), _MOST_ROOM)
    lanes.status[lane] = RUNNING
    key = _split_mix(rules.random_key + uint64(line[INDEX]) * uint64(0x9E3779B97F4A7C15))
    lanes.key_low[lane], lanes.key_high[lane] = key, key >> uint64(32)
    return True


@lean_helper
def leave(lanes: Flight, lane: int, line: HostArray, origin: tuple[int, int]) -> None:
    """Write a lane back to its `line`."""
    line[X], line[Y] = lanes.x[lane] + origin[0], lanes.y[lane] + origin[1]
    line[LENGTH], line[STEPS] = lanes.length[lane], lanes.steps[lane]
    line[MARK], line[COUNTDOWN] = lanes.mark[lane], lanes.countdown[lane]
    line[AIM_X], line[AIM_Y] = lanes.aim_x[lane], lanes.aim_y[lane]
    line[STATUS], line[DOUBLINGS] = lanes.status[lane], lanes.doublings[lane]


@lean_helper
def settle(lanes: Flight, lane: int, cells: HostArray, scales: HostArray, rules: Rules) -> None:
    """Look closely at a move that may end its line: shorten it and set the status if it does."""
    move_x, move_y = int64(lanes.move_x[lane]), int64(lanes.move_y[lane])
    if move_x == 0 and move_y == 0:
        beside = lanes.flags[lane] >> BESIDE_SHIFT & (BEYOND_EDGE | NO_DATA)
        dead_end = LineStatus.PIT.value if rules.sign > 0 else LineStatus.PEAK.value
        lanes.status[lane] = _status_at(beside) if beside and rules.check_interval > 0 else dead_end
        return
    obstacle, share, whole = _first_obstacle(cells, lanes.x[lane], lanes.y[lane], move_x, move_y)
    if obstacle:
        lanes.status[lane] = _status_at(obstacle)
        move_x, move_y = _part(move_x, share, whole), _part(move_y, share, whole)
    row = lanes.y[lane] >> FRACTION_BITS
    across, along = float32(move_x) * scales[row, 0], float32(move_y) * scales[row, 1]
    piece = int64(np.rint(np.sqrt(across * across + along * along)))
    left = _length_left(lanes, lane, rules)
    while rules.thins and piece >= left and _survives(lanes, lane):
        lanes.doublings[lane] += 1
        left = _length_left(lanes, lane, rules)
    if piece > left or (piece == left and not obstacle):
        lanes.status[lane] = LineStatus.MAX_LENGTH.value
        move_x, move_y, piece = _part(move_x, left, piece), _part(move_y, left, piece), left
    lanes.move_x[lane], lanes.move_y[lane], lanes.piece[lane] = move_x, move_y, piece
    lanes.room[lane] = min(left, _MOST_ROOM)


@lean_helper
def _length_left(lanes: Flight, lane: int, rules: Rules) -> int:
    return int((rules.max_length << int64(lanes.doublings[lane])) - lanes.length[lane])


@lean_helper
def _survives(lanes: Flight, lane: int) -> bool:
    """Each thinning takes the next bit of the line's key."""
    doublings = int64(lanes.doublings[lane])
    return bool(doublings < MOST_DOUBLINGS and int64(lanes.key_high[lane]) >> doublings & 1)


@lean_helper
def _first_obstacle(
    cells: HostArray, x: int, y: int, move_x: int, move_y: int
) -> tuple[int, int, int]:
    """The `BLOCKED` bits of the first such cell that a move meets, and how far along it is."""
    col, next_col = x >> FRACTION_BITS, x + move_x >> FRACTION_BITS
    row, next_row = y >> FRACTION_BITS, y + move_y >> FRACTION_BITS
    gap_x = abs((max(col, next_col) << FRACTION_BITS) - x)
    gap_y = abs((max(row, next_row) << FRACTION_BITS) - y)
    span_x, span_y = abs(move_x), abs(move_y)
    column_last = col != next_col
    if column_last and row != next_row:
        # A move that passes within rounding of a corner touches the cells on both sides.
        lead, slack = gap_y * span_x - gap_x * span_y, 2 * (span_x + span_y)
        sideways, lengthways = cells[row, next_col, 1] & BLOCKED, cells[next_row, col, 1] & BLOCKED
        if sideways > 0 and lead >= -slack:
            return sideways, gap_x, span_x
        if lengthways > 0 and lead <= slack:
            return lengthways, gap_y, span_y
        column_last = lead < 0
    obstacle = cells[next_row, next_col, 1] & BLOCKED
    return (obstacle, gap_x, span_x) if column_last else (obstacle, gap_y, span_y)


@lean_helper
def _status_at(obstacle: int) -> int:
    if obstacle == STOP:
        return LineStatus.STOP_MASK.value
    return LineStatus.EDGE.value if obstacle & BEYOND_EDGE else LineStatus.NODATA.value


@lean_helper
def _part(move: int, share: int, whole: int) -> int:
    """Rounded towards zero, so that a cut move stays on its own side of a boundary."""
    return move * share // whole if move >= 0 else -(-move * share // whole)


@lean_helper
def _split_mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ bits >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> uint64(27)) * uint64(0x94D049BB133111EB)
    return bits ^ bits >> uint64(31)

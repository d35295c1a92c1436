"""One pass over a drawing's pixels, and the contacts between its regions from what that lists."""

from numpy import int64, uint64

from gpukernels._jit import lean_kernel
from gpukernels._simd import bits, load, lowest_bit
from gpukernels.device.arrays import HostArray
from gpukernels.paint.tables import CODE, DX, DY, HASH, LENGTH, MOST_PROBES, X, Y

WORD = 64
_ONE = uint64(1)


@lean_kernel
def list_changes(
    territories: HostArray, kinds: HostArray, flags: HostArray, found: HostArray, counts: HostArray
) -> None:
    """List the pixels that start a run in ``found[0]``, and those above a seam in ``found[1]``.

    A run ends with its row, its territory, or its being paper or not. `flags` is scratch: two
    rows of zeros that run on for `WORD` columns.
    """
    rows, cols = uint64(territories.shape[0]), uint64(territories.shape[1])
    flags[0, 0] = 1
    for y in range(rows):
        below = min(y + _ONE, rows - _ONE)
        for x in range(cols - _ONE):
            flags[0, x + _ONE] = (territories[y, x] != territories[y, x + _ONE]) | (
                (kinds[y, x] == 0) != (kinds[y, x + _ONE] == 0)
            )
        for x in range(cols):
            flags[1, x] = territories[y, x] != territories[below, x]
        for which in range(len(counts)):
            count = uint64(counts[which])
            for first in range(0, int64(cols), WORD):
                word = uint64(bits(load(flags, (which, first), WORD) != 0))
                while word:
                    found[which, count] = y * cols + uint64(first) + lowest_bit(word)
                    count += _ONE
                    word &= word - _ONE
            counts[which] = count


@lean_kernel
def sum_contacts(
    territories: HostArray,
    kinds: HostArray,
    cols: int,
    changes: HostArray,
    n_starts: int,
    table: HostArray,
) -> bool:
    """Add each seam to a hash table, in both directions. False if the table is too full."""
    mask = uint64(len(table) - 1)
    for change in range(len(changes)):
        here = int64(changes[change])
        y, x = here // cols, here % cols
        dx, dy = (-min(x, 1), 0) if change < n_starts else (0, 1)
        there = here + dy * cols + dx
        ours, theirs = int64(territories[uint64(here)]), int64(territories[uint64(there)])
        if ours == theirs:
            continue
        kind = max(kinds[uint64(here)], kinds[uint64(there)])
        for _ in range(2):
            code = ours << 32 | theirs << 8 | kind
            slot, probes = (uint64(code) * uint64(HASH) >> uint64(32)) & mask, 1
            while table[slot, CODE] != code and table[slot, CODE] != 0:
                if probes == MOST_PROBES:
                    return False
                slot, probes = (slot + _ONE) & mask, probes + 1
            table[slot, CODE] = code
            table[slot, LENGTH] += 1
            table[slot, X] += x
            table[slot, Y] += y
            table[slot, DX] += dx
            table[slot, DY] += dy
            ours, theirs, x, y, dx, dy = theirs, ours, x + dx, y + dy, -dx, -dy
    return True

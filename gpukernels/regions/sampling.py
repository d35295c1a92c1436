"""`sample`: the public interface and validation, for both back ends."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import whole_number
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    gpu_holding,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.threads import thread_count
from gpukernels.regions import cuda_sampling
from gpukernels.regions.guide import Guide
from gpukernels.regions.tables import (
    BY_LABEL,
    DX,
    DY,
    FIRST_RUN,
    INT32_MAX,
    LAST_RUN,
    NO_WINNER,
    Batch,
    GuideTables,
)

_NO_SHIFT = (0, 0)


class Request(NamedTuple):
    """One question to a guide.

    Attributes
    ----------
    runs
        The mask, as (n, 3) runs (y, x0, x1), half-open, in raster order and not overlapping.
    shift
        (dy, dx) to add to it. It may be a CuPy array of two int32, which stays on the GPU.
    ignore, require
        A pixel is usable if its flags have no bit of `ignore` and every bit of `require`.
    by_label
        Whether usable pixels vote for their label rather than their value.
    """

    runs: ArrayLike
    shift: tuple[int, int] | Array = _NO_SHIFT
    ignore: int = 0
    require: int = 0
    by_label: bool = False


class Sample(NamedTuple):
    """What lies under a mask. The matched pixels are those that voted for the winner.

    Attributes
    ----------
    inside, usable
        Pixels that fall on the guide, and how many of them are usable.
    winner
        The value or label with most votes, the smallest on a tie. None without votes, and then
        all that follow are zero.
    count
        Matched pixels.
    area
        The full sizes of the distinct labels with a matched pixel, summed.
    matched_undecided, usable_undecided
        Whether a matched pixel, or any usable one, has the flag `UNDECIDED`.
    y, x
        Matched pixel number ``count // 2`` in raster order, in the guide's coordinates.
    """

    inside: int
    usable: int
    winner: int | None
    count: int  # type: ignore[assignment]
    area: int
    matched_undecided: bool
    usable_undecided: bool
    y: int
    x: int


def sample(
    guide: Guide,
    requests: Iterable[Request],
    *,
    shifts: ArrayLike | Array | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> list[Sample]:
    """Count the votes of a guide's pixels under each mask, in one batch.

    Pixels shifted off the guide are dropped. Both back ends agree exactly. To keep guides on the
    GPU and remember answers between calls, use a `Session`.

    Parameters
    ----------
    guide, requests
        The painted frame, and the questions.
    shifts
        (requests, 2) further shifts, added to each request's own: for instance those of
        `find_shifts`. A CuPy array must be int32, and is not copied to the host.
    device
        ``"gpu"``, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.

    Returns
    -------
    list of Sample
        One for each request, in order.

    Examples
    --------
    >>> found = sample(Guide([[7, 7, 5, 7]]), [Request([(0, 0, 3)], shift=(0, 1))])[0]
    >>> found.winner, found.count, found.area
    (7, 2, 3)
    """
    batch, resident = pack_requests(guide, list(requests), shifts)
    threads, backend = thread_count(threads), select_backend(device, resident)
    if not len(batch.requests):
        return []
    if backend == "cpu":
        return as_samples(guide, batch, records_on_cpu(guide, batch, threads))
    with gpu_holding(resident):
        tables = cuda_sampling.upload_guide(guide.tables)
        return as_samples(guide, batch, records_on_gpu(guide, tables, batch, resident))


def records_on_cpu(guide: Guide, batch: Batch, threads: int) -> HostArray:
    """The raw records of a batch."""
    from gpukernels.regions import cpu_sampling  # Numba takes a while to import.

    return cpu_sampling.sample_batch(guide.tables, guide.shape[1], _bins(guide), batch, threads)


def records_on_gpu(
    guide: Guide, tables: GuideTables, batch: Batch, shifts: DeviceArray | None = None
) -> HostArray:
    """The raw records of a batch, given the guide's `tables` on the GPU."""
    return cuda_sampling.sample_batch(tables, guide.shape[1], _bins(guide), batch, shifts)


def as_samples(guide: Guide, batch: Batch, records: HostArray) -> list[Sample]:
    """Raw records as named tuples, with values in place of their ranks."""
    samples = []
    for by_label, record in zip(
        batch.requests[:, BY_LABEL].tolist(), records.tolist(), strict=True
    ):
        if record[2] == NO_WINNER:
            record[2] = None
        elif not by_label:
            record[2] = int(guide.palette[record[2]])
        record[5:7] = map(bool, record[5:7])
        samples.append(Sample(*record))
    return samples


def pack_requests(
    guide: Guide, requests: Sequence[Request], shifts: Any = None
) -> tuple[Batch, DeviceArray | None]:
    """Check the requests; return them as tables, and the shifts that are on the GPU, if any."""
    if not isinstance(guide, Guide):
        raise TypeError(f"guide must be a Guide, not {type(guide).__name__}.")
    masks, rows, resident, first = [np.zeros((0, 3), np.int32)], [], {}, 0
    for number, request in enumerate(requests):
        if not isinstance(request, Request):
            raise TypeError(f"Each request must be a Request, not {type(request).__name__}.")
        mask, shift, ignore, require, by_label = request
        # A drawing asks about hundreds of regions, so what is plainly right skips the checks.
        if not (type(mask) is np.ndarray and mask.dtype == np.int32 and mask.shape[1:] == (3,)):
            mask = _integers("runs", mask, (-1, 3))
        if shift is not _NO_SHIFT:
            if is_device_array(shift):
                resident[number] = _device_shifts("shift", shift, (2,))
            shift = _NO_SHIFT if number in resident else _integers("shift", shift, (2,))
        if not (type(ignore) is type(require) is int and 0 <= ignore | require <= 255):
            ignore = whole_number("ignore", ignore, 0, 255)
            require = whole_number("require", require, 0, 255)
        masks.append(mask)
        rows.append((first, first + len(mask), *shift, ignore, require, bool(by_label)))
        first += len(mask)
    table = np.array(rows, np.int64).reshape(-1, 7)
    runs = np.ascontiguousarray(np.concatenate(masks, dtype=np.int32))

    on_device = _gather(resident, len(table)) if resident else None
    if is_device_array(shifts):
        if resident:
            raise ValueError(
                "Give shifts on the GPU either in the requests or as shifts, not both."
            )
        on_device = _device_shifts("shifts", shifts, (len(table), 2))
    elif shifts is not None:
        table[:, DY : DX + 1] += _integers("shifts", shifts, (len(table), 2))
    _check_runs(runs, table)
    return Batch(runs, table), on_device


def _bins(guide: Guide) -> int:
    return max(1, len(guide.palette), len(guide.areas))


def _integers(name: str, given: Any, shape: tuple[int, ...]) -> HostArray:
    """`given` as int64 that fits int32. A length of -1 in `shape` allows any."""
    array = to_host(given)
    if not array.size and shape[0] <= 0:
        return np.zeros((0, *shape[1:]), np.int64)
    if array.ndim != len(shape) or array.shape[1:] != shape[1:] or shape[0] not in (-1, len(array)):
        wanted = str(shape).replace("-1", "n")
        raise ValueError(f"{name} must have shape {wanted}, not {array.shape}.")
    if array.dtype.kind not in "iu" and not all(isinstance(v, Integral) for v in array.flat):
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    if array.dtype != np.int32 and not -INT32_MAX <= array.min() <= array.max() <= INT32_MAX:
        raise ValueError(f"{name} must fit 32 bits; {array.min()} to {array.max()} overflows.")
    return array.astype(np.int64)


def _device_shifts(name: str, shifts: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
    if shifts.dtype != np.int32 or shifts.shape != shape:
        raise ValueError(
            f"On the GPU, {name} must be int32{shape}, not {shifts.dtype}{shifts.shape}."
        )
    with shifts.device:
        return load_cupy().ascontiguousarray(shifts)


def _gather(resident: dict[int, DeviceArray], n_requests: int) -> DeviceArray:
    with next(iter(resident.values())).device:
        shifts = load_cupy().zeros((n_requests, 2), np.int32)
        for number, shift in resident.items():
            load_cupy().copyto(shifts[number], shift)
    return shifts


def _check_runs(runs: HostArray, table: HostArray) -> None:
    y, x0, x1 = np.ascontiguousarray(runs.T)
    in_order = np.ones(len(runs) + 1, bool)
    in_order[1:-1] = (y[1:] > y[:-1]) | ((y[1:] == y[:-1]) & (x0[1:] >= x1[:-1]))
    in_order[table[:, FIRST_RUN]] = True
    checks = [
        (x0 < x1, "is empty; x0 must be below x1"),
        (in_order, "is out of raster order or overlaps the one before; sort and merge them"),
    ]
    farthest = max(int(runs.max(initial=0)), -int(runs.min(initial=0)))
    if farthest + np.abs(table[:, DY : DX + 1]).max(initial=0) > INT32_MAX:
        dy, dx = np.repeat(table[:, DY : DX + 1], table[:, LAST_RUN] - table[:, FIRST_RUN], 0).T
        fits = (np.abs(y + dy) <= INT32_MAX) & (x0 + dx >= -INT32_MAX) & (x1 + dx <= INT32_MAX)
        checks.append((fits, "overflows 32 bits when shifted; use a smaller shift"))
    for is_fine, fault in checks:
        if not is_fine.all():
            run = is_fine.argmin()
            request = np.searchsorted(table[:, LAST_RUN], run, side="right")
            raise ValueError(f"Run {tuple(runs[run].tolist())} of request {request} {fault}.")

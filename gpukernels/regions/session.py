"""`Session`: the caches and the routing of one job."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import whole_number
from gpukernels._closing import Closing
from gpukernels.device import Device
from gpukernels.device.arrays import Array, HostArray, is_device_array, load_cupy, to_host
from gpukernels.device.threads import thread_count
from gpukernels.regions import cuda_labelling, cuda_sampling
from gpukernels.regions.criteria import PLAIN, Criteria
from gpukernels.regions.guide import Guide
from gpukernels.regions.index import RegionIndex
from gpukernels.regions.labelling import as_mask, label
from gpukernels.regions.measuring import measure_by_route
from gpukernels.regions.routing import Answer, Router, WorkClass
from gpukernels.regions.sampling import (
    Request,
    Sample,
    as_samples,
    pack_requests,
    records_on_cpu,
    records_on_gpu,
)
from gpukernels.regions.shifts import Shifts, check_search, find_shifts
from gpukernels.regions.tables import BY_LABEL, DY, FIRST_RUN, LAST_RUN, Batch, GuideTables

_ROUTES: tuple[Device, Device] = ("cpu", "gpu")


class Session(Closing):
    """`label`, `sample` and `find_shifts` for one job, with caches and measured routing.

    Results are NumPy arrays, and the same by every route. Close the session, or use it in a
    ``with`` block, to free all that it holds.

    With ``device="auto"`` and a GPU, work is classed by the bit lengths of its sizes. A new class
    runs on both back ends, timed with its transfers, and goes to the GPU from then on if that
    took under 0.9 of the CPU's time. After 8 trials of a kind, a class follows one that is a single
    step away, or else stays on the CPU. If the GPU fails or disagrees, `GpuFallbackWarning` is
    given once and the CPU does the rest. ``"gpu"`` never falls back.

    Parameters
    ----------
    device
        ``"gpu"``, ``"cpu"`` or ``"auto"``.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.
    max_guides, max_guide_bytes
        Bounds on the guides kept on the GPU; the least recently used goes first. A guide that is
        larger by itself is used but not kept.
    max_results
        Bound on the remembered samples, outside a `stage`.
    warn
        False leaves it to the caller to report `fallback`.

    Examples
    --------
    >>> guide, request = Guide([[7, 7, 5]]), Request([(0, 0, 3)])
    >>> with Session("cpu") as session:
    ...     first, again = (session.sample(guide, [request]) for _ in range(2))
    ...     {route: use["count"] for route, use in session.report()["sample"].items()}
    {'cache': 1, 'cpu': 1}
    """

    def __init__(
        self,
        device: Device = "auto",
        *,
        threads: int | None = None,
        max_guides: int = 16,
        max_guide_bytes: int = 128 << 20,
        max_results: int = 4096,
        warn: bool = True,
    ) -> None:
        self._threads = thread_count(threads)
        self._router = Router(device, warn)
        self._max_guides = whole_number("max_guides", max_guides, 0)
        self._max_guide_bytes = whole_number("max_guide_bytes", max_guide_bytes, 0)
        self._max_results = whole_number("max_results", max_results, 0)
        # Numbers stand for guides in the keys, so that a result keeps no guide alive.
        self._numbers: WeakKeyDictionary[Guide, int] = WeakKeyDictionary()
        self._unused_numbers = count()
        self._guides: OrderedDict[int, GuideTables] = OrderedDict()
        self._results: OrderedDict[Hashable, Sample] = OrderedDict()
        self._stages = 0
        self._may_hold_gpu_memory = self._router.mode != "cpu"
        self._is_open = True
        self._lock = threading.RLock()

    @property
    def fallback(self) -> str | None:
        """Why the GPU was given up, if it was."""
        return self._router.fallback

    @property
    def resident_guides(self) -> int:
        """The number of guides on the GPU."""
        return len(self._guides)

    @property
    def resident_bytes(self) -> int:
        """The bytes that those guides take."""
        return sum(array.nbytes for tables in self._guides.values() for array in tables)

    @property
    def cached_results(self) -> int:
        """The number of remembered samples."""
        return len(self._results)

    def report(self) -> dict[str, dict[str, dict[str, float]]]:
        """``report()[kind][route]`` has a ``count`` and ``seconds``.

        The routes ``cpu`` and ``gpu`` count batches, trials included; ``cache`` counts requests.
        """
        report: dict[str, dict[str, dict[str, float]]] = {}
        with self._lock:
            for (kind, route), use in sorted(self._router.uses.items()):
                report.setdefault(kind, {})[route] = asdict(use)
        return report

    @contextmanager
    def stage(self) -> Iterator[None]:
        """Forget no result within the block, so that a plan which asks again always advances."""
        with self._open():
            self._stages += 1
        try:
            yield
        finally:
            with self._lock:
                self._stages -= 1
                self._trim_results()

    def label(
        self, mask: ArrayLike | Array, *, dense: bool = True, fetch_labels: bool = True
    ) -> Any:
        """As `gpukernels.regions.label`.

        Without `fetch_labels`, a label image that the GPU made stays there, as a CuPy array.
        """
        pixels = as_mask("mask", to_host(mask) if is_device_array(mask) else mask, (2, 3))

        def classify() -> WorkClass:
            is_open = pixels != 0
            transitions = int(np.count_nonzero(is_open[..., 1:] != is_open[..., :-1]))
            return WorkClass("label", (pixels.size.bit_length(), transitions.bit_length()), dense)

        def on_gpu() -> Any:
            stack = pixels[None] if pixels.ndim == 2 else pixels
            index = cuda_labelling.label_stack(stack, dense, fetch_labels)
            return index[0] if pixels.ndim == 2 else index

        on_cpu = partial(label, pixels, dense=dense, device="cpu", threads=self._threads)
        with self._open():
            return self._router.run(classify, "label", on_cpu, on_gpu, _same_regions)

    def measure(
        self, images: ArrayLike | Array, criteria: Criteria = PLAIN, *, fetch_labels: bool = True
    ) -> Any:
        """As `gpukernels.regions.measure`, with `fetch_labels` as in `label`."""
        with self._open():
            return measure_by_route(self._router, images, criteria, self._threads, fetch_labels)

    def find_shifts(
        self,
        lines: ArrayLike,
        guide_lines: ArrayLike,
        boxes: ArrayLike,
        *,
        margin: int = 24,
        reach: int = 48,
    ) -> Shifts:
        """As `gpukernels.regions.find_shifts`."""
        ours, theirs, windows = map(to_host, check_search(lines, guide_lines, boxes, margin, reach))

        def classify() -> WorkClass:
            searched = np.prod(windows[:, 2:] - windows[:, :2], axis=1, dtype=np.int64).sum()
            return WorkClass(
                "shifts", (len(windows).bit_length(), int(searched).bit_length()), reach
            )

        search = partial(
            find_shifts, ours, theirs, windows, margin=0, reach=reach, threads=self._threads
        )
        on_cpu, on_gpu = (partial(search, device=to) for to in _ROUTES)
        with self._open():
            found: Shifts = self._router.run(classify, "shifts", on_cpu, on_gpu, _same_arrays)
        return found

    def sample(
        self, guide: Guide, requests: Iterable[Request], *, shifts: ArrayLike | Array | None = None
    ) -> list[Sample]:
        """As `gpukernels.regions.sample`. Shifts on the GPU are fetched, to form the key."""
        batch, resident = pack_requests(guide, list(requests), shifts)
        if resident is not None:
            batch.requests[:, DY : DY + 2] += to_host(resident)
        with self._open():
            if guide not in self._numbers:
                self._numbers[guide] = next(self._unused_numbers)
            number, table = self._numbers[guide], batch.requests.tolist()
            keys = [_key(number, batch.runs, request) for request in table]
            missing = {key: row for row, key in enumerate(keys) if key not in self._results}
            for by_label in (0, 1):
                rows = [row for row in missing.values() if table[row][BY_LABEL] == by_label]
                if rows:
                    answers = self._sample(guide, _select(batch, rows))
                    self._results.update(zip((keys[row] for row in rows), answers, strict=True))
            if len(keys) > len(missing):
                self._router.count("sample", "cache", len(keys) - len(missing))
            for key in keys:
                self._results.move_to_end(key)
            samples = [self._results[key] for key in keys]
            self._trim_results()
        return samples

    def route(
        self,
        kind: str,
        sizes: Iterable[int],
        on_cpu: Callable[[], Answer],
        on_gpu: Callable[[], Answer],
    ) -> Answer:
        """Route other work by the same rules, and `report` it as `kind`.

        Both functions give a NumPy array or a tuple of them. As both may be called, neither may
        change what the other reads.
        """
        work = WorkClass(kind, tuple(int(size).bit_length() for size in sizes))
        with self._open():
            answer: Answer = self._router.run(lambda: work, kind, on_cpu, on_gpu, _same_arrays)
        return answer

    def close(self) -> None:
        """Forget all guides and results, and return their memory to the card."""
        with self._lock:
            self._is_open = False
            self._results.clear()
            self._guides.clear()
            if self._may_hold_gpu_memory:
                cupy = load_cupy()
                # After a fault every CUDA call fails, and that has been reported already.
                with suppress(cupy.cuda.runtime.CUDARuntimeError):
                    cupy.get_default_memory_pool().free_all_blocks()

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._lock:
            if not self._is_open:
                raise ValueError("This session is closed; create a new one.")
            try:
                yield
            finally:
                if self.fallback:
                    self._guides.clear()

    def _sample(self, guide: Guide, batch: Batch) -> list[Sample]:
        number = self._numbers[guide]
        was_resident = number in self._guides
        sizes = len(batch.requests).bit_length(), len(batch.runs).bit_length()
        records = self._router.run(
            lambda: WorkClass("sample", sizes, (bool(batch.requests[0, BY_LABEL]), was_resident)),
            "sample",
            lambda: records_on_cpu(guide, batch, self._threads),
            lambda: records_on_gpu(guide, self._on_gpu(guide), batch),
            np.array_equal,
            before_gpu=lambda: was_resident or self._guides.pop(number, None),
        )
        return as_samples(guide, batch, records)

    def _on_gpu(self, guide: Guide) -> GuideTables:
        number = self._numbers[guide]
        if number in self._guides:
            self._guides.move_to_end(number)
            return self._guides[number]
        if not self._max_guides or guide.nbytes > self._max_guide_bytes:
            return cuda_sampling.upload_guide(guide.tables)
        room = self._max_guide_bytes - guide.nbytes
        while len(self._guides) >= self._max_guides or self.resident_bytes > room:
            self._guides.popitem(last=False)
        self._guides[number] = cuda_sampling.upload_guide(guide.tables)
        return self._guides[number]

    def _trim_results(self) -> None:
        while not self._stages and len(self._results) > self._max_results:
            self._results.popitem(last=False)


def _key(guide: int, runs: HostArray, request: list[int]) -> Hashable:
    mask = runs[request[FIRST_RUN] : request[LAST_RUN]]
    return guide, hashlib.sha256(mask.data).digest(), *request[DY:]


def _select(batch: Batch, rows: list[int]) -> Batch:
    if len(rows) == len(batch.requests):
        return batch
    requests = batch.requests[rows]
    masks = [batch.runs[first:last] for first, last in requests[:, :DY]]
    ends = np.cumsum([0, *map(len, masks)])
    requests[:, FIRST_RUN], requests[:, LAST_RUN] = ends[:-1], ends[1:]
    return Batch(np.concatenate(masks), requests)


def _same_arrays(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours, theirs)
    return all(np.array_equal(to_host(a), to_host(b)) for a, b in zip(ours, theirs, strict=True))


def _same_regions(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, RegionIndex):
        return _same_arrays(vars(ours).values(), vars(theirs).values())
    return all(map(_same_regions, ours, theirs))

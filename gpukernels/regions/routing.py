"""Send each class of work to whichever of the CPU and the GPU has measured faster."""

import time
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gpukernels.device import Backend, Device, select_backend

Answer = TypeVar("Answer")

_TRIALS_PER_KIND = 8
_GPU_MUST_TAKE_UNDER = 0.9


class GpuFallbackWarning(RuntimeWarning):
    """The GPU failed or gave another answer than the CPU, which does the rest of the work."""


class WorkClass(NamedTuple):
    """Work that should take about the same time."""

    kind: str
    bit_lengths: tuple[int, ...]
    traits: Hashable = None

    def adjoins(self, other: "WorkClass") -> bool:
        """Whether the two differ by one step in one size, and in nothing else."""
        if (self.kind, self.traits) != (other.kind, other.traits):
            return False
        return (
            sum(abs(a - b) for a, b in zip(self.bit_lengths, other.bit_lengths, strict=True)) == 1
        )


@dataclass
class RouteUse:
    """How often one kind of work took one route, and the seconds it spent there."""

    count: int = 0
    seconds: float = 0.0


class Router:
    """Chooses back ends for one job. `Session` describes the rules."""

    def __init__(
        self, device: Device, warn: bool = True, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        backend = select_backend(device)
        self.mode: Device = "auto" if (device, backend) == ("auto", "gpu") else backend
        self.fallback: str | None = None
        self.uses: dict[tuple[str, str], RouteUse] = {}
        self._warn, self._clock = warn, clock
        self._measured: dict[WorkClass, Backend] = {}

    def run(
        self,
        classify: Callable[[], WorkClass],
        kind: str,
        on_cpu: Callable[[], Answer],
        on_gpu: Callable[[], Answer],
        agree: Callable[[Answer, Answer], bool],
        before_gpu: Callable[[], object] = lambda: None,
    ) -> Answer:
        """Do the work by the best route. `before_gpu` resets what a GPU run leaves behind."""
        if self.mode != "auto":
            return self._timed(kind, self.mode, on_gpu if self.mode == "gpu" else on_cpu)[0]
        work = classify()
        route = self._known_route(work)
        if route is None:
            return self._trial(work, on_cpu, on_gpu, agree, before_gpu)
        if route == "gpu":
            try:
                return self._timed(kind, "gpu", on_gpu)[0]
            except Exception as error:
                self._give_up(f"{kind} failed on the GPU ({error})")
        return self._timed(kind, "cpu", on_cpu)[0]

    def count(self, kind: str, route: str, count: int = 1, seconds: float = 0.0) -> None:
        """Add to the report."""
        use = self.uses.setdefault((kind, route), RouteUse())
        use.count += count
        use.seconds += seconds

    def _known_route(self, work: WorkClass) -> Backend | None:
        if work in self._measured:
            return self._measured[work]
        if self._trials(work.kind) < _TRIALS_PER_KIND:
            return None
        return next((to for known, to in self._measured.items() if known.adjoins(work)), "cpu")

    def _trials(self, kind: str) -> int:
        return sum(known.kind == kind for known in self._measured)

    def _trial(
        self,
        work: WorkClass,
        on_cpu: Callable[[], Answer],
        on_gpu: Callable[[], Answer],
        agree: Callable[[Answer, Answer], bool],
        before_gpu: Callable[[], object],
    ) -> Answer:
        # The first run of a kind compiles its kernels, which says nothing about their speed.
        for _ in range(1 if self._trials(work.kind) else 2):
            answer, cpu_seconds = self._timed(work.kind, "cpu", on_cpu)
            try:
                before_gpu()
                other, gpu_seconds = self._timed(work.kind, "gpu", on_gpu)
            except Exception as error:
                self._give_up(f"{work.kind} failed on the GPU ({error})")
                return answer
            if not agree(answer, other):
                self._give_up(f"{work.kind} on the GPU gave another answer than on the CPU")
                return answer
        self._measured[work] = "gpu" if gpu_seconds < _GPU_MUST_TAKE_UNDER * cpu_seconds else "cpu"
        return answer

    def _timed(self, kind: str, route: str, work: Callable[[], Answer]) -> tuple[Answer, float]:
        start = self._clock()
        answer = work()
        seconds = self._clock() - start
        self.count(kind, route, seconds=seconds)
        return answer, seconds

    def _give_up(self, reason: str) -> None:
        self.mode, self.fallback = "cpu", reason
        if self._warn:
            warnings.warn(f"Finishing on the CPU: {reason}.", GpuFallbackWarning, stacklevel=2)

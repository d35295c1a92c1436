"""Pick launch shapes by timing them on real work."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from gpukernels.device.arrays import Stream, load_cupy

Shape = TypeVar("Shape", bound=Hashable)

# A kernel's first launch also pays for loading it, so each candidate runs twice.
_ROUNDS = 2


class Tuner(Generic[Shape]):
    """Tries each candidate on successive launches, then keeps the fastest for this process.

    No launch is repeated or thrown away, so kernels that accumulate can be tuned too. Every
    candidate must give the same result.
    """

    def __init__(self) -> None:
        self._trials: dict[Hashable, list[tuple[Shape, Any, Any]]] = {}
        self._best: dict[Hashable, Shape] = {}
        self._lock = threading.Lock()

    @contextmanager
    def choose(self, key: Hashable, candidates: Sequence[Shape], stream: Stream) -> Iterator[Shape]:
        """Yield the candidate to launch on `stream` inside the block.

        `key` names launches of equal cost. The current device is added to it.
        """
        cuda = load_cupy().cuda
        key = _on_this_gpu(key, candidates)
        shape, is_trial = self._next(key, candidates)
        if not is_trial:
            yield shape
            return
        start, end = cuda.Event(), cuda.Event()
        start.record(stream)
        yield shape
        end.record(stream)
        with self._lock:
            self._trials.setdefault(key, []).append((shape, start, end))

    def bind(
        self,
        key: Hashable,
        candidates: Sequence[Shape],
        stream: Stream,
        bind_shape: Callable[[Shape], Callable[[], None]],
    ) -> Callable[[], None]:
        """`choose` for a launch that is repeated. Each shape is bound once, when first chosen."""
        full_key = _on_this_gpu(key, candidates)
        bound: dict[Shape, Callable[[], None]] = {}

        def launch_as(shape: Shape) -> None:
            if shape not in bound:
                bound[shape] = bind_shape(shape)
            bound[shape]()

        def launch() -> None:
            if full_key in self._best:
                launch_as(self._best[full_key])
            else:
                with self.choose(key, candidates, stream) as shape:
                    launch_as(shape)

        return launch

    def _next(self, key: Hashable, candidates: Sequence[Shape]) -> tuple[Shape, bool]:
        if len(candidates) == 1:
            return candidates[0], False
        with self._lock:
            if key not in self._best:
                trials = self._trials.get(key, [])
                if len(trials) < _ROUNDS * len(candidates):
                    return candidates[len(trials) % len(candidates)], True
                self._best[key] = min(self._trials.pop(key), key=_milliseconds)[0]
            return self._best[key], False


def _on_this_gpu(key: Hashable, candidates: Sequence[Hashable]) -> Hashable:
    return load_cupy().cuda.runtime.getDevice(), key, tuple(candidates)


def _milliseconds(trial: tuple[Any, Any, Any]) -> float:
    _, start, end = trial
    end.synchronize()
    return float(load_cupy().cuda.get_elapsed_time(start, end))

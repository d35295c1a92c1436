"""Times `paint_frames` for paint_cpu.py, in a process that may have imported another checkout."""

import inspect
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
from numba.extending import is_jitted

import gpuflow

_WITH_A_CUDA_FORM = {
    "paint": ("closing", "sheet", "motion"),
    "regions": ("labelling", "sampling", "shifts"),
}
_WITHOUT_ONE = ("label_patches",)


@contextmanager
def stopwatches() -> Iterator[Counter[str]]:
    """CPU seconds inside the kernels, not their wrappers, and in the flow. Compile them first."""
    seconds: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            answer = function(*arguments)
            seconds[part] += time.thread_time() - start
            return answer

        return call

    def solver(preset: int, create: Callable[[int], Any] = cv2.DISOpticalFlow_create) -> Any:
        return SimpleNamespace(calc=timed("flow", create(preset).calc))

    with ExitStack() as patches:
        patches.enter_context(patch.object(cv2, "DISOpticalFlow_create", solver))
        for family, files in _WITH_A_CUDA_FORM.items():
            for file in files:
                with suppress(ModuleNotFoundError):  # in an older checkout
                    module = import_module(f"gpukernels.{family}.numba_kernels.{file}")
                    for name, kernel in list(vars(module).items()):
                        if is_jitted(kernel) and name not in _WITHOUT_ONE:
                            patches.enter_context(
                                patch.object(module, name, timed("kernels", kernel))
                            )
        yield seconds


def a_correction(result: Any) -> tuple[int, int, int, str]:
    """Gives a place in the commonest paint of a drawing the second commonest."""
    frame = int(np.flatnonzero(~result.is_key.values)[0])
    cel = result.painted.values[frame]
    values = cel.view("<u4")[..., 0]
    paints, counts = np.unique(
        values[(cel[..., 3] == 255) & cel[..., :3].any(-1)], return_counts=True
    )
    second, first = paints[np.argsort(counts)[-2:]]
    places = np.argwhere(values == first)
    y, x = places[len(places) // 2].tolist()
    return int(result.frame[frame]), x, y, "#" + int(second).to_bytes(4, "little")[:3].hex()


def measure(lines: str, key: str, repeats: int) -> list[dict[str, float]]:
    """CPU seconds a drawing, for each repeat. The first run compiles, and is left out."""
    can_correct = "corrections" in inspect.signature(gpuflow.paint_frames).parameters
    found = []
    with tempfile.TemporaryDirectory() as folder:

        def paint(run: int, **options: Any) -> tuple[Any, float]:
            start, out = time.process_time(), Path(folder, f"{run}.zarr")
            options |= {"keys": key, "workers": 0, "device": "cpu", "quiet": True}
            result = gpuflow.paint_frames(lines, out, **options)
            return result, time.process_time() - start

        result, _ = paint(0)
        again = {"corrections": [a_correction(result)], "overwrite": True}
        if can_correct:
            paint(0, **again)
        for run in range(1, repeats + 1):
            with stopwatches() as seconds:
                seconds["all"] = paint(run)[1]
            if can_correct:
                seconds["rerun"] = paint(run, **again)[1]
            found.append({part: total / result.sizes["frame"] for part, total in seconds.items()})
    return found


if __name__ == "__main__":
    print(json.dumps([gpuflow.__file__, measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))]))

"""How fast a task stores a map's output on two threads, against Zarr called from two threads.

Each contender is handed one chunk of 16 MiB after another. Frames come in a buffer that is then
reused, as in `ingest`; labels are handed over for good, as in `label`. Zarr writes behind its
caller from a copy of each chunk, and is also timed with no copy at all. The files go to a temporary
folder (see TMPDIR) and are not flushed.
"""

import shutil
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr
from _harness import Contender, Report, argument_parser, describe_machine, race
from _histogram import FrameMaker
from _regions import LINE_ART, masks

from gpuflow.io.source import CHUNK_BYTES
from gpuflow.runtime import Output, ResultStore
from gpuflow.runtime.execution.writers import WriteBehind
from gpukernels.device.host_buffers import HostBuffers
from gpukernels.regions import label

THREADS = 2
LABELS = "int32 labels"
TARGET = 1.5


def outputs(rows: int, cols: int) -> dict[str, np.ndarray]:
    """A chunk of what `warp` or `ingest` writes, and of what `label` writes."""
    length = max(1, min(64, CHUNK_BYTES // (2 * rows * cols)))
    frames = FrameMaker("narrow", rows, cols, 1000).fill(np.empty((length, rows, cols), np.uint16))
    labels = label(masks(rows, cols)[LINE_ART], device="cpu").labels
    return {"noisy uint16": frames, LABELS: np.stack([labels] * max(1, length // 2))}


def measure(report: Report, name: str, chunk: np.ndarray, folder: Path) -> None:
    """Add one row."""
    n_chunks, length = report.settings["chunks"], len(chunk)
    places = [(slice(at * length, (at + 1) * length),) for at in range(n_chunks)]
    shape = (n_chunks * length, *chunk.shape[1:])
    is_reused = name != LABELS
    store, buffers = ResultStore(folder / "out.zarr"), HostBuffers()

    def lay_out() -> None:
        shutil.rmtree(store.location, ignore_errors=True)
        store.create({})
        store.add([Output("a", ("frame", "row", "col"), shape, chunk.dtype, chunk.shape)])

    def ours() -> None:
        with WriteBehind(store, THREADS, chunk.nbytes, buffers) as result:
            for place in places:
                result.write("a", place, chunk, copy=is_reused)
            result.flush()

    def with_zarr(copying: bool) -> None:
        array = zarr.open_array(f"{store.location}/a").with_config({"write_empty_chunks": True})
        under_way: deque[Future[None]] = deque()
        with ThreadPoolExecutor(THREADS) as pool:
            for place in places:
                if len(under_way) == THREADS:
                    under_way.popleft().result()
                values = chunk.copy() if copying else chunk
                under_way.append(pool.submit(array.__setitem__, place, values))

    runs = {"ours": ours, "zarr": partial(with_zarr, True), "no copy": partial(with_zarr, False)}
    contenders = {"given": Contender(lambda: None, answer=lambda: chunk)} | {
        who: Contender(run, answer=lambda: store.read("a", places[-1]), prepare=lay_out)
        for who, run in runs.items()
    }
    timings = race(contenders, report.settings["repeats"])
    rate = {who: n_chunks * chunk.nbytes / 1e6 / timings[who].median for who in runs}
    report.add_row(
        "two threads",
        output=name,
        mb_per_s=rate["ours"],
        zarr_mb_per_s=rate["zarr"],
        speed_up=rate["ours"] / rate["zarr"],
        over_zarr_with_no_copy=rate["ours"] / rate["no copy"],
        **timings["ours"].figures(),
    )
    report.at_least(f"{name}, speed-up over Zarr", rate["ours"] / rate["zarr"], TARGET)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, chunks=32, rows=512, cols=1024, repeats=21)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Writing a map's output", describe_machine("numcodecs"), settings)
    with TemporaryDirectory() as folder:
        for name, chunk in outputs(settings["rows"], settings["cols"]).items():
            measure(report, name, chunk, Path(folder))
    report.publish(json_path)


if __name__ == "__main__":
    main()

"""The scheduler's side of scaling: a job on many workers whose tasks only wait.

The scheduler has a process of its own, and so has the client. The workers are real ones, with TLS
on loopback, but share one more process, which limits the rate. So that is a floor, and the
scheduler's CPU time for each task gives the ceiling.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask.config
import numpy as np
import psutil
from _harness import Report, argument_parser, describe_machine
from distributed import Client

import gpuflow
from gpuflow.runtime import Arrays, Context, Job, Load, Memory, Output, ResultStore, Units, run
from gpuflow.runtime.cluster.security import write_credentials

_SECONDS_OF_A_REAL_TASK, _SECONDS_TO_JOIN = 120, 120
_WORKERS = """
import asyncio, sys
from distributed import Worker

async def serve():
    where = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    own = {"nthreads": 1, "memory_limit": 0, "protocol": "tls", "scheduler_file": sys.argv[1]}
    for worker in [await Worker(**own, **where) for _ in range(int(sys.argv[2]))]:
        await worker.finished()

asyncio.run(serve())
"""


class Waiting(Job):
    """Each step is a task. Its partial result is a count, and the time at which it ended."""

    name, item, uses_gpu = "waiting", "steps", False

    def __init__(self, n_steps: int, seconds: float) -> None:
        self.source = gpuflow.open_frames(np.zeros((1, 1, 1)))
        self._n_steps, self._seconds = n_steps, seconds

    def parameters(self) -> dict[str, Any]:
        """Its size."""
        return {"steps": self._n_steps}

    def cpu_seconds(self) -> float:
        """So that the planner makes a task of each step."""
        return self._n_steps * _SECONDS_OF_A_REAL_TASK

    def outputs(self) -> list[Output]:
        """The count of steps, and the seconds from the last one's end to the result."""
        return [Output("figures", ("figure",), (2,), "f8", (2,))]

    def units(self) -> Units:
        """One part."""
        return Units([range(1)], self._n_steps)

    def stamps(self, group: range, step: int) -> tuple[()]:
        """Nothing is read."""
        return ()

    def load(self, parts: range, steps: range) -> Load:
        """A step is an item."""
        return Load(len(steps), 0)

    def memory(self, parts: range, setting: object) -> Memory:
        """Next to none."""
        return Memory(partial=16)

    def reader(self, parts: range, context: Context) -> Callable[[range], None]:
        """It waits."""
        return lambda steps: time.sleep(self._seconds * len(steps))

    def start(self, parts: range, context: Context) -> "_Tally":
        """Nothing yet."""
        return _Tally()

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """The sum, and the later end."""
        ended = np.maximum(earlier["ended"], later["ended"])
        return {"count": earlier["count"] + later["count"], "ended": ended}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """All merges are done by now."""
        result.write("figures", (), np.array([arrays["count"], time.time() - arrays["ended"]]))


class _Tally:
    count, ended = 0, 0.0

    def add(self, steps: range, batch: None) -> None:
        self.count, self.ended = self.count + len(steps), time.time()

    def snapshot(self) -> list[Arrays]:
        return [{"count": np.array(self.count), "ended": np.array(self.ended)}]


@contextmanager
def cluster(folder: Path, n_workers: int) -> Iterator[tuple[Client, psutil.Process]]:
    """A client, and the scheduler's process."""
    credentials, file = write_credentials(folder / "tls"), str(folder / "scheduler.json")
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {
        "DASK_CONFIG": str(credentials),
        "DASK_TEMPORARY_DIRECTORY": str(folder),
        "DASK_LOGGING__DISTRIBUTED": "error",
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        # Each worker would watch the process that they share.
        "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "60s",
        "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
        "PYTHONPATH": paths,
    }
    scheduler = ["-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", "0"]
    scheduler += ["--protocol", "tls", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        started = []
        for words in (
            [*scheduler, "--scheduler-file", file],
            ["-c", _WORKERS, file, str(n_workers)],
        ):
            started.append(psutil.Popen([sys.executable, *words], env=environment))
            stack.callback(started[-1].wait)
            stack.callback(started[-1].kill)
        stack.callback(dask.config.refresh)
        dask.config.update(dask.config.config, dask.config.collect([str(credentials)]))
        client = stack.enter_context(Client(scheduler_file=file, set_as_default=False))
        client.wait_for_workers(n_workers, _SECONDS_TO_JOIN)
        yield client, started[0]


def measure(client: Client, scheduler: psutil.Process, out: Path, job: Waiting) -> dict[str, float]:
    """Tasks are those that wait and those that merge."""
    processes = {"scheduler": scheduler, "client": psutil.Process()}
    before = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
    plan, start = run(job, out, client=client, quiet=True, dry_run=True), time.perf_counter()
    count, merging = run(job, out, client=client, quiet=True)["figures"].to_numpy()
    seconds, n_tasks = time.perf_counter() - start, plan.n_tasks + plan.n_merges
    if count != plan.n_units:
        raise SystemExit(f"No figures: {count} of {plan.n_units} steps reached the result.")
    busy = {name: sum(each.cpu_times()[:2]) - before[name] for name, each in processes.items()}
    return {
        "tasks": n_tasks,
        "seconds": seconds,
        "tasks_per_s": n_tasks / seconds,
        "last_merges_s": float(merging),
        **{f"{name}_ms_a_task": 1e3 * each / n_tasks for name, each in busy.items()},
        **{f"{name}_mb": each.memory_info().rss / 1e6 for name, each in processes.items()},
    }


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    settings = vars(argument_parser(__doc__, workers=64, rounds=64, wait_ms=100).parse_args(argv))
    json_path, n_workers = settings.pop("json"), settings["workers"]
    report = Report("The scheduler's side of scaling", describe_machine(), settings)
    with (
        tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch,
        cluster(Path(scratch), n_workers) as (client, scheduler),
    ):
        # The first run imports what the others need.
        for number, rounds in enumerate((1, max(1, settings["rounds"] // 4), settings["rounds"])):
            job = Waiting(n_workers * rounds, settings["wait_ms"] / 1e3)
            figures = measure(client, scheduler, Path(scratch, f"{number}.zarr"), job)
            if number:
                report.add_row("tasks that wait", **figures)
    report.publish(json_path)


if __name__ == "__main__":
    main()

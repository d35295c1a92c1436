"""A user's own job on the public interface. It logs what it adds, and can be slowed or failed."""

import os
import time
from pathlib import Path

import numpy as np

import gpuflow
from gpuflow.runtime import FrameJob, Memory, Output


class SumJob(FrameJob):
    name = "sum"

    def __init__(self, source, log=None, seconds_per_step=0.0, fail_at=None, **layout):
        super().__init__(gpuflow.open_frames(source), **layout)
        self.log, self.seconds_per_step, self.fail_at = log, seconds_per_step, fail_at

    def parameters(self):
        return {}

    def outputs(self):
        shape = self.source.shape[1:]
        return [Output("total", ("row", "col"), shape, "int64", self.frame_shape(range(1)))]

    def memory(self, parts, setting):
        total = 8 * int(np.prod(self.frame_shape(parts)))
        return Memory({"total": total, **self.reading_memory(parts, setting)}, partial=total)

    def reader(self, parts, context):
        read = super().reader(parts, context)

        def read_or_fail(steps):
            if self.fail_at == (parts.start, steps.start):
                raise OSError("the disk hiccupped")
            return read(steps)

        return read_or_fail

    def start(self, parts, context):
        return _Sum(self, parts)

    def merge(self, earlier, later):
        return {"total": earlier["total"] + later["total"]}

    def write(self, part, arrays, result):
        result.write("total", self.pixels(range(part, part + 1)), arrays["total"])


class _Sum:
    def __init__(self, job, parts):
        self.job, self.parts = job, parts
        self.total = np.zeros(job.frame_shape(parts), np.int64)

    def add(self, steps, batch):
        self.total += batch.sum(axis=0, dtype=np.int64)
        if self.job.log:
            with Path(self.job.log).open("a") as log:
                log.write(f"{steps.start} {os.getpid()}\n")
        if not Path(f"{self.job.log}.hurry").exists():
            time.sleep(self.job.seconds_per_step)

    def snapshot(self):
        rows = [self.job.frame_shape(range(part, part + 1))[0] for part in self.parts]
        return [{"total": band} for band in np.split(self.total, np.cumsum(rows)[:-1])]


def added(log):
    """The (step, process id) of each batch added so far."""
    lines = log.read_text().splitlines() if log.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def hurry(log):
    """End the slowness of the job that writes `log`, once a test has caught it midway."""
    Path(f"{log}.hurry").touch()


def assert_total(result, frames):
    total = result["total"].compute(scheduler="sync")
    np.testing.assert_array_equal(total, frames.sum(axis=0, dtype=np.int64))

import logging
from contextlib import contextmanager

import pytest
from distributed import Client, LocalCluster, SchedulerPlugin, Worker

from gpuflow.cli import main
from gpuflow.runtime.api.feed import Feed


class _WorkerWithoutPages(Worker):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings | {"dashboard": False})


@pytest.fixture(scope="session")
def threaded_cluster():
    """Makes a cluster of workers in this process, which starts in a fraction of a second."""

    @contextmanager
    def start(n_workers):
        with (
            LocalCluster(
                n_workers=n_workers,
                threads_per_worker=1,
                processes=False,
                protocol="tcp",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                # Setting Bokeh's pages up would be most of the start.
                worker_class=_WorkerWithoutPages,
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client

    return start


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its status, output and error output."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run


class TaskWatcher(SchedulerPlugin):
    """The scheduler's own account of which task ran where, and on whose results."""

    def __init__(self, scheduler):
        self.scheduler, self.inputs, self.workers = scheduler, {}, {}
        scheduler.add_plugin(self)

    def transition(self, key, start, finish, *arguments, **details):
        # The call that wakes an adaptive cluster is none of a job's work, and may land anywhere.
        if (start, finish) == ("processing", "memory") and not str(key).startswith("gpuflow-wake"):
            self.inputs[key] = [task.key for task in self.scheduler.tasks[key].dependencies]
            self.workers[key] = details["worker"]

    def named(self, prefix):
        return [key for key in self.inputs if key[0].startswith(prefix)]

    def merge_levels(self, key):
        below = max(map(self.merge_levels, self.inputs[key]), default=0)
        return below + key[0].startswith("merge")

    def workers_below(self, key):
        """The workers that read the input behind `key`."""
        return set().union(*map(self.workers_below, self.inputs[key])) or {self.workers[key]}


@pytest.fixture
def watch():
    return lambda client: TaskWatcher(client.cluster.scheduler)


@pytest.fixture
def gpu_wins(monkeypatch):
    """The GPU's decoder is tried as ever, but its time is not held against it.

    On a card, a test's few kilobytes decode faster on the host.
    """
    timed = Feed._timed_on_gpu
    monkeypatch.setattr(Feed, "_timed_on_gpu", lambda *given: (timed(*given)[0], 0.0))


@pytest.fixture
def traffic():
    """The emulator's count of bytes that were copied or pinned."""
    from gpu_emulator import memory

    memory.traffic.clear()
    return memory.traffic

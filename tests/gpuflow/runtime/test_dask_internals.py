"""Each undocumented name of Dask's, against the real library.

Those that need worker processes share them with other tests: `OwnNanny` in test_faults.py and
test_signals.py, and the GPU monitor, the CPU affinity and the UCX setting in test_hosts.py. The
report's heading is in test_clusters.py.
"""

import re
from pathlib import Path

import dask.config
import pytest
from distributed import Event, WorkerPlugin, get_worker

import gpuflow
from gpuflow.runtime.cluster import dask_internals as internals
from tests.gpuflow.helpers import python, wait_for


@pytest.fixture(scope="module")
def client(threaded_cluster):
    with threaded_cluster(1) as client:
        yield client


@pytest.fixture
def worker(client):
    return client.cluster.workers[0]


@pytest.fixture
def seen(client, worker):
    """The scheduler's view of the worker."""
    return client.cluster.scheduler.workers[worker.address]


def test_no_other_module_reaches_into_dask():
    private = re.compile(
        r"(from|import) (distributed\.(?!system )|dask_cuda\.)|scheduler_comm|__aexit__|\._meta\b"
        r"|worker\.(state|status|metrics|memory_manager|plugins|loop|nanny|scheduler)\b"
    )
    files = Path(gpuflow.__file__).parent.rglob("*.py")
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == ["dask_internals.py"]


def test_what_a_worker_has(worker, seen):
    assert internals.thread_count(worker) == seen.nthreads == 1
    assert internals.memory_limit(worker) == seen.memory_limit > 0
    assert (internals.nanny_address(worker), seen.nanny) == (None, None)


def test_a_plugin_tells_its_own_end_from_the_workers(threaded_cluster, tmp_path):
    class Noting(WorkerPlugin):
        def teardown(self, worker):
            with (tmp_path / "closing").open("a") as file:
                print(internals.is_closing(worker), file=file)

    with threaded_cluster(1) as client:
        for name in ("removed", "left"):
            client.register_plugin(Noting(), name=name)
        client.unregister_worker_plugin("removed")
        plugins = internals.plugins(client.cluster.workers[0])
        assert ("removed" in plugins, type(plugins["left"]).__name__) == (False, "Noting")
    assert (tmp_path / "closing").read_text().split() == ["False", "True"]


def test_a_running_task_learns_that_it_is_cancelled(client):
    def task():
        is_cancelled = internals.cancellation_check(get_worker())
        if not is_cancelled():
            Event("running").set()
            wait_for(is_cancelled, 30)
            Event("noticed").set()

    future = client.submit(task)
    assert Event("running", client).wait(30)
    future.cancel()
    assert Event("noticed", client).wait(30)


def test_a_waiting_task_starts_once_its_resource_is_offered(client, worker, seen):
    future = client.submit(abs, -1, resources={"pass": 1})
    wait_for(lambda: client.cluster.scheduler.unrunnable)
    internals.run_on_loop(worker, internals.offer_resources(worker, {"pass": 1}))
    assert future.result(30) == 1

    seen.used_resources["pass"] = 1  # as while another run's task has it
    internals.run_on_loop(worker, internals.offer_resources(worker, {"pass": 1}))
    assert seen.used_resources["pass"] == 1


def test_an_event_has_arrived_when_it_is_delivered(client, worker):
    internals.run_on_loop(worker, internals.deliver_event(worker, "topic", "news"))
    assert [event for _, event in client.cluster.scheduler.get_events("topic")] == ["news"]


def test_metrics_reach_the_scheduler_and_stay_with_their_last_owner(client, worker, seen):
    first, second = {"a": lambda _: 1, "b": lambda _: 1}, {"b": lambda _: 2}
    internals.add_metrics(worker, first)
    internals.add_metrics(worker, second)
    client.sync(worker.heartbeat)
    wait_for(lambda: (seen.metrics.get("a"), seen.metrics.get("b")) == (1, 2), 30)
    internals.remove_metrics(worker, first)
    client.sync(worker.heartbeat)
    wait_for(lambda: (seen.metrics.get("a"), seen.metrics.get("b")) == (None, 2), 30)


def test_metrics_may_change_while_a_heartbeat_waits_for_one(client, worker):
    """Dask's own metric of the GPU is awaited, and a heartbeat that raises closes the worker."""
    columns = {"column": lambda _: 1}

    async def meanwhile(worker):
        change = internals.remove_metrics if "column" in worker.metrics else internals.add_metrics
        change(worker, columns)
        return 7

    internals.add_metrics(worker, {"awaited": meanwhile})
    try:
        assert [client.sync(worker.get_metrics)["awaited"] for _ in range(2)] == [7, 7]
    finally:
        internals.remove_metrics(worker, {"awaited": meanwhile, **columns})


def test_a_lost_scheduler_is_noticed(threaded_cluster):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        threaded_cluster(0) as client,
    ):
        assert internals.is_connected(client)
        client.sync(client.cluster.scheduler.close)
        wait_for(lambda: not internals.is_connected(client), 30)


def test_sampling_stacks_as_the_profiler_does_cannot_deadlock():
    code = """
import faulthandler, gc, sys, threading, time
import gpuflow.runtime.cluster.worker

def churn():
    while True:
        threading.Thread(target=time.sleep, args=[0.001]).start()

faulthandler.dump_traceback_later(30, exit=True)
gc.freeze()
gc.callbacks.append(lambda *_: time.sleep(0.001))  # Like Dask's, it lets other threads run.
gc.set_threshold(1)
threading.Thread(target=churn, daemon=True).start()
for _ in range(200):
    sys._current_frames()
gc.callbacks.clear()
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr

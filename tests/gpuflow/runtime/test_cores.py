"""Every core that a job may use gets a thread, and none gets two."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuflow.runtime.cluster import survey
from gpuflow.runtime.cluster.cores import even_share, place

FIRST, SECOND = frozenset(range(8)), frozenset(range(8, 16))
BOTH = FIRST | SECOND


@given(st.lists(st.frozensets(st.integers(0, 15), min_size=1), min_size=1, max_size=6))
def test_the_even_share_is_that_of_the_most_crowded_group(workers):
    """This is Hall's marriage theorem."""
    groups = [g for size in range(len(workers)) for g in combinations(workers, size + 1)]
    assert even_share(workers) == min(len(frozenset().union(*g)) // len(g) for g in groups)


@pytest.mark.parametrize(
    ("allowed", "near", "expected", "threads"),
    [
        (BOTH, [FIRST], [BOTH], 16),
        (BOTH, [FIRST, SECOND], [FIRST, SECOND], 8),
        (BOTH, [FIRST, FIRST, SECOND], [BOTH] * 3, 5),
        (BOTH, [FIRST, FIRST, SECOND, SECOND], [FIRST, FIRST, SECOND, SECOND], 4),
        (BOTH, [FIRST] * 4, [BOTH] * 4, 4),
        (BOTH, [FIRST, frozenset()], [BOTH] * 2, 8),
        ({6, 7, 8, 9}, [FIRST, SECOND], [{6, 7}, {8, 9}], 2),
        ({5, 6, 7, 8}, [FIRST, SECOND], [{5, 6, 7, 8}] * 2, 2),
        ({0, 1}, [SECOND], [{0, 1}], 2),
        ({0}, [FIRST, SECOND], [{0}, {0}], 0),
    ],
)
def test_a_worker_stays_near_its_gpu_if_that_loses_no_core(allowed, near, expected, threads):
    placed = place(frozenset(allowed), near)
    assert placed == expected
    assert even_share(placed) == threads


@pytest.mark.parametrize(
    ("workers", "limit", "threads"),
    [
        ([("a", FIRST), ("a", SECOND)], None, 8),
        ([("a", FIRST), ("a", FIRST), ("a", SECOND)], None, 4),
        ([("a", FIRST), ("a", BOTH)], None, 8),
        ([("a", FIRST), ("b", FIRST)], None, 8),
        ([("a", {0}), ("a", {0})], None, 1),
        ([("a", FIRST), ("a", SECOND)], 6, 3),
        ([("a", FIRST), ("a", SECOND)], 1, 1),
    ],
)
def test_the_threads_on_a_users_cluster(threaded_cluster, monkeypatch, workers, limit, threads):
    hosts, cores = map(iter, zip(*workers, strict=True))
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    if limit:
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(limit))
    monkeypatch.setattr(survey, "default_threads", lambda: limit)
    monkeypatch.setattr(survey, "own_cores", lambda: frozenset(next(cores)))
    with threaded_cluster(len(workers)) as client:
        monkeypatch.setattr(survey.socket, "gethostname", lambda: next(hosts, "client"))
        assert survey.survey(client, "cpu", None).threads == threads

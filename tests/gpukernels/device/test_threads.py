import multiprocessing
import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpukernels.device import threads


@given(length=st.integers(0, 500), grain=st.integers(1, 40), n_threads=st.integers(1, 4))
def test_spans_cover_everything_once(length, grain, n_threads):
    spans = []
    threads.for_each_span(lambda *span: spans.append(range(*span)), length, grain, n_threads)
    assert sorted(index for span in spans for index in span) == list(range(length))
    assert all(span.start % grain == 0 for span in spans)


def test_spans_run_side_by_side():
    meeting, arrivals = threading.Barrier(3, timeout=30), []
    threads.for_each_span(lambda start, stop: arrivals.append(meeting.wait()), 3, 1, 3)
    assert sorted(arrivals) == [0, 1, 2]


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.for_each_span(lambda start, stop: 1 / (start - 5), 8, 1, 2)


def test_a_threaded_copy_changes_byte_order_but_not_type(monkeypatch):
    monkeypatch.setattr(threads, "_BYTES_WORTH_A_THREAD", 16)
    source, target = np.arange(70, dtype=">u2").reshape(2, 35).T, np.zeros((35, 2), "<u2")
    threads.threaded_copy(target, source, 3)
    np.testing.assert_array_equal(target, source)
    with pytest.raises(TypeError):
        threads.threaded_copy(target, source.astype("u1"), 3)


def test_spans_may_be_cut_into_spans():
    found = []

    def outer(row, _):
        threads.for_each_span(lambda col, _: found.append((row, col)), 4, 1, 4)

    threads.for_each_span(outer, 4, 1, 4)
    assert sorted(found) == list(np.ndindex(4, 4))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_has_threads_of_its_own():
    test_spans_run_side_by_side()
    child = multiprocessing.get_context("fork").Process(target=test_spans_run_side_by_side)
    child.start()
    child.join()
    assert child.exitcode == 0

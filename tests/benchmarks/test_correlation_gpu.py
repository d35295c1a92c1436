import pytest

from tests.benchmarks.test_sift import report_of


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_times(tmp_path):
    report = report_of("correlation_gpu", tmp_path, "--check")
    assert [list(row) for row in report["tables"]["rigid"]] == [["contender"]] * 3
    assert report["targets"] == []

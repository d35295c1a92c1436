import pytest

from tests.benchmarks.test_sift import report_of

pytest.importorskip("pystackreg")


def test_cpu_contenders_agree(tmp_path):
    sizes = ("--side", "128", "--pairs", "2", "--repeats", "1")
    tables = report_of("correlation_cpu", tmp_path, *sizes)["tables"]
    assert list(map(len, tables.values())) == [3]


def test_quality_is_measured_for_every_method_and_scene(tmp_path):
    errors, statuses = report_of("correlation_quality", tmp_path, "--pairs", "2")["tables"].values()
    assert [0 < row["flat"] < 0.1 for row in errors] == [True] * 4
    assert [row["related"] for row in statuses] == [1] * 8

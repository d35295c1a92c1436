"""Each benchmark stops if a contender's data differ from those that were given."""

import json

import codecs_gpu
import histogram_job_gpu
import pytest
import writing


def tables_of(script, folder, *arguments):
    script.main([*map(str, arguments), "--json", str(folder / "report.json")])
    tables = json.loads((folder / "report.json").read_text())["tables"]
    return {title: len(rows) for title, rows in tables.items()}


def test_every_format_is_read_back_as_written(tmp_path):
    import feeding  # here, since a GPU host may lack hdf5plugin

    sizes = ["--frames", 20, "--rows", 8, "--cols", 16, "--repeats", 1, "--files", 120]
    assert tables_of(feeding, tmp_path, *sizes) == {"1 thread": 20, "2 threads": 20, "dry run": 2}


def test_both_writers_store_what_they_are_given(tmp_path):
    sizes = ["--chunks", 3, "--rows", 120, "--cols", 160, "--repeats", 1]
    assert tables_of(writing, tmp_path, *sizes) == {"two threads": 2}


@pytest.mark.cuda
def test_the_gpu_benchmarks_pass_their_checks(tmp_path):
    assert tables_of(codecs_gpu, tmp_path, "--check") == {"frames agree": 4}
    assert tables_of(histogram_job_gpu, tmp_path, "--check") == {"counts agree": 3}


def test_small_frames(tmp_path):
    import small_frames

    sizes = ["--frames", "6", "--rows", "4", "--cols", "4", "--repeats", "1"]
    assert tables_of(small_frames, tmp_path, *sizes) == {"CPU time": 4}

import json

import numpy as np
import pytest
import regions_accuracy
import regions_cpu
import regions_gpu
import regions_weights
from _cuts import STYLES

from gpukernels.paint import weights


def test_the_cpu_benchmark_compares_with_both_peers(tmp_path):
    pytest.importorskip("cc3d")
    sizes = ["--rows", "60", "--cols", "90", "--repeats", "1"]
    regions_cpu.main([*sizes, "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    for title, rows in report["tables"].items():
        peers = {"cc3d"} if "by value" in title else {"cc3d", "OpenCV"}
        assert peers | {"gpukernels"} <= {row["contender"] for row in rows}
    assert len(report["targets"]) == 2


@pytest.mark.parametrize("style", ["free shapes", "repeated tiles"])
def test_cuts_in_other_styles_are_painted_well(style):
    found = regions_accuracy.graded(STYLES[style](1001, 3)).percentages()
    assert found["pix"] >= 90
    assert found["sure_wrong"] <= 1


def test_the_fit_finds_the_cue_that_tells():
    cases = list(regions_weights.examples(STYLES["repeated tiles"](1, 2)))
    assert set(cases[0].in_company(weights.AT_FIRST_SIGHT, weights.IN_COMPANY, 1)) == {
        *weights.OF_THE_LINES,
        *weights.OF_THE_COMPANY,
    }
    truths = [c.guide_colours[c.regions] == c.colours[:, None] for c in cases]
    cues = [{"truth": truth, "nothing": 0 * truth} for truth in truths]
    found = regions_weights.regress(list(zip(cases, cues, strict=True)), {"truth": 1, "nothing": 1})
    assert found["truth"] > 4 > 1 >= found["nothing"]


def test_only_the_numbers_of_regions_may_differ():
    ours = np.array([[[1, 0, 2, 2]]])
    assert regions_gpu.same_regions(ours, np.array([[[9, 0, 4, 4]]]))
    for other in ([1, 0, 1, 1], [1, 0, 2, 3], [0, 1, 2, 2]):
        assert not regions_gpu.same_regions(ours, np.array([[other]]))


@pytest.mark.cuda
def test_the_gpu_check_passes_and_gives_no_rates(tmp_path):
    regions_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["data"] for row in report["tables"]["labels agree"]] == ["line art", "50% noise"]
    assert report["targets"] == []


@pytest.mark.parametrize(
    ("name", "key", "least"),
    [
        ("dwanko", 0, {"seg": 95, "pix": 99.9, "sure": 70}),
        ("laughing_girl", 0, {"seg": 95, "pix": 99.9, "sure": 90}),
        ("children", 5, {"seg": 82.5, "pix": 98.5, "sure": 60}),
    ],
)
def test_hand_drawn_cuts_from_one_key(sample_data, name, key, least):
    cut, _ = regions_accuracy.read_cut(sample_data(f"paint/{name}"))
    found = regions_accuracy.graded(cut, key).percentages()
    assert {measure: found[measure] for measure in least if found[measure] < least[measure]} == {}
    assert found["sure_wrong"] <= 3

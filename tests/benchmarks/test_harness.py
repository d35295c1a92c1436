import json
import os

import numpy as np
import pytest
from _harness import CAN_PIN, Contender, Report, Timing, argument_parser, one_core, race


def test_contenders_warm_up_and_then_take_turns():
    calls = []
    contenders = {
        "a": Contender(lambda: calls.append("a"), prepare=lambda: calls.append("-"), warm_ups=2),
        "b": Contender(lambda: calls.append("b")),
    }
    timings = race(contenders, repeats=3)
    assert "".join(calls) == "-a-ab" + "-ab" * 3
    assert [len(timing.seconds) for timing in timings.values()] == [3, 3]


def test_different_answers_stop_the_race_even_in_a_shared_output():
    out = np.zeros(3)
    contenders = {
        "ones": Contender(lambda: out.fill(1), answer=lambda: out),
        "twos": Contender(lambda: out.fill(2), answer=lambda: out),
    }
    with pytest.raises(SystemExit, match="'twos' and 'ones' give different answers"):
        race(contenders, repeats=2)


def test_median_and_spread():
    assert Timing((1.0, 4.0, 2.0)).figures() == {"median_s": 2.0, "spread_percent": 150.0}


@pytest.mark.skipif(not CAN_PIN, reason="this system cannot pin a thread")
def test_one_core_gives_the_others_back():
    before = os.sched_getaffinity(0)
    with one_core():
        assert len(os.sched_getaffinity(0)) == 1
    assert os.sched_getaffinity(0) == before


def test_targets_say_whether_they_are_met(tmp_path, capsys):
    report = Report("title", {}, {})
    report.at_least("fast", 1.4, 1.5)
    report.at_most("small", 1.0, 1.1)
    report.publish(tmp_path / "report.json")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "MISSED  fast: 1.400 (target: at least 1.5)",
        "MET     small: 1.000 (target: at most 1.1)",
    ]
    targets = json.loads((tmp_path / "report.json").read_text())["targets"]
    assert [target["met"] for target in targets] == [False, True]


@pytest.mark.parametrize("flags", [["--frames", "0"], ["--json", "no/such/folder.json"]])
def test_bad_flags_are_refused_before_any_work(flags, capsys):
    with pytest.raises(SystemExit):
        argument_parser("", frames=1).parse_args(flags)
    assert f"not {flags[1]!r}" in capsys.readouterr().err

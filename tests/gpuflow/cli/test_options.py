"""Each job's command and its function offer the same options, with the same defaults."""

import inspect
import re

import pytest

import gpuflow
from gpuflow.cli import _parser
from gpuflow.runtime.api.options import Options

FUNCTIONS = {
    "ingest": "ingest",
    "pedestal": "measure_pedestal",
    "histogram": "pixel_histogram",
    "fit-peaks": "fit_peaks",
    "fit-scurves": "fit_scurves",
    "calibrate": "calibrate_frames",
    "clusters": "find_clusters",
    "score-poses": "score_poses",
    "track-pose": "track_pose",
    "drainage": "measure_drainage",
    "streamlines": "trace_streamlines",
    "hillslopes": "measure_hillslopes",
    "keypoints": "find_keypoints",
    "align": "align_stack",
    "warp": "warp_stack",
    "label": "label_regions",
    "paint": "paint_frames",
}
COMMANDS = _parser()._subparsers._group_actions[0].choices
FOR_THE_READER = {"shape", "dtype", "offset", "frame_header", "channel"}
FOR_THE_COMMAND = {"help", "source", "out", "range", "export", *FOR_THE_READER}
FOR_PYTHON = {"client", "transform", "xmin", "xmax"}


def defaults_of(command):
    parameters = inspect.signature(getattr(gpuflow, FUNCTIONS[command])).parameters.values()
    return vars(Options()) | {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def test_every_job_is_listed():
    assert {name for name in COMMANDS if "--dry-run" in COMMANDS[name].format_help()} == {
        *FUNCTIONS
    }


@pytest.mark.parametrize("command", FUNCTIONS)
def test_every_flag_reaches_a_keyword_and_every_keyword_has_a_flag(command):
    flags = {action.dest for action in COMMANDS[command]._actions}
    assert flags - FOR_THE_COMMAND == defaults_of(command).keys() - FOR_PYTHON


@pytest.mark.parametrize("command", FUNCTIONS)
def test_the_help_states_the_real_defaults(command):
    defaults = defaults_of(command)
    for action in COMMANDS[command]._actions:
        if action.dest in defaults and action.default is not None:
            assert action.default == defaults[action.dest], action.dest
        stated = re.search(r"default: ([\d.]+)(\)|,|$)", action.help or "")
        if stated and defaults[action.dest] is not None:
            assert float(stated[1]) == defaults[action.dest], action.dest

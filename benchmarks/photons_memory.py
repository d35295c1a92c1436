"""The peak memory of the commands calibrate and clusters, for a short run and for a long one.

The inputs are those of whole_jobs.py, in a temporary folder (see TMPDIR).
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from _harness import Report, argument_parser, describe_machine, usage_of
from _jobs import JOBS, Sources

TARGET_MEMORY_GROWTH = 1.1
_LONGER_BY = 4


def peak_bytes(name: str, n_frames: int) -> int:
    """In one process. Compiling takes memory too, so the first run does not count."""
    with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
        job = JOBS[name][0](Path(scratch), n_frames, Sources())
        command = [*map(str, job.ours), "--workers", "0", "--overwrite"]
        usage_of([*command, "--frames", "0", "2"])
        return usage_of(command).peak_bytes


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    settings = vars(argument_parser(__doc__, calibrate=500, clusters=3000).parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Memory of calibrated frames and clusters", describe_machine(), settings)
    for name, short in settings.items():
        peaks = {n: peak_bytes(name, n) for n in (short, _LONGER_BY * short)}
        for n_frames, peak in peaks.items():
            report.add_row("peak memory", command=name, frames=n_frames, peak_mb=peak / 1e6)
        growth = peaks[_LONGER_BY * short] / peaks[short]
        report.at_most(f"{name}, memory for {_LONGER_BY}x the frames", growth, TARGET_MEMORY_GROWTH)
    report.publish(json_path)


if __name__ == "__main__":
    main()

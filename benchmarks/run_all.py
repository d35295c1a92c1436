"""Run every benchmark, and write each one's JSON and one page of Markdown tables.

A benchmark that fails, as for want of its peer, or hangs, is listed and does not stop the others.
Those named *_gpu run only if there is a GPU.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from _harness import cell
from _scaling import NEEDS, model

from gpukernels.device import find_gpus

_NOT_ABOUT_SPEED = ("correlation_quality", "regions_accuracy", "regions_weights", "sift_quality")
_NEED_DATA = ("pose_real",)
SCRIPTS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
    if path.stem not in ("run_all", *_NOT_ABOUT_SPEED, *_NEED_DATA)
}


def markdown(name: str, report: Mapping[str, Any]) -> Iterator[str]:
    """The lines of one report."""
    yield f"## {report['benchmark']}\n"
    settings = ", ".join(f"{key} {cell(value)}" for key, value in report["settings"].items())
    yield f"`benchmarks/{name}.py`{f': {settings}' if settings else ''}\n"
    for title, rows in report["tables"].items():
        yield f"{title[0].upper()}{title[1:]}:\n"
        yield from table(rows)


def page(reports: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Every target in one table, as docs/benchmarks.md shows them, and then each report."""
    targets = [
        {
            "script": f"`{name}`",
            "figure": target["name"],
            "measured": target["measured"],
            "target": f"{target['bound']} {target['target']:g}",
            "met": "yes" if target["met"] else "**no**",
        }
        for name, report in reports.items()
        for target in report["targets"]
    ]
    if targets:
        yield from ("## Targets\n", *table(targets))
    for name, report in reports.items():
        yield from markdown(name, report)
    if set(NEEDS) <= reports.keys():
        yield "## A model of scaling, not a measurement\n"
        yield from table(list(model(reports)))


def table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Numbers are aligned to the right."""
    yield f"| {' | '.join(name.replace('_', ' ') for name in rows[0])} |"
    yield f"|{'|'.join('---' if isinstance(v, str) else '--:' for v in rows[0].values())}|"
    yield from (f"| {' | '.join(map(cell, row.values()))} |" for row in rows)
    yield ""


def succeeds(command: Sequence[object], seconds: float) -> bool:
    """One that outlasts `seconds` is killed, with all that it has started."""
    process = psutil.Popen([str(word) for word in command])
    try:
        return bool(process.wait(seconds) == 0)
    except psutil.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        return False


def write_page(folder: Path) -> None:
    """From the reports that it holds."""
    reports = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    (folder / "tables.md").write_text("\n".join(page(reports)))


def main(argv: Sequence[str] | None = None) -> int:
    """Run them, and return 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="benchmark-results", metavar="FOLDER")
    parser.add_argument(
        "--only",
        nargs="*",
        choices=SCRIPTS,
        metavar="NAME",
        help="run just these; the page also takes the other JSON files that the folder holds",
    )
    parser.add_argument("--minutes", type=float, default=45, help="the most for one benchmark")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    possible = [name for name in SCRIPTS if find_gpus() or not name.endswith("_gpu")]
    failed = []
    for name in possible if options.only is None else options.only:
        figures = options.out / f"{name}.json"
        figures.unlink(missing_ok=True)
        if not succeeds([sys.executable, SCRIPTS[name], "--json", figures], 60 * options.minutes):
            figures.unlink(missing_ok=True)
            failed.append(name)
        write_page(options.out)  # An interruption then loses only the script that is running.
    write_page(options.out)
    print(f"Wrote {options.out / 'tables.md'}.", *(f"{name} FAILED." for name in failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

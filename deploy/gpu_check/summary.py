"""The check's report as text. It is short, since a remote host may return only its last output."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Entry = dict[str, Any]

MOST_CHARACTERS = 11_000
_MOST_FOR_TARGETS = 3500
_MOST_FOR_SKIPS = 600
_MOST_FOR_A_FAILURE = 1500
_LEAST_FOR_A_FAILURE = 450
_LAST_LOG_LINES = 15
_SANITIZER_LINE = re.compile(r"^={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(.*\w.*)", re.MULTILINE)


def step_line(entry: Entry) -> str:
    """A step's status and time, the count of its tests, and why it did not pass."""
    notes = [entry["reason"], _tally(entry["tests"]) if "tests" in entry else None]
    line = "{status:8}{name:27}{seconds:6.1f} s  ".format(**entry) + "; ".join(filter(None, notes))
    return line.rstrip()


def failures(entries: Iterable[Entry], out: Path, room: int) -> str:
    """What went wrong in these steps, in at most `room` characters."""
    found = [text for e in entries if e["status"] == "failed" for text in _failures_of(e, out)]
    last_line = "{} more are in the logs."
    room -= len(last_line) + 10
    shown = found[: max(0, room // _LEAST_FOR_A_FAILURE)]
    each = min(_MOST_FOR_A_FAILURE, room // (len(shown) or 1)) - len("\n\n")
    texts = [_clipped(text, each) for text in shown]
    if len(found) > len(shown):
        texts.append(last_line.format(len(found) - len(shown)))
    return "\n\n".join(texts)


def summary(report: dict[str, Any], out: Path) -> str:
    """Failures, skipped tests, targets, steps and the verdict, which comes last."""
    steps = report["steps"]
    parts = [
        _clipped("\n".join(_skips(steps)), _MOST_FOR_SKIPS),
        _clipped("\n".join(_targets(steps)), _MOST_FOR_TARGETS),
        "\n".join(map(step_line, steps)),
        _verdict(report, out),
    ]
    rest = "\n\n".join(filter(None, parts))
    heading = "\n==== Summary ===="
    room = MOST_CHARACTERS - len(heading) - len(rest) - len("\n\n") * 2
    return "\n\n".join(filter(None, [heading, failures(steps, out, room), rest]))


def _tally(tests: dict[str, Any]) -> str:
    counts = {name: n if isinstance(n, int) else len(n) for name, n in tests.items()}
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in counts.items() if n)


def _failures_of(entry: Entry, out: Path) -> list[str]:
    heading = f"-- {entry['name']}:"
    log = (out / entry["log"]).read_text(errors="replace")
    tests = entry.get("tests", {})
    found = []
    if findings := _SANITIZER_LINE.findall(log):
        found.append("\n".join([f"{heading} compute-sanitizer says", *findings]))
    if unfinished := tests.get("unfinished"):
        found.append("\n".join([f"{heading} still running when it was stopped", *unfinished]))
    # One fault often fails every case of a test, which would crowd out the other faults.
    cases: dict[str, list[str]] = {}
    for name in tests.get("failed", {}):
        cases.setdefault(name.partition("[")[0], []).append(name)
    for first, *others in cases.values():
        more = f" (and {len(others)} more of its cases)" if others else ""
        found.append(f"{heading} {first}{more}\n{tests['failed'][first]}")
    last_lines = log.strip().splitlines()[-_LAST_LOG_LINES:]
    return found or ["\n".join([f"{heading} {entry['reason']}", *last_lines])]


def _skips(steps: list[Entry]) -> Iterable[str]:
    skipped = {k: v for step in steps for k, v in step.get("tests", {}).get("skipped", {}).items()}
    for reason, count in Counter(skipped.values()).most_common():
        yield f"{count} skipped: {reason}"


def _targets(steps: list[Entry]) -> Iterable[str]:
    for step in steps:
        for target in step.get("result", {}).get("targets", []):
            figures = "{name}: {measured:.4g} (target: {bound} {target:g})".format(**target)
            yield f"{'MET' if target['met'] else 'MISSED':8}{step['name']}: {figures}"


def _verdict(report: dict[str, Any], out: Path) -> str:
    failed = [step["name"] for step in report["steps"] if step["status"] == "failed"]
    if gpus := report["gpus"]:
        names = ", ".join(card["name"] for card in gpus["cards"])
        found = f"GPUs: {names}; driver {gpus['driver']}"
    else:
        found = "No real GPU was found, so nothing was checked."
    if not report["finished"]:
        verdict = "INTERRUPTED"
    elif not report["passed"]:
        verdict = f"FAILED ({', '.join(failed)})"
    else:
        verdict = f"PASSED (only {', '.join(report['only'])})" if report["only"] else "PASSED"
    return f"{found}\n{verdict}. The report and logs are in {out}"


def _clipped(text: str, most: int) -> str:
    """Without its middle, since a traceback starts with the place and ends with the error."""
    gap = "\n[...]\n"
    half = (most - len(gap)) // 2
    return text if len(text) <= most else text[:half] + gap + text[-half:]

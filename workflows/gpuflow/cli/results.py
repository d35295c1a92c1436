"""The commands that look at a result."""

import argparse
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gpuflow
from gpuflow.cli.sources import description_rows
from gpuflow.jobs._arguments import Commands, add_command

_LONGEST_VALUE = 100


def add_commands(commands: Commands) -> None:
    """Add ``info``, ``plot`` and ``export``."""
    parser = add_command(commands, "info", _info)
    parser.add_argument("result", metavar="PATH", help="a result, or frames in any format")
    parser.add_argument("--verify", action="store_true", help="read every chunk's checksum")

    parser = add_command(commands, "plot", _plot)
    parser.add_argument("result", metavar="RESULT")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="PNG, PDF or SVG (default: RESULT's name with .png)"
    )
    parser.add_argument(
        "--pixel",
        type=int,
        nargs=2,
        action="append",
        metavar=("ROW", "COL"),
        help="show this pixel's spectrum; may be repeated",
    )
    parser.add_argument(
        "--frame", type=int, action="append", metavar="N", help="show this frame; may be repeated"
    )
    parser.add_argument("--source", metavar="FRAMES", help="the job's input, if it has moved")
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")

    parser = add_command(commands, "export", _export)
    parser.add_argument("result", metavar="RESULT")
    parser.add_argument(
        "dest", metavar="DEST", help="a file, whose suffix chooses the format, or a folder"
    )
    parser.add_argument(
        "--array", action="append", metavar="NAME", help="export this array; may be repeated"
    )
    parser.add_argument(
        "--format", help="of the files in a folder, such as png, or of a track's table, such as dlc"
    )
    parser.add_argument("--source", metavar="FRAMES", help="a movie's frames, if they have moved")
    parser.add_argument("--palette", metavar="FILE", help="recolour painted cels with this palette")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")


def _info(arguments: argparse.Namespace) -> None:
    """Describe a result and how it was made, or a source as the jobs will read it."""
    from gpuflow.io.result import ResultStore

    store = ResultStore(arguments.result)
    if (attributes := store.attributes()) is None:
        _describe_source(arguments.result, verify=arguments.verify)
        return
    if "workflow" not in attributes:
        raise gpuflow.InputError(f"{store.location} is half deleted; run its command again.")
    source = attributes["input"]
    rows = [
        ("Parameters", _pairs(attributes["parameters"])),
        ("Input", f"{source['location']} ({_by(source['shape'])} {source['dtype']})"),
        *description_rows(attributes.get("description", {})),
    ]
    state = "unfinished; run its command again to resume it"
    if attributes["complete"]:
        result = gpuflow.open_result(store.location, verify=arguments.verify)
        state = "complete, all checksums good" if arguments.verify else "complete"
        for index, (name, array) in enumerate(sorted(result.data_vars.items())):
            dims = ", ".join(f"{dim}: {size}" for dim, size in array.sizes.items())
            rows.append(("" if index else "Arrays", f"{name} ({dims}) {array.dtype}"))
        rows += _summary(attributes["summary"])
        rows += _provenance(attributes)
    _print(f"{store.location}: {attributes['workflow']} result, {state}", rows)


def _describe_source(path: str, *, verify: bool) -> None:
    from gpuflow.io.readers.dispatch import open_stored
    from gpuflow.io.readers.interpreting import channel_names, interpreted

    stored = open_stored(path)
    source = interpreted(stored)
    for first in range(0, source.shape[0], source.chunks[0]) if verify else ():
        source.fetch((slice(first, min(first + source.chunks[0], source.shape[0])),))
    read_as = "" if source.dtype == stored.dtype else f", read as {source.dtype}"
    n_frames, *frame = source.shape
    rows = [("Frames", f"{n_frames:,} of {_by(frame)} {stored.dtype}{read_as}")]
    if frame[2:] and not source.description.channels:
        rows.append(("Colour", ", ".join(channel_names(source))))
    rows.append(("Chunks", _by(list(source.chunks))))
    rows += description_rows(stored.with_stored_marks().description.summary(is_brief=True))
    rows += [("Warning", warning) for warning in source.warnings]
    _print(f"{source.location}: frames{', all of which can be read' if verify else ''}", rows)


def _print(heading: str, rows: list[tuple[str, str]]) -> None:
    print(heading)
    for label, text in rows:
        # A file's own text must not steer the terminal.
        print(f"  {label:<12}{''.join(c if c.isprintable() else repr(c)[1:-1] for c in text)}")


def _summary(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    import pandas as pd

    lines = []
    for name, fact in summary.items():
        label = name.replace("_", " ")
        if fact and isinstance(fact, list) and all(isinstance(row, dict) for row in fact):
            table = pd.DataFrame(fact).to_string(index=False, float_format="{:.6g}".format)
            lines += [f"{label}:", *(f"  {line}" for line in table.splitlines())]
        else:
            lines.append(f"{label}: {_pairs(fact) if isinstance(fact, dict) else _short(fact)}")
    return (("" if index else "Summary", line) for index, line in enumerate(lines))


def _provenance(attributes: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    devices = ", ".join(f"{n} x {name}" for name, n in Counter(attributes["devices"]).items())
    fallback = attributes["cpu_fallback"]
    yield "Devices", f"{devices}, as {fallback}" if fallback else devices
    for each in attributes.get("decoders", ()):
        place = "GPU" if each["decoder"] == "gpu" else "host"
        ratio = "" if each["speed_up"] is None else f" ({each['speed_up']:.3g}x the host's speed)"
        yield "Decoding", f"{each['stage']}: on the {place}, as {each['reason']}{ratio}"
    work = ("units", "units_reused", "tasks", "merge_levels")
    yield "Work", _pairs({name: attributes[name] for name in work})
    spent = attributes["task_seconds"].items()
    yield "Task time", ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in spent)
    yield "Finished", f"{attributes['finished']}, after {attributes['seconds']:.1f} s"
    yield "Versions", _pairs({"format": attributes["format_version"], **attributes["versions"]})
    for warning in attributes["warnings"]:
        yield "Warning", warning


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_short(value)}" for name, value in values.items())


def _short(value: object) -> str:
    text = str(float(f"{value:.8g}") if isinstance(value, float) else value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _by(shape: list[int]) -> str:
    return " x ".join(map(str, shape))


def _plot(arguments: argparse.Namespace) -> None:
    """Draw the picture that suits a result."""
    from gpuflow.io.paths import absolute, is_local

    result = gpuflow.open_result(arguments.result)
    location = absolute(arguments.result)
    beside = Path(location if is_local(location) else location.rpartition("/")[2])
    picture = Path(arguments.output or f"{str(beside).removesuffix('.zarr')}.png")
    pixels = arguments.pixel and [tuple(pixel) for pixel in arguments.pixel]
    gpuflow.plot(
        result,
        picture,
        overwrite=arguments.overwrite,
        pixels=pixels,
        frames=arguments.frame,
        source=arguments.source,
    )
    print(f"Wrote {picture}")


def _export(arguments: argparse.Namespace) -> None:
    """Write a result in a format that other programs read."""
    options = {"arrays": arguments.array, "format": arguments.format, "source": arguments.source}
    options["palette"] = arguments.palette
    files = gpuflow.export(
        arguments.result, arguments.dest, overwrite=arguments.overwrite, **options
    )
    _say_written(files, arguments.dest)


def run_and_export(arguments: argparse.Namespace) -> int:
    """Run a job's command with ``--export``. A destination that cannot work is refused first."""
    from gpuflow.io.exporters.target import Target
    from gpuflow.io.paths import absolute

    dest, out = arguments.export, arguments.out
    target = Target(dest, arguments.overwrite)
    if Path(absolute(dest)).is_relative_to(absolute(out)):
        raise gpuflow.InputError(f"Cannot export to {dest}, which is within the result {out}.")
    if target.suffix:
        target.require_free(target.path)
    folder = target.path.parent.resolve()
    if not (folder.is_dir() or folder in Path(absolute(out)).parents):  # The job makes those.
        raise gpuflow.InputError(f"{folder} does not exist; create it or choose another folder.")
    status = int(arguments.command(arguments) or 0)
    if status or arguments.dry_run:
        return status
    try:
        files = gpuflow.export(out, dest, overwrite=arguments.overwrite)
    except gpuflow.InputError as error:
        again = shlex.join(["gpuflow", "export", out])
        raise gpuflow.InputError(f"{error} The result is stored, for: {again} DEST") from error
    if not arguments.quiet:
        _say_written(files, dest)
    return 0


def _say_written(files: list[Path], dest: str) -> None:
    print(f"Wrote {files[0]}" if len(files) == 1 else f"Wrote {len(files)} files to {dest}")

"""The commands that look at the machine or at a result."""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gpuflow
from gpuflow.cli.arguments import Commands, add_command


def add_commands(commands: Commands) -> None:
    """Add ``devices``, ``info`` and ``plot``."""
    add_command(commands, "devices", _devices)

    parser = add_command(commands, "info", _info)
    parser.add_argument("result", metavar="RESULT")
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
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")


def _devices(arguments: argparse.Namespace) -> None:
    """List the GPUs and CPU cores that jobs would use."""
    from gpukernels.device import GpuUnavailableError, find_gpus, probe_gpu
    from gpukernels.device.threads import default_threads

    for gpu in find_gpus():
        memory = "memory shared with the host"
        if gpu.free_memory is not None and gpu.total_memory is not None:
            memory = f"{gpu.free_memory / 2**30:.1f} of {gpu.total_memory / 2**30:.1f} GiB free"
        capability = ".".join(map(str, gpu.capability))
        print(f"GPU {gpu.selector}: {gpu.name}, compute capability {capability}, {memory}")
    print(f"CPU: {default_threads()} threads")
    try:
        print(f"Jobs will use GPUs: a test kernel ran on {probe_gpu().name}.")
    except GpuUnavailableError as error:
        print(f"Jobs will use the CPU: {error}.")


def _info(arguments: argparse.Namespace) -> None:
    """Describe a result: its arrays, and how it was made."""
    from gpuflow.io.result import ResultStore

    store = ResultStore(arguments.result)
    attributes = store.require_attributes()
    source = attributes["input"]
    rows = [
        ("Parameters", _pairs(attributes["parameters"])),
        ("Input", f"{source['location']} ({_by(source['shape'])} {source['dtype']})"),
    ]
    state = "unfinished; run its command again to resume it"
    if attributes["complete"]:
        result = gpuflow.open_result(store.location, verify=arguments.verify)
        state = "complete, all checksums good" if arguments.verify else "complete"
        for index, (name, array) in enumerate(sorted(result.data_vars.items())):
            dims = ", ".join(f"{dim}: {size}" for dim, size in array.sizes.items())
            rows.append(("" if index else "Arrays", f"{name} ({dims}) {array.dtype}"))
        rows += _provenance(attributes)
    print(f"{store.location}: {attributes['workflow']} result, {state}")
    for label, text in rows:
        print(f"  {label:<12}{text}")


def _provenance(attributes: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    devices = ", ".join(f"{n} x {name}" for name, n in Counter(attributes["devices"]).items())
    fallback = attributes["cpu_fallback"]
    yield "Devices", f"{devices}, as {fallback}" if fallback else devices
    work = ("units", "units_reused", "tasks", "merge_levels")
    yield "Work", _pairs({name: attributes[name] for name in work})
    yield "Finished", f"{attributes['finished']}, after {attributes['seconds']:.1f} s"
    yield "Versions", _pairs({"format": attributes["format_version"], **attributes["versions"]})
    for warning in attributes["warnings"]:
        yield "Warning", warning


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _by(shape: list[int]) -> str:
    return " x ".join(map(str, shape))


def _plot(arguments: argparse.Namespace) -> None:
    """Draw a result: for a histogram, its count map and chosen pixels' spectra."""
    from gpuflow.io.paths import absolute, is_local

    result = gpuflow.open_result(arguments.result)
    location = absolute(arguments.result)
    beside = Path(location if is_local(location) else location.rpartition("/")[2])
    picture = Path(arguments.output or f"{str(beside).removesuffix('.zarr')}.png")
    if picture.exists() and not arguments.overwrite:
        raise gpuflow.InputError(f"{picture} exists; use --overwrite, or name another with -o.")
    pixels = arguments.pixel and [tuple(pixel) for pixel in arguments.pixel]
    try:
        gpuflow.plot(result, picture, pixels=pixels)
    except (ValueError, RuntimeError) as error:
        if not isinstance(error, gpuflow.GpuflowError):
            gpuflow.open_result(location, verify=True)  # Zarr does not say which chunk failed.
        raise
    print(f"Wrote {picture}")

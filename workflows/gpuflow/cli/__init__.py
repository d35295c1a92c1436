"""The ``gpuflow`` command. Heavy packages are imported only by the command that runs."""

import argparse
import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from gpuflow import GpuflowError, GpuflowWarning, __version__
from gpuflow.cli import demo, devices, results
from gpuflow.jobs import families
from gpuflow.jobs._arguments import Parser

__all__ = ["main"]

_BAD_INPUT = 2
_INTERRUPTED = 130
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if argv is None:  # The process is ours.
        # Each of OpenBLAS's threads would spin for a tenth of a second after its import.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
        # Collecting the objects that imports make, and again at exit, is a fifth of a small job.
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        logging.getLogger("asyncio").addFilter(_is_not_a_lost_connection)
    arguments = _parser().parse_args(argv)
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        _complain("interrupted; run the same command again, without --overwrite, to resume.")
        return _INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    from gpukernels.device import DeviceError

    with warnings.catch_warnings(action="default", category=GpuflowWarning):
        warnings.showwarning = lambda message, *details: _complain(f"warning: {message}")
        try:
            if getattr(arguments, "export", None) is not None:
                return results.run_and_export(arguments)
            return int(arguments.command(arguments) or 0)
        except (GpuflowError, DeviceError) as error:
            _complain(f"error: {error}")
        except OSError as error:
            _complain(f"error: {error}; put that right and run the same command again to resume.")
        except MemoryError:
            _complain("error: out of memory; give a lower --memory-limit, or free some memory.")
    return _BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="gpuflow", description="Heavy imaging jobs on every GPU you have.")
    parser.add_argument("--version", action="version", version=f"gpuflow {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for family in families():
        family.add_commands(commands)
    for module in (results, devices, demo):
        module.add_commands(commands)
    return parser


def _is_not_a_lost_connection(record: logging.LogRecord) -> bool:
    """Dask leaves such errors unretrieved when workers die during a broadcast. The run copes."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "CommClosedError")


def _complain(message: str) -> None:
    print(f"gpuflow: {message}", file=sys.stderr)

"""Arguments that several commands share."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextvars import copy_context
from inspect import signature
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import gpuflow

if TYPE_CHECKING:
    from gpuflow.io.source import Source

Commands: TypeAlias = "argparse._SubParsersAction[Any]"
Command: TypeAlias = Callable[[argparse.Namespace], int | None]


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a like-named option is added.
        super().__init__(allow_abbrev=False, **settings)
        # Before Python 3.13, -1e3 is taken for an option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")

    def error(self, message: str) -> NoReturn:
        """Exit with status 2."""
        self.exit(2, f"gpuflow: error: {message}; see '{self.prog} --help'.\n")


def add_job(
    commands: Commands, name: str, command: Command, add_arguments: Callable[[Any], None]
) -> None:
    """Add a command that runs a job, with its own arguments and then those of every job."""
    parser = add_command(commands, name, command)
    add_arguments(parser)
    _add_run_options(parser)


def add_command(commands: Commands, name: str, command: Command) -> argparse.ArgumentParser:
    """Add a command, described by its function's docstring."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=command.__doc__, description=command.__doc__
    )
    parser.set_defaults(command=command)
    return parser


def add_frames(parser: argparse.ArgumentParser, name: str) -> None:
    """The source and the output of a job on frames."""
    parser.add_argument(
        "source",
        metavar=name,
        help="a Zarr store, a file (HDF5, TIFF, CBF, MRC, npy, ...), or a folder or glob of images",
    )
    parser.add_argument("out", metavar="OUT", help="the Zarr store to write")
    binary = parser.add_argument_group("headerless binary input")
    binary.add_argument("--shape", type=int, nargs=2, metavar=("ROWS", "COLS"), help="of a frame")
    binary.add_argument("--dtype", help="such as uint16, or '>u2' for big-endian")
    binary.add_argument("--offset", type=int, default=0, metavar="BYTES", help="to skip first")
    binary.add_argument(
        "--frame-header", type=int, default=0, metavar="BYTES", help="to skip before each frame"
    )
    add_channel(parser)


def add_channel(parser: argparse.ArgumentParser) -> None:
    """For a source that may have several."""
    parser.add_argument(
        "--channel", metavar="C", help="take this channel: a name, or a number from 0"
    )


def frames_of(arguments: argparse.Namespace) -> "Source":
    """The source that `add_frames` described."""
    shape = arguments.shape and tuple(arguments.shape)
    return gpuflow.open_frames(
        arguments.source,
        frame_shape=shape,
        dtype=arguments.dtype,
        offset=arguments.offset,
        frame_header=arguments.frame_header,
    )


def add_device_and_workers(parser: "argparse._ActionsContainer") -> None:
    """Where to run on this machine."""
    parser.add_argument(
        "--device",
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="gpu uses GPUs or fails; auto, the default, takes them if they work",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="local workers to start; 0 runs in this process"
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    add_device_and_workers(group)
    add = group.add_argument
    add("--scheduler", metavar="ADDRESS", help="use this Dask scheduler")
    add("--scheduler-file", metavar="FILE", help="use the Dask scheduler that this file names")
    add("--memory-limit", metavar="SIZE", help="host memory per worker, such as 8GB")
    add(
        "--no-tls",
        dest="tls",
        action="store_false",
        help="start the local cluster without TLS: faster merges, but open to this machine's users",
    )
    add(
        "--no-dashboard",
        dest="dashboard",
        action="store_false",
        help="start the local cluster without Dask's dashboard",
    )
    add(
        "--checkpoint-every",
        type=float,
        metavar="SECONDS",
        help="how often tasks save their work (default: 60)",
    )
    add("--dry-run", action="store_true", help="print the plan and write nothing")
    add("--overwrite", action="store_true", help="start afresh, replacing an earlier result")
    add(
        "--export",
        metavar="DEST",
        help="then write this file or folder as 'gpuflow export' does; --overwrite applies to it",
    )
    add("--report", metavar="FILE.html", help="save Dask's performance report")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run_job(
    job: Callable[..., object],
    source: object,
    arguments: argparse.Namespace,
    also_read: Sequence[str | None] = (),
    /,
    **converted: Any,
) -> None:
    """Call a workflow's function with the arguments that are named like its keywords.

    Those that were not given keep the function's defaults. `converted` ones take precedence, and
    `also_read` names the files that they came from.
    """
    from gpuflow.io.lazy_files import files_behind
    from gpuflow.runtime.submission import CURRENT, Controls

    own = [p.name for p in signature(job).parameters.values() if p.kind is p.KEYWORD_ONLY]
    keywords = {*own, "channel", *gpuflow.RunOptions.__annotations__}
    given = {
        k: value for k, value in vars(arguments).items() if k in keywords and value is not None
    }
    context = copy_context()
    context.run(CURRENT.set, Controls(opens_result=False, other_files=files_behind(*also_read)))
    outcome = context.run(job, source, arguments.out, **given | converted)
    if arguments.dry_run:
        print(outcome)


def number_or_text(text: str) -> float | str:
    """For an argument that may also be a file or a word."""
    try:
        return float(text)
    except ValueError:
        return text

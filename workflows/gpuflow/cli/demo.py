"""The ``demo`` command."""

import argparse
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from gpuflow._families import FAMILIES
from gpuflow.jobs._arguments import Commands, add_command, add_device_and_workers


def add_commands(commands: Commands) -> None:
    """Add ``demo``."""
    parser = add_command(commands, "demo", _demo)
    parser.add_argument(
        "family",
        nargs="?",
        default="histogram",
        choices=(*FAMILIES, "all"),
        help="what to show (default: histogram)",
    )
    parser.add_argument(
        "-o", "--output", default="gpuflow-demo", metavar="FOLDER", help="default: gpuflow-demo"
    )
    add_device_and_workers(parser)


def _demo(arguments: argparse.Namespace) -> None:
    """Run a workflow on generated data on a local cluster, check the result and draw it."""
    from gpuflow.runtime.cluster.clients import local_client
    from gpuflow.runtime.planning.resources import local_resources

    folder = Path(arguments.output)
    folder.mkdir(parents=True, exist_ok=True)
    resources = local_resources(arguments.device, arguments.workers, None)
    with ExitStack() as stack:
        options: dict[str, Any] = {"device": arguments.device, "overwrite": True}
        if resources.in_process:
            options["workers"] = 0
        else:  # Jobs this small would otherwise run in this process, with no dashboard to see.
            options["client"] = stack.enter_context(local_client(resources))
        for family in FAMILIES if arguments.family == "all" else [arguments.family]:
            result, picture = import_module(f"gpuflow.jobs._demos.{family}").demo(folder, **options)
            print(f"Result:  {result}\nPicture: {picture}", flush=True)
    if arguments.family != "all":
        others = " | ".join(name for name in (*FAMILIES, "all") if name != arguments.family)
        print(f"More:    gpuflow demo {others}")

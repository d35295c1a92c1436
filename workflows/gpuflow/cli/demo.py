"""The ``demo`` command."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpuflow.jobs import families
from gpuflow.jobs._arguments import Commands, add_command, add_device_and_workers
from gpuflow.jobs._family import Demo


def add_commands(commands: Commands) -> None:
    """Add ``demo``."""
    parser = add_command(commands, "demo", _demo)
    parser.add_argument(
        "family",
        nargs="?",
        default="histogram",
        choices=(*_demos(), "all"),
        help="what to show (default: histogram)",
    )
    parser.add_argument(
        "-o", "--output", default="gpuflow-demo", metavar="FOLDER", help="default: gpuflow-demo"
    )
    add_device_and_workers(parser)


def _demos() -> dict[str, Demo]:
    return {name: demo for family in families() for name, demo in family.demos.items()}


def _demo(arguments: argparse.Namespace) -> None:
    """Run a workflow on generated data on a local cluster, check the result and draw it."""
    from gpuflow.runtime.cluster.clients import local_client
    from gpuflow.runtime.planning.resources import local_resources

    demos = _demos()
    folder = Path(arguments.output)
    folder.mkdir(parents=True, exist_ok=True)
    resources = local_resources(arguments.device, arguments.workers, None)
    with ExitStack() as stack:
        options: dict[str, Any] = {"device": arguments.device, "overwrite": True}
        if resources.in_process:
            options["workers"] = 0
        else:  # Jobs this small would otherwise run in this process, with no dashboard to see.
            options["client"] = stack.enter_context(local_client(resources))
        for name in demos if arguments.family == "all" else [arguments.family]:
            result, picture = demos[name](folder, **options)
            print(f"Result:  {result}\nPicture: {picture}", flush=True)
    if arguments.family != "all":
        others = " | ".join(name for name in (*demos, "all") if name != arguments.family)
        print(f"More:    gpuflow demo {others}")

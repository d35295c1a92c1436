"""What a family of workflows offers to the command, to `plot` and to `export`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from gpuflow.jobs._arguments import Commands

#: A function for each workflow that has its own. The others get the default picture or export.
Handlers: TypeAlias = Mapping[str, Callable[..., Any]]
#: ``demo(folder, **options)`` passes `options` to its jobs, and returns a result and a picture.
Demo: TypeAlias = Callable[..., tuple[Path, Path]]


@dataclass(frozen=True)
class Family:
    """A family's record. Every command loads it, so its functions import what they need late.

    Attributes
    ----------
    workflows
        The names of its commands, which their results carry.
    add_commands
        Calls `add_job` of ``_arguments`` for each. A command ends in `run_job`, and its docstring
        is its help.
    plots
        Gives functions ``(result, pixels=None, frames=None, source=None) -> Figure``, each with
        only the options that suit it.
    exports
        Gives functions ``(result, target, arrays=None, format=None)``, likewise.
    demos
        By the name that ``gpuflow demo`` takes.
    rank
        Its place in the command's help.
    """

    workflows: tuple[str, ...]
    add_commands: Callable[[Commands], None]
    plots: Callable[[], Handlers] = dict
    exports: Callable[[], Handlers] = dict
    demos: Mapping[str, Demo] = field(default_factory=dict)
    rank: int = 100

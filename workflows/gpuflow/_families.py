"""The families of workflows.

Each has a module of its name in `cli.workflows`, `demos`, `plots` and `io.exporters`.
"""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from gpuflow.errors import InputError

FAMILIES = {
    "histogram": ("ingest", "histogram", "pedestal", "fit-peaks"),
    "pose": ("score-poses", "track-pose"),
    "streamlines": ("streamlines", "hillslopes"),
    "sift": ("keypoints", "align", "warp"),
    "paint": ("label", "paint"),
}


def handler(
    verb: str, table: str, attributes: Mapping[str, Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """The function for a result's workflow, if it takes `options` as keywords.

    `table` names a dict by workflow, as ``"package.{family}:NAME"``.
    """
    workflow = attributes.get("workflow")
    family = next((name for name, members in FAMILIES.items() if workflow in members), None)
    if family is None:
        found = f"a result of {workflow!r}" if workflow else "a dataset that names no workflow"
        raise InputError(f"Cannot {verb} {found}; give the result of a gpuflow command.")
    if attributes.get("complete") is False:
        raise InputError(f"Cannot {verb} an unfinished result; run its command again to resume it.")
    module, _, name = table.format(family=family).partition(":")
    function: Callable[..., Any] = getattr(import_module(module), name)[workflow]
    parameters = inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.default is not p.empty]
    if unknown := sorted(options.keys() - set(known)):
        remedy = f"it takes {', '.join(known)}" if known else "leave it out"
        raise InputError(
            f"To {verb} a {workflow} result there is no option {unknown[0]}; {remedy}."
        )
    return function

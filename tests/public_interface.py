"""Lists the public interface, a line for each thing that a user's program may rely on.

After adding to it, run: python -m tests.public_interface > tests/public_interface.txt
"""

import inspect
from enum import Enum
from importlib import import_module

from gpuflow.cli import _parser
from gpuflow.io.pieces import Pieces

MODULES = (
    "gpuflow",
    "gpuflow.runtime",
    "gpuflow.simulate",
    *(
        f"gpukernels.{name}"
        for name in ["codecs", "device", "histogram", "pose", "regions", "sift", "streamlines"]
    ),
)
# Users get these from gpuflow, so how they are made is not public.
RECEIVED = {
    "Accumulator",
    "Stages",
    "Context",
    "DeviceKeypoints",
    "FlowField",
    "Pieces",
    "Plan",
    "ResultStore",
    "Submission",
    "View",
}
JOBS = ("Concatenation", "FrameJob", "FrameMap", "Job", "MapJob", "RowMap")
TUNING = ("readers", "decodes_on_gpu")
# Members for gpuflow's own use.
INTERNAL = {
    *(f"ResultStore.{name}" for name in ("add", "array", "create", "disown", "finish", "verify")),
    *(f"ResultStore.{name}" for name in ("attributes", "require_attributes", "require_claim")),
    *(f"{job}.frame_demand" for job in JOBS),
    *(f"{each}.{name}" for each in ("Setting", "Context") for name in TUNING),
    "Context.equipment",
    *(
        "Pieces.layout",
        "Source.packed_chunks",
        "Source.packing",
        "FlowField.window",
        "LazyField.window",
        "TraceSettings.rules",
        "View.landmarks",
        "View.plane",
    ),
}


def lines():
    """A name with its parameters in order, ``?`` marking the optional; or a command with flags."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    found |= _described("gpuflow.runtime.ResultStore.pieces", Pieces)
    for name, parser in _parser()._subparsers._group_actions[0].choices.items():
        flags = (flag for action in parser._actions for flag in action.option_strings)
        found[f"gpuflow {name}"] = sorted(set(flags) - {"-h", "--help"})
    return [" ".join([f"{name}:", *words]) for name, words in found.items()]


def _described(name, thing):
    if not (inspect.isclass(thing) and thing.__module__.startswith("gpu")):
        return {name: _parameters(thing) if inspect.isfunction(thing) else []}
    if issubclass(thing, Enum):
        return {name: [f"{member.name}={member.value}" for member in thing]}
    if issubclass(thing, dict):
        return {name: list(thing.__annotations__)}
    constructor = thing.__new__ if issubclass(thing, tuple) else thing.__init__
    is_made_by_users = inspect.isfunction(constructor) and thing.__name__ not in RECEIVED
    found = {name: _parameters(constructor)[1:] if is_made_by_users else []}
    for owner in (base for base in thing.__mro__ if base.__module__.startswith("gpu")):
        for member in vars(owner):
            value = getattr(thing, member, None)
            is_public = member[0] != "_" and f"{thing.__name__}.{member}" not in INTERNAL
            if is_public and (inspect.isroutine(value) or isinstance(value, property)):
                takes = _parameters(value) if callable(value) else []
                found[f"{name}.{member}"] = [each for each in takes if each != "self"]
    if attributes := [each for each in _attributes(thing) if f"{name}.{each}" not in found]:
        found[f"{name} has"] = attributes
    return found


def _attributes(kind):
    """Fields, defaults and declared attributes, also the inherited ones."""
    names = set()
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("gpu")):
        names |= inspect.get_annotations(owner).keys()
        names |= {name for name, value in vars(owner).items() if isinstance(value, str | int)}
    return sorted(n for n in names if n[0] != "_" and f"{kind.__name__}.{n}" not in INTERNAL)


def _parameters(function):
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind >= parameter.VAR_POSITIONAL and "*" not in names:
            names.append("*")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            names.append(parameter.name + "?" * (parameter.default is not parameter.empty))
    return names


if __name__ == "__main__":
    print(*lines(), sep="\n")

"""Compare what the stand-ins offer with the real CuPy and NVML.

`offered` runs where the stand-ins are imported. As a script, this reads that list as JSON and
prints what the real packages lack.
"""

import inspect
import json
import pkgutil
import re
import sys
from contextlib import suppress

MODULES = ("cupy", "cupy.cuda", "cupy.cuda.driver", "cupy.cuda.runtime", "cupy.fft", "pynvml")
_SPECIAL = {"__init__", "__call__", "__enter__", "__exit__", "__len__", "__getitem__", "__array__"}


def offered():
    """Maps "module:dotted.name" to its parameters' names, or to None if it takes none."""
    surface = {}
    for module_name in MODULES:
        module = pkgutil.resolve_name(module_name)
        own = (n for n, v in vars(module).items() if _is_defined_in(module, n, v))
        for name in getattr(module, "__all__", own):
            thing = getattr(module, name)
            surface[f"{module_name}:{name}"] = _parameters(thing)
            for member in _members(thing) if inspect.isclass(thing) else ():
                surface[f"{module_name}:{name}.{member}"] = _parameters(getattr(thing, member))
    return surface


def lacking(surface):
    for path, parameters in surface.items():
        module_name, _, dotted = path.partition(":")
        owner, thing = None, pkgutil.resolve_name(module_name)
        try:
            for name in dotted.split("."):
                owner, thing = thing, getattr(thing, name)
        except AttributeError:
            yield path
            continue
        if not parameters:
            continue
        positional, keywords = parameters
        signatures = list(_real_signatures(owner if name == "__init__" else thing))
        if not any(
            real[: len(positional)] == positional and set(keywords) <= set(real)
            for real in signatures
        ):
            yield f"{path}{(*positional, *keywords)}"


def _is_defined_in(module, name, value):
    if name.startswith("_") or inspect.ismodule(value):
        return False
    return getattr(value, "__module__", module.__name__) == module.__name__


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__ != "builtins"]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if name in _SPECIAL or not name.startswith("_"))


def _parameters(thing):
    """Those that may go by position, in order, and those that go by keyword only."""
    if not inspect.isfunction(thing):
        return None
    if thing.__name__.startswith("__") and thing.__name__ not in ("__init__", "__call__"):
        return None
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    return [positional, keywords] if positional or keywords else None


def _real_signatures(thing):
    """Lists of parameter names. Cython leaves its signatures at the head of the docstring."""
    with suppress(ValueError):
        yield [name for name in inspect.signature(thing).parameters if name != "self"]
    for text in re.findall(r"^\s*[\w.]+\((.*)\)", thing.__doc__ or "", re.MULTILINE):
        names = re.findall(r"(\w+)(?:\s*[:=][^,]*)?(?:,|$)", text)
        yield [name for name in names if name != "self"]


if __name__ == "__main__":
    print(json.dumps(list(lacking(json.load(sys.stdin)))))

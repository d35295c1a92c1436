"""A folder for each kind of user. Each has a `FAMILY`, and none imports another."""

import pkgutil
from functools import cache
from importlib import import_module

from gpuflow.jobs._family import Family


@cache
def families() -> list[Family]:
    """The record of every folder here, in the order of the command's help."""
    names = (entry.name for entry in pkgutil.iter_modules(__path__) if entry.ispkg)
    found = (import_module(f"{__name__}.{name}").FAMILY for name in names)
    return sorted(found, key=lambda family: family.rank)

"""Digests of the user's modules that a job can reach, to compare between processes."""

import dis
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpuflow.errors import InputError
from gpuflow.runtime.api.user_code import describe_leaf, is_library, is_users, parts_of

_PLAIN = bool | int | float | complex | str | bytes | None
#: What the import system keeps in a module.
BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
    *("__annotations__", "__doc__", "__warningregistry__"),
}
# These describe the machine or the process that has them.
_OF_THE_HOST = re.compile(
    r"(SLURM|PBS|CUDA|DASK|OMP|LD)_.*|.*(TMP|SCRATCH).*|HOME|HOSTNAME|PATH|PWD"
)
# These keep state for their own process, and are never copied, even from a developer's checkout.
_MACHINERY = {"cupy", "cupyx", "dask", "distributed", "numba", "numpy", "pynvml", "xarray", "zarr"}


class ModuleStates:
    """Takes note of objects, and then covers every module of the user's that they lead to.

    A module is covered whole, since reading code cannot tell which of its values will be used.

    Attributes
    ----------
    cached
        The functions under `functools.cache` in those modules.
    """

    def __init__(self) -> None:
        self._users: set[str] = set()
        self._libraries: set[str] = set()
        self._names_in_code: set[str] = set()
        self._imports: set[str] = set()
        self._words: set[str] = set()
        self.cached: list[Any] = []
        self._digests: dict[str, str] = {}

    def note(self, value: Any) -> None:
        """Note the module that an object is or comes from, and the names that code uses."""
        if isinstance(value, CodeType):
            self._names_in_code.update(value.co_names)
            self._imports.update(_imports_in(value))
            self._words.update(word for word in value.co_consts if isinstance(word, str))
            return
        name = None
        if isinstance(value, ModuleType):
            name = value.__name__
        elif isinstance(value, FunctionType):
            name = value.__globals__.get("__name__")
        elif isinstance(value, type) or is_cached(value):
            name = value.__module__
        if name == "__main__" or name not in sys.modules:
            return  # It is pickled by value in any case.
        if _has_users_source(name):
            self._users.add(name)
        elif is_library(name) and isinstance(value, ModuleType | FunctionType):
            self._libraries.add(name)
            if isinstance(value, FunctionType):
                self._names_in_code.update(value.__code__.co_names)

    def digests(self) -> dict[str, str]:
        """One for each module, by name."""
        while waiting := self._users.union(self.imported_by_functions()) - self._digests.keys():
            for name in waiting:
                digest = hashlib.sha256()
                for key, value in sorted(vars(sys.modules[name]).items()):
                    if key not in BOOKKEEPING:
                        for text in (key, *self._describe(value, ())):
                            digest.update(f"{text}\0".encode(errors="backslashreplace"))
                self._digests[name] = digest.hexdigest()
        return dict(sorted(self._digests.items()))

    def imported_by_functions(self) -> set[str]:
        """The user's modules that an ``import`` within a function may ask for."""
        packages = {name.partition(".")[0] for name in self._users}
        tails = tuple(name for name in self._imports if name.startswith("."))
        found = self._imports | {
            name
            for name in (list(sys.modules) if tails else ())
            if name.endswith(tails) and name.partition(".")[0] in packages
        }
        found |= {name.rsplit(".", up)[0] for name in found for up in range(name.count(".") + 1)}
        return set(filter(_has_users_source, found))

    @property
    def has_users_code(self) -> bool:
        """Whether any was seen."""
        return bool(self._users or self._names_in_code)

    def environment(self) -> dict[str, str]:
        """The variables of this process that the code names, if it looks at any."""
        looks = self._names_in_code & {"environ", "getenv"}
        named = self._words.intersection(os.environ) if looks else ()
        return {name: os.environ[name] for name in named if not _OF_THE_HOST.fullmatch(name)}

    def library_settings(self) -> dict[tuple[str, str], str]:
        """The numbers and words of installed modules that the code refers to."""
        return {
            (module, name): repr(value)
            for module in self._libraries
            for name, value in vars(sys.modules[module]).items()
            if name in self._names_in_code
            and name[0] != "_"
            and type(value) in (bool, int, float, str)
        }

    def _describe(self, value: Any, within: tuple[object, ...]) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            if isinstance(value, str) and value.isidentifier():
                self._words.add(value)
            yield repr(value)
            return
        value = getattr(value, "py_func", value) if callable(value) else value  # Numba's wrapper
        if any(value is other for other in within):
            return
        self.note(value)
        if is_cached(value):
            self.cached.append(value)
        within = (*within, value)
        if isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, set | frozenset):
            yield repr(sorted(list(self._describe(member, within)) for member in value))
        elif (parts := parts_of(value, _own_parts)) is not None:
            yield f"{type(value).__name__} of {len(parts)}"
            for part in parts:
                yield from self._describe(part, within)
        else:
            try:
                yield describe_leaf(value)
            except InputError:  # Such as a lock or an open file.
                yield f"{type(value).__name__} {getattr(value, 'name', '')}"


def is_cached(value: object) -> bool:
    """Whether it is a function under `functools.cache` or `functools.lru_cache`."""
    return type(value) is type(cache(print))


def _imports_in(code: CodeType) -> Iterator[str]:
    """Dotted names that may be modules. That of a relative import keeps a dot in front."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            module = f".{step.argval}".rstrip(".") if level.argval else step.argval
            yield from (f"{module}.{member}" for member in members.argval or ())
            if module:
                yield module


def _own_parts(function: FunctionType) -> Iterator[Any]:
    """Its globals are covered as its module."""
    yield vars(function)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # an empty cell
            yield None


def _has_users_source(name: str) -> bool:
    module = sys.modules.get(name)
    if name in ("__main__", "__mp_main__") or getattr(module, "__name__", None) != name:
        return False
    if name.partition(".")[0] in _MACHINERY:
        return False
    file = getattr(module, "__file__", None)
    return is_users(name) and (file is None or file.endswith((".py", ".pyc")))

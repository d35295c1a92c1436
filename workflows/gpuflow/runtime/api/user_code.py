"""What a user's function is made of: a digest that changes with it, and the files it names."""

import dis
import hashlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.tokenize import TokenizationError, tokenize

from gpuflow.errors import InputError
from gpuflow.io.lazy_files import files_behind, is_instance

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_ARRAY_FILES = (".h5", ".hdf5", ".nc", ".npy", ".npz", ".nxs", ".tif", ".tiff")


def code_digest(value: object) -> str:
    """Covers the user's own code and the values it refers to. Libraries count by name only.

    Pickles would not do: they hold only the name of a function that can be imported, and for
    others the file and line, which differ each time a notebook's cell is run.
    """
    digest = hashlib.sha256()
    for text in _describe(value, []):
        digest.update(f"{text}\0".encode())
    return digest.hexdigest()[:32]


def _describe(value: Any, seen: list[object]) -> Iterator[str]:
    value = getattr(value, "py_func", value) if callable(value) else value  # Numba's wrapper
    if any(value is other for other in seen):
        return
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, set | frozenset):  # Their order differs between processes.
        yield repr(sorted(list(_describe(member, seen)) for member in value))
    elif isinstance(value, np.ma.MaskedArray):
        yield from _describe([value.data, value.mask, value.fill_value], seen)
    elif (parts := parts_of(value, _referred_to)) is not None:
        yield f"{type(value).__name__} of {len(parts)}"
        for part in parts:
            yield from _describe(part, [*seen, value])
    else:
        yield describe_leaf(value)


def describe_leaf(value: Any) -> str:
    """A token of a value that has no `parts_of`."""
    if _is_plain_array(value) and not isinstance(value, np.ma.MaskedArray):
        content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return f"{value.dtype}{value.shape}{content.hexdigest()}"
    try:
        return tokenize(value, ensure_deterministic=True)
    except TokenizationError:
        raise InputError(
            f"The function uses a {type(value).__name__}, which cannot be checked for changes "
            "or sent to workers; create it inside the function."
        ) from None


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind != "O"


def files_used_by(value: object) -> list[str]:
    """The files behind the lazy arrays of the user's code, and the files of arrays that it names.

    Watching it run misses those that a C library opens, and those that it has cached.
    """
    waiting, seen, inputs = [value], set(), list[object]()
    for each in waiting:  # It grows by the parts of each.
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, str | os.PathLike):
            inputs += [each] if str(each).lower().endswith(_ARRAY_FILES) else []
        elif is_instance(each, "xarray", "Dataset") or _is_array(each):
            inputs.append(each)
        else:
            waiting += parts_of(each, _referred_to) or ()
    return files_behind(*inputs)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def parts_of(value: Any, referred_to: Callable[[FunctionType], Iterable[Any]]) -> list[Any] | None:
    """What `value` is made of, or None if `describe_leaf` will do."""
    if _is_plain_array(value):
        return None
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, np.vectorize):
        return [value.pyfunc, value.otypes, value.signature]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_exceptiontable, value.co_names, value.co_consts]
    if isinstance(value, FunctionType) and is_users(value.__module__):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *referred_to(value)]
    if isinstance(value, type):
        if not is_users(value.__module__):
            return None
        return [value.__name__, value.__bases__, *filter(_is_declared, vars(value).items())]
    if is_users(type(value).__module__) and (
        hasattr(value, "__dict__") or getattr(value, "__slots__", None)
    ):
        return [type(value), object.__getstate__(value)]
    # Such as a static method or a cached function, which a pickle would only name.
    wrapped = getattr(value, "__wrapped__", None)
    return [wrapped] if wrapped is not None and is_users(wrapped.__module__) else None


def _is_declared(member: tuple[str, Any]) -> bool:
    """Whether a member of a class is its author's, not Python's bookkeeping."""
    name, value = member
    if name == "_abc_impl" or name[0] == name[-1] == "_":
        return isinstance(value, FunctionType)
    return not isinstance(value, MemberDescriptorType)


def _referred_to(function: FunctionType) -> Iterator[Any]:
    values, scope = [], function.__globals__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    steps = list(_instructions(function.__code__))
    # An attribute, as in block.mean(), has nothing to do with a global of its name.
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    values += [scope[name] for name in sorted(loaded) if name in scope]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or _is_users_package(step.argval)):
            with suppress(ImportError):
                values.append(__import__(step.argval, scope, None, members.argval, level.argval))
    names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
    opened = set()
    for value in values:  # It grows by what the function may take from the user's modules.
        yield value
        if isinstance(value, ModuleType) and value not in opened and is_users(value.__name__):
            opened.add(value)
            values.extend(vars(value)[name] for name in names if name in vars(value))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def is_library(module: str) -> bool:
    """Whether a module that is not the user's is an installed one, and not Python's or ours."""
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "gpuflow", "gpukernels"}


def is_users(module: str | None) -> bool:
    """Whether a module lies outside Python, gpuflow and the folders of installed packages."""
    if module == "__main__" or module not in sys.modules:
        return True
    folders = getattr(sys.modules[module], "__path__", ())
    return _lies_with_user(module, getattr(sys.modules[module], "__file__", None), *folders)


def _is_users_package(module: str) -> bool:
    """Like `is_users` for a module that may not be loaded, and without loading a library."""
    package = module.partition(".")[0]
    if package in sys.modules:
        return is_users(package)
    spec = find_spec(package)
    return spec is not None and _lies_with_user(
        package, spec.origin if spec.has_location else None, *spec.submodule_search_locations or ()
    )


def _lies_with_user(module: str, *paths: str | None) -> bool:
    return module.partition(".")[0] not in ("gpuflow", "gpukernels") and any(
        not path.startswith(_STANDARD_LIBRARY) and _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)
        for path in paths
        if path
    )

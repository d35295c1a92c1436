"""Bring a job to a worker with the code and the values that the client has now.

A pickle only names what it takes from a module, and a worker's own import of that module lacks
the client's settings, or predates an edit. So the job travels in two forms. A worker takes the
plain one if its modules prove to be in the client's state, and otherwise a copy that holds the
user's code and values themselves. Copies come second because not everything survives copying.
"""

import importlib
import io
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle

from gpuflow.errors import ClusterError
from gpuflow.runtime.cluster.module_states import ModuleStates, is_cached

T = TypeVar("T")

# It passes through the scheduler, whether or not a worker needs it.
_LARGEST_COPY = 256 << 20
_THIS_IMPORT = uuid.uuid4().hex
_MADE_AFRESH: dict[type, Callable[[], object]] = {
    type(make()): make for make in (threading.Lock, threading.RLock, threading.local)
}
_registering = threading.Lock()


class UndeliverableError(Exception):
    """Why a worker cannot run the client's code."""


class Shipment(Generic[T]):
    """Made in the client, and unpacked on each worker."""

    def __init__(self, content: T) -> None:
        self._sender = (_THIS_IMPORT, os.getpid())
        states, plain = ModuleStates(), io.BytesIO()
        try:
            _Noting(plain, states.note).dump(content)
        except Exception as error:  # Each object that cannot be pickled fails in its own way.
            raise ClusterError(
                f"The job cannot be sent to the workers ({error}); create such an object inside "
                "the function that uses it, or run with workers=0."
            ) from error
        self._plain = plain.getvalue()
        self._digests, self._settings = states.digests(), states.library_settings()
        self._copy: bytes | None = None
        self._obstacle = ""
        if self._digests:
            try:
                self._copy = _copied(content, self._digests)
            except Exception as error:
                self._obstacle = str(error)

    def unpack(self) -> tuple[T, Mapping[str, ModuleType]]:
        """The content, and the modules that imports within its functions must find."""
        if self._sender == (_THIS_IMPORT, os.getpid()):
            return pickle.loads(self._plain), {}
        differing = self._differing()
        if differing and self._copy is None:
            raise UndeliverableError(f"its {_undeliverable(differing, self._obstacle)}")
        try:
            self._require_library_settings()
            if differing and self._copy:
                return pickle.loads(self._copy)  # type: ignore[no-any-return]
            return pickle.loads(self._plain), {}
        except UndeliverableError:
            raise
        except Exception as error:
            subject = f"the client's {_named(differing)}" if differing else "the job"
            raise UndeliverableError(
                f"it cannot load {subject} ({error}); install what that uses on every worker"
            ) from error

    def _differing(self) -> list[str]:
        states = ModuleStates()
        for name in self._digests:
            with suppress(Exception, SystemExit):  # It may be absent here, or half edited.
                states.note(importlib.import_module(name))
        ours = states.digests()
        return [name for name, digest in self._digests.items() if ours.get(name) != digest]

    def _require_library_settings(self) -> None:
        for (module, name), value in self._settings.items():
            ours = repr(getattr(importlib.import_module(module), name, None))
            if ours != value:
                raise UndeliverableError(
                    f"its installed module {module} has {name} = {ours} and the client's has "
                    f"{value}; pass the value to your function, or run with workers=0"
                )


@contextmanager
def imports_giving(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """In the block, these stand in for the worker's own modules of the same names."""
    own = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules.keys() - own.keys():
            sys.modules.pop(name, None)
        sys.modules.update(own)


def _undeliverable(modules: list[str], obstacle: str) -> str:
    return (
        f"{_named(modules)} is not as the client has it, and cannot be sent ({obstacle}); save "
        "the change in its file and restart the workers, or run with workers=0"
    )


def _named(modules: list[str]) -> str:
    return f"module {' or '.join(modules[:3])}"


class _Noting(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, note: Callable[[Any], None]) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._note = note

    def reducer_override(self, value: Any) -> Any:
        self._note(value)
        return super().reducer_override(value)


class _Copying(cloudpickle.Pickler):  # type: ignore[misc]
    """Without `whole`, it only tries whether something can be copied, and skips modules."""

    def __init__(self, file: io.BytesIO, modules: Iterable[str], *, whole: bool = True) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._modules, self._is_whole = set(modules), whole
        self.states = ModuleStates()

    def reducer_override(self, value: Any) -> Any:
        self.states.note(value)
        if isinstance(value, ModuleType) and value.__name__ in self._modules:
            # As state and not as an argument, since modules refer to each other.
            return ModuleType, (value.__name__,), self._members(value) if self._is_whole else None
        if is_cached(value) and value.__module__ in self._modules:  # It would go by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) in _MADE_AFRESH:
            return _MADE_AFRESH[type(value)], ()
        return super().reducer_override(value)

    def _members(self, module: ModuleType) -> dict[str, Any]:
        """What cannot be copied, such as an open file, stays behind. Most jobs will not miss it."""
        members, obstacles = {}, {}
        for name, member in vars(module).items():
            if name not in ("__builtins__", "__loader__", "__spec__", "__warningregistry__"):
                try:
                    _Copying(_Bounded(), self._modules, whole=False).dump(member)
                    members[name] = member
                except Exception as error:
                    obstacles[name] = str(error)
        if obstacles:
            members["__getattr__"] = partial(_refuse, module.__name__, obstacles)
        return members


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_COPY:
            raise ValueError(f"it holds over {_LARGEST_COPY >> 20} MiB")
        return super().write(data)


def _copied(content: object, modules: Iterable[str]) -> bytes:
    """A pickle of the content, and of the modules that its functions import as they run."""
    with _registering:
        added = set(modules) - cloudpickle.list_registry_pickle_by_value()
        try:
            for name in added:
                cloudpickle.register_pickle_by_value(sys.modules[name])
            imported: set[str] = set()
            while True:
                pickler = _Copying(file := _Bounded(), modules)
                pickler.dump((content, {name: sys.modules[name] for name in sorted(imported)}))
                found = pickler.states.imported_by_functions().intersection(modules)
                if found <= imported:
                    return file.getvalue()
                imported |= found
        finally:
            for name in added & cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _refuse(module: str, obstacles: Mapping[str, str], name: str) -> NoReturn:
    if name not in obstacles:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    raise ClusterError(f"A worker's {_undeliverable([module], obstacles[name])}.")


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return lru_cache(**parameters)(function)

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
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle
import numpy as np

from gpuflow.errors import ClusterError
from gpuflow.runtime.api.user_code import describe_leaf
from gpuflow.runtime.cluster.module_states import ModuleStates, is_cached

T = TypeVar("T")

# It passes through the scheduler, whether or not a worker needs it.
_LARGEST_COPY = 256 << 20
_LARGE_ARRAY = 8 << 20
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
        self._environment = states.environment()
        self._folder = str(Path.cwd()) if states.has_users_code else None
        self._modules: Mapping[str, ModuleType] = {}
        self._copy: bytes | None = None
        self._obstacle = ""
        if self._digests:
            for lean in (False, True):
                try:
                    self._copy = _copied(content, self._digests, lean=lean)
                    break
                except Exception as error:
                    self._obstacle = str(error)

    def unpack(self) -> T:
        """The content, whose code is to be run within `surroundings`."""
        content: T
        if self._sender == (_THIS_IMPORT, os.getpid()):
            self._environment, self._folder = {}, None
            content = pickle.loads(self._plain)
            return content
        with self.surroundings():
            return self._load()

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """The client's working folder, the variables that the code names, and copied modules."""
        with ExitStack() as stack:
            if self._folder is not None:
                with suppress(OSError):  # This machine may lack it.
                    stack.enter_context(chdir(self._folder))
            stack.enter_context(_overridden(os.environ, self._environment))
            stack.enter_context(_overridden(sys.modules, self._modules))
            yield

    def _load(self) -> T:
        content: T
        differing = self._differing()
        if differing and self._copy is None:
            raise UndeliverableError(f"its {_undeliverable(differing, self._obstacle)}")
        try:
            self._require_library_settings()
            if differing and self._copy:
                content, self._modules = pickle.loads(self._copy)
            else:
                content = pickle.loads(self._plain)
        except UndeliverableError:
            raise
        except Exception as error:
            subject = f"the client's {_named(differing)}" if differing else "the job"
            raise UndeliverableError(
                f"it cannot load {subject} ({error}); install what that uses on every worker"
            ) from error
        return content

    def _differing(self) -> list[str]:
        states = ModuleStates()
        for name in self._digests:
            with suppress(Exception, SystemExit):  # It may be absent here, or half edited.
                states.note(importlib.import_module(name))
        ours = states.digests()
        for (
            function
        ) in states.cached:  # An earlier job may have read a file that has changed since.
            function.cache_clear()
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
def _overridden(own: MutableMapping[str, Any], others: Mapping[str, Any]) -> Iterator[None]:
    before = {name: own[name] for name in others if name in own}
    own.update(others)
    try:
        yield
    finally:
        for name in others.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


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
    """Without `whole`, it only tries whether something can be copied, and skips modules.

    If `lean`, a module's large arrays are left to the worker's own import, with their digests.
    """

    def __init__(
        self, file: io.BytesIO, modules: Iterable[str], *, lean: bool, whole: bool = True
    ) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._modules, self._is_whole = set(modules), whole
        self.states = ModuleStates()
        self._large = {
            id(value): (module, name)
            for module in (self._modules if lean else ())
            for name, value in vars(sys.modules[module]).items()
            if isinstance(value, np.ndarray) and value.nbytes > _LARGE_ARRAY
        }

    def reducer_override(self, value: Any) -> Any:
        self.states.note(value)
        if isinstance(value, ModuleType) and value.__name__ in self._modules:
            # As state and not as an argument, since modules refer to each other.
            return ModuleType, (value.__name__,), self._members(value) if self._is_whole else None
        if is_cached(value) and value.__module__ in self._modules:  # It would go by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, np.ndarray) and id(value) in self._large:
            digest = describe_leaf(value) if self._is_whole else ""
            return _own_array, (*self._large[id(value)], digest)
        if type(value) in _MADE_AFRESH:
            return _MADE_AFRESH[type(value)], ()
        return super().reducer_override(value)

    def _members(self, module: ModuleType) -> dict[str, Any]:
        """What cannot be copied, such as an open file, stays behind. Most jobs will not miss it."""
        members, obstacles = {}, {}
        for name, member in vars(module).items():
            if name not in ("__builtins__", "__loader__", "__spec__", "__warningregistry__"):
                try:
                    _Copying(_Bounded(), self._modules, lean=True, whole=False).dump(member)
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


def _copied(content: object, modules: Iterable[str], *, lean: bool) -> bytes:
    """A pickle of the content, and of the modules that its functions import as they run."""
    with _registering:
        added = set(modules) - cloudpickle.list_registry_pickle_by_value()
        try:
            for name in added:
                cloudpickle.register_pickle_by_value(sys.modules[name])
            imported: set[str] = set()
            while True:
                pickler = _Copying(file := _Bounded(), modules, lean=lean)
                pickler.dump((content, {name: sys.modules[name] for name in sorted(imported)}))
                found = pickler.states.imported_by_functions().intersection(modules)
                if found <= imported:
                    return file.getvalue()
                imported |= found
        finally:
            for name in added & cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _own_array(module: str, name: str, digest: str) -> Any:
    array = getattr(importlib.import_module(module), name, None)
    if not isinstance(array, np.ndarray) or describe_leaf(array) != digest:
        raise UndeliverableError(f"its {_undeliverable([module], f'{name} is too large')}")
    return array


def _refuse(module: str, obstacles: Mapping[str, str], name: str) -> NoReturn:
    if name not in obstacles:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    raise ClusterError(f"A worker's {_undeliverable([module], obstacles[name])}.")


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return lru_cache(**parameters)(function)

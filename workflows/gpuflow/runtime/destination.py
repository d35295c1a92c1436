"""Decide whether an output is started, resumed, left alone or replaced, and keep it safe."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.paths import PathLike, filesystem, is_local
from gpuflow.io.result import ResultStore
from gpuflow.runtime.job import Job
from gpuflow.runtime.ledger import Ledger, Record


class Destination:
    """The output of one run. Creating this only looks; `begin` and `finish` write.

    A finished result is replaced only once its successor is complete. Until then the successor
    is built beside it, in ``OUT.replacement``.

    Attributes
    ----------
    store
        Where the run writes.
    finished
        The attributes of `store`, if it already holds this job's finished result.
    """

    def __init__(self, job: Job, out: PathLike, overwrite: bool) -> None:
        self._job = job
        self.out = ResultStore(out)
        self._replacement = ResultStore(f"{self.out.location}.replacement")
        self._identity = _as_stored(
            {
                "workflow": job.name,
                "parameters": job.parameters(),
                "input": job.source.fingerprint(),
            }
        )
        self._protect_input(self.out)
        present = _ours_or_nothing(self.out)
        waiting = self._replacement.attributes()

        self.store, found = self.out, None if overwrite else present
        if overwrite and present and present["complete"]:
            self.store = self._replacement
            _ours_or_nothing(self.store)
        elif not overwrite and waiting and not self._difference(waiting):
            self.store, found = self._replacement, waiting
        self._protect_input(self.store)
        if found and (difference := self._difference(found)):
            raise ResultConflictError(
                f"{self.out.location} was made with {difference}; "
                "use --overwrite to replace it, or choose another output."
            )
        self.finished = found if found and found["complete"] else None
        self.ledger = Ledger(self.store, _layout(job))
        self._resumes = found is not None and self.ledger.exists()

    def records(self) -> list[Record]:
        """What earlier runs have left for this one."""
        if self.finished:
            units = self._job.units()
            return [Record(group, range(units.n_steps), 0, stored=True) for group in units.groups]
        return self.ledger.records() if self._resumes else []

    def begin(self) -> None:
        """Lay the result out, unless there is one to resume."""
        if not self._resumes:
            if self.store is self.out and self._replacement.attributes():
                # Left from replacing an earlier result. It has no claim to replace this one.
                self._protect_input(self._replacement)
                _remove_result(*filesystem(self._replacement.location))
            self.store.create(self._identity, self._job.outputs())
            self.ledger.open()

    def finish(self, provenance: Mapping[str, Any]) -> None:
        """Mark the result complete and put it in place."""
        self.store.finish(_as_stored(provenance))
        self.settle()

    def settle(self) -> None:
        """Tidy up after a complete result. Safe to repeat after an interruption."""
        self.ledger.clear()
        if self.store is not self.out:
            system, out = filesystem(self.out.location)
            if system.exists(out):
                _remove_result(system, out)
            system.mv(filesystem(self.store.location)[1], out, recursive=True)

    def _difference(self, attributes: Mapping[str, Any]) -> str | None:
        if attributes.get("workflow") != self._identity["workflow"]:
            return f"the {attributes.get('workflow')} workflow"
        for section, label in (("parameters", "other parameters"), ("input", "another input")):
            theirs, ours = attributes[section], self._identity[section]
            changed = [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]
            if changed:
                details = (f"{key} {theirs.get(key)}, not {ours.get(key)}" for key in changed)
                return f"{label} ({'; '.join(details)})"
        return None

    def _protect_input(self, store: ResultStore) -> None:
        source = self._job.source
        for path in (source.location, *source.local_paths()):
            if f"{path.partition('::')[0]}/".startswith(f"{store.location}/"):
                raise InputError(f"{store.location} holds the input; choose another output.")


@contextmanager
def claimed(out: PathLike) -> Iterator[None]:
    """Keep other runs off a local output. The system drops the lock if this process dies."""
    location = ResultStore(out).location
    if not is_local(location):
        yield
        return
    path = Path(location)
    if not path.name:
        raise InputError(f"{path} cannot hold a result; give a new path, such as out.zarr.")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ResultConflictError(
            f"Another run is writing {location}; wait for it, or choose another output."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent} ({error.strerror}); choose another output."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _ours_or_nothing(store: ResultStore) -> dict[str, Any] | None:
    attributes = store.attributes()
    system, path = filesystem(store.location)
    if attributes is None and system.exists(path) and (system.isfile(path) or system.ls(path)):
        raise ResultConflictError(
            f"{store.location} exists and is not a gpuflow result, so it is never replaced; "
            "choose another output, or remove it yourself."
        )
    return attributes


def _remove_result(system: Any, path: str) -> None:
    """The attributes go last, so that what an interruption leaves is still known to be ours."""
    for entry in sorted(
        system.ls(path, detail=False), key=lambda name: name.endswith("/zarr.json")
    ):
        system.rm(entry, recursive=True)
    if system.exists(path):
        system.rmdir(path)


def _as_stored(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """As they will read back, with tuples turned to lists."""
    stored: dict[str, Any] = json.loads(json.dumps(attributes))
    return stored


def _layout(job: Job) -> str:
    """Differs if another version of the job divides its work or its output differently."""
    units = job.units()
    first = [job.load(group[:1], range(1)) for group in units.groups[:1]]
    layout = (list(units.groups), units.n_steps, first, [(o.name, o.chunks) for o in job.outputs()])
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]

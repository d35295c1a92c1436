"""Decide whether an output is started, resumed, left alone or replaced, and keep it safe."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from functools import cached_property
from typing import Any

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.paths import PathLike, filesystem, is_local
from gpuflow.io.result import ResultStore, as_json
from gpuflow.runtime.api.job import Workflow
from gpuflow.runtime.resume import stamps

_FALSE_START = "false-start"


class Destination:
    """The output of one run. Creating this only looks; `begin` and `finish` write.

    A finished result is replaced only once its successor is complete. Until then the successor
    is built beside it, in ``OUT.replacement``.

    Attributes
    ----------
    store
        Where the run writes.
    finished
        The attributes of `store`, if it already holds this workflow's finished result.
    resumes
        Whether it holds an unfinished one.
    """

    def __init__(self, workflow: Workflow, out: PathLike, overwrite: bool) -> None:
        self._workflow = workflow
        self.out = ResultStore(out)
        if is_local(self.out.location) and "::" in self.out.location:
            raise InputError(f"Zarr takes {self.out.location} for a URL; choose a path without ::.")
        self._replacement = ResultStore(f"{self.out.location}.replacement")
        self._protect_input(self.out)
        self.store = self._replacement if self._builds_beside(overwrite) else self.out
        self._protect_input(self.store)
        earlier = None if overwrite else self._earlier_work()
        self.finished = earlier if earlier and earlier["complete"] else None
        self.resumes = earlier is not None and not earlier["complete"]
        if earlier is None or self.store is self._replacement:  # What `out` holds will go.
            _require_only_ours(self.out)

    def _builds_beside(self, overwrite: bool) -> bool:
        """Whether this run starts a finished result's successor, or goes on with one."""
        present = _ours_or_nothing(self.out)
        if not overwrite:
            waiting = self._replacement.attributes()
            return waiting is not None and not self._difference(waiting)
        if present is None or not present["complete"]:
            return False
        _ours_or_nothing(self._replacement)
        return True

    def _earlier_work(self) -> dict[str, Any] | None:
        """The attributes of this workflow's result in `store`, if any. Another's is refused."""
        found = self.store.attributes()
        if found is None or "workflow" not in found:  # A run was killed while removing it.
            return None
        difference = self._difference(found)
        if difference is None:
            return found
        if not found["complete"] and _is_false_start(self.store):
            return None
        raise ResultConflictError(
            f"{self.out.location} was made with {difference}; "
            "use --overwrite to replace it, or choose another output."
        )

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Made when needed, since it reads all of an array in memory, and a dry run need not."""
        return _identity(self._workflow)

    def begin(self) -> None:
        """Start the result, unless there is one to resume."""
        if self.resumes:
            if _is_false_start(self.store):
                system, path = filesystem(self.store.progress)
                system.rm_file(f"{path}/{_FALSE_START}")
            return
        if self.store is self.out and self._replacement.attributes():
            # Left from replacing an earlier result. It has no claim to replace this one.
            self._protect_input(self._replacement)
            _remove_result(self._replacement)
        if self.store.attributes():
            _remove_result(self.store)
        self.store.create(self._identity)

    def mark_false_start(self) -> None:
        """Let the next run replace this unfinished result, if that is asked for something else."""
        system, path = filesystem(self.store.progress)
        system.makedirs(path, exist_ok=True)
        system.pipe_file(f"{path}/{_FALSE_START}", b"")

    def finish(self, provenance: Mapping[str, Any]) -> None:
        """Mark the result complete and put it in place."""
        if _identity(self._workflow)["other_inputs"] != self._identity["other_inputs"]:
            names = " or ".join(s.location for s in self._workflow.other_sources().values())
            raise ResultConflictError(
                f"{names} changed while it was read; use --overwrite to start afresh."
            )
        self.store.verify(decode=False)
        self.store.finish(as_json(provenance))
        self.settle()

    def settle(self) -> None:
        """Tidy up after a complete result. Safe to repeat after an interruption."""
        _remove_progress(self.store)
        if self.store is not self.out:
            _remove_result(self.out)
            _move_result(self.store, self.out)

    def _difference(self, attributes: Mapping[str, Any]) -> str | None:
        if attributes.get("workflow") != self._identity["workflow"]:
            return f"the {attributes.get('workflow')} workflow"
        for section, label in (
            ("parameters", "other parameters"),
            ("input", "another input"),
            ("other_inputs", "another or a changed input"),
        ):
            if changes := "; ".join(_changes(attributes[section], self._identity[section])):
                return f"{label} ({changes})"
        return None

    def _protect_input(self, store: ResultStore) -> None:
        sources = (self._workflow.source, *self._workflow.other_sources().values())
        for path in (path for s in sources for path in (s.location, *s.local_paths())):
            if f"{path.partition('::')[0]}/".startswith(f"{store.location}/"):
                raise InputError(f"{store.location} holds the input; choose another output.")


def _changes(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> Iterator[str]:
    """A key that is left out stands for the behaviour from before it, so it equals no value."""
    for key in {**asked, **stored}:
        if key not in stored or key not in asked or stored[key] != asked[key]:
            yield f"{key} {stored.get(key, 'unset')}, not {asked.get(key, 'unset')}"


def _ours_or_nothing(store: ResultStore) -> dict[str, Any] | None:
    attributes = store.attributes()
    system, path = filesystem(store.location)
    if attributes is None and system.exists(path) and not _is_blank(system, path):
        raise ResultConflictError(
            f"{store.location} exists and is not a gpuflow result, so it is never replaced; "
            "choose another output, or remove it yourself."
        )
    return attributes


def _is_blank(system: Any, path: str) -> bool:
    """An empty folder, or one where a run was killed while Zarr wrote its first file."""
    names = (name.rpartition("/")[2] for name in system.ls(path, detail=False))
    return not system.isfile(path) and all(fnmatch(name, "zarr.*.partial") for name in names)


def _require_only_ours(store: ResultStore) -> None:
    """Users keep notes, pictures and further results inside a result."""
    system, path = filesystem(store.location)

    def others(folder: str, *ours: str) -> list[str]:
        names = (name.rpartition("/")[2] for name in system.ls(folder, detail=False))
        patterns = ("zarr.json", "*.partial", ".DS_Store", "._*", ".nfs*", *ours)
        return [name for name in names if name and not any(fnmatch(name, p) for p in patterns)]

    for name in others(path, "_progress") if system.exists(path) else ():
        if system.isfile(f"{path}/{name}") or others(f"{path}/{name}", "c"):
            raise ResultConflictError(
                f"{store.location} holds {name}, which is no part of the result and would be "
                "lost; move it, or choose another output."
            )


def _is_false_start(store: ResultStore) -> bool:
    system, path = filesystem(store.progress)
    return bool(system.exists(f"{path}/{_FALSE_START}"))


def _remove_result(store: ResultStore) -> None:
    """The attributes go last, so that what an interruption leaves is still known to be ours."""
    system, path = filesystem(store.location)
    if not system.exists(path):
        return
    _require_only_ours(store)
    if store.attributes():
        store.disown()
    entries = system.ls(path, detail=False)
    for entry in sorted(entries, key=lambda name: name.endswith("/zarr.json")):
        system.rm(entry, recursive=True)
    if is_local(store.location):
        system.rmdir(path)


def _move_result(store: ResultStore, target: ResultStore) -> None:
    (system, old), (_, new) = filesystem(store.location), filesystem(target.location)
    if is_local(store.location):
        system.mv(old, new, recursive=True)
        return
    # An object store can only copy. The target is ours from the start, and complete at the end.
    target.create({})
    keys = [key for key in system.find(old) if key != f"{old}/zarr.json"]
    system.copy(keys, [new + key.removeprefix(old) for key in keys])
    system.cp_file(f"{old}/zarr.json", f"{new}/zarr.json")
    _remove_result(store)


def _remove_progress(store: ResultStore) -> None:
    system, path = filesystem(store.progress)
    if system.exists(path):
        system.rm(path, recursive=True)


def _identity(workflow: Workflow) -> dict[str, Any]:
    others = {
        name: {**source.fingerprint(), "stamp": f"{stamps.summed_up(stamps.of_source(source)):x}"}
        for name, source in workflow.other_sources().items()
    }
    return {
        "workflow": workflow.name,
        "parameters": as_json(workflow.parameters()),
        "input": as_json(workflow.source.fingerprint()),
        "other_inputs": as_json(others),
    }

"""Decide whether an output is started, resumed, left alone or replaced, and keep it safe."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.origins import made_from
from gpuflow.io.paths import PathLike, filesystem, is_local
from gpuflow.io.result import ResultStore, as_json
from gpuflow.io.source import Source
from gpuflow.runtime.api.job import Workflow
from gpuflow.runtime.resume import replacing, samples, stamps
from gpuflow.runtime.resume.ledger import holds_saved_work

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

    def __init__(
        self, workflow: Workflow, out: PathLike, overwrite: bool, other_files: Sequence[str] = ()
    ) -> None:
        self._workflow = workflow
        self.out = ResultStore(out)
        if is_local(self.out.location) and "::" in self.out.location:
            raise InputError(f"Zarr takes {self.out.location} for a URL; choose a path without ::.")
        self._other_files = other_files
        _spare([source.location for source in _sources(workflow).values()], self.out)

        present = replacing.ours_or_nothing(self.out)
        self._successor = replacing.place_for_successor(self.out, self._is_this_work)
        if overwrite:
            builds_beside = present is not None and present["complete"]
        else:
            builds_beside = self._is_this_work(self._successor.attributes() or {})
        self.store = self._successor if builds_beside else self.out
        earlier = None if overwrite else self._earlier_work()
        self.finished = earlier if earlier and earlier["complete"] else None
        self.resumes = earlier is not None and not earlier["complete"]
        if earlier is None or builds_beside:  # What these hold will go.
            files = self._files()
            for store in (self.out, self._successor):
                _spare(files, store)
                replacing.require_replaceable(store)

    def _files(self) -> list[str]:
        """The local inputs. Reading a lazy array or running a function can bring more to light."""
        paths = [path for each in _sources(self._workflow).values() for path in each.local_paths()]
        return [*paths, *self._workflow.other_files, *self._other_files]

    def _is_this_work(self, attributes: Mapping[str, Any]) -> bool:
        return "workflow" in attributes and self._difference(attributes) is None

    def _earlier_work(self) -> dict[str, Any] | None:
        """The attributes of this workflow's result in `store`, if any. Another's is refused."""
        found = self.store.attributes()
        if found is None or "workflow" not in found:  # A run was killed while removing it.
            return None
        difference = self._difference(found)
        if not (found["complete"] or holds_saved_work(self.store.progress)):
            # There is nothing to lose, and nothing to hold a spot check against.
            return None if difference or self._workflow.spot_check else found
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
        if self._successor.attributes():
            replacing.discard(self._successor)
        attributes = dict(self._identity)
        if self.store is self.out:
            replacing.clear(self.out)
        else:
            if self.out.attributes():
                replacing.make_alike(self.store, self.out)
            attributes[replacing.REPLACES] = True
        self.store.create(attributes)

    def mark_false_start(self) -> None:
        """Let the next run replace this unfinished result, if that is asked for something else."""
        system, path = filesystem(self.store.progress)
        system.makedirs(path, exist_ok=True)
        system.pipe_file(f"{path}/{_FALSE_START}", b"")

    def finish(self, provenance: Mapping[str, Any]) -> None:
        """Mark the result complete and put it in place."""
        now = _identity(self._workflow)
        if now["other_inputs"] != self._identity["other_inputs"]:
            changed = [source.location for source in self._workflow.other_sources().values()]
        else:
            changed = list(self._resampled(now))
        if changed:
            raise ResultConflictError(
                f"{' or '.join(changed)} changed while it was read; "
                "use --overwrite to start afresh."
            )
        files = self._files()
        if self.store is not self.out:
            _spare(files, self.out)
        known = {
            "run": uuid.uuid4().hex,
            "input_samples": now["input_samples"],
            "made_from": made_from(self.out.location, files),
            **({} if self.store is self.out else {replacing.REPLACES: True}),
        }
        self.store.finish(as_json({**provenance, **known}))
        self.settle()

    def settle(self) -> None:
        """Tidy up after a complete result. Safe to repeat after an interruption."""
        replacing.remove_progress(self.store)
        if self.store is not self.out:
            replacing.succeed(self.out, self.store)

    def _difference(self, attributes: Mapping[str, Any]) -> str | None:
        if attributes.get("workflow") != self._identity["workflow"]:
            return f"the {attributes.get('workflow')} workflow"
        is_released, now = "description" not in attributes, self._identity["input"]
        if is_released and "meaning" in now and attributes["input"]["location"] == now["location"]:
            return f"an earlier release, which misread the input's {' and '.join(now['meaning'])}"
        for section, label in (
            ("parameters", "other parameters"),
            ("input", "another input"),
            ("other_inputs", "another or a changed input"),
        ):
            if changes := "; ".join(_changes(attributes[section], self._identity[section])):
                return f"{label} ({changes})"
        then = attributes.get("description", self._identity["description"])
        if changes := "; ".join(_changes(then, self._identity["description"])):
            return f"an input that was described otherwise ({changes})"
        for location in self._resampled(attributes):
            return f"another input (the content of {location} has changed)"
        return None

    def _resampled(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """The sources whose content is not what these attributes record."""
        recorded, present = attributes.get("input_samples", {}), self._identity["input_samples"]
        for name, source in _sources(self._workflow).items():
            if samples.differ(recorded.get(name, {}), present[name]):
                yield source.location


def _sources(workflow: Workflow) -> dict[str, Source]:
    return {**workflow.other_sources(), "": workflow.source}


def _spare(inputs: Sequence[str], store: ResultStore) -> None:
    if any(f"{path.partition('::')[0]}/".startswith(f"{store.location}/") for path in inputs):
        raise InputError(f"{store.location} holds the input; choose another output.")


def _changes(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> Iterator[str]:
    """A key that is left out stands for the behaviour from before it, so it equals no value."""
    for key in {**asked, **stored}:
        if key not in stored or key not in asked or stored[key] != asked[key]:
            yield f"{key} {stored.get(key, 'unset')}, not {asked.get(key, 'unset')}"


def _is_false_start(store: ResultStore) -> bool:
    system, path = filesystem(store.progress)
    return bool(system.exists(f"{path}/{_FALSE_START}"))


def _identity(workflow: Workflow) -> dict[str, Any]:
    others = {
        name: {**source.fingerprint(), "stamp": f"{stamps.summed_up(stamps.of_source(source)):x}"}
        for name, source in workflow.other_sources().items()
    }
    return {
        "workflow": workflow.name,
        "parameters": as_json(workflow.parameters()),
        "input": as_json(workflow.source.fingerprint()),
        "description": as_json(workflow.source.description.summary(is_brief=True)),
        "other_inputs": as_json(others),
        "input_samples": {name: samples.of_source(s) for name, s in _sources(workflow).items()},
    }

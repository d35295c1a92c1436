"""What an unfinished result has done so far: checkpoints, and marks for the parts it stored.

Every record is a file whose name says what it covers, and which appears whole or not at all.
"""

import os
import re
import uuid
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.result import ResultStore
from gpuflow.runtime.partials import Partial

_NAME = re.compile(r"parts(\d+)-(\d+)_steps(\d+)-(\d+)_([0-9a-f]{32})\.(npz|stored)")


class Record(NamedTuple):
    """A checkpoint or, if `stored`, a mark that these parts are in the result."""

    parts: range
    steps: range
    stamp: int
    stored: bool = False

    @property
    def name(self) -> str:
        """The file's name."""
        parts, steps = (f"{r.start}-{r.stop}" for r in (self.parts, self.steps))
        return f"parts{parts}_steps{steps}_{self.stamp:032x}.{'stored' if self.stored else 'npz'}"

    def covers(self, parts: range) -> bool:
        """Whether all of `parts` are in it."""
        return self.parts.start <= parts.start and parts.stop <= self.parts.stop


class Ledger:
    """The records of one result. They live inside it and go when it is complete.

    `layout` names the division into units, so that records of another are never seen.
    """

    def __init__(self, result: ResultStore, layout: str) -> None:
        self._root = f"{result.location}/_progress"
        self.folder = f"{self._root}/{layout}"

    def exists(self) -> bool:
        """Whether `open` has been called for this layout."""
        system, path = filesystem(self.folder)
        return bool(system.exists(f"{path}/opened"))

    def open(self) -> None:
        """Note that the result's arrays are laid out and work can begin."""
        system, path = filesystem(self.folder)
        system.makedirs(path, exist_ok=True)
        system.pipe_file(f"{path}/opened", b"")

    def records(self) -> list[Record]:
        """All records, by first step and then the longest first."""
        system, path = filesystem(self.folder)
        names = system.ls(path, detail=False) if system.exists(path) else []
        records = []
        for found in filter(None, (_NAME.fullmatch(name.rpartition("/")[2]) for name in names)):
            a, b, c, d = map(int, found.groups()[:4])
            records.append(
                Record(range(a, b), range(c, d), int(found[5], 16), found[6] == "stored")
            )
        return sorted(records, key=lambda record: (record.steps.start, -record.steps.stop))

    def save(self, partial: Partial) -> None:
        """Write a checkpoint, and drop the shorter ones that it continues."""
        record = Record(partial.parts, partial.steps, partial.stamp)
        system, folder = filesystem(self.folder)
        final = f"{folder}/{record.name}"
        local = is_local(self.folder)
        # An object store shows an upload only once it is whole.
        draft = f"{folder}/{uuid.uuid4().hex}.draft" if local else final
        members = {
            f"{part}/{name}": array
            for part, arrays in zip(partial.parts, partial.arrays, strict=True)
            for name, array in arrays.items()
        }
        with system.open(draft, "wb") as file:
            np.savez(file, allow_pickle=False, count=len(members), **members)
            if local:
                file.flush()
                os.fsync(file.fileno())
        if local:
            system.mv(draft, final)
        partial.saved = True
        self._remove(
            [
                other
                for other in self.records()
                if (other.parts, other.steps.start) == (record.parts, record.steps.start)
                and other.steps.stop < record.steps.stop
            ]
        )

    def load(self, record: Record, parts: range) -> Partial | None:
        """Read `parts` of a checkpoint, or None if it is gone or damaged and must be redone."""
        system, folder = filesystem(self.folder)
        arrays: list[dict[str, np.ndarray]] = [{} for _ in parts]
        try:
            with system.open(f"{folder}/{record.name}") as file, zipfile.ZipFile(file) as archive:
                members = [name for name in archive.namelist() if name != "count.npy"]
                if len(members) != _read_array(archive, "count.npy"):
                    return None
                for member in members:
                    part, _, name = member.removesuffix(".npy").partition("/")
                    archive.open(member).close()  # compares the two copies of the name
                    if int(part) in parts:
                        arrays[int(part) - parts.start][name] = _read_array(archive, member)
        except MemoryError:
            raise
        except Exception:  # Damage shows as any of a dozen errors, by where it lies.
            return None
        return Partial(parts, record.steps, arrays, record.stamp, len(record.steps), saved=True)

    def mark_stored(self, partial: Partial) -> Record:
        """Note that these parts are in the result, and drop their checkpoints."""
        mark = Record(partial.parts, partial.steps, partial.stamp, stored=True)
        system, folder = filesystem(self.folder)
        system.pipe_file(f"{folder}/{mark.name}", b"")
        self._remove([r for r in self.records() if mark.covers(r.parts) and not r.stored])
        return mark

    def clear(self) -> None:
        """Remove the records of every layout."""
        system, path = filesystem(self._root)
        if system.exists(path):
            system.rm(path, recursive=True)

    def _remove(self, records: Sequence[Record]) -> None:
        system, folder = filesystem(self.folder)
        for record in records:
            with suppress(FileNotFoundError):
                system.rm_file(f"{folder}/{record.name}")


def _read_array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read():  # Reading to the end checks the CRC.
            raise ValueError(f"{member} is longer than its header says")
    return array

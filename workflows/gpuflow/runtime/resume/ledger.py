"""What an unfinished result has done so far: checkpoints, and marks for the parts it stored.

Every record is a file whose name says what it covers, and which appears whole or not at all.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gpuflow.errors import DamagedDataError
from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.pieces import Pieces
from gpuflow.runtime.resume.partials import Partial

_NAME = re.compile(r"parts(\d+)-(\d+)_steps(\d+)-(\d+)_([0-9a-f]{32})\.(npz|stored)")
_TRIFLING = b"trifling"


class Record(NamedTuple):
    """A checkpoint or, if `stored`, a mark that these parts are in the result."""

    parts: range
    steps: range
    stamp: int
    stored: bool = False

    @property
    def stem(self) -> str:
        """The file's name without its suffix."""
        parts, steps = (f"{r.start}-{r.stop}" for r in (self.parts, self.steps))
        return f"parts{parts}_steps{steps}_{self.stamp:032x}"

    @property
    def name(self) -> str:
        """The file's name."""
        return f"{self.stem}.{'stored' if self.stored else 'npz'}"

    def covers(self, parts: range) -> bool:
        """Whether all of `parts` are in it."""
        return self.parts.start <= parts.start and parts.stop <= self.parts.stop


class Ledger:
    """The records of one stage. They live inside the result and go when it is complete."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def exists(self) -> bool:
        """Whether `open` has been called."""
        system, path = filesystem(self.folder)
        return bool(system.exists(f"{path}/opened"))

    def open(self, *, worth_keeping: bool = True) -> None:
        """Note that the result's arrays are laid out and work can begin."""
        system, path = filesystem(self.folder)
        system.makedirs(path, exist_ok=True)
        system.pipe_file(f"{path}/opened", b"" if worth_keeping else _TRIFLING)

    def records(self, first_step: int | None = None) -> list[Record]:
        """By first step and then the longest first.

        Every task asks for those of its own `first_step`, and a long run has thousands of others.
        """
        system, path = filesystem(self.folder)
        if not system.exists(path):
            return []
        names = os.listdir(path) if is_local(self.folder) else system.ls(path, detail=False)  # noqa: PTH208
        if first_step is not None:
            mark = f"_steps{first_step}-"
            names = [name for name in names if mark in name.rpartition("/")[2]]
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
        members = {
            f"{part}/{name}": array
            for part, arrays in zip(partial.parts, partial.arrays, strict=True)
            for name, array in arrays.items()
        }
        Pieces(self.folder).save(record.stem, members, durable=True)
        partial.saved = True
        self._remove(
            [
                other
                for other in self.records(record.steps.start)
                if other.parts == record.parts and other.steps.stop < record.steps.stop
            ]
        )

    def load(self, record: Record, parts: range) -> Partial | None:
        """Read `parts` of a checkpoint, or None if it is gone or damaged and must be redone."""
        try:
            members = Pieces(self.folder).load(record.stem, lambda key: _part_of(key) in parts)
        except DamagedDataError:
            return None
        arrays: list[dict[str, NDArray[Any]]] = [{} for _ in parts]
        for key, array in members.items():
            arrays[_part_of(key) - parts.start][key.partition("/")[2]] = array
        return Partial(parts, record.steps, arrays, record.stamp, len(record.steps), saved=True)

    def mark_stored(self, partial: Partial) -> Record:
        """Note that these parts are in the result, and drop their checkpoints."""
        mark = Record(partial.parts, partial.steps, partial.stamp, stored=True)
        system, folder = filesystem(self.folder)
        system.pipe_file(f"{folder}/{mark.name}", b"")
        self._remove([r for r in self.records() if mark.covers(r.parts) and not r.stored])
        return mark

    def clear(self) -> None:
        """Remove the folder. Whatever an interruption leaves of it does not count."""
        system, path = filesystem(self.folder)
        if self.exists():
            system.rm_file(f"{path}/opened")
        if system.exists(path):
            system.rm(path, recursive=True)

    def _remove(self, records: Sequence[Record]) -> None:
        system, folder = filesystem(self.folder)
        for record in records:
            with suppress(FileNotFoundError):
                system.rm_file(f"{folder}/{record.name}")


def holds_saved_work(progress: str) -> bool:
    """Whether any stage in a result's `progress` folder has saved work that is worth keeping."""
    system, path = filesystem(progress)
    for entry in system.ls(path, detail=False) if system.exists(path) else ():
        ledger = Ledger(f"{progress}/{entry.rpartition('/')[2]}")
        if ledger.exists() and system.cat_file(f"{entry}/opened") != _TRIFLING and ledger.records():
            return True
    return False


def _part_of(key: str) -> int:
    return int(key.partition("/")[0])

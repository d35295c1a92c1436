"""The files that a result was made from, which nothing may write over."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gpuflow.errors import InputError
from gpuflow.io.paths import is_local
from gpuflow.io.result import ResultStore

_MOST_NAMES, _MOST_PATTERNS = 32, 1000


def made_from(result: str, paths: Iterable[str]) -> dict[str, Any]:
    """The attribute of that name: glob patterns, and where the result was when they held.

    A path within another result brings that result's own inputs with it.
    """
    paths = sorted(set(paths))
    patterns = _shortened(paths, lambda path: (Path(path).parent, Path(path).suffix))
    if len(patterns) > _MOST_PATTERNS:
        patterns = _shortened(paths, lambda path: Path(path).suffix)
    for folder in filter(Path.is_dir, map(Path, paths)):
        for place in map(str, (folder, folder.parent)):
            patterns += _patterns(ResultStore(place).attributes() or {}, place)
    return {"result": result, "files": sorted(set(patterns))}


class Origins:
    """The inputs of the result that has these attributes and now lies at `location`."""

    def __init__(
        self, attributes: Mapping[str, Any], location: str | None, others: Iterable[str] = ()
    ) -> None:
        self._patterns = [*_patterns(attributes, location), *map(glob.escape, others)]

    def spare(self, file: Path) -> None:
        """Raise `InputError` if writing `file` would replace an input."""
        if not file.exists():
            return
        real = file.resolve()
        # In lower case, since a file system may take two spellings for one file.
        places = [str(place).lower() for place in (real, *real.parents)]
        for pattern in self._patterns:
            if any(fnmatchcase(place, pattern.lower()) for place in places):
                raise InputError(
                    f"{file} is an input of this result, so it is never replaced; "
                    "choose another name."
                )


def _shortened(paths: list[str], kind: Callable[[str], object]) -> list[str]:
    """One pattern stands for many files of a kind."""
    alike = defaultdict(list)
    for path in paths:
        alike[kind(path)].append(path)
    patterns: list[str] = []
    for files in alike.values():
        patterns += map(glob.escape, files) if len(files) <= _MOST_NAMES else [_covering(files)]
    return patterns


def _covering(files: list[str]) -> str:
    prefix = os.path.commonprefix(files)  # noqa: RUF071
    # A number, where all have one, tells run_001.tif from an export run_pedestal.tif.
    digit = "[0-9]" if all(file[len(prefix) :][:1].isdecimal() for file in files) else ""
    return f"{glob.escape(prefix)}{digit}*{glob.escape(Path(files[0]).suffix)}"


def _patterns(attributes: Mapping[str, Any], location: str | None) -> Iterator[str]:
    record = attributes.get("made_from")
    if record is None:
        yield from _from_locations(attributes)
        return
    yield from record["files"]
    if location not in (None, record["result"]) and is_local(f"{location}{record['result']}"):
        # The inputs may have moved along with the result.
        then, now = (glob.escape(str(Path(at).parent)) for at in (record["result"], location))
        for pattern in record["files"]:
            yield os.path.normpath(Path(now, os.path.relpath(pattern, then)))


def _from_locations(attributes: Mapping[str, Any]) -> Iterator[str]:
    """Version 0.1 stored only each source's file, folder, pattern or ``FIRST ... LAST``."""
    for source in (attributes.get("input", {}), *attributes.get("other_inputs", {}).values()):
        location = source.get("location", "").partition("::")[0]
        first, is_list, last = location.partition(" ... ")
        if is_list:
            yield _covering([first, str(Path(first).with_name(last))])
        elif Path(location).is_absolute():
            yield from (location, glob.escape(location))

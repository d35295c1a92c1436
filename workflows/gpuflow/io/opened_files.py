"""Watch which files a user's code reads. Its paths may be made as it runs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from gpuflow.io.lazy_files import ZARR_METADATA

_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
_CODE = (".py", ".pyc", ".so", ".nbi", ".nbc")
_DEEPEST_CHUNK = 8
_watchers: dict[int, set[str]] = {}


@contextmanager
def files_read() -> Iterator[list[str]]:
    """A list that is filled, as the block ends, with what Python opened for reading meanwhile.

    A chunk counts as its Zarr array. What a C library opens by itself is not seen.
    """
    _listen()
    found: list[str] = []
    opened = _watchers[id(found)] = set()
    try:
        yield found
    finally:
        del _watchers[id(found)]
    files = (
        Path(path) for path in opened if not (path.startswith(_NOT_DATA) or path.endswith(_CODE))
    )
    found += sorted({str(_store_of(f.parent) or f.resolve()) for f in files if f.is_file()})


@cache
def _listen() -> None:
    sys.addaudithook(_hear)  # It cannot be taken away again, so it is added late and once.


def _hear(event: str, details: tuple[Any, ...]) -> None:
    if _watchers and event == "open" and isinstance(details[0], str | os.PathLike):
        is_read = details[2] & os.O_ACCMODE == os.O_RDONLY
        for opened in list(_watchers.values()) if is_read else ():
            opened.add(os.path.abspath(os.fsdecode(details[0])))  # noqa: PTH100


def _store_of(folder: Path) -> Path | None:
    for place in islice((folder, *folder.parents), _DEEPEST_CHUNK):
        if any((place / name).is_file() for name in ZARR_METADATA):
            return place.resolve()
        if place.name != "c" and not place.name.isdecimal():
            break
    return None

"""Finding files: folders, patterns, their order, and what a mistyped path may have meant."""

import difflib
import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpuflow.errors import InputError, StorageError
from gpuflow.io.paths import PathLike, absolute, filesystem, is_http, is_local
from gpuflow.io.readers.ordering import by_value

_MAX_NAMES_TO_COMPARE = 20_000
# Fewer may well be in the order of their folder by chance.
_FEWEST_SHUFFLED_FILES = 6
_NO_LISTING = "and if it is a folder that the server does not list, give its files' own URLs"


def name_of(location: str) -> str:
    """The last part of a path or URL."""
    return location.rpartition("/")[2]


def kind_of(location: str) -> str | None:
    """Either "file" or "directory", or None if nothing is there."""
    system, path = filesystem(location)
    try:
        return "directory" if system.info(path)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None
    except StorageError as error:
        if is_http(location) and isinstance(error.__cause__, PermissionError):
            raise StorageError(
                f"Cannot read {location} ({error.strerror}); check your access, {_NO_LISTING}."
            ) from error
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach {location} ({error}); check the path and your access."
        ) from error


def in_natural_order(files: Iterable[str]) -> list[str]:
    """By the values of their numbers, without hidden files."""
    return by_value(_visible(files))


def _visible(files: Iterable[str]) -> list[str]:
    return [file for file in files if not name_of(file).startswith(".")]


def listed_files(paths: Iterable[PathLike]) -> list[str]:
    """Absolute paths that keep their order and their own names, without hidden files.

    A link's target may be called anything.
    """
    folder_of = cache(absolute)
    files = []
    for path in paths:
        folder, name = os.path.split(os.fspath(path))
        files.append(f"{folder_of(folder or '.').rstrip('/')}/{name}")
    return _visible(files)


def is_order_an_accident(files: list[str]) -> bool:
    """Whether a list is out of order just as ``sorted``, a shell or ``glob`` would have left it."""
    if (meant := by_value(files)) == files:
        return False
    ignoring_case = sorted(files, key=str.casefold)
    if files in (sorted(files), ignoring_case) and meant != ignoring_case:
        return True
    folder = meant[0].rpartition("/")[0] or "/"
    if meant == files[::-1] or len(files) < _FEWEST_SHUFFLED_FILES or not is_local(folder):
        return False
    names = list(map(name_of, files))
    with suppress(OSError):
        return list(filter(set(names).__contains__, os.listdir(folder))) == names  # noqa: PTH208
    return False


def entries(folder: str) -> list[str]:
    """Everything directly in a folder."""
    system, path = filesystem(folder)
    try:
        # fsspec would ask for the state of each local file.
        names = os.listdir(path) if is_local(folder) else system.ls(path, detail=False)  # noqa: PTH208
    except StorageError:
        raise
    except OSError as error:
        raise InputError(f"Cannot list {folder} ({error}); check your access to it.") from error
    return in_natural_order(f"{folder.rstrip('/')}/{name_of(name.rstrip('/'))}" for name in names)


def is_pattern(location: str) -> bool:
    """Whether `location` has wildcards."""
    return any(character in location for character in "*?[")


def _split_at_missing(location: str) -> tuple[str, str]:
    """The deepest folder of `location` that exists, and the rest."""
    folder = location
    while "/" in folder.rpartition("://")[2]:
        folder = folder.rpartition("/")[0]
        if not folder or kind_of(folder):
            break
    return folder, location[len(folder) + 1 :]


def matches(pattern: str) -> list[str]:
    """What a pattern matches, with its suffix in any letter case."""
    pattern = re.sub(
        r"(?<=\.)[A-Za-z]+$",
        lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" for c in suffix[0]),
        pattern,
    )
    if is_local(pattern):
        # A folder that exists is meant literally, even with brackets in its name.
        folder, rest = _split_at_missing(pattern)
        found = glob.glob(rest, root_dir=Path(folder or "/"), recursive=True)  # noqa: PTH207
        return in_natural_order(f"{folder}/{name}" for name in found)
    system, path = filesystem(pattern)
    found = system.glob(path)
    if not found and is_http(pattern):
        folder = re.split(r"[*\[]", pattern)[0].rpartition("/")[0]
        if not system.isdir(f"{folder}/"):
            raise InputError(
                f"The server lists no files in {folder}, so nothing matches a pattern there; give "
                "the files' own URLs."
            )
    return in_natural_order(map(system.unstrip_protocol, found))


def not_found(location: str) -> InputError:
    """The error for a path that does not exist, with the nearest name that does."""
    if is_http(location):
        return InputError(f"{location} was not found; check the URL, {_NO_LISTING}.")
    folder, rest = _split_at_missing(location)
    missing, slash, below = rest.partition("/")
    try:
        names = {name_of(entry).casefold(): entry for entry in entries(folder or "/")}
    except (InputError, StorageError):
        names = {}
    if len(names) <= _MAX_NAMES_TO_COMPARE:
        for near in difflib.get_close_matches(missing.casefold(), names, n=1, cutoff=0.7):
            return InputError(
                f"{location} was not found; did you mean {names[near]}{slash}{below}?"
            )
    where = f" (there is no folder {folder}/{missing})" if below else ""
    return InputError(f"{location} was not found{where}; check the path.")

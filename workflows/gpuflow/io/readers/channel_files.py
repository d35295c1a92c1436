"""Microscopes that save a file for each channel of each frame, with the channel in its name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers.layout import some
from gpuflow.io.readers.ordering import by_value
from gpuflow.io.source import Region, Source, Stamp

_DYES = "dapi|hoechst|e?gfp|[cyrb]fp|fitc|tritc|mcherry|tdtomato|cy[357]|brightfield|bf|dic"
# Leica, Micro-Manager, Prairie, ScanImage, Opera; MetaMorph; a dye.
_SURE = re.compile(
    rf"(?<![a-z])(?:ch(?:an(?:nel)?)?[-_]?\d+|w\d[a-z][a-z0-9]+|(?:{_DYES})(?![a-z0-9]))",
    re.IGNORECASE,
)
# Zeiss, ImageJ and Bio-Formats. Beside a row, though, it is a column.
_LIKELY = re.compile(r"(?<![a-z])c=?\d+", re.IGNORECASE)
_ROW = re.compile(r"(?<![a-z])r(?:ow)?[-_]?\d", re.IGNORECASE)
_MOST_LIKELY_CHANNELS = 8


def by_channel(location: str, files: Sequence[str]) -> dict[str, list[str]]:
    """The files of each channel, in order. Empty unless the names tell of several."""
    for pattern in (_SURE, _LIKELY):
        found = _split(pattern, files)
        if len(found) < 2:
            continue
        first, *others = found.values()
        is_complete = all(other.keys() == first.keys() for other in others)
        if pattern is _SURE and not is_complete:
            counts = some([f"{len(found[name])} of {name}" for name in found])
            raise InputError(
                f"The files of {location} are of channels that do not pair up ({counts}); choose "
                f"one with a pattern in quotes, such as '*{next(iter(found))}*'."
            )
        is_likely = is_complete and len(first) > 1 and len(found) <= _MOST_LIKELY_CHANNELS
        if pattern is _SURE or (is_likely and not _ROW.search(files[0].rpartition("/")[2])):
            rests = by_value(list(first))
            return {name: [found[name][rest] for rest in rests] for name in by_value(list(found))}
    return {}


def _split(pattern: re.Pattern[str], files: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each file by its channel, and then by the rest of its name. Empty if one names none."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        folder, _, name = file.rpartition("/")
        if not (words := pattern.findall(name)):
            return {}
        found["_".join(words)][f"{folder}/{pattern.sub('_', name)}"] = file
    return found


class ChannelsSource(Source):
    """Stacks of one channel each, side by side."""

    def __init__(self, location: str, parts: Mapping[str, Source]) -> None:
        self.location, self._parts = location, list(parts.values())
        first = self._parts[0]
        forms = {(part.shape, part.dtype, part.invalid_value) for part in self._parts}
        if len(forms) > 1 or len(first.shape) > 3:
            raise InputError(
                f"The files of {location} are of channels ({some(list(parts))}) that are in colour "
                f"or unlike each other; choose one with a pattern in quotes, such as "
                f"'*{next(iter(parts))}*'."
            )
        self.shape, self.dtype = (*first.shape, len(parts)), first.dtype
        self.chunks = (max(1, first.chunks[0] // len(parts)), *self.shape[1:])
        self.invalid_value, self.meaning = first.invalid_value, first.meaning
        self.parallel = all(part.parallel for part in self._parts)
        self.warnings = list(dict.fromkeys(w for part in self._parts for w in part.warnings))
        self.description = replace(first.description, channels=tuple(parts))

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        for channel, part in enumerate(self._parts[region[3]]):
            part.read(region[:3], out[..., channel])

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each file."""
        for part in self._parts[region[3]]:
            yield from part.stamps(region[:3])

    def fingerprint(self) -> dict[str, Any]:
        """Adds the hash of each channel's files."""
        hashes = [part.fingerprint().get("files_sha256") for part in self._parts]
        return super().fingerprint() | {"files_sha256": hashes}

    def local_paths(self) -> list[str]:
        """The files that are local."""
        return [path for part in self._parts for path in part.local_paths()]

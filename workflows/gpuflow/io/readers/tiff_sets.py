"""Several TIFF files, of which some may be parts of one OME-TIFF set."""

from collections.abc import Callable
from contextlib import suppress

from gpuflow.errors import GpuflowError
from gpuflow.io.readers.interpreting import interpreted
from gpuflow.io.readers.sequence import SequenceSource, is_few
from gpuflow.io.readers.tiff import TiffSource, open_tiff, set_of
from gpuflow.io.source import Source


def open_tiffs(
    location: str, files: list[str], series: str | None, open_one: Callable[[str], Source]
) -> Source:
    """The files end to end, with each set read whole and once."""
    if not is_few(files) and all(len(_members(files[at])) == 1 for at in (0, 1, -1)):
        return SequenceSource(location, files, open_one)
    leaders, covered = [], set()
    for file in files:
        if file not in covered:
            leaders.append(file)
            if len(members := _members(file)) > 1:  # A list may repeat any other file.
                covered.update([file, *members])
    covered.update(files)
    if len(leaders) == 1 < len(files):
        whole = open_tiff(leaders[0], series)
        is_plain = isinstance(whole, TiffSource) and whole.is_end_to_end(files)
        # Version 0.1 read such a set rightly, file by file, and its results must still match.
        if is_plain and not (series or whole.warnings or whole.description.is_packed):
            joined = SequenceSource(location, files, _open_alone)
            if (joined.shape, joined.invalid_value) == (whole.shape, None):
                joined.description = whole.description
                return joined
    source = SequenceSource(location, leaders, open_one)
    if len(covered) > len(set(files)):
        source.warnings = [
            *source.warnings,
            f"{location} is {len(files)} of the {len(covered)} files of an OME-TIFF set, and all "
            "of them are read.",
        ]
    return source


def is_in_a_set(file: str) -> bool:
    """Whether its OME header covers other files too."""
    return len(_members(file)) > 1


def _members(file: str) -> list[str]:
    with suppress(GpuflowError):  # Opening it will say what is wrong, or find another format.
        return set_of(file)
    return [file]


def _open_alone(file: str) -> Source:
    return interpreted(open_tiff(file, alone=True))

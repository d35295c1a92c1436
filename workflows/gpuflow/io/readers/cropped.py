"""A region of interest as a source of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gpuflow.io.description import Description
from gpuflow.io.source import PackedChunk, Region, Source, Stamp
from gpukernels._arithmetic import ceil_div


class Cropped(Source):
    """A region of interest of another source."""

    def __init__(self, source: Source, rows: range, cols: range) -> None:
        self._source, self._rows, self._cols = source, rows, cols
        self.location, self.dtype, self.parallel = source.location, source.dtype, source.parallel
        self.invalid_value, self.warnings = source.invalid_value, source.warnings
        self.attrs, self.packing = source.attrs, source.packing
        self.description = _cropped(source.description, rows, cols)
        self.shape = (source.shape[0], len(rows), len(cols))
        # Off the chunks' grid, any cut would decode a chunk twice. They then count as one.
        self.chunks = (
            source.chunks[0],
            *(
                (ceil_div(span.stop, size) - span.start // size) * size
                if span.start % size
                else size
                for span, size in zip((rows, cols), source.chunks[1:], strict=True)
            ),
        )

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Read from the whole."""
        self._source.read(self._shifted(region), out)

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """Those of the whole."""
        return self._source.packed_chunks(self._shifted(region))

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """Those of the whole."""
        return self._source.stamps(self._shifted(region))

    def fingerprint(self) -> dict[str, Any]:
        """That of the whole. The region is one of the job's parameters."""
        return self._source.fingerprint()

    def local_paths(self) -> list[str]:
        """Those of the whole."""
        return self._source.local_paths()

    def shared_through(self, folder: str) -> Source:
        """The same region of the shared whole."""
        return Cropped(self._source.shared_through(folder), self._rows, self._cols)

    def _shifted(self, region: Region) -> Region:
        frames, rows, cols = region
        cuts = self._rows[rows], self._cols[cols]
        return (frames, *(slice(cut.start, cut.stop) for cut in cuts))


def _cropped(whole: Description, rows: range, cols: range) -> Description:
    place, mask = whole.place, whole.mask
    if place and place.transform:
        a, b, left, d, e, top = place.transform
        left, top = left + a * cols.start + b * rows.start, top + d * cols.start + e * rows.start
        place = replace(place, transform=(a, b, left, d, e, top))
    if mask is not None:
        mask = mask[rows.start : rows.stop, cols.start : cols.stop]
    return replace(whole, place=place, mask=mask)

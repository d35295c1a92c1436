"""TIFF stacks, hyperstacks and sets of OME-TIFF files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import Description
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers import ome_tiff, tiff_axes, tiff_labels, tiff_pages
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import FileSource, gap_bytes, reading
from gpuflow.io.readers.layout import MAX_CHANNELS, Layout, some, stack_layout
from gpuflow.io.readers.tiff_axes import COLOUR, Axis
from gpuflow.io.readers.tiff_note import noted
from gpuflow.io.readers.tiff_pages import Form, form_of, opened, page_at
from gpuflow.io.source import Region, Stamp

_EER_COMPRESSIONS = (65000, 65001, 65002)


@dataclass
class _Stack:
    """Pages along named axes.

    Attributes
    ----------
    pages
        For each page in C order: the number of its file, its offset there, and its own number.
        Past 4 GB ImageJ describes only the first.
    said
        What an OME header says.
    """

    files: list[str]
    pages: NDArray[np.int64]
    axes: list[Axis]
    said: Description | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def count(self) -> int:
        return prod(axis.length for axis in self.axes)


class TiffSource(FileSource):
    """Pages that are decoded one by one, from one file or several."""

    def __init__(
        self, file: str, layout: Layout, form: Form, stack: _Stack, member: str | None
    ) -> None:
        super().__init__(file, layout, form.dtype, member)
        self.files, self._form = stack.files, form
        self._pages = stack.pages.reshape(*(axis.length for axis in stack.axes), 3)
        if any(axis >= len(stack.axes) for axis in layout.frame_axes):
            self.chunks = self.shape

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        rank = self._pages.ndim - 1
        pages, within = self._pages[selection[:rank]], selection[rank:]
        for number in np.unique(pages[..., 0]):
            file = self.files[number]
            with opened(file) as tiff:
                for place in map(tuple, np.argwhere(pages[..., 0] == number)):
                    _, offset, index = pages[place].tolist()
                    with reading(f"page {index + 1} of {file}"):
                        page = page_at(file, tiff, offset, index)
                        self._read_page(file, page, within, out[place])

    def _read_page(self, file: str, page: Any, within: Region, out: NDArray[Any]) -> None:
        form = _like(file, page, self._form)
        # A caption makes the page longer than the frame, along its first axis.
        shape = self.layout.stored_shape[-len(within) :]
        shape = (prod(form.shape) // prod(shape[1:]), *shape[1:])
        if page.is_final and not form.coding:
            stored = form.dtype.newbyteorder(page.parent.byteorder)
            block = Block(shape, stored, page.dataoffsets[0])
            block.read(page.parent.filehandle, within, out, gap_bytes(file))
        elif not form.coding and out.shape == shape and out.flags.c_contiguous:
            page.asarray(out=out.reshape(page.shaped), squeeze=False, maxworkers=1)
        else:
            out[...] = tiff_pages.pixels_of(page, form).reshape(shape)[within]

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each file that holds a page of `region`."""
        numbers = self._pages[self.layout.selection(region)[: self._pages.ndim - 1]][..., 0]
        for number in np.unique(numbers) if len(self.files) > 1 else [0]:
            yield Stamp(self.files[number], version_of(*filesystem(self.files[number])))

    def local_paths(self) -> list[str]:
        """The files, if they are local."""
        return list(filter(is_local, dict.fromkeys([*self.files, self.file])))

    def is_end_to_end(self, files: Sequence[str]) -> bool:
        """Whether the frames are just the pages of `files`, one file after another."""
        if self._pages.ndim != 2 or self.layout.frame_axes != (0,) or self.files != list(files):
            return False
        file_steps, page_steps = np.diff(self._pages[:, 0]), np.diff(self._pages[:, 2])
        return bool(((file_steps == 1) | (file_steps == 0) & (page_steps == 1)).all())


class _OmeBlock(BinarySource):
    def fingerprint(self) -> dict[str, Any]:
        """As in version 0.1, which read these files page by page."""
        return FileSource.fingerprint(self)


def _like(location: str, page: Any, first: Form) -> Form:
    """The form of a page that matches the first."""
    form = form_of(location, page)
    if first.coding == tiff_pages.PALETTE and tiff_pages.has_palette(page):
        form = Form((*form.shape[:-1], 3), first.dtype, first.coding)  # even if this one is grey
    if form[:2] != first[:2]:
        raise InputError(
            f"Page {page.index + 1} of {location} is {page.shape} {form.dtype}, unlike the first; "
            f"choose the pages of one shape and type by number, as in {location}::0"
        )
    return form


def set_of(location: str) -> list[str]:
    """The files of the OME-TIFF set that a file belongs to, or that file alone."""
    with opened(location) as tiff:
        ome = ome_tiff.ome_of(location, tiff)
        return ome.files if ome else [location]


def open_tiff(location: str, series: str | None = None, *, alone: bool = False) -> FileSource:
    """The pages of a TIFF file without its thumbnails, along the axes that it declares.

    Parameters
    ----------
    series
        The number of an OME image, or of the pages of one shape and type, from 0.
    alone
        Take just this file's pages, in their order, whatever it says of a set.
    """
    if series is not None and not series.isdecimal():
        raise InputError(
            f"A series of {location} has a number, as in ::0, and no name like {series}."
        )
    number = None if series is None else int(series)
    with opened(location) as tiff:
        if tiff.pages.first.is_lsm or tiff.pages.first.is_ndpi:
            raise InputError(
                f"{location} is a Zeiss LSM or Hamamatsu NDPI file, which gpuflow cannot read; "
                "export it as a plain TIFF stack."
            )
        chain = tiff_pages.page_chain(tiff)
        stack = None if alone else _ome_stack(location, tiff, chain, number)
        stack = stack or _own_stack(location, tiff, chain, number, alone)
        if (file := stack.files[stack.pages[0, 0]]) == location:
            return _source(location, tiff, stack, series)
    with opened(file) as tiff:
        return _source(location, tiff, stack, series)


def _ome_stack(
    location: str, tiff: Any, chain: dict[int, bool], number: int | None
) -> _Stack | None:
    if not (ome := ome_tiff.ome_of(location, tiff)):
        return None
    images, first = ome.chosen(number), tiff.pages.first
    if number is not None and ome.files == [location]:  # It may have other samples than image 0.
        data = images[0].find("{*}TiffData")
        index = 0 if data is None else min(int(data.get("IFD", 0)), len(chain) - 1)
        first = page_at(location, tiff, list(chain)[index], index)
    files, pages, warnings = ome.planes(images, list(chain), first.samplesperpixel)
    axes = list(map(Axis, ome_tiff.AXES, pages.shape))
    said = ome_tiff.ome_description(images, pages.shape)
    stack = _Stack(files, pages.reshape(-1, 3), axes, said, warnings)
    is_bare = not any(ome_tiff.channel_names(images[0]))
    # Given axes such as TCYX, tifffile writes another order than its default.
    is_default = images[0].get("DimensionOrder") == "XYCZT"
    if is_bare and is_default and ome.root.get("Creator", "").startswith("tifffile"):
        _doubt_channels(location, stack, first)
    # Programs that join or extend files copy the first header, which then leaves pages out.
    is_whole_file = number is None and files == [location] and not warnings
    if is_whole_file and len(own := _full_pages(chain)) > stack.count:
        axes = _covering(location, stack.axes, len(own))
        return _Stack(files, own, axes, replace(said, per_frame={}), stack.warnings)
    return stack


def _full_pages(chain: dict[int, bool]) -> NDArray[np.int64]:
    pages = np.array([(0, offset, index) for index, offset in enumerate(chain)], np.int64)
    is_full = list(chain.values())
    return pages[is_full] if any(is_full) else pages


def _own_stack(
    location: str, tiff: Any, chain: dict[int, bool], number: int | None, alone: bool
) -> _Stack:
    pages = _full_pages(chain)
    if number is not None:
        pages = _series(location, tiff, pages, number)
    elif tiff.is_eer and len(pages) > 1 and tiff.pages.first.compression not in _EER_COMPRESSIONS:
        pages = pages[1:]  # The first is the sum of all frames.
    first = page_at(location, tiff, *pages[0, 1:].tolist())
    is_described = not alone and (number is None or not tiff.is_imagej or first.index == 0)
    stack = _Stack([location], pages, tiff_axes.declared_axes(tiff, first) if is_described else [])
    if tiff_axes.imagej_names_no_channels(tiff):
        _doubt_channels(location, stack, first)
    stack.axes = _covering(location, stack.axes, len(pages))
    return stack


def _series(location: str, tiff: Any, pages: NDArray[np.int64], number: int) -> NDArray[np.int64]:
    """The pages of one shape and type. Those are numbered as they first appear."""
    groups: dict[str, list[int]] = {}
    for at, (_, offset, index) in enumerate(pages.tolist()):
        page = page_at(location, tiff, offset, index)
        groups.setdefault(f"{page.shape} {page.dtype}", []).append(at)
    if number >= len(groups):
        listed = some([f"::{n} is {len(groups[form])} x {form}" for n, form in enumerate(groups)])
        raise InputError(f"{location} has no series {number} ({listed}); choose one of those.")
    return pages[list(groups.values())[number]]


def _doubt_channels(location: str, stack: _Stack, first: Any) -> None:
    if tiff_axes.is_stack_called_channels(stack.axes, first):
        stack.warnings.append(
            f"The {stack.count} pages of {location} are read as frames. Its header calls them "
            "channels, as tifffile does for any stack without axes; if they are, save it with "
            "their names."
        )
        stack.axes = [Axis("", stack.count)]
        stack.said = stack.said and replace(stack.said, channels=(), per_frame={})


def _covering(location: str, declared: list[Axis], count: int) -> list[Axis]:
    """Axes for `count` pages. A writer that appends describes each piece by itself."""
    long = [axis for axis in declared if axis.length != 1]
    pieces, rest = divmod(count, max(1, prod(axis.length for axis in long)))
    if (pieces, rest) == (1, 0) or not pieces:
        return declared
    if len(long) <= 1 and not {"c", COLOUR, "y", "x"} & {axis.name for axis in long}:
        return [Axis("", count)]
    if rest:
        raise InputError(
            f"{location} has {count} pages, which do not fill hyperstacks of "
            f"{' x '.join(str(axis.length) for axis in long)}; save each as a file of its own."
        )
    return [Axis("", pieces), *declared]


def _layout(location: str, axes: Sequence[Axis], form: Form) -> Layout:
    names, shape = zip(*axes, strict=True)
    return stack_layout(location, shape, form.dtype, False, names)


def _source(location: str, tiff: Any, stack: _Stack, series: str | None) -> FileSource:
    """`tiff` holds the stack's first page."""
    file = stack.files[stack.pages[0, 0]]
    first = page_at(file, tiff, *stack.pages[0, 1:].tolist())
    form = form_of(file, first)
    if first.compression not in tiff_pages.load_tifffile().TIFF.DECOMPRESSORS:
        import_extra("imagecodecs", "tiff", "Reading compressed TIFF")
    stack.axes = [axis for axis in stack.axes if axis.length != 1]
    within = tiff_axes.page_axes(tiff, first, form)
    rows = tiff_labels.image_rows(tiff, first) if within[0].name == "row" else first.imagelength
    if has_caption := rows < first.imagelength:
        within[0] = Axis("row", rows)
    axes = [*stack.axes, *within]
    if sum(axis.name in ("c", COLOUR) for axis in axes) > 1:
        raise InputError(
            f"{location} has several channels that are each in colour; save one channel of it as "
            "a stack of its own."
        )
    layout = _layout(location, axes, form)

    source: FileSource
    declared = prod(axis.length for axis in tiff_axes.declared_axes(tiff, first))
    # Pages that nothing has counted may differ, so each of those is looked at when it is read.
    is_counted = len(stack.pages) in (1, declared)
    is_block = stack.files == [location] and _adjoin(file, tiff, stack, first, form)
    if is_block and (is_counted or stack.said) and not has_caption:
        stored = form.dtype.newbyteorder(tiff.byteorder)
        block = Block(layout.stored_shape, stored, first.dataoffsets[0])
        block.check_fits(location, tiff.filehandle.size)
        source = (BinarySource if is_counted else _OmeBlock)(location, layout, block, series)
    elif stack.count > len(stack.pages) or '"truncated": true' in first.description:
        raise EOFError(f"it describes only {len(stack.pages)} of its pages")
    else:
        source = TiffSource(location, layout, form, stack, series)
    source.description = noted(file, first, layout) or _described(file, tiff, first, stack, source)
    source.meaning = _meaning(location, first, form, stack, layout)
    source.meaning |= {"rows above the caption": rows} if has_caption else {}
    if tiff_labels.is_placed(first) and not tiff_labels.can_place():
        stack.warnings.append(
            f'The place of the GeoTIFF {location} is not read; pip install "gpuflow[geotiff]".'
        )
    source.warnings = stack.warnings
    return source


def _adjoin(file: str, tiff: Any, stack: _Stack, first: Any, form: Form) -> bool:
    """Whether the pixels of all pages follow one another. The last page must be like the first."""
    last = first if len(stack.pages) == 1 else page_at(file, tiff, *stack.pages[-1, 1:].tolist())
    if last is not first:
        _like(file, last, form)
    if not first.is_final or first.shaped[0] > 1 or form.coding:
        return False
    end = first.dataoffsets[0] + (stack.count - 1) * first.nbytes
    return len(stack.pages) == 1 or bool(
        len(stack.pages) == stack.count
        and (np.diff(stack.pages[:, 2]) > 0).all()
        and last.is_final
        and last.dataoffsets[0] == end
    )


def _described(file: str, tiff: Any, first: Any, stack: _Stack, source: FileSource) -> Description:
    said = tiff_labels.page_description(file, tiff, first, dict(stack.axes))
    if ome := stack.said:
        said = replace(
            said,
            channels=ome.channels,
            pixel_size=ome.pixel_size or said.pixel_size,
            exposure=ome.exposure,
            per_frame=ome.per_frame or said.per_frame,
            facts={**said.facts, **ome.facts},
        )
    layout, count = source.layout, prod(source.shape[3:])
    if tiff_pages.has_palette(first) and count > 1 and COLOUR in layout.names:
        said = replace(said, invalid=(), scale=1.0, offset=0.0)  # These are of its indices.
    is_colour = COLOUR in layout.names[len(stack.axes) :] and count <= MAX_CHANNELS
    if count == 1 or (is_colour and not tiff_pages.is_grey(first)):
        channels: tuple[str, ...] = ()
    elif len(said.channels) == count:
        channels = said.channels
    else:
        channels = () if is_colour else tuple(map(str, range(count)))
    per_frame = {k: v for k, v in said.per_frame.items() if len(v) == source.shape[0]}
    return replace(said, scan=source.description.scan, channels=channels, per_frame=per_frame)


def _meaning(
    location: str, first: Any, form: Form, stack: _Stack, layout: Layout
) -> dict[str, Any]:
    """Version 0.1 took every page for a frame, and every palette but ImageJ's for colours."""
    meaning: dict[str, Any] = {}
    pages = [Axis("", axis.length) for axis in stack.axes]
    if layout.axes != _layout(location, pages + tiff_axes.plain_page_axes(first, form), form).axes:
        meaning["axes"] = list(layout.names)
    if form.coding in (tiff_pages.NEGATIVE, tiff_pages.CMYK):
        meaning["colours"] = form.coding
    elif tiff_pages.has_palette(first) and form.coding != tiff_pages.PALETTE:
        meaning |= {} if first.parent.is_imagej else {"colours": tiff_pages.GREY_PALETTE}
    if len(stack.files) > 1:
        meaning["files of the OME set"] = len(stack.files)
    elif (np.diff(stack.pages[:, 2]) < 0).any():
        meaning["order of pages"] = "OME"
    return meaning

"""A movie of the source's frames with the track drawn on, to check it by eye."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import flag_names
from gpuflow.io.source import Source
from gpuflow.jobs.pose import stored_track
from gpuflow.jobs.pose.results import stored_rig, stored_view
from gpuflow.plotting.inputs import find_input
from gpukernels.device.arrays import HostArray
from gpukernels.pose import render, skin
from gpukernels.pose.cameras import view_of
from gpukernels.pose.projection import over_level_floor, to_pixels

if TYPE_CHECKING:
    import xarray as xr

# The scene is on the left. On the right is a close-up, with the text below it.
_HEIGHT, _CLOSE_UP, _WIDEST_SCENE = 480, 320, 960
_LINE_HEIGHT, _FONT_SIZE, _INDENT = 24, 17, 10
_GOOD, _BAD, _SPINE, _NOSE = (60, 230, 120), (255, 110, 60), (255, 200, 40), (255, 50, 50)
_ARENA, _MISSING, _TEXT = (80, 160, 255), (60, 20, 70), (235, 235, 235)
_FLOOR_GREY, _TOP_GREY = 30, 254
# Relative to the animal's usual height and length, and to the arena's size.
_BRIGHTEST, _CLOSE_UP_LENGTHS, _ARENA_MARGIN = 1.35, 1.55, 0.08
_HEIGHT_WITHOUT_A_TRACK = 40.0
_FRAMES_PER_BLOCK, _PIXELS_PER_READ, _SAMPLED_POSES = 4096, 1 << 22, 16
_RATES = (1, 240)


class _Window(NamedTuple):
    """A part of the source's image, by its corner and in pixels of the movie."""

    corner: HostArray
    zoom: float
    size: tuple[int, int]

    def of(self, image: HostArray, resample: Image.Resampling) -> Image.Image:
        box = (*self.corner, *(self.corner + np.divide(self.size, self.zoom)))
        return Image.fromarray(image).transform(self.size, Image.Transform.EXTENT, box, resample)

    def edge(self, mask: HostArray) -> Image.Image:
        """The outline of a mask, smoothed by the enlargement."""
        inside = np.asarray(self.of(mask * np.uint8(255), Image.Resampling.BILINEAR)) > 127
        edge = np.zeros_like(inside)
        # On both sides, since the movie keeps colour at half its resolution.
        for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
            differs = inside[before] != inside[after]
            edge[before] |= differs
            edge[after] |= differs
        return Image.fromarray(edge)

    def place(self, pixels: HostArray) -> HostArray:
        return np.asarray((pixels + 0.5 - self.corner) * self.zoom - 0.5)


def write_movie(result: "xr.Dataset", path: Path, source: SourceLike | None) -> None:
    """H.264, with a frame for each of the source's, at its usual rate."""
    av = import_extra("av", "video", "Writing a movie")
    if (video := find_input(result, source)) is None:
        raise InputError(
            f"The movie needs the frames, which are no longer at "
            f"{result.attrs['input']['location']}; give --source (source= in Python)."
        )
    painter = Painter(result, video)
    rate = Fraction(float(np.clip(stored_track.frame_rate(result), *_RATES))).limit_denominator(100)
    pictures = tqdm(painter.pictures(), "Drawing", result.sizes["frame"], False, disable=None)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate, {"crf": "20", "preset": "veryfast"})
        (stream.width, stream.height), stream.pix_fmt = painter.size, "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())


class Painter:
    """Draws the movie's frames, with only a few of the source's in memory."""

    def __init__(self, result: "xr.Dataset", video: Source) -> None:
        self._result, self._video, self._rig = result, video, stored_rig(result)
        self._to_heights = stored_track.to_heights(result, video)
        self._camera = over_level_floor(stored_view(result)[0])
        self._empty = view_of(self._camera).background
        self._font = ImageFont.load_default(_FONT_SIZE)
        ramp = np.linspace(_FLOOR_GREY, _TOP_GREY, 255).astype(np.uint8).repeat(3)
        self._palette = bytes(_MISSING) + ramp.tobytes()

        arena = stored_track.stored_arena(result)
        self._scene = _scene_window(arena, self._camera.shape)
        self._arena = None if arena is None else self._scene.edge(arena)
        self.size = self._scene.size[0] + _CLOSE_UP, _HEIGHT
        height, length = self._usual_size()
        self._brightest = _BRIGHTEST * height
        self._zoom = _CLOSE_UP / (_CLOSE_UP_LENGTHS * length)
        self._looking_at = np.array(self._camera.shape[::-1]) / 2

    def _usual_size(self) -> tuple[float, float]:
        """The animal's height in mm, and its length in pixels."""
        tracked = np.flatnonzero(stored_track.is_tracked(self._result))
        if not len(tracked):
            return _HEIGHT_WITHOUT_A_TRACK, max(self._camera.shape) / _CLOSE_UP_LENGTHS
        some = tracked[:: 1 + len(tracked) // _SAMPLED_POSES]
        vertices = skin(self._rig, self._result["pose"].isel(frame=some).to_numpy(), device="cpu")
        extents = np.ptp(to_pixels(vertices, self._camera), axis=1)
        height = np.median(np.ptp(vertices[..., 2], axis=1))
        return max(float(height), 1.0), max(float(np.median(np.hypot(*extents.T))), 1.0)

    def pictures(self) -> Iterator[Image.Image]:
        """One for each frame, in order."""
        drawn = ["status", "pose", "joints", "keypoints", "rig_parents", *stored_track.MEASURES]
        track = self._result[[name for name in drawn if name in self._result]]
        for start in range(0, track.sizes["frame"], _FRAMES_PER_BLOCK):
            block = track.isel(frame=slice(start, start + _FRAMES_PER_BLOCK)).compute()
            marks, poses = stored_track.landmarks(block), block["pose"].to_numpy()
            pixels, tracked = (
                to_pixels(marks.positions, self._camera),
                stored_track.is_tracked(block),
            )
            frames = zip(self._greys(block["frame"].to_numpy()), _captions(block), strict=True)
            for at, (grey, lines) in enumerate(frames):
                body = None
                if tracked[at]:
                    body = render(self._rig, poses[at], self._camera, device="cpu") != self._empty
                yield self._picture(grey, body, pixels[at], marks, lines)

    def _greys(self, numbers: HostArray) -> Iterator[HostArray]:
        """The heights as numbers in the palette."""
        most = max(1, _PIXELS_PER_READ // self._empty.size)
        run = most // self._video.chunks[0] * self._video.chunks[0] or most
        for some in np.split(numbers, np.flatnonzero(np.diff(numbers // run)) + 1):
            first = int(some.min())
            frames = self._video.fetch((slice(first, int(some.max()) + 1),))
            for number in some:
                share = np.clip(self._to_heights(frames[number - first]) / self._brightest, 0, 1)
                yield np.nan_to_num(1 + 254 * share).astype(np.uint8)

    def _picture(
        self,
        grey: HostArray,
        body: HostArray | None,
        pixels: HostArray,
        marks: stored_track.Landmarks,
        lines: list[str],
    ) -> Image.Image:
        if body is not None:
            self._looking_at = pixels.mean(axis=0) + 0.5
        corner = self._looking_at - _CLOSE_UP / 2 / self._zoom
        close_up = _Window(corner, self._zoom, (_CLOSE_UP, _CLOSE_UP))
        picture = Image.new("RGB", self.size)
        for window, left, stroke in ((self._scene, 0, 1), (close_up, self._scene.size[0], 2)):
            panel = window.of(grey, Image.Resampling.NEAREST)
            panel.putpalette(self._palette)
            panel = panel.convert("RGB")
            if window is self._scene and self._arena is not None:
                panel.paste(_ARENA, mask=self._arena)
            if body is not None:
                panel.paste(_GOOD, mask=window.edge(body))
                _draw_spine(panel, window.place(pixels), marks, stroke)
            picture.paste(panel, (left, 0))
        pen, left = ImageDraw.Draw(picture), self._scene.size[0]
        colour = _BAD if body is None else _GOOD
        pen.rectangle((left, 0, self.size[0] - 1, _CLOSE_UP - 1), outline=colour, width=3)
        for row, line in enumerate(lines):
            place = left + _INDENT, _CLOSE_UP + _INDENT + row * _LINE_HEIGHT
            pen.text(place, line, _TEXT if row else colour, self._font)
        return picture


def _scene_window(arena: HostArray | None, shape: tuple[int, int]) -> _Window:
    low, high = np.zeros(2), np.array(shape[::-1], float)
    if arena is not None and arena.any():
        places = np.argwhere(arena)[:, ::-1]
        margin = _ARENA_MARGIN * np.ptp(places, axis=0).max()
        low = np.maximum(low, places.min(axis=0) - margin)
        high = np.minimum(high, places.max(axis=0) + 1 + margin)
    width, height = high - low
    zoom = min(_HEIGHT / height, _WIDEST_SCENE / width)
    size = 2 * max(1, round(zoom * width / 2)), _HEIGHT  # H.264 needs even sides.
    return _Window((low + high - np.divide(size, zoom)) / 2, zoom, size)


def _draw_spine(
    panel: Image.Image, places: HostArray, marks: stored_track.Landmarks, stroke: int
) -> None:
    pen = ImageDraw.Draw(panel)
    for ends in marks.edges:
        pen.line(places[list(ends)].ravel().tolist(), _SPINE, stroke)
    for name, place in zip(marks.names, places, strict=True):
        is_front = name.lower() in stored_track.FRONTS
        pen.circle(
            place.tolist(), stroke * (2.5 if is_front else 1.5), _NOSE if is_front else _SPINE
        )


def _captions(block: "xr.Dataset") -> Iterator[list[str]]:
    forms = {
        "frame": "frame {:,}",
        "time": "{:.2f} s",
        "iou": "IoU {:.2f}",
        "confidence": "head against tail {:.2f}",
        "speed": "{:.0f} mm/s",
    }
    if (times := stored_track.times(block)) is not None:
        block = block.assign_coords(time=("frame", times))
    held = "confidence", "speed"
    columns = {
        form: stored_track.where_tracked(block, name) if name in held else block[name].to_numpy()
        for name, form in forms.items()
        if name in block
    }
    rears = block["rearing"].to_numpy() if "rearing" in block else np.zeros(block.sizes["frame"])
    for at, status in enumerate(flag_names(block["status"])):
        title = status.replace("_", " ") + (
            ", rearing" if rears[at] and status == "tracked" else ""
        )
        known = [form.format(values[at]) for form, values in columns.items() if values[at] >= 0]
        yield [title, *known]

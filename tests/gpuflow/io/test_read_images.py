"""Single images and sequences of files."""

import os
import sys

import fsspec
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuflow.errors import DamagedDataError, InputError, MissingExtraError
from gpuflow.io.readers import dispatch, open_frames, sequence
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read, whole


def save(path, pixels):
    if path.suffix == ".npy":
        np.save(path, pixels)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, pixels, photometric="minisblack")
    else:
        Image.fromarray(pixels).save(path)


def save_each(folder, frames, suffix):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"frame{8 + index}.{suffix}" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        save(path, frame)
    return paths


@pytest.fixture(params=["few", "many"])
def _few_and_many(request, monkeypatch):
    if request.param == "many":
        monkeypatch.setattr(sequence, "_FEW_FILES", 1)


@pytest.mark.parametrize(
    ("suffix", "channels"),
    [("png", ()), ("png", (2,)), ("PNG", (4,)), ("tga", (3,)), ("tga", (4,)), ("bmp", (3,))],
)
def test_8_bit_images(tmp_path, suffix, channels):
    frames = noise((4, 9, 11, *channels), "u1")
    paths = save_each(tmp_path, frames, suffix)
    assert_holds(open_frames(tmp_path), frames)
    assert_holds(open_frames(paths[2]), frames[2:3])


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
def test_16_bit_png(tmp_path, channels):
    frames = noise((1, 9, 11, *channels))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(frames[0]))
    assert_holds(open_frames(tmp_path / "a.png"), frames)


def test_jpeg(tmp_path):
    frame = np.full((16, 24, 3), (200, 100, 50), "u1")
    save(tmp_path / "1.jpg", frame)
    save(tmp_path / "2.JPEG", frame)
    # A flat colour suffers only the rounding to YCbCr and back.
    np.testing.assert_allclose(read(open_frames(tmp_path)).astype(int), [frame, frame], atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tga", "clear.png"])
def test_palette_images_give_their_colours(tmp_path, name):
    indices, colours = noise((9, 11), "u1"), noise((256, 4 if name == "clear.png" else 3), "u1")
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes(), "RGBA"[: colours.shape[1]])
    image.save(tmp_path / name)
    assert_holds(open_frames(tmp_path / name), colours[indices][None])


def test_bilevel_and_animated_png(tmp_path):
    mask = noise((9, 11)) > 30000
    save(tmp_path / "a.png", mask)
    assert_holds(open_frames(tmp_path / "a.png"), mask[None] * np.uint8(255))
    first, second = map(Image.fromarray, noise((2, 9, 11), "u1"))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="animated"):
        open_frames(tmp_path / "a.png")


@pytest.mark.usefixtures("_few_and_many")
@pytest.mark.parametrize("suffix", ["png", "tif", "npy"])
def test_folders_patterns_and_lists(tmp_path, monkeypatch, suffix):
    frames, folder = noise((5, 9, 11)), tmp_path / "run [1] é"
    paths = save_each(folder, frames, suffix)
    paths[1] = paths[1].rename(paths[1].with_suffix(f".{suffix.upper()}"))
    for stray in (".DS_Store", f"._frame8.{suffix}", "notes.txt"):
        (folder / stray).touch()
    monkeypatch.chdir(folder)
    for given in (folder, f"*.{suffix}", folder / "*", [path.name for path in paths]):
        source = open_frames(given)
        assert_holds(source, frames)
        assert source.local_paths() == list(map(str, paths))


def test_a_folder_and_a_pattern_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    for path in save_each(tmp_path, noise(), "png"):
        fsspec.filesystem("memory").put_file(path, f"{url}/{path.name}")
    assert_holds(open_frames(url), noise())
    assert_holds(open_frames(f"{url}/*.png"), noise())


def test_links_are_ordered_by_their_own_names(tmp_path):
    paths = save_each(tmp_path / "store", noise(), "png")
    links = [tmp_path / f"{index}.png" for index in range(len(paths))]
    for link, path in zip(links, reversed(paths), strict=True):
        link.symlink_to(path)
    assert_holds(open_frames(links), noise()[::-1])
    assert_holds(open_frames(tmp_path), noise()[::-1])


@pytest.mark.usefixtures("_few_and_many")
@pytest.mark.parametrize("suffix", ["tif", "npy"])
def test_stacks_are_joined(tmp_path, suffix):
    frames = noise((11, 9, 11))
    cuts = [1, 6, 8] if suffix == "tif" else [1, 6, 6, 8]
    paths = save_each(tmp_path, np.split(frames, cuts), suffix)
    source = open_frames(tmp_path)
    assert_holds(source, frames)
    assert [stamp.name for stamp in source.stamps((slice(1, 6), *whole(source)[1:]))] == [
        str(paths[1])
    ]


def test_a_long_sequence_opens_few_files(tmp_path, monkeypatch):
    frames, opened = noise((150, 2, 5)), []
    paths = save_each(tmp_path, frames, "npy")
    open_npy = dispatch._READERS["npy"]
    monkeypatch.setitem(dispatch._READERS, "npy", lambda f: opened.append(f) or open_npy(f))
    source = open_frames(tmp_path)
    assert len(set(opened)) == 3
    np.testing.assert_array_equal(read(source), frames)
    save(paths[70], frames[:2])
    with pytest.raises(InputError, match=r"frame78\.npy holds 2 frames"):
        read(open_frames(tmp_path))


@pytest.mark.usefixtures("_few_and_many")
def test_changes_show_in_stamps_or_the_fingerprint(tmp_path):
    paths = save_each(tmp_path, noise(), "png")
    source = open_frames(tmp_path)
    before = list(source.stamps(whole(source)))
    os.utime(paths[3], (1, 1))
    assert [s.name for s in source.stamps(whole(source)) if s not in before] == [str(paths[3])]
    paths[3].rename(tmp_path / "frame011.png")
    assert open_frames(tmp_path).fingerprint() != source.fingerprint()
    with pytest.raises(DamagedDataError, match=r"frame11\.png \(it is missing"):
        read(source)
    with pytest.raises(InputError, match=r"frame11\.png was not found"):
        open_frames(paths)


@pytest.mark.usefixtures("_few_and_many")
@pytest.mark.parametrize("odd", [np.zeros((9, 12), "u2"), np.zeros((9, 11), "u1")])
def test_the_odd_file_is_named(tmp_path, odd):
    save(save_each(tmp_path, noise(), "png")[3], odd)
    with pytest.raises(InputError, match=rf"frame11\.png has .* {odd.dtype} frames but .*frame8"):
        read(open_frames(tmp_path))


@pytest.mark.parametrize("suffix", ["png", "tga", "bmp", "jpg"])
def test_a_cut_image_is_named(tmp_path, suffix):
    path = save_each(tmp_path, noise((3, 40, 40), "u1"), suffix)[1]
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(DamagedDataError, match=path.name):
        read(open_frames(tmp_path))


def test_mixed_formats_are_asked_about(tmp_path):
    save_each(tmp_path, noise(), "png")
    save(tmp_path / "dark.npy", noise()[0])
    with pytest.raises(InputError, match=r"mixes formats \(1 npy, 7 PNG\).*/\*\.png"):
        open_frames(tmp_path)
    with pytest.raises(InputError, match="give it alone"):
        open_frames([tmp_path, tmp_path / "dark.npy"])


@pytest.mark.parametrize("module", ["PIL", "imagecodecs"])
def test_the_missing_extra_is_named(tmp_path, monkeypatch, module):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise((9, 11, 3))))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"gpuflow\[images\]"):
        read(open_frames(tmp_path))


def test_real_scans(sample_data):
    folder = sample_data("paint/dwanko/scan_tga")
    last = np.asarray(Image.open(folder / "A_0006.tga"))
    source = open_frames(folder)
    assert source.shape == (6, *last.shape)
    np.testing.assert_array_equal(read(source, (slice(5, 6), *whole(source)[1:]))[0], last)


@pytest.mark.parametrize(
    ("numbers", "gaps"),
    [
        ([1, 2, 3, 5, 6, 10, 11], "lack 4, 7 to 9,"),
        ([0, 10, 20, 40], "lack 30,"),
        ([0, 10, 20, 30], None),
        ([77, 150, 200, 295], None),
    ],
)
def test_a_gap_among_numbered_files_is_named(tmp_path, numbers, gaps):
    paths = [tmp_path / f"run7_{number:02}.npy" for number in numbers]
    for path in paths:
        np.save(path, np.ones((4, 6), "u2"))
    for source in (tmp_path, tmp_path / "run7_*"):
        assert [gaps in each for each in open_frames(source).warnings] == [True] * bool(gaps)
    assert not open_frames(paths).warnings

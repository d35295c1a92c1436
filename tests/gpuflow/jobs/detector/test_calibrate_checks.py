"""What `calibrate` notices about its pedestal, its gain's unit and its mask."""

import h5py
import numpy as np
import pytest
import xarray as xr

import gpuflow

RUN = {"workers": 0, "quiet": True}
SHAPE, NOISE, PHOTON = (40, 70), 6, 160
EIGHT_KEV = np.full((2, 2, 3), 1160, "u2")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exposed(rates, shifts):
    """A frame for each rate of photons a pixel, whose pedestal is up by so many sigmas."""
    rng = np.random.default_rng(0)
    photons = rng.poisson(np.reshape(rates, (-1, 1, 1)), (len(rates), *SHAPE))
    level = 1000 + PHOTON * photons + NOISE * np.reshape(shifts, (-1, 1, 1))
    return np.rint(rng.normal(level, NOISE)).astype("u2")


def statuses(frames, **options):
    with pytest.warns(gpuflow.GpuflowWarning, match="The pedestal does not fit"):
        result = gpuflow.calibrate_frames(frames, "out", pedestal=1000, gain=20, **options, **RUN)
    return result.status.values.tolist()


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)], indirect=True
)
def test_a_moved_pedestal_is_told_from_light(device):
    sound = [(0, 0), (0.2, 0.2), (1, 0), (3, 0), (5, 0), (9, 0), (100, 0)]
    off = [(0, 1.2), (0.2, 1.2), (0.2, 30), (1.5, 2), (1, -2)]
    found = statuses(exposed(*zip(*sound, *off, strict=True)), noise=NOISE, device=device)
    assert found == [0] * len(sound) + [1] * len(off)


def test_without_the_noise_a_peak_must_be_too_narrow_for_light():
    assert statuses(exposed([0.1, 0.1, 9, 100], [0, 2, 0, 0])) == [0, 1, 0, 0]


def test_one_such_frame_spoils_its_sum_of_photons():
    frames = exposed([0.2] * 6, [0, 0, 0, 0, 2, 0])
    assert statuses(frames, noise=NOISE, sum=3, photon_energy=8) == [0, 1]


def test_a_tracked_pedestal_is_sound_once_it_has_followed():
    frames = exposed([0.1] * 80, [1.5] * 80)
    found = statuses(frames, noise=NOISE, track_drift=True, n_darks=20)
    assert (found[0], found[-20:]) == (1, [0] * 20)


def gain_in(unit, value):
    return xr.DataArray(np.full((2, 3), value), dims=("row", "col"), attrs={"units": unit})


@pytest.mark.parametrize(
    ("stated", "unit"),
    [("ADU/eV", "eV"), ("adu keV-1", "keV"), ("DN per electron", "electron"), ("ADU", None)],
)
def test_signals_have_the_unit_that_the_gain_gives_them(stated, unit):
    with h5py.File("maps.h5", "w") as file:
        file.create_dataset("gain", data=np.full((2, 3), 0.02)).attrs["units"] = stated
    maps = {"pedestal": 1000, "gain": "maps.h5::/gain", **RUN}
    energy = gpuflow.calibrate_frames(EIGHT_KEV, "out", **maps).energy
    assert (energy.values.max(), energy.attrs.get("units")) == (8000, unit)
    counts = gpuflow.pixel_histogram(EIGHT_KEV, "counts", n_bins=2, xmin=0, xmax=9000, **maps)
    assert (counts.bin.attrs.get("units"), counts.applied_gain.units) == (unit, stated)


def test_a_photon_energy_is_in_kev_whatever_the_gain():
    options = {"pedestal": 1000, "photon_energy": 8, **RUN}
    result = gpuflow.calibrate_frames(EIGHT_KEV, "out", gain=gain_in("ADU/eV", 0.02), **options)
    assert (result.photons == 1).all()
    for unit, words in {"ADU/electron": "photon energy is in keV", "keV/ADU": "reciprocal"}.items():
        with pytest.raises(gpuflow.InputError, match=words):
            gpuflow.calibrate_frames(EIGHT_KEV, "other", gain=gain_in(unit, 0.05), **options)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (gpuflow.calibrate_frames, {"gain": 20}),
        (gpuflow.find_clusters, {"noise": 6}),
        (gpuflow.pixel_histogram, {"n_bins": 2, "xmin": 0, "xmax": 200}),
    ],
)
def test_a_mask_that_is_the_wrong_way_round_is_named(job, options):
    is_good = np.arange(6).reshape(2, 3) > 0
    with pytest.warns(gpuflow.GpuflowWarning, match="removes 5 of 6 pixels.* 0 at good"):
        job(EIGHT_KEV, "out", pedestal=1000, mask=is_good, **options, **RUN)
    assert not job(EIGHT_KEV, "b", pedestal=1000, mask=~is_good, **options, **RUN).attrs["warnings"]

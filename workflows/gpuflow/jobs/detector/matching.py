"""Read a job's maps, and match them to the run: in stages, in keys and in gain mode."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.readers.layout import some
from gpuflow.jobs.detector.calibration import Calibration
from gpuflow.jobs.detector.keys import (
    CELL,
    By,
    FrameKeys,
    frame_keys,
    high_gain,
    key_name,
    mixes_cells,
    mixes_gains,
    storage_cells,
)
from gpuflow.jobs.detector.map_files import datasets_in
from gpuflow.jobs.detector.maps import KeyedMap, MapLike, MapReader, Planes, standard_error
from gpuflow.jobs.detector.selection import Selection
from gpuflow.jobs.detector.stages import (
    Staging,
    has_switched_frames,
    named_layout,
    noticed_staging,
    stated_staging,
)
from gpuflow.jobs.detector.units import signal_unit
from gpukernels.histogram import Axis, Drift
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.stages import STAGE_BITS, GainStages


def read_calibration(
    selection: Selection,
    axis: Axis | None,
    *,
    pedestal: "MapLike | None",
    gain: "MapLike | None",
    gain_reference: "MapLike | None",
    mask: "MapLike | None",
    noise: "MapLike | None",
    gain_stages: GainStages | None,
    hg0: bool | None,
    by: By,
    track_drift: bool,
    n_sigma: float | None,
    n_darks: int | None,
) -> Calibration:
    """Read and check the options of `pixel_histogram`, or without `axis`, of a job with no bins."""
    if not track_drift and (n_sigma is not None or n_darks is not None):
        raise InputError("n_sigma and n_darks set drift tracking; add --track-drift or drop them.")
    if gain is not None and gain_reference is not None:
        raise InputError("--gain divides and --gain-reference multiplies; give only one.")
    reader = MapReader(*selection.pixels, selection.source.shape[1:], selection.readout)
    found, conditions = _read_darks(reader, pedestal, noise)
    if (gains := reader.read_keyed("gain", gain)) is not None:
        found["gain"] = gains
    if (factors := reader.read("gain reference", gain_reference)) is not None:
        divisors = 1 / np.where(factors == 0, np.nan, factors)
        found["gain"] = KeyedMap(divisors[None], "The gain reference")
    bad = reader.read("mask", mask)
    if (theirs := found.pop("mask", None)) is not None:
        bad = theirs.planes[0] if bad is None else 1.0 * ((bad != 0) | (theirs.planes[0] != 0))

    is_high = _is_high_gain(
        selection, found, hg0, is_gain_file=isinstance(gain, str | os.PathLike | list)
    )
    if "pedestal" in found:
        _require_same_conditions(selection, found["pedestal"].subject, conditions, hg0, by)
    keys, warnings = _keys(selection, found, by)
    warnings += _mask_warnings(bad)
    maps = {name: _for_run(each, keys, is_high) for name, each in found.items()}
    if keys and len(keys.values) == 1:
        keys = None
    if keys and track_drift:
        raise InputError(
            f"Drift tracking follows one pedestal, but the maps differ by {keys.name}; "
            "leave out --track-drift."
        )
    staging = _staging(selection, found, maps, axis, gain_stages)
    layout = staging.layout if staging else False
    stage_parameters = {"gain_stages": layout}
    if axis is not None:
        stage_parameters = _stage_parameters(selection, staging or Staging(), gain_stages)
    error = None
    if "noise" in maps and "n_samples" in maps:
        error = standard_error(maps["noise"][..., :1, :, :], maps["n_samples"])
    return Calibration(
        pedestal=maps.get("pedestal"),
        gain=maps.get("gain"),
        mask=bad,
        noise=maps.get("noise"),
        pedestal_error=error,
        gain_stages=layout,
        stage_parameters=stage_parameters,
        keys=keys,
        is_flat_field=factors is not None,
        gain_unit=gains and gains.unit,
        unit=gains and signal_unit(gains.unit, gains.subject),
        drift=_drift(maps, n_sigma, n_darks) if track_drift else None,
        sources=reader.sources,
        warnings=[*warnings, *([staging.warning] if staging and staging.warning else [])],
        is_unexamined=staging is None,
    )


def _read_darks(
    reader: MapReader, pedestal: "MapLike | None", noise: "MapLike | None"
) -> tuple[dict[str, KeyedMap], Mapping[Any, Any]]:
    """The pedestal with the maps that come with it, and what it says of its dark run."""
    darks = reader.result("pedestal", pedestal)
    found = {"pedestal": reader.read_keyed("pedestal", pedestal if darks is None else darks)}
    for name in ("noise", "n_samples", "total"):
        if darks is not None and name in darks:
            measured = reader.keyed_from_result("pedestal", darks, name)
            found[name] = measured._replace(planes=measured.planes[:, :1].copy())
    if darks is None and isinstance(pedestal, str | os.PathLike):
        datasets = datasets_in(os.fspath(pedestal))
        companion = copy.copy(reader)
        companion.sources = {}  # The file is watched already.
        found |= {
            name: companion.read_keyed(name, datasets.get(name)) for name in ("noise", "mask")
        }
    if noise is not None:
        found["noise"] = reader.read_keyed("noise", noise)
    maps = {name: each for name, each in found.items() if each is not None}
    return maps, {} if darks is None else darks["pedestal"].attrs


def _mask_warnings(mask: Planes | None) -> list[str]:
    """Elsewhere a mask is 0 where pixels are to be ignored, so one may come the wrong way round."""
    if mask is None or 2 * (n_masked := np.count_nonzero(mask)) <= mask.size:
        return []
    return [
        f"The mask removes {n_masked:,} of {mask.size:,} pixels. A detector's mask is 0 at good "
        "pixels; invert it if it has 1 there."
    ]


def _is_high_gain(
    selection: Selection, found: Mapping[str, KeyedMap], hg0: bool | None, *, is_gain_file: bool
) -> bool:
    """Whether fourth planes take the place of stage 0."""
    n_planes = {name: each.planes.shape[1] for name, each in found.items()}
    location = selection.source.location
    keyed_by = {found[name].key_name for name in ("pedestal", "gain") if name in found}
    if hg0 is None and keyed_by - {"high_gain"} and mixes_gains(selection):
        raise InputError(
            f"Only some frames of {location} are in high gain (HG0); choose one kind with --frames."
        )
    if hg0 and n_planes.get("gain", n_planes.get("pedestal", 0)) <= N_STAGES:
        raise InputError("hg0 needs a gain map with a fourth plane; give one, or leave it out.")
    is_high = bool(high_gain(selection) if hg0 is None else hg0)
    if is_high and is_gain_file and n_planes["gain"] == N_STAGES:
        raise InputError(
            f"{location} was taken in high gain (HG0), but {found['gain'].subject} has no fourth "
            "plane for it; give a file that has, or --no-hg0 if its first plane is HG0's."
        )
    return is_high


def _require_same_conditions(
    selection: Selection, subject: str, darks: Mapping[Any, Any], hg0: bool | None, by: By
) -> None:
    cells = storage_cells(selection) if CELL in darks and by is not None else None
    is_high = high_gain(selection) if hg0 is None else None
    modes = {True: "high gain (HG0)", False: "normal gain"}
    forms = {True: "the rows of EIGER's HDF5 files", False: "the rows of a raw set"}
    facts = selection.source.description.facts
    was_stored, is_stored = ("halves_are_unturned" in said for said in (darks, facts))
    ours = theirs = None
    if "detector" in darks and selection.detector not in (None, darks["detector"]):
        # Each format spells a name in its own way, so only the known ones are compared.
        if all(
            str(name).isupper() and str(name).isalnum()
            for name in (selection.detector, darks["detector"])
        ):
            theirs, ours = darks["detector"], selection.detector
    elif darks.get("detector") == selection.detector == "EIGER" and is_stored != was_stored:
        theirs, ours = forms[was_stored], forms[is_stored]
    elif is_high is not None and bool(darks.get("high_gain", is_high)) != is_high:
        theirs, ours = modes[not is_high], modes[is_high]
    elif cells and len(cells.values) == 1 and cells.values[0] != darks[CELL]:
        theirs, ours = f"storage cell {darks[CELL]}", f"storage cell {cells.listed}"
    if theirs:
        raise InputError(
            f"{subject} was measured with {theirs}, but {selection.source.location} with {ours}; "
            "give the pedestal of a dark run with the same settings."
        )


def _keys(
    selection: Selection, found: Mapping[str, KeyedMap], by: By
) -> tuple[FrameKeys | None, list[str]]:
    """The frames' keys if any map has keys, and warnings."""
    location = selection.source.location
    keyed = [each for each in found.values() if each.keys is not None]
    names = {each.key_name for each in keyed if each.key_name}
    if by not in ("auto", None):
        names.add(key_name(by))
        if not keyed:
            raise InputError(f"No map has keys for --by {by}; run 'gpuflow pedestal --by {by}'.")
    if keyed and not names and CELL in selection.source.description.per_frame:
        names = {CELL}
    if keyed and (len(names) != 1 or by is None):
        said = f"is used by {' and by '.join(sorted(names))}" if len(names) > 1 else "has keys"
        raise InputError(f"{keyed[0].subject} {said}; give maps of one key, which --by names.")
    keys = None
    if keyed and selection.frames:
        name = names.pop()
        if name in (CELL, "scan_step") and name not in selection.source.description.per_frame:
            raise InputError(
                f"{keyed[0].subject} has a map for each {name}, but {location} does not give its "
                "frames' own; give the run in a form that does, or select one key of the map."
            )
        keys = frame_keys(selection, name)
        if not len(keys.values) or (name != CELL and (keys.numbers < 0).any()):
            raise InputError(
                f"Some frames of {location} have no {name}; choose others with --frames."
            )
    cells = None if by is None else storage_cells(selection)
    if "pedestal" not in found:
        if not (cells and mixes_cells(None, cells)):
            return keys, []
        return keys, [
            f"Storage cells {cells.listed} have their own pedestals, but share these histograms; "
            "give a --pedestal that was measured for each cell."
        ]
    if cells and mixes_cells(keys if found["pedestal"].keys is not None else None, cells):
        raise InputError(
            f"{found['pedestal'].subject} has no map for each storage cell, but {location} uses "
            f"cells {cells.listed}; run 'gpuflow pedestal' on darks with the same cells, or give "
            "--by none to use it for all."
        )
    return keys, []


def _for_run(found: KeyedMap, keys: FrameKeys | None, is_high: bool) -> Planes:
    """Three stages at most, and the run's keys in its order. One key needs no axis."""
    planes = found.planes
    if planes.shape[1] > N_STAGES:
        planes = planes[:, [N_STAGES if is_high else 0, 1, 2]]
    if found.keys is not None and keys is not None:
        places = {key: place for place, key in enumerate(found.keys.tolist())}
        if lacking := [str(key) for key in keys.values.tolist() if key not in places]:
            raise InputError(
                f"{found.subject} has no map for {keys.name.replace('_', ' ')} {some(lacking)}, "
                "which the run uses; give maps that were measured with the same settings."
            )
        planes = planes[[places[key] for key in keys.values.tolist()]]
    return planes if keys and len(planes) > 1 else np.asarray(planes[0])


def _staging(
    selection: Selection,
    found: Mapping[str, KeyedMap],
    maps: Mapping[str, Planes],
    axis: Axis | None,
    option: GainStages | None,
) -> Staging | None:
    """None if nobody says, and no sample with stage bits could fall in a bin."""
    given = [found[name] for name in ("pedestal", "gain") if name in found]
    needed_by = next((each.subject for each in given if each.planes.shape[1] > 1), "")
    staging = stated_staging(selection, option, needed_by)
    if axis is None:
        return staging or noticed_staging(selection)
    adc_range = (staging.bits if staging else STAGE_BITS["jungfrau"]).adc_range
    # With nothing to correct, bins beyond the ADC's range ask for the words as they were recorded.
    if not given and axis.xmax > adc_range + 1 and (staging is None or staging.is_implied):
        return Staging()
    if staging is not None:
        return staging
    pedestal, gain = maps.get("pedestal", np.zeros(1)), maps.get("gain", np.ones(1))
    with np.errstate(all="ignore"):
        reaches = any(
            (pedestal + gain * end > adc_range + 1).any() for end in (axis.xmin, axis.xmax)
        )
    return noticed_staging(selection) if reaches else None


def _stage_parameters(
    selection: Selection, staging: Staging, option: GainStages | None
) -> dict[str, Any]:
    """A run that stays in stage 0 keeps those of version 0.1, which got it right."""
    if not staging.layout:
        return {"stage_bits": False} if option is False and named_layout(selection) else {}
    if staging.is_implied and not has_switched_frames(selection, staging.bits, share=0):
        return {}
    return {"gain_stages": staging.parameter}


def _drift(maps: Mapping[str, Planes], n_sigma: float | None, n_darks: int | None) -> Drift:
    if n_darks is None and "n_samples" in maps:
        n_darks = int(maps["n_samples"].max())
    if "pedestal" not in maps or "noise" not in maps or n_darks is None:
        raise InputError(
            "Drift tracking starts from a dark run; give a result of 'gpuflow pedestal' as the "
            "pedestal, or plain maps of pedestal and noise with n_darks."
        )
    pedestal = maps["pedestal"][0]
    with as_input_errors():
        drift = Drift(pedestal, n_darks, maps["noise"][0], 1.0 if n_sigma is None else n_sigma)
    total = pedestal * n_darks
    if {"total", "n_samples"} <= maps.keys():
        # The true sum, unless the user has changed the pedestal: this product can be an ulp off.
        exact = maps["total"][0]
        is_same = (maps["n_samples"][0] == n_darks) & np.isclose(exact, total, 1e-15, 0)
        total = np.where(is_same, exact, total)
    return replace(drift, total=total)

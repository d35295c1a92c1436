"""The corrections of a histogram job: read once in the client, cut to each task's pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.maps import PIXELS, MapLike, MapReader, Planes, standard_error
from gpuflow.jobs.detector.selection import Selection
from gpuflow.runtime import Output
from gpukernels.histogram import Corrections, Drift
from gpukernels.histogram.frames import N_STAGES, require_stage_bits


@dataclass(frozen=True)
class Calibration:
    """Maps (planes, rows, cols) of the region of interest, and how to apply them."""

    pedestal: Planes | None = None
    gain: Planes | None = None
    mask: Planes | None = None
    noise: Planes | None = None
    pedestal_error: Planes | None = None
    gain_stages: bool = False
    #: Whether `gain` only evens out the pixels, and gives no energy.
    is_flat_field: bool = False
    drift: Drift | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The size of the maps."""
        total = self.drift.total if self.drift else None
        maps = (self.pedestal, self.gain, self.mask, self.noise, self.pedestal_error, total)
        return sum(np.asarray(planes).nbytes for planes in maps if planes is not None)

    @property
    def map_stages(self) -> int:
        """The gain stages that the kernels get maps for, or 0 if they need none."""
        if self.gain_stages:
            return N_STAGES
        return int(any(planes is not None for planes in (self.pedestal, self.gain, self.mask)))

    def parameters(self) -> dict[str, Any]:
        """For a job's parameters."""
        maps = ("pedestal", "gain", "mask", "noise", "pedestal_error")
        drift = self.drift and {
            "n_sigma": float(self.drift.n_sigma),
            "n_darks": int(self.drift.n_darks),
            "total": digest(np.asarray(self.drift.total)),
        }
        described: dict[str, Any] = {name: digest(getattr(self, name)) for name in maps}
        described |= {"gain_stages": self.gain_stages, "drift": drift}
        described["flat_field"] = self.is_flat_field
        return {name: value for name, value in described.items() if value}

    def outputs(self) -> list[Output]:
        """What a fit of these histograms will need to know, for stage 0."""
        gain_units = "1" if self.is_flat_field else "ADU/keV"
        carried = {
            "dark_noise": (self.noise, "standard deviation of the dark frames", "ADU"),
            "pedestal_error": (self.pedestal_error, "standard error of the pedestal", "ADU"),
            "applied_pedestal": (self.pedestal, "pedestal at the first frame", "ADU"),
            "applied_gain": (self.gain, "gain that samples were divided by", gain_units),
        }
        return [
            Output.of(name, PIXELS, planes[0], long_name=text, units=units)
            for name, (planes, text, units) in carried.items()
            if planes is not None
        ]

    def corrections(self, pixels: tuple[slice, slice], invalid_value: float | None) -> Corrections:
        """For the kernels, on some of the pixels."""

        def cut(planes: Planes | None) -> Planes | None:
            if planes is None:
                return None
            return planes[0, *pixels] if len(planes) == 1 else planes[:, *pixels]

        pedestal, drift = cut(self.pedestal), self.drift
        if drift:
            total, noise = np.asarray(drift.total), np.asarray(drift.noise)
            drift = replace(drift, total=total[pixels], noise=noise[pixels])
            if pedestal is not None and pedestal.ndim == 2:  # The drift takes stage 0's place.
                pedestal = None
        gain, mask = cut(self.gain), cut(self.mask)
        return Corrections(pedestal, gain, mask, invalid_value, self.gain_stages, drift)


def read_calibration(
    selection: Selection,
    *,
    pedestal: "MapLike | None",
    gain: "MapLike | None",
    gain_reference: "MapLike | None",
    mask: "MapLike | None",
    noise: "MapLike | None",
    gain_stages: bool,
    hg0: bool,
    track_drift: bool,
    n_sigma: float | None,
    n_darks: int | None,
) -> Calibration:
    """Read and check the options of `pixel_histogram`."""
    reader = MapReader(selection.rows, selection.cols, selection.source.shape[1:])
    darks = reader.result("pedestal", pedestal)
    means = reader.read("pedestal", pedestal if darks is None else darks)
    measured = {
        name: reader.from_result("pedestal", darks, name)[:1]
        for name in ("noise", "n_samples", "total")
        if darks is not None and name in darks
    }
    spread = measured.get("noise") if noise is None else reader.read("noise", noise)
    gains = _without_fourth_plane(reader.read("gain", gain), hg0)
    if (factors := reader.read("gain reference", gain_reference)) is not None:
        if gains is not None:
            raise InputError("--gain divides and --gain-reference multiplies; give only one.")
        gains = 1 / np.where(factors == 0, np.nan, factors)
    staged = bool(gain_stages) or any(len(m) > 1 for m in (means, gains) if m is not None)
    if staged:
        with as_input_errors():
            require_stage_bits(selection.source.dtype)
    if not track_drift and (n_sigma is not None or n_darks is not None):
        raise InputError("n_sigma and n_darks set drift tracking; add --track-drift or drop them.")
    error = None
    if spread is not None and "n_samples" in measured:
        error = standard_error(spread[:1], measured["n_samples"])
    return Calibration(
        pedestal=means,
        gain=gains,
        mask=reader.read("mask", mask),
        noise=spread,
        pedestal_error=error,
        gain_stages=staged,
        is_flat_field=factors is not None,
        drift=_drift(means, spread, measured, n_sigma, n_darks) if track_drift else None,
        sources=reader.sources,
    )


def _without_fourth_plane(gain: Planes | None, hg0: bool) -> Planes | None:
    if gain is not None and len(gain) > N_STAGES:
        return gain[[N_STAGES if hg0 else 0, 1, 2]]
    if hg0:
        raise InputError("hg0 needs a gain map with a fourth plane; give one, or leave it out.")
    return gain


def _drift(
    pedestal: Planes | None,
    noise: Planes | None,
    measured: Mapping[str, Planes],
    n_sigma: float | None,
    n_darks: int | None,
) -> Drift:
    if n_darks is None and "n_samples" in measured:
        n_darks = int(measured["n_samples"].max())
    if pedestal is None or noise is None or n_darks is None:
        raise InputError(
            "Drift tracking starts from a dark run; give a result of 'gpuflow pedestal' as the "
            "pedestal, or plain maps of pedestal and noise with n_darks."
        )
    with as_input_errors():
        drift = Drift(pedestal[0], n_darks, noise[0], 1.0 if n_sigma is None else n_sigma)
    total = pedestal[0] * n_darks
    if {"total", "n_samples"} <= measured.keys():
        # The true sum, unless the user has changed the pedestal: this product can be an ulp off.
        exact = measured["total"][0]
        is_same = (measured["n_samples"][0] == n_darks) & np.isclose(exact, total, 1e-15, 0)
        total = np.where(is_same, exact, total)
    return replace(drift, total=total)

"""The corrections of a histogram job: read once in the client, cut to each task's pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.keys import FrameKeys
from gpuflow.jobs.detector.maps import PIXELS, Planes
from gpuflow.jobs.detector.units import KEV, KEV_PER_UNIT
from gpuflow.runtime import Output
from gpukernels.histogram import Corrections, Drift
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.stages import GainStages


@dataclass(frozen=True)
class Calibration:
    """Maps (planes, rows, cols) of the region of interest, and how to apply them.

    A map with a further, leading axis has planes for each of `keys`.
    """

    pedestal: Planes | None = None
    gain: Planes | None = None
    mask: Planes | None = None
    noise: Planes | None = None
    pedestal_error: Planes | None = None
    gain_stages: GainStages = False
    #: What the parameters say of the stages.
    stage_parameters: Mapping[str, Any] = field(default_factory=dict)
    keys: FrameKeys | None = None
    #: Whether `gain` only evens out the pixels, and gives no energy.
    is_flat_field: bool = False
    #: The unit that `gain` states, and that of a sample divided by it, if known.
    gain_unit: str | None = None
    unit: str | None = None
    drift: Drift | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    #: Whether samples that overflow may have stage bits which nobody has looked for.
    is_unexamined: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the maps."""
        total = self.drift.total if self.drift else None
        maps = (self.pedestal, self.gain, self.mask, self.noise, self.pedestal_error, total)
        return sum(np.asarray(planes).nbytes for planes in maps if planes is not None)

    @property
    def map_stages(self) -> int:
        """The planes that the kernels get maps for, or 0 if they need none."""
        if all(planes is None for planes in (self.pedestal, self.gain, self.mask)):
            return 0
        return (N_STAGES if self.gain_stages else 1) * (len(self.keys.values) if self.keys else 1)

    @property
    def kev_per_unit(self) -> float | None:
        """None unless the signals are energies."""
        return KEV_PER_UNIT.get(self.unit or "")

    @property
    def keeps_whole_steps(self) -> bool:
        """Whether a pixel's whole-numbered samples all move by the same amount."""
        return self.gain is None and self.drift is None and self.keys is None

    def parameters(self) -> dict[str, Any]:
        """For a job's parameters."""
        maps = ("pedestal", "gain", "mask", "noise", "pedestal_error")
        drift = self.drift and {
            "n_sigma": float(self.drift.n_sigma),
            "n_darks": int(self.drift.n_darks),
            "total": digest(np.asarray(self.drift.total)),
        }
        described: dict[str, Any] = {name: digest(getattr(self, name)) for name in maps}
        described |= {"drift": drift, "flat_field": self.is_flat_field}
        described["gain_unit"] = self.unit != KEV and self.gain_unit
        described |= self.keys.parameters() if self.keys else {}
        return {name: value for name, value in described.items() if value} | {
            **self.stage_parameters
        }

    def outputs(self) -> list[Output]:
        """What a fit of these histograms will need to know, for stage 0.

        The keys share one spectrum, so each counts by its share of the frames.
        """
        gain_units = "1" if self.is_flat_field else self.gain_unit or "ADU/keV"
        carried = {
            "dark_noise": (self.noise, "standard deviation of the dark frames", "ADU"),
            "pedestal_error": (self.pedestal_error, "standard error of the pedestal", "ADU"),
            "applied_pedestal": (self.pedestal, "pedestal at the first frame", "ADU"),
            "applied_gain": (self.gain, "gain that samples were divided by", gain_units),
        }
        return [
            Output.of(name, PIXELS, self._first_stage(name, planes), long_name=text, units=units)
            for name, (planes, text, units) in carried.items()
            if planes is not None
        ]

    def corrections(self, pixels: tuple[slice, slice], invalid_value: float | None) -> Corrections:
        """For the kernels, on some of the pixels."""

        def cut(planes: Planes | None) -> Planes | None:
            if planes is None:
                return None
            return planes[0, *pixels] if planes.shape[:-2] == (1,) else planes[..., *pixels]

        pedestal, drift = cut(self.pedestal), self.drift
        if drift:
            total, noise = np.asarray(drift.total), np.asarray(drift.noise)
            drift = replace(drift, total=total[pixels], noise=noise[pixels])
            if pedestal is not None and pedestal.ndim == 2:  # The drift takes stage 0's place.
                pedestal = None
        gain, mask = cut(self.gain), cut(self.mask)
        return Corrections(pedestal, gain, mask, invalid_value, self.gain_stages, drift)

    def _first_stage(self, name: str, planes: Planes) -> Planes:
        first: Planes = planes[..., 0, :, :]
        if self.keys is None or first.ndim == 2:
            return first
        n_frames = np.bincount(self.keys.numbers.clip(0), minlength=len(first))
        weights = np.isfinite(first) * n_frames[:, None, None]
        with np.errstate(invalid="ignore"):
            shares = weights / weights.sum(axis=0)
        values = np.where(weights, first, 0)
        if name == "dark_noise":
            return np.asarray(np.sqrt(np.sum(shares * values**2, axis=0)))
        if name == "pedestal_error":
            return np.asarray(np.sqrt(np.sum((shares * values) ** 2, axis=0)))
        return np.asarray(np.sum(shares * values, axis=0))

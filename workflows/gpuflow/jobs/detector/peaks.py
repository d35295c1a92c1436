"""A peak in every pixel's histogram, and from it gain, noise and bad pixels."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.result import ResultStore, as_dataset
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.faults import fault_counts, fault_line, faults_output
from gpuflow.jobs.detector.fitting import AnyModel, FitJob
from gpuflow.jobs.detector.histograms import axis_of, counts_of, read_maps
from gpuflow.jobs.detector.maps import (
    PIXELS,
    MapLike,
)
from gpuflow.jobs.detector.spectra import (
    Maps,
    Sample,
    bin_offsets,
    comb_warnings,
    has_whole_samples,
    pixel_facts,
    read_sample,
    require_one_line,
)
from gpuflow.jobs.detector.tracked_offsets import tracked_offsets
from gpuflow.jobs.detector.units import KEV_PER_UNIT
from gpuflow.runtime import Output, Plan, RunOptions, Stages, Workflow, run
from gpukernels import histogram as kernels
from gpukernels._checks import require_choice
from gpukernels.histogram import Axis, FitStatus
from gpukernels.histogram.bad_pixels import BadPixel as BadPixel
from gpukernels.histogram.bad_pixels import Limits, find_bad_pixels
from gpukernels.histogram.lines import lines_of, second_ratio
from gpukernels.histogram.peaks import Model
from gpukernels.histogram.spectra import SecondLine, Survey, fit_spectra, survey_spectra

if TYPE_CHECKING:
    import xarray as xr

SILICON_PAIR_ENERGY = 0.00362

# In bins wider than these, one whole number more or less makes little difference. The cloud model
# allows for it, so there only the search for the peaks suffers.
_WIDEST_UNEVEN_BIN = 10
_WIDEST_UNEVEN_BIN_FOR_CLOUD = 3
# Without a pedestal, this share of the pixels must show a zero peak.
_ENOUGH_ZEROS = 0.9
# The share of good pixels without a zero peak, and the relative error of the gain, to warn above.
_NOTABLE_SHARE = 0.01
_NOTABLE_ERROR = 0.003
_COMPARED_PIXELS = 200
# A dark noise this much above the zero peak's width is that of several runs.
_NOISE_TOLERANCE = 0.25
# The cloud model must fit this share of the pixels that the formula fits.
_ENOUGH_FITS = 0.9
_TOO_CLOSE = (
    "The cloud model cannot fit the peak in this window, as when it lies within six sigma of zero, "
    "so the charge-sharing model was used; its errors leave out any bias from shared charge."
)


class Energies(NamedTuple):
    """In keV: of the line, and of an electron-hole pair. `second` is None for a lone line."""

    line: float | None
    pair: float
    second: SecondLine | None


def fit_peaks(
    source: "xr.Dataset | PathLike",
    out: PathLike,
    *,
    window: tuple[float, float] | None = None,
    model: AnyModel | None = None,
    energy: float | None = None,
    lines: str | None = None,
    pedestal: "MapLike | None" = None,
    noise: "MapLike | None" = None,
    pair_energy: float = SILICON_PAIR_ENERGY,
    dead_below: float = 0.1,
    hot_above: float = 3.0,
    noisy_above: float = 2.0,
    **options: Unpack[RunOptions],
) -> "xr.Dataset | Plan":
    """Fit each pixel's zero peak and photon peak, and derive gain, noise and bad pixels.

    The counts are read a tile at a time, so they may be larger than memory.

    Parameters
    ----------
    source
        A result of `pixel_histogram`, or its path.
    out
        Where the result goes.
    window
        ``(low, high)`` around the photon peak, on the histogram's own axis. By default the peak is
        found in each pixel.
    model
        ``"cloud"`` has charge sharing, a second line and pile-up, whose shape is fitted once to
        the sum over pixels. For the other two, see `gpukernels.histogram.fit_peaks`. By default
        it is ``"cloud"``, unless `window` holds a peak that only ``"charge-sharing"`` can fit.
    energy
        The line's energy in keV. The gain needs it, or `lines`. Without a `window`, a spectrum
        with several lines is refused.
    lines
        The element or source that gave the photons, such as ``"Cu"`` or ``"Fe55"``. Its energy is
        the weighted mean of K-alpha 1 and 2.
    pedestal, noise
        Maps, as for `pixel_histogram`, where the histogram was made without them. A pedestal
        is never subtracted twice.
    pair_energy
        The energy of an electron-hole pair in keV. The default is silicon's.
    dead_below, hot_above
        Limits on a pixel's rate of hits, as multiples of the median of the 5 x 5 pixels around it.
    noisy_above
        A limit on the dark noise, or without one on ``sigma``, as a multiple of the median.
    options
        See `RunOptions`.

    Returns
    -------
    xarray.Dataset
        Maps (row, col): the fields of `gpukernels.histogram.PeakFit`, such as ``mu``, ``sigma``
        and ``status``, ``zero``, and ``bad_pixels`` (`BadPixel` flags). With `energy`, ``gain`` and
        ``gain_error`` in ADU/keV, and ``noise_electrons`` if the dark noise is known. With
        ``dry_run=True``, the `Plan`.
    """
    with as_input_errors():
        require_choice("model", model or "cloud", get_args(AnyModel))
        energies = _energies(energy, lines, pair_energy, window)
        limits = Limits(dead_below, hot_above, noisy_above)
    histogram = as_dataset(source)
    axis, counts = axis_of(histogram), counts_of(histogram)
    is_whole, unit = has_whole_samples(histogram), histogram["bin"].attrs.get("units", "ADU")
    maps, sources = read_maps(histogram, pedestal, noise)
    if unit != "ADU" and energies.line and "applied_gain" not in maps:
        raise InputError(
            f"These bins are in {unit}, but the gain that made them is lost, as when runs with "
            "different gains are added; fit them without --energy."
        )
    survey, doubts = None, []
    if model in (None, "cloud") or window is None or energies.line:
        sample = read_sample(counts)
        has_pedestal = "applied_pedestal" in maps or "pedestal" in maps
        with as_input_errors():
            survey = _survey(sample, axis, window, maps, is_whole, energies.second)
        if not has_pedestal and energies.line and survey.zero_share < _ENOUGH_ZEROS:
            raise InputError(
                "No pedestal was subtracted in this histogram, and not all pixels show the zero "
                "peak that the gain would be measured from; give --pedestal, which may be 0."
            )
        if "n_runs" not in histogram and "source" not in histogram.encoding:
            n_runs = _count_runs(sample, axis, survey, maps, histogram)
            maps, sources = read_maps(histogram, pedestal, noise, n_runs)
        if energies.line and window is None:
            expected = energies.line / KEV_PER_UNIT[unit] if unit in KEV_PER_UNIT else None
            facts = pixel_facts(maps, is_whole, sample.pixels)
            require_one_line(sample, axis, survey, facts, expected)
        if model not in (None, "cloud") and energies.line:
            doubts += _compare_models(sample, axis, survey, maps, is_whole, model)
        if not model and window is not None:
            model = _model_for(sample, axis, window, survey, maps, bool(energies.line))
            if model != "cloud":
                doubts += [_TOO_CLOSE] if energies.line else []
                survey = survey if energies.line else None
    model = model or "cloud"
    maps["bin_offset"] = bin_offsets(axis, maps, is_whole)
    maps |= tracked_offsets(histogram, axis, maps)
    if is_whole:
        widest = _WIDEST_UNEVEN_BIN_FOR_CLOUD if model == "cloud" else _WIDEST_UNEVEN_BIN
        doubts += comb_warnings(axis, maps, widest)
    with as_input_errors():
        job = FitJob(counts, axis, window, model, unit, maps, survey, is_whole)
    pixels = [
        Output.coordinate(
            dim, histogram[dim].to_numpy(), **{"units": "pixel", **histogram[dim].attrs}
        )
        for dim in PIXELS
    ]
    workflow = FitPeaksWorkflow(job, pixels, maps, sources, energies, limits, doubts)
    workflow.other_files = files_behind(histogram, pedestal, noise)
    return run(workflow, out, **options)


class FitPeaksWorkflow(Workflow):
    """Workers fit the counts. What follows needs only maps, and is done in the client."""

    name = "fit-peaks"

    def __init__(
        self,
        job: FitJob,
        pixels: Sequence[Output],
        maps: Maps,
        sources: Mapping[str, Source],
        energies: Energies,
        limits: Limits,
        doubts: Sequence[str],
    ) -> None:
        self.source = job.source
        self._job, self._pixels, self._maps, self._sources = job, pixels, maps, sources
        self._energies, self._limits, self._doubts = energies, limits, doubts

    def parameters(self) -> dict[str, Any]:
        energy, pair_energy, second = self._energies
        arrays = {**self._maps, **{each.name: np.asarray(each.values) for each in self._pixels}}
        return {
            **self._job.options(),
            **({"second_line": second and list(second)} if self._job.survey else {}),
            "energy": energy,
            "pair_energy": energy and pair_energy,
            **vars(self._limits),
            "maps": digest(np.array([f"{k} {digest(v)}" for k, v in sorted(arrays.items())])),
        }

    def other_sources(self) -> Mapping[str, Source]:
        return self._sources

    def conduct(self, stages: Stages) -> None:
        for doubt in self._doubts:
            stages.warn(doubt)
        result = stages.compute(self._job)
        status = result.read("status")
        noise = self._maps["dark_noise"] if "dark_noise" in self._maps else result.read("sigma")
        hits, n_samples = (result.read(name).astype(np.float64) for name in ("hits", "n_samples"))
        calibrated, failed = self._calibrated(result), status != 0
        if calibrated:
            failed |= np.isnan(np.asarray(calibrated[0].values))
        bad = find_bad_pixels(hits, n_samples, noise, failed, self._limits)
        stages.store(
            faults_output(bad),
            *calibrated,
            *self._pixels,
        )

        good = bad == 0
        maps = {"mu": result.read("mu")} | {o.name: np.asarray(o.values) for o in calibrated}
        stages.summarise(
            fitted_pixels=int(np.count_nonzero(status == 0)),
            **fault_counts(bad),
            **{f"median_{name}": float(np.median(maps[name][good])) for name in maps if good.any()},
        )
        stages.say(fault_line(bad))
        if self._job.survey:
            self._judge_survey(stages, self._job.survey, result.read("zero")[good])
        failures = status[(status != 0) & (n_samples > 0)]
        if 2 * len(failures) > np.count_nonzero(n_samples):
            commonest = FitStatus(int(np.bincount(failures).argmax())).name.lower()
            stages.warn(
                f"The fit failed in {len(failures):,} of {status.size:,} pixels, mostly with "
                f"'{commonest}'; plot the histogram and check the window."
            )
        if self._energies.line and "dark_noise" not in self._maps:
            stages.warn(
                "There is no noise in electrons without the dark noise; give --noise, or a "
                "result of 'gpuflow pedestal' as --pedestal."
            )

    def _judge_survey(self, stages: Stages, survey: Survey, zeros: NDArray[np.float64]) -> None:
        stages.summarise(response=asdict(survey.response), shared_error=survey.shared_error)
        if math.isfinite(survey.chi2_per_bin):
            stages.summarise(pooled_chi2_per_bin=survey.chi2_per_bin)
        elif zeros.size and self._job.model == "cloud":
            stages.warn(
                "The pixels that were sampled hold too few photons to fit the model's shape, so "
                f"the errors include {survey.shared_error:.0%}; fit the lit region alone, or take "
                "more frames."
            )
        if survey.is_misfit and survey.shared_error > _NOTABLE_ERROR and self._job.model == "cloud":
            stages.warn(
                f"The model misses the sum over pixels (chi2 {survey.chi2_per_bin:.3g} a bin), so "
                f"the errors include {survey.shared_error:.1%} for all; plot the histogram, and "
                "keep other lines out with --window."
            )
        blind = np.count_nonzero(np.isnan(zeros))
        if self._energies.line and blind > _NOTABLE_SHARE * zeros.size:
            stages.warn(
                f"The bins of {blind:,} pixels show no zero peak, so their gain is measured from "
                "the pedestal and includes any shift of it; histogram again with a range that "
                "starts below the zero peak, and bins no wider than twice the noise."
            )

    def _calibrated(self, result: ResultStore) -> list[Output]:
        (energy, pair_energy, _), maps = self._energies, self._maps
        if energy is None:
            return []
        to_adu, zero = maps.get("applied_gain", 1.0), result.read("zero")
        with np.errstate(divide="ignore", invalid="ignore"):
            is_blind = np.isnan(zero)
            pedestal = 0.0 if "applied_pedestal" in maps else maps.get("pedestal", np.nan)
            zero = np.where(is_blind, pedestal, zero * to_adu)
            zero_error = np.where(
                is_blind, maps.get("pedestal_error", 0.0), result.read("zero_error") * to_adu
            )
            gain = (result.read("mu") * to_adu - zero) / energy
            error = np.hypot(result.read("mu_error") * to_adu, zero_error)
            if "bin_offset_error" in maps:  # Both peaks have it, so their distance has not.
                shared = np.where(is_blind, 0, 2 * maps["bin_offset_error"] ** 2)
                error = np.sqrt(error**2 - shared)
            described = {
                "gain": (gain, "gain", "ADU/keV"),
                "gain_error": (error / energy, "standard error of the gain", "ADU/keV"),
            }
            if "dark_noise" in maps:
                electrons = maps["dark_noise"] / np.abs(gain) / pair_energy
                described["noise_electrons"] = (electrons, "equivalent noise charge", "electron")
        return [
            Output.of(name, PIXELS, values, long_name=text, units=units)
            for name, (values, text, units) in described.items()
        ]


def _energies(
    energy: float | None, lines: str | None, pair_energy: float, window: object
) -> Energies:
    _require_energy("pair_energy", pair_energy)
    if energy is not None:
        _require_energy("energy", energy)
    if lines is None:
        line = None if energy is None else float(energy)
        return Energies(line, float(pair_energy), SecondLine(second_ratio(line) if line else None))
    known = lines_of(lines)
    if energy is not None and abs(energy / known.energy - 1) > 0.01:
        raise InputError(
            f"The main line of {lines} is at {known.energy:g} keV, not {energy:g}; "
            "give the source or the energy alone."
        )
    if window is None and not known.is_strongest:
        raise InputError(
            f"A sensor may see other lines of {lines} more strongly than the one at "
            f"{known.energy:g} keV; give a --window around it."
        )
    second = SecondLine(known.second / known.energy, True) if known.second else None
    return Energies(float(energy or known.energy), float(pair_energy), second)


def _survey(
    sample: Sample, axis: Axis, window: tuple[float, float] | None, maps: Maps, is_whole: bool,
    second: SecondLine | None,
) -> Survey:  # fmt: skip
    facts = pixel_facts(maps, is_whole, sample.pixels)
    return survey_spectra(sample.counts, axis, window, facts=facts, second=second)


def _model_for(
    sample: Sample,
    axis: Axis,
    window: tuple[float, float],
    survey: Survey,
    maps: Maps,
    is_for_gain: bool,
) -> AnyModel:
    """A window may hold any peak, such as the noise's. The cloud model takes only a photon's."""
    facts = pixel_facts(maps, False, sample.pixels)
    cloud = fit_spectra(sample.counts, axis, survey, facts=facts, device="cpu")
    n_fitted = np.count_nonzero(cloud.peak.status == 0)
    if n_fitted >= _ENOUGH_FITS * cloud.peak.status.size:
        return "cloud"
    plain = kernels.fit_peaks(sample.counts, axis, window, device="cpu")
    is_fitted = plain.status == 0
    if is_for_gain:
        zero = np.where(np.isnan(cloud.zero), facts.origin, cloud.zero)
        is_fitted &= plain.mu - zero > 3 * plain.sigma
    return "cloud" if n_fitted >= _ENOUGH_FITS * is_fitted.sum() else "charge-sharing"


def _count_runs(
    sample: Sample, axis: Axis, survey: Survey, maps: Maps, histogram: "xr.Dataset"
) -> int:
    """How many histograms were added up, maps and all, if they did not count themselves.

    The zero peak is at least as wide as one run's dark noise.
    """
    if (
        "dark_noise" not in histogram.data_vars
        or "applied_gain" in maps
        or not survey.search.has_zero
    ):
        return 1
    fit = fit_spectra(
        sample.counts, axis, survey, facts=pixel_facts(maps, False, sample.pixels), device="cpu"
    )
    noise = histogram["dark_noise"].to_numpy()[sample.pixels]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = noise / fit.zero_sigma
    ratios = ratios[np.isfinite(ratios)]
    if not len(ratios):
        return 1
    return max(1, math.ceil(np.median(ratios) - _NOISE_TOLERANCE))


def _compare_models(
    sample: Sample, axis: Axis, survey: Survey, maps: Maps, is_whole: bool, model: Model
) -> list[str]:
    """A warning if `model` puts the sample's peaks elsewhere than the cloud model does."""
    facts = pixel_facts(maps, is_whole, sample.pixels)
    cloud = fit_spectra(sample.counts, axis, survey, facts=facts, device="cpu")
    offsets, misses = bin_offsets(axis, maps, is_whole)[sample.pixels], []
    for pixel in np.argwhere(cloud.peak.status == 0)[:_COMPARED_PIXELS]:
        at = tuple(pixel)
        with suppress(ValueError):  # Its window has too few bins for this model.
            window = (cloud.window_low[at], cloud.window_high[at])
            plain = kernels.fit_peaks(sample.counts[at], axis, window, model=model, device="cpu")
            if plain.status == 0:
                misses.append(plain.mu + offsets[at] - cloud.peak.mu[at])
    distance = survey.search.distance * (axis.xmax - axis.xmin) / axis.n_bins
    if not misses:
        return []
    miss, chance = np.mean(misses) / distance, np.std(misses) / distance / math.sqrt(len(misses))
    if abs(miss) < max(_NOTABLE_ERROR, 3 * math.hypot(chance, survey.shared_error)):
        return []
    return [
        f"The {model} model puts the peaks {miss:+.1%} from where the cloud model does, which its "
        "errors do not include; leave --model out."
    ]


def _require_energy(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a positive number of keV, not {value!r}.")

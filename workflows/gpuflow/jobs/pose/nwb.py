"""A track as Neurodata Without Borders, with the extension ndx-pose."""

import re
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import import_extra
from gpuflow.jobs.pose import stored_track

if TYPE_CHECKING:
    import xarray as xr

_PURPOSE = "Writing NWB"
_IN_METRES = {"unit": "meters", "conversion": 1e-3}
_AXES = (
    "Millimetres, with z up from the floor. Unless the camera was given a place, the origin is "
    "on the floor below it, with x to the right of its image and y up."
)


def write_nwb(result: "xr.Dataset", path: Path) -> None:
    """In the module ``behavior``: ``PoseEstimation``, ``Position``, ``Measures`` and ``status``."""
    pynwb = import_extra("pynwb", "nwb", _PURPOSE)
    ndx_pose = import_extra("ndx_pose", "nwb", _PURPOSE)
    file = _session(pynwb, result)
    module = file.create_processing_module("behavior", "One animal, tracked in depth video")

    flags = result["status"].attrs
    meanings = zip(flags["flag_values"], flags["flag_meanings"].split(), strict=True)
    status = pynwb.TimeSeries(
        name="status",
        data=result["status"].to_numpy(),
        unit="n.a.",
        description=", ".join(f"{value} {meaning}" for value, meaning in meanings),
        **_timing(result),
    )
    module.add(status)
    timing = _timing(result) | ({} if status.timestamps is None else {"timestamps": status})

    marks = stored_track.landmarks(result)
    names = stored_track.distinct_names([re.sub(r"[/:]|^\.", "_", name) for name in marks.names])
    likelihood, definition = stored_track.likelihoods(result)
    skeleton = ndx_pose.Skeleton(
        name="skeleton",
        nodes=names,
        edges=np.array(marks.edges, np.min_scalar_type(len(names))) if marks.edges else None,
        subject=file.subject,
    )
    module.add(ndx_pose.Skeletons(skeletons=[skeleton]))
    series = [
        ndx_pose.PoseEstimationSeries(
            name=name,
            description=f"The position of {name}; NaN where the frame was not tracked",
            data=marks.positions[:, index],
            reference_frame=_AXES,
            confidence=likelihood,
            confidence_definition=definition,
            **_IN_METRES,
            **timing,
        )
        for index, name in enumerate(names)
    ]
    module.add(
        ndx_pose.PoseEstimation(
            pose_estimation_series=series,
            description="A rigged 3-D model, fitted to each depth frame",
            scorer="gpuflow",
            source_software="gpuflow",
            source_software_version=result.attrs.get("versions", {}).get("gpuflow"),
            skeleton=skeleton,
        )
    )
    for container in _measures(pynwb, result, timing):
        module.add(container)
    with pynwb.NWBHDF5IO(path.with_suffix(".nwb"), "w") as writer:
        writer.write(file)
    path.with_suffix(".nwb").replace(path)  # pynwb warns of any other spelling of the suffix.


def _session(pynwb: Any, result: "xr.Dataset") -> Any:
    facts = result.attrs.get("description", {}).get("facts", {})
    start = datetime.fromtimestamp(0, UTC)
    notes: str | None = "The start of the session was not recorded."
    with suppress(ValueError):
        start, notes = datetime.fromisoformat(str(facts.get("start_time"))).astimezone(), None
    subject = str(facts["subject"]) if "subject" in facts else None
    return pynwb.NWBFile(
        session_description=f"Tracked in {Path(result.attrs['input']['location']).name}",
        identifier=str(uuid.uuid4()),
        session_start_time=start,
        session_id=str(facts["session"]) if "session" in facts else None,
        subject=subject and pynwb.file.Subject(subject_id=subject),
        notes=notes,
    )


def _timing(result: "xr.Dataset") -> dict[str, Any]:
    """NWB counts from the start of the session, and a camera from whenever it was switched on."""
    times, rate = stored_track.times(result), stored_track.frame_rate(result)
    if times is None:
        return {"rate": rate, "comments": f"The source has no times; {rate:g} Hz is assumed."}
    if stored_track.given_rate(result):
        return {"rate": float(rate)}
    first = f"The first frame is at {float(times[0])} s on the source's clock."
    return {"timestamps": times - times[0], "comments": first}


def _measures(pynwb: Any, result: "xr.Dataset", timing: dict[str, Any]) -> list[Any]:
    centre = pynwb.behavior.SpatialSeries(
        name="centre",
        description="Of the body, seen from above",
        data=stored_track.centres(result),
        reference_frame=_AXES,
        **_IN_METRES,
        **timing,
    )
    series = [
        pynwb.TimeSeries(
            name=name,
            description=measure.meaning,
            data=stored_track.where_tracked(result, name),
            unit=measure.unit,
            conversion=measure.in_unit,
            **timing,
        )
        for name, measure in stored_track.MEASURES.items()
        if name in result
    ]
    containers = [pynwb.behavior.Position(spatial_series=centre)]
    if series:
        containers.append(pynwb.behavior.BehavioralTimeSeries(time_series=series, name="Measures"))
    return containers

"""The store behind an opened result, which outlives the checks that opened it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zarr.storage import WrapperStore

from gpuflow.errors import DamagedDataError, ResultConflictError


def run_of(attributes: Mapping[str, Any]) -> str:
    """Tells the run that finished a result from any other."""
    marks = ("complete", "run", "finished", "seconds")
    return json.dumps([attributes.get(name) for name in marks])


class StrictStore(WrapperStore[Any]):
    """Raises where Zarr would give zeros for a lost chunk, or the chunks of a later run.

    Dask names chunks by a token of the store, so `run` also keeps a cluster from mixing them up.
    """

    location: str
    run: str
    arrays: tuple[str, ...]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        """The stored bytes. The run is checked afterwards, so that no change slips in between."""
        content = await super().get(key, prototype, byte_range)
        name, _, within = key.partition("/")
        if name not in self.arrays or within.split("/")[0] != "c":
            return content
        root, run = await super().get("zarr.json", prototype), None
        with suppress(AttributeError, ValueError, KeyError):
            run = run_of(json.loads(root.to_bytes())["attributes"])  # type: ignore[union-attr]
        if run is not None and run != self.run:
            raise ResultConflictError(
                f"{self.location} has been replaced since it was opened; open it again. To keep "
                "a result's values, load() them before running with overwrite."
            )
        if content is None or run is None:
            raise DamagedDataError(
                f"{self.location} no longer has chunk {key}; if the result was moved or "
                "replaced, open it again, and otherwise run its command again to repair it."
            )
        return content

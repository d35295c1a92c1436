"""The store behind an opened result, which outlives the checks that opened it."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from zarr.storage import WrapperStore

from gpuflow.errors import DamagedDataError, ResultConflictError
from gpuflow.io.paths import is_local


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
        name, _, within = key.partition("/")
        if name not in self.arrays or within.split("/")[0] != "c":
            return await super().get(key, prototype, byte_range)
        keys = (key, "zarr.json")
        if is_local(self.location) and byte_range is None:  # One turn of the event loop for both.
            found = await asyncio.to_thread(lambda: [_read(self.location, each) for each in keys])
            content, root = (None if b is None else prototype.buffer.from_bytes(b) for b in found)
        else:
            content = await super().get(key, prototype, byte_range)
            root = await super().get(keys[1], prototype)
        run = None if root is None else _run_in(root.to_bytes())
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


def _read(folder: str, key: str) -> bytes | None:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return Path(folder, key).read_bytes()
    return None


@lru_cache(8)
def _run_in(root: bytes) -> str | None:
    with suppress(AttributeError, ValueError, KeyError):
        return run_of(json.loads(root)["attributes"])
    return None

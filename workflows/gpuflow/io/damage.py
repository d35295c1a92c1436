"""Find the chunks of a result that are lost or fail their checksums."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import google_crc32c
import zarr

from gpuflow.io.paths import filesystem, zarr_store_at
from gpuflow.io.zarr_internals import chunk_key

_READERS, _CHUNKS_AT_A_TIME = 8, 64
_CHECKSUM_BYTES = 4


class Damage(NamedTuple):
    """A chunk that is lost or damaged. With no `place`, it is the array's description."""

    array: str
    place: tuple[int, ...] | None
    file: str
    is_lost: bool


def find_damage(location: str, arrays: Iterable[str], *, read: bool) -> Iterator[Damage]:
    """What is missing from these arrays and, with `read`, what fails its checksum."""
    system, root = filesystem(location)
    with ThreadPoolExecutor(_READERS, thread_name_prefix="gpuflow-verify") as pool:
        for name in sorted(arrays):
            try:
                store = zarr_store_at(f"{location}/{name}", read_only=True)
                array = zarr.open_array(store, mode="r", zarr_format=3)
            except (FileNotFoundError, ValueError, TypeError, KeyError):
                yield Damage(name, None, f"{name}/zarr.json", is_lost=True)
                continue
            stored = set(system.find(f"{root}/{name}"))
            places = product(*map(range, array.cdata_shape))
            while some := list(islice(places, _CHUNKS_AT_A_TIME)):
                files = {f"{root}/{name}/{chunk_key(array, place)}": place for place in some}
                there = [file for file in files if read and file in stored]
                is_sound = dict(zip(there, pool.map(partial(_passes, system), there), strict=True))
                for file, place in files.items():
                    if file not in stored or not is_sound.get(file, True):
                        yield Damage(name, place, file.removeprefix(f"{root}/"), file not in stored)


def _passes(system: Any, file: str) -> bool:
    content = system.cat_file(file)
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return bool(body) and google_crc32c.value(body) == int.from_bytes(checksum, "little")

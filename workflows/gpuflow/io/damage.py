"""Find the chunks of a result that are lost or fail their checksums."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from typing import NamedTuple

from gpuflow.io.chunk_files import is_sound
from gpuflow.io.own_arrays import open_own_array
from gpuflow.io.paths import filesystem
from gpuflow.io.zarr_internals import chunk_key

_READERS, _CHUNKS_AT_A_TIME = 8, 64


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
                array = open_own_array(f"{location}/{name}")
            except (FileNotFoundError, ValueError, TypeError, KeyError):
                yield Damage(name, None, f"{name}/zarr.json", is_lost=True)
                continue
            stored = set(system.find(f"{root}/{name}"))
            places = product(*map(range, array.cdata_shape))
            while some := list(islice(places, _CHUNKS_AT_A_TIME)):
                files = {f"{root}/{name}/{chunk_key(array, place)}": place for place in some}
                there = [file for file in files if read and file in stored]
                checked = pool.map(lambda file: is_sound(system.cat_file(file)), there)
                passes = dict(zip(there, checked, strict=True))
                for file, place in files.items():
                    if file not in stored or not passes.get(file, True):
                        yield Damage(name, place, file.removeprefix(f"{root}/"), file not in stored)

"""Rigs from .npz and glTF files."""

import io
import os
import re
import zipfile
from inspect import signature

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.gltf.accessors import MAX_BYTES, read_bytes
from gpuflow.io.gltf.models import read_gltf
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers.files import DEFLATE_RATIO, check_holds, reading
from gpuflow.io.readers.npy import read_header
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Rig

__all__ = ["load_rig"]


def load_rig(path: PathLike, *, skin: int | None = None) -> Rig:
    """Read a rig from a file or URL.

    An .npz holds the arguments of `Rig`. A .glb or .gltf is turned from y-up to z-up, so that
    its (x, y, z) becomes (z, x, y); its joints are put parents first, and keep their names.

    Parameters
    ----------
    skin
        Which skin of a glTF file to take, if it has several. A path such as ``"mice.glb::1"``
        says the same.

    Raises
    ------
    InputError
        Naming the array and the index at fault. It is a `ValueError`.
    DamagedDataError
        If the file cannot be decoded.
    """
    if numbered := re.fullmatch(r"(.+)::([0-9]{1,9})", os.fspath(path)):
        if skin not in (None, int(numbered[2])):
            raise InputError(f"{path} names another skin than skin={skin}; give only one of them.")
        path, skin = numbered[1], int(numbered[2])
    location = absolute(path)
    content = read_bytes(location)
    is_npz = content.startswith(b"PK")
    if not (is_npz or content.startswith(b"glTF") or location.lower().endswith(".gltf")):
        raise InputError(f"{location} is not a rig; give an .npz, .glb or .gltf file.")
    if is_npz and numbered:
        raise InputError(f"{location} holds one rig and no skins; leave out ::{skin}.")
    with reading(location):
        arrays = _read_npz(location, content) if is_npz else read_gltf(location, content, skin)
    try:
        return Rig(**arrays)
    except ValueError as error:
        raise InputError(f"In {location}, {error}") from None


def _read_npz(location: str, content: bytes) -> dict[str, HostArray]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name, parameter in signature(Rig).parameters.items():
            if f"{name}.npy" in archive.namelist():
                arrays[name] = _read_member(f"{location}::{name}", archive, f"{name}.npy", content)
            elif parameter.default is not None:
                lack = "no skin" if name.startswith("joint_") else "no complete rig"
                raise InputError(f"{location} holds {lack}; add the array {name}.")
    return arrays


def _read_member(name: str, archive: zipfile.ZipFile, member: str, content: bytes) -> HostArray:
    size = archive.getinfo(member).file_size
    check_holds(name, size, len(content), DEFLATE_RATIO)
    with archive.open(member) as stream:
        block = read_header(stream)
        if block.dtype.hasobject or size > MAX_BYTES:
            raise InputError(f"{name} is pickled or too large for a rig; save plain arrays.")
        block.check_fits(name, size)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)

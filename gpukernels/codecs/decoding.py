"""`decode_chunks`: the public interface and validation, for both back ends."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike

from gpukernels._checks import require_choice, whole_number
from gpukernels.codecs import cpu, cuda
from gpukernels.codecs.formats import Codec
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import (
    Array,
    HostArray,
    gpu_holding,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.threads import thread_count
from gpukernels.device.transfers import to_device


def decode_chunks(
    chunks: Sequence[bytes | Array],
    codec: Codec,
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    out: Array | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Any:
    """Decode compressed chunks of one shape and dtype. Both back ends give the same bytes.

    On a GPU the chunks cross the link as they are stored. Those that the kernels do not take, such
    as Blosc with another compressor than LZ4, are decoded on the host and copied over.

    Parameters
    ----------
    chunks
        The stored bytes of each chunk, or uint8 arrays of them, without any checksum. Headers are
        checked on the host, so CuPy arrays are fetched first.
    codec
        ``"blosc"``, or ``"bitshuffle-lz4"`` for HDF5's filter 32008 with LZ4, as
        ``read_direct_chunk`` gives it. On the host that needs the ``hdf5`` extra.
    shape, dtype
        Of one chunk.
    out
        An array ``(len(chunks), *shape)`` of `dtype` to fill and return.
    device
        ``"gpu"``, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.

    Returns
    -------
    array
        `out`, or a new array on the back end that was used. On a GPU its byte order is native.

    Raises
    ------
    DamagedChunkError
        A `ValueError` with the `index` of the first chunk that cannot be decoded. Neither codec
        has a checksum, so damage that leaves a valid chunk is not noticed.

    Examples
    --------
    >>> from numcodecs import Blosc
    >>> stored = Blosc("lz4", shuffle=Blosc.BITSHUFFLE).encode(np.arange(6, dtype="uint16"))
    >>> decode_chunks([stored], "blosc", (2, 3), "uint16", device="cpu")
    array([[[0, 1, 2],
            [3, 4, 5]]], dtype=uint16)
    """
    require_choice("codec", codec, get_args(Codec))
    if isinstance(chunks, bytes | bytearray | memoryview | str):
        raise TypeError("chunks must be a sequence of chunks; put a single one in a list.")
    contents = [_as_content(index, chunk) for index, chunk in enumerate(chunks)]
    whole = (len(contents), *(whole_number("Each side of shape", n) for n in np.ravel(shape)))
    stored = np.dtype(dtype)
    if stored.kind not in "biufc":
        raise TypeError(f"dtype must be that of numbers, not {stored}.")
    if out is not None:
        _check_output(out, whole, stored)
    threads = thread_count(threads)
    backend = select_backend(device, out, *chunks)

    with gpu_holding(out, *chunks):
        # CuPy has no arrays of the other byte order.
        on_gpu = backend == "gpu" and stored.isnative
        place, decode = (load_cupy(), cuda.decode_all) if on_gpu else (np, cpu.decode_all)
        in_place = isinstance(out, place.ndarray) and out.flags.c_contiguous and out.dtype == stored
        decoded: Any = out if in_place else place.empty(whole, stored)
        if contents:
            decode(contents, codec, decoded, threads)
        if out is None:
            return to_device(decoded) if backend == "gpu" else decoded
        if is_device_array(out) and not in_place:
            load_cupy().copyto(out, to_device(decoded))
        elif not in_place:
            out[...] = to_host(decoded)
        return out


def _as_content(index: int, chunk: Any) -> HostArray:
    if isinstance(chunk, bytes | bytearray | memoryview):
        return np.frombuffer(chunk, np.uint8)
    if getattr(chunk, "dtype", None) != np.uint8 or chunk.ndim != 1:
        raise TypeError(
            f"Chunk {index} must be bytes or a flat uint8 array, not this {type(chunk).__name__}."
        )
    return np.ascontiguousarray(to_host(chunk))


def _check_output(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not (isinstance(out, np.ndarray) or is_device_array(out)):
        raise TypeError(f"out must be an array, not {type(out).__name__}.")
    if out.dtype.name != dtype.name:
        raise TypeError(f"out must hold {dtype.name}, not {out.dtype}.")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writeable array.")

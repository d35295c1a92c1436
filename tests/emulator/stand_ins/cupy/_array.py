"""Device arrays: NumPy views that the host may not look into."""

from math import prod

import numpy as np
from gpu_emulator import memory, pinned_pool
from gpu_emulator.machine import EmulatorError
from numpy.lib.array_utils import byte_bounds

from cupy import cuda


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None):
        shape = tuple(np.atleast_1d(shape).astype(int).tolist())
        size = prod(shape) * np.dtype(dtype).itemsize
        if memptr is None:
            self._memory = memory.Allocation(size, cuda.get_current_stream()._queue)
            address = self._memory.ptr
        else:
            self._memory, address = memptr.mem, memptr.ptr
        self._view = self._memory._storage.window(address, size)[0].view(dtype).reshape(shape)

    shape = property(lambda self: self._view.shape)
    dtype = property(lambda self: self._view.dtype)
    ndim = property(lambda self: self._view.ndim)
    size = property(lambda self: self._view.size)
    nbytes = property(lambda self: self._view.nbytes)
    flags = property(lambda self: self._view.flags)
    device = property(lambda self: cuda.Device(self._memory.device_id))

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._view.ctypes.data - self._memory.ptr)

    def __len__(self):
        return len(self._view)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __bool__(self, *other):
        raise TypeError("The emulator does not compare device arrays. Use `.get()`.")

    __eq__ = __ne__ = __bool__  # Python's defaults would give a wrong answer in silence.

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._sharing(self._view[index if ... in index else (*index, ...)])

    def __setitem__(self, index, values):
        copyto(self[index], values, "unsafe")

    def fill(self, value):
        _compute(self, self[:0], lambda _: value)

    def astype(self, dtype):
        is_fortran = self.flags.fnc  # which CuPy keeps
        copy = ndarray(self.shape[::-1] if is_fortran else self.shape, dtype)
        copy = copy._sharing(copy._view.T) if is_fortran else copy
        copyto(copy, self, "unsafe")
        return copy

    def reshape(self, *shape):
        view = self._view.reshape(*shape)
        if view.size and not np.may_share_memory(view, self._view):
            return ascontiguousarray(self).reshape(*shape)
        return self._sharing(view)

    def copy(self):
        copy = ndarray(self.shape, self.dtype)
        copyto(copy, self)
        return copy

    def view(self, dtype):
        return self._sharing(self._view.view(dtype))

    def sum(self, axis=None, dtype=None):
        like = np.broadcast_to(self.dtype.type(0), self.shape).sum(axis, dtype)
        total = empty(like.shape, like.dtype)
        _compute(total, self, lambda values: values.sum(axis, dtype))
        return total

    def get(self):
        host = np.empty(self.shape, self.dtype)
        with self.device:
            stream, source = cuda.get_current_stream(), ascontiguousarray(self)
            source.data.copy_to_host_async(host.ctypes.data, host.nbytes, stream)
            stream.synchronize()
        return host

    def _sharing(self, view):
        if view.size and not np.may_share_memory(view, self._view):
            raise NotImplementedError("The emulator offers only indexing that makes a view.")
        array = object.__new__(ndarray)
        array._memory, array._view = self._memory, view
        return array

    def _touch(self, writes):
        start, stop = byte_bounds(self._view)
        return self._memory._touch(start, stop - start, writes)

    def _written(self):
        """For each element, its bytes' flags as one integer."""
        storage = self._memory._storage
        offset = self._view.ctypes.data - storage.start
        kind = f"u{self.dtype.itemsize}"
        return np.ndarray(self.shape, kind, storage.written, offset, self._view.strides)


def _compute(target, source, function):
    if not target.size:
        return
    into, into_written = target._view, target._written()
    values, values_written = source._view, source._written()

    def run():
        if not values_written.all():
            raise EmulatorError("read of memory never written")
        np.copyto(into, function(values), casting="unsafe")
        into_written[...] = int("01" * into.itemsize, 16)

    touches = [target._touch(True), source._touch(False)]
    cuda.get_current_stream()._current_queue().submit("an array operation", touches, run)


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    array = ndarray(shape, dtype)
    array.data.memset_async(0, array.nbytes, cuda.get_current_stream())
    return array


def asarray(a):
    if isinstance(a, ndarray):
        return a
    host = np.asarray(a)
    if host.flags.fnc:
        transposed = asarray(host.T)
        return transposed._sharing(transposed._view.T)
    host = np.asarray(host, host.dtype.newbyteorder("="), order="C")
    array, stream = ndarray(host.shape, host.dtype), cuda.get_current_stream()
    array.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
    is_pinned = any(host.ctypes.data in addresses for addresses in list(memory.pinned.values()))
    if host.ndim and host.size and not is_pinned:
        copied = stream.record()
        pinned_pool.stage(host.nbytes, lambda: copied._time is not None)
    return array


def ascontiguousarray(a):
    if a.flags.c_contiguous:
        return a if a.ndim else a.reshape(1)
    copy = ndarray(a.shape, a.dtype)
    copyto(copy, a)
    return copy


def copyto(dst, src, casting="same_kind"):
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    _compute(dst, src, lambda values: values)


def get_default_memory_pool():
    return cuda.MemoryPool()

"""Real FFTs over the last two axes, in single precision and queued like any other work."""

import numpy as np

from cupy._array import _compute, empty

__all__ = ["irfft2", "rfft2"]


def rfft2(a):
    shape = (*a.shape[:-1], a.shape[-1] // 2 + 1)
    return _transformed(a, np.float32, empty(shape, np.complex64), np.fft.rfft2)


def irfft2(a, s, *, norm=None):
    if a.shape[-2:] != (s[0], s[1] // 2 + 1):
        raise NotImplementedError("The emulator neither crops nor pads a spectrum.")
    out = empty((*a.shape[:-2], *s), np.float32)
    # cuFFT overwrites its input, so CuPy holds a copy.
    return _transformed(a.copy(), np.complex64, out, lambda x: np.fft.irfft2(x, s, norm=norm))


def _transformed(a, dtype, out, transform):
    if a.dtype != dtype:
        raise NotImplementedError(f"The emulator transforms {np.dtype(dtype)}, not {a.dtype}.")
    shape, kind = out.shape, out.dtype

    def skipping_zeros(values):
        result, filled = np.zeros(shape, kind), values.any(axis=(-2, -1))
        result[filled] = transform(values[filled])
        return result

    _compute(out, a, skipping_zeros)
    return out

"""What the device layer raises. It stands apart so that naming an error imports no NumPy."""

_OUT_OF_MEMORY = 2  # in both the runtime and the driver API


class DeviceError(RuntimeError):
    """A GPU could not do what was asked."""


class GpuUnavailableError(DeviceError):
    """A GPU was required and none can be used."""


class GpuMemoryError(DeviceError, MemoryError):
    """An allocation does not fit the GPU or the budget set for it."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """CuPy's pool, an allocation, and loading or launching a kernel each say it their own way."""
    is_from_cuda = type(error).__name__ in ("CUDADriverError", "CUDARuntimeError")
    status = getattr(error, "status", None) if is_from_cuda else None
    return isinstance(error, MemoryError) or status == _OUT_OF_MEMORY

"""What the device layer raises."""


class DeviceError(RuntimeError):
    """A GPU could not do what was asked."""


class GpuUnavailableError(DeviceError):
    """A GPU was required and none can be used."""


class GpuMemoryError(DeviceError, MemoryError):
    """An allocation does not fit the GPU or the budget set for it."""

"""Copy arrays of any layout to the GPU.

`cupy.asarray` will not do. It keeps Fortran order, which no kernel reads, and stages each array
in a pool of pinned memory that grows in powers of two and that no memory plan counts.
"""

import numpy as np

from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    copy_to_device,
    is_device_array,
    load_cupy,
    require_gpu,
)
from gpukernels.device.pinning import is_partly_pinned

# Up to here, a copy on the host costs less than a wait for the stream.
_BYTES_COPIED_RATHER_THAN_AWAITED = 1 << 20


def to_device(array: Array) -> DeviceArray:
    """`array` on the current GPU, C-contiguous and in native byte order.

    Any copy is made on the current stream, and a host array may be overwritten once this returns.
    A contiguous device array is returned as it is, and one on another GPU is refused.
    """
    cupy = load_cupy()
    if is_device_array(array):
        require_gpu("an input", array, cupy.cuda.runtime.getDevice())
        return array if array.flags.c_contiguous else cupy.ascontiguousarray(array)
    copy = cupy.empty(array.shape, array.dtype.newbyteorder("="))
    if not copy.size:
        return copy
    source = np.asarray(array, copy.dtype, order="C")
    if source.nbytes <= _BYTES_COPIED_RATHER_THAN_AWAITED or is_partly_pinned(source):
        source = source.copy()
    stream = cupy.cuda.get_current_stream()
    copy_to_device(copy, source, stream)
    # CUDA has read pageable memory by now. But the caller's may be pinned, even by another library.
    if np.may_share_memory(source, array):
        stream.synchronize()
    return copy

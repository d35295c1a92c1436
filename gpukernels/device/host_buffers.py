"""Host buffers that outlive the work that fills them."""

import threading
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from gpukernels._closing import Closing
from gpukernels.device.arrays import HostArray, load_cupy
from gpukernels.device.pinning import page_aligned_empty
from gpukernels.device.workspace import Workspace


class HostBuffers(Closing):
    """Bytes by name, kept for their next user: pinning takes far longer than a copy.

    Attributes
    ----------
    pin_refusal
        Why a buffer is not pinned, if one that should be is not.
    """

    def __init__(self) -> None:
        self.pin_refusal: str | None = None
        self._buffers: dict[Hashable, HostArray] = {}
        self._pins: dict[Hashable, Workspace] = {}
        self._lock = threading.Lock()

    def take(self, name: Hashable, n_bytes: int, *, pinned: bool) -> HostArray:
        """The buffer of that name, replaced if it is too small. Its last user must be done."""
        with self._lock:
            if name not in self._buffers or len(self._buffers[name]) < n_bytes:
                self._drop(name)
                self._buffers[name] = page_aligned_empty((n_bytes,), np.uint8)
            if pinned and name not in self._pins:
                # If the GPU is lost, that is for its next user to find. Some can do without it.
                with suppress(load_cupy().cuda.runtime.CUDARuntimeError):
                    workspace = self._pins[name] = Workspace()
                    workspace.pin(self._buffers[name], warn=False)
                    self.pin_refusal = self.pin_refusal or workspace.pin_refusal
            return self._buffers[name][:n_bytes]

    def close(self) -> None:
        """Unpin and drop them all."""
        with self._lock:
            for name in list(self._buffers):
                self._drop(name)

    def _drop(self, name: Hashable) -> None:
        if name in self._pins:
            self._pins.pop(name).close()
        self._buffers.pop(name, None)

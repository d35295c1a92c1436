"""Keep CuPy usable where the home folder is read-only, as on many clusters."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def use_writable_kernel_cache() -> None:
    """Point ``CUPY_CACHE_DIR`` at a private temporary folder if its default cannot be written.

    Call this before CuPy is imported: the import itself creates the folder, or fails.
    """
    if "CUPY_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home at all
        default = Path.home() / ".cupy" / "kernel_cache"
        default.mkdir(parents=True, exist_ok=True)
        if os.access(default, os.W_OK):
            return
    os.environ["CUPY_CACHE_DIR"] = _private_folder()


def _private_folder() -> str:
    """The same folder from run to run, unless others could plant compiled code in it."""
    with suppress(OSError, AttributeError):  # AttributeError: Windows has no getuid
        folder = Path(tempfile.gettempdir(), f"cupy-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return str(folder)
    return tempfile.mkdtemp(prefix="cupy-kernels-")

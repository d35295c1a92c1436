"""Keep compiled kernels cacheable where the install and the home folder are read-only."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def use_writable_caches() -> None:
    """Point a cache whose usual place cannot be written at a private temporary folder.

    This must run before CuPy and Numba are imported, and Zarr imports CuPy: the one creates its
    folder on import, or fails, and the other reads its settings then.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path.home raises if there is none
    usual = {
        "CUPY_CACHE_DIR": [home / ".cupy" / "kernel_cache"],
        "NUMBA_CACHE_DIR": [
            Path(__file__).parent / "__pycache__",
            Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "numba",
        ],
    }
    for variable, folders in usual.items():
        if variable not in os.environ and not any(map(_can_be_written, folders)):
            os.environ[variable] = _private_folder()


def _can_be_written(folder: Path) -> bool:
    with suppress(OSError, StopIteration):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        return folder.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK)
    return False


def _private_folder() -> str:
    """The same folder from run to run, unless others could plant compiled code in it."""
    with suppress(OSError, AttributeError):  # AttributeError: Windows has no getuid
        folder = Path(tempfile.gettempdir(), f"gpuflow-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return str(folder)
    return tempfile.mkdtemp(prefix="gpuflow-kernels-")

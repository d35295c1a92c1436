"""The logs of local workers, which are kept beside the output if anything went wrong."""

import faulthandler
import io
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from gpuflow.errors import ClusterError
from gpuflow.io.paths import is_local

ROUTINE, OF_A_LOSS = "gpuflow-worker-", "gpuflow-lost-worker-"
_STDERR = 2


@contextmanager
def log_folder(out: str | None) -> Iterator[Path]:
    """``OUT.logs``, or a temporary folder if that cannot be written."""
    folder = Path(f"{out}.logs")
    if out is not None and is_local(out):
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
    if not (out and is_local(out) and folder.is_dir() and os.access(folder, os.W_OK)):
        folder = Path(tempfile.mkdtemp(prefix="gpuflow-logs-"))
    is_needed = False
    try:
        yield folder
    except ClusterError:
        is_needed = True
        raise
    finally:
        if not is_needed:
            _tidy(folder)


def remove_routine_logs(out: str) -> None:
    """Those that a killed run has left, once its result is finished."""
    if is_local(out) and any(Path(f"{out}.logs").glob(f"{ROUTINE}*.log")):
        _tidy(Path(f"{out}.logs"))


def _tidy(folder: Path) -> None:
    with suppress(OSError):
        for log in folder.glob(f"{ROUTINE}*.log"):
            log.unlink()
        folder.rmdir()


def log_to(path: str) -> None:
    """In a worker: keep Dask's messages, and what libraries and a crash print, in a file.

    What Python code writes to standard error still reaches the terminal as well.
    """
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    log = os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace")
    terminal = os.fdopen(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace")
    os.dup2(descriptor, _STDERR)
    sys.stderr = _Both(log, terminal)
    faulthandler.enable(log, all_threads=False)
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    dask = logging.getLogger("distributed")
    dask.handlers, dask.propagate = [handler], False
    for name in ("distributed.worker", "distributed.nanny"):
        logging.getLogger(name).setLevel(logging.INFO)


class _Both(io.TextIOBase):
    def __init__(self, log: TextIO, terminal: TextIO) -> None:
        self._log, self._terminal = log, terminal

    def write(self, text: str) -> int:
        self._log.write(text)
        return self._terminal.write(text)

    def flush(self) -> None:
        self._log.flush()
        self._terminal.flush()

    def fileno(self) -> int:
        return self._terminal.fileno()

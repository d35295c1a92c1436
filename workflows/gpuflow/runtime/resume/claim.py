"""Keep two runs off one output, without letting a dead run block the next."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.paths import PathLike, absolute, filesystem, is_local

_SECONDS_BETWEEN_RENEWALS = 3.0
_RENEWALS_MISSED_BY_THE_DEAD = 10


def claimed(out: PathLike, on_loss: Callable[[Exception], None]) -> AbstractContextManager[None]:
    """Hold `out` for this run, or raise `ResultConflictError`.

    `on_loss` is called, from another thread, if a second run takes this one for dead.
    """
    location = absolute(out)
    return _locked(Path(location)) if is_local(location) else _leased(location, on_loss)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock if this process dies."""
    if not path.name:
        raise InputError(f"{path} cannot hold a result; give a new path, such as out.zarr.")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise _in_use(str(path)) from error
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent} ({error.strerror}); choose another output."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def _leased(location: str, on_loss: Callable[[Exception], None]) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting an object to show it is alive."""
    system, path = filesystem(f"{location}.lock")
    name, done = uuid.uuid4().hex.encode(), threading.Event()

    def read() -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(system.cat_file(path))
        return None

    def is_ours() -> bool:
        return (read() or b"").startswith(name)

    def renew() -> None:
        for renewal in count():
            if done.wait(_SECONDS_BETWEEN_RENEWALS):
                return
            with suppress(OSError):
                if not is_ours():
                    on_loss(_in_use(location))
                    return
                system.pipe_file(path, name + b" %d" % renewal)

    if (found := read()) is not None:
        for _ in range(_RENEWALS_MISSED_BY_THE_DEAD):
            time.sleep(_SECONDS_BETWEEN_RENEWALS)
            if read() != found:
                raise _in_use(location)
        system.pipe_file(path, name)
        time.sleep(_SECONDS_BETWEEN_RENEWALS)  # Of two runs that both waited, the later wins.
    else:
        try:
            with suppress(FileExistsError):
                system.pipe_file(path, name, mode="create")
        except OSError as error:
            raise InputError(
                f"Cannot write {location} ({error}); choose another output."
            ) from error
    if not is_ours():
        raise _in_use(location)
    renewer = threading.Thread(target=renew, name="gpuflow-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with suppress(OSError):
            if is_ours():
                system.rm_file(path)


def _in_use(location: str) -> ResultConflictError:
    return ResultConflictError(
        f"Another run is writing {location}; wait for it, or choose another output."
    )

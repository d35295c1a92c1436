"""Keep two runs off one output, without letting a dead run block the next."""

import errno
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.paths import PathLike, absolute, filesystem, is_local

_SECONDS_BETWEEN_RENEWALS = 3.0
_RENEWALS_MISSED_BY_THE_DEAD = 10
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def claimed(out: PathLike, on_loss: Callable[[Exception], None]) -> AbstractContextManager[None]:
    """Hold `out` for this run, or raise `ResultConflictError`.

    `on_loss` is called, from another thread, if a second run takes this one for dead.
    """
    location = absolute(out)
    if is_local(location):
        return _locked_or_leased(Path(location), on_loss)
    return _leased(location, f"{location}.lock", on_loss)


@contextmanager
def _locked_or_leased(path: Path, on_loss: Callable[[Exception], None]) -> Iterator[None]:
    if not path.name:
        raise InputError(f"{path} cannot hold a result; give a new path, such as out.zarr.")
    lease = path.with_name(f".{path.name}.lease")
    with ExitStack() as stack:
        try:
            is_locked = stack.enter_context(_locked(path))
            if not is_locked or lease.exists():  # Another host may have no locks here.
                stack.enter_context(_leased(str(path), str(lease), on_loss))
        except OSError as error:
            raise InputError(
                f"Cannot write in {path.parent} ({error.strerror}); choose another output."
            ) from error
        yield


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether the file system has locks. It drops this one if the process dies."""
    # filelock's own fallback would outlast a run that died on another host.
    file = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(file, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise _in_use(str(path)) from error
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()


@contextmanager
def _leased(location: str, lease: str, on_loss: Callable[[Exception], None]) -> Iterator[None]:
    """Where there are no locks, the holder keeps rewriting `lease` to show that it is alive."""
    system, path = filesystem(lease)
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
            with suppress(OSError):  # The next renewal may get through.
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
    elif is_local(lease):  # fsspec would look first and then write, which two runs can both do.
        with suppress(FileExistsError), Path(lease).open("xb") as file:
            file.write(name)
    else:
        with suppress(FileExistsError):
            system.pipe_file(path, name, mode="create")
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

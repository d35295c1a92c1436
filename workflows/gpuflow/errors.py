"""What gpuflow raises. Each message is one sentence that gives the cause and the remedy."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from gpukernels._errors import DeviceError as DeviceError


class GpuflowError(Exception):
    """A problem that the user can put right. The command prints it and exits with status 2."""


class InputError(GpuflowError, ValueError):
    """A source, an option or an output path cannot be used as given."""


class DamagedDataError(GpuflowError):
    """Stored data is missing, cut short or fails its checksum."""


class ResultConflictError(GpuflowError):
    """The output holds something that this run must not reuse or replace."""


class PlanError(GpuflowError):
    """The job cannot fit the memory it was given."""


class ClusterError(GpuflowError):
    """The cluster cannot be reached or has no worker that can run the job."""


class StorageError(GpuflowError, OSError):
    """An object store or a server cannot be reached, or refuses a request."""


class MissingExtraError(GpuflowError, ImportError):
    """An optional package is not installed."""


class GpuflowWarning(UserWarning):
    """The job ran, but something about its input or result deserves a look."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Let the kernels' checks of a user's arguments speak for a workflow."""
    try:
        yield
    except GpuflowError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{purpose} needs {module}; install it with: pip install "gpuflow[{extra}]"'
        ) from error

"""Run a command in a process that dies midway."""

import multiprocessing
import os
import signal

from gpuflow.cli import main
from gpuflow.runtime.planning.plan import _Fitter
from gpuflow.runtime.resume.ledger import Ledger

_IMPORTED_LATE = ("dask.array", "numba.np.arrayobj", "scipy.ndimage", "scipy.optimize", "xarray")


def killed_midway(arguments):
    """The exit code of the command, which is killed before its second checkpoint or stored part."""
    # Forked from a server that has done the imports, which take longer than the command.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_IMPORTED_LATE])
    process = context.Process(target=_die_midway, args=[arguments, dict(os.environ)])
    process.start()
    process.join()
    return process.exitcode


def _die_midway(arguments, environment):
    calls = []

    def dying_at_the_second(method):
        def counted(*given):
            calls.append(method)
            if len(calls) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*given)

        return counted

    os.environ.update(environment)
    Ledger.save, Ledger.mark_stored = map(dying_at_the_second, (Ledger.save, Ledger.mark_stored))
    _Fitter.setting = lambda self, parts, n_steps: self._setting(1)  # batches of one step
    main(arguments)

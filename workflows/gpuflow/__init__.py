"""Heavy imaging jobs on every GPU you have.

Each job is a function ``f(source, out, **options)`` that writes a Zarr result and returns it as
a lazy `xarray.Dataset`. `RunOptions` lists the options that they all take.
"""

import lazy_loader

from gpukernels import __version__

# The other public names are those of __init__.pyi. Each is imported when first used: Dask, Numba
# and xarray take seconds that `gpuflow --help` should not.
__getattr__, _, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["__version__"]
__all__ += _lazy_names
__all__.sort()


def __dir__() -> list[str]:
    return __all__

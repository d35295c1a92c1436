"""A demonstration of each family of workflows, on data that it makes itself.

Each module has ``demo(folder, **options)``, which prints what it does, checks its result against
what it knows of the data, and returns the result's path and the picture's.
"""

from gpuflow.errors import GpuflowError


def confirm(holds: bool, claim: str) -> None:
    """Print a claim about a result, or fail if it is not so."""
    if not holds:
        raise GpuflowError(f'The demo\'s check "{claim}" failed; please report this.')
    print(claim, flush=True)

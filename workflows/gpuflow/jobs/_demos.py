"""What the families' demos share."""

from gpuflow.errors import GpuflowError


def confirm(holds: bool, claim: str) -> None:
    """Print a claim about a result, or fail if it is not so."""
    if not holds:
        raise GpuflowError(f'The demo\'s check "{claim}" failed; please report this.')
    print(claim, flush=True)

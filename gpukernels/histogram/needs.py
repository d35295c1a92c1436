"""The form in which the kernels of this package state their memory."""

from typing import NamedTuple


class Needs(NamedTuple):
    """The most bytes that a kernel holds, by purpose."""

    host: dict[str, int]
    gpu: dict[str, int]

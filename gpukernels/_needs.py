"""The form in which kernels state their memory on both sides of the link."""

from typing import NamedTuple


class Needs(NamedTuple):
    """The most bytes that a kernel holds, by purpose."""

    host: dict[str, int]
    gpu: dict[str, int]

"""What a worker keeps from one task to the next, and its account of them."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpukernels.device.host_buffers import HostBuffers

Decoder = Literal["gpu", "host"]


class Choice(NamedTuple):
    """Which decoder a worker has settled on.

    Attributes
    ----------
    speed_up
        The host's time over the GPU's, if both were timed.
    is_fault
        Whether the GPU's decoder is broken, rather than slow.
    """

    decoder: Decoder
    reason: str
    speed_up: float | None = None
    is_fault: bool = False


@dataclass
class Equipment:
    """One worker's, for one stage. It runs one task at a time.

    Attributes
    ----------
    choosing
        Held while the decoders are compared, which also keeps other reads out of the timing.
    """

    buffers: HostBuffers = field(default_factory=HostBuffers)
    choice: Choice | None = None
    choosing: threading.Lock = field(default_factory=threading.Lock)
    decoded_bytes: Counter[str] = field(default_factory=Counter)
    _counting: threading.Lock = field(default_factory=threading.Lock)

    def count(self, decoder: Decoder, n_bytes: int) -> None:
        """Add to `decoded_bytes`, from any thread."""
        with self._counting:
            self.decoded_bytes[decoder] += n_bytes


class Statement(NamedTuple):
    """What the client learns from each worker when a stage ends."""

    seconds: dict[str, float]
    decoded_bytes: dict[str, int]
    choice: Choice | None
    pin_refusal: str | None

"""Share a host's cores among its workers."""

import os
import sys
from collections.abc import Sequence
from typing import TypeAlias

Cores: TypeAlias = frozenset[int]


def own_cores() -> Cores:
    """The cores that this thread may run on."""
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def even_share(workers: Sequence[Cores]) -> int:
    """The most cores that every worker can have to itself, given those that each may use."""
    owners: dict[int, int] = {}

    def claim(worker: int, asked: set[int]) -> bool:
        """Take a free core, or one whose owner can get another."""
        asked.add(worker)
        for core in sorted(workers[worker], key=owners.__contains__):
            if core not in owners or (owners[core] not in asked and claim(owners[core], asked)):
                owners[core] = worker
                return True
        return False

    share = 0
    while all(claim(worker, set()) for worker in range(len(workers))):
        share += 1
    return share


def place(allowed: Cores, near: Sequence[Cores]) -> list[Cores]:
    """The cores for each worker: those `near` its GPU, unless that would leave some idle."""
    tied = [cores & allowed for cores in near]
    covers_all = frozenset().union(*tied) == allowed
    if all(tied) and covers_all and even_share(tied) == len(allowed) // len(tied):
        return tied
    return [allowed] * len(tied)

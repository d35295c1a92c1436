"""Chunks of a table that are encoded before the table's length is known.

The task that starts at step 0 knows where its rows will lie, so it can fill the final chunks at
once. That spares writing all its rows as pieces and reading them back. A step whose rows all lie in
such chunks leaves a stub in place of its piece, and the join moves the chunks into the result.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gpuflow.io.chunk_files import encode_to, is_sound
from gpuflow.io.pieces import Pieces
from gpuflow.io.result import Output, ResultStore
from gpuflow.io.zarr_internals import chunk_key
from gpuflow.runtime.api.job import Arrays

_STUB = "_in_early_chunks"


def stub(n_rows: int) -> Arrays:
    """The piece for so many rows."""
    return {_STUB: np.empty((n_rows, 0), np.uint8)}


def is_stub(piece: Mapping[str, object]) -> bool:
    """Given its arrays or their layout."""
    return _STUB in piece


def write(pieces: Pieces, columns: Sequence[Output], number: int, parts: Sequence[Arrays]) -> None:
    """Encode the rows of `parts`, which fill one chunk of each column."""
    for column in columns:
        stored = np.dtype(column.dtype).newbyteorder("<")
        chunk = np.concatenate([part[column.name] for part in parts], dtype=stored)
        encode_to(pieces.folder, _name(column, number), chunk, number, shuffled=column.shuffled)


def move(pieces: Pieces, columns: Sequence[Output], number: int, result: ResultStore) -> bool:
    """Put them in the result, unless that has been done. False if one is lost or damaged.

    One that went bad between two runs is found when the result is checked, which leads here again.
    """
    result.require_claim()
    for column in columns:
        place = (number, *[0] * len(column.shape[1:]))
        final = Path(result.location, column.name, chunk_key(result.array(column.name), place))
        if (early := Path(pieces.folder, _name(column, number))).exists():
            final.parent.mkdir(parents=True, exist_ok=True)
            early.replace(final)
        elif not (final.exists() and is_sound(final.read_bytes())):
            return False
    return True


def _name(column: Output, number: int) -> str:
    return f"early-{column.name}-{number}"

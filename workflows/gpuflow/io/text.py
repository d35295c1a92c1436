"""Small text files, in whichever encoding an editor or a spreadsheet saved them."""

import os
from math import inf
from typing import TypeGuard

from gpuflow.errors import InputError, StorageError
from gpuflow.io.paths import PathLike, absolute, filesystem

# Latin-1 stands for Windows-1252, for which it would take short UTF-8 with a true minus sign.
_NARROW = ["utf_8", "latin_1"]
# In these a digit or a newline has a zero byte. Almost any other bytes would pass for UTF-16.
_WIDE = ["utf_16", "utf_16_be", "utf_16_le", "utf_32"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def is_table(given: object) -> TypeGuard[PathLike]:
    """Whether `given` is the path of a table in a text file, going by its name."""
    is_path = isinstance(given, str | os.PathLike)
    return is_path and str(given).lower().endswith((".csv", ".tsv", ".txt"))


def read_text(path: PathLike, *, limit: int) -> str:
    """The text of a file of at most `limit` bytes, with plain newlines and no byte-order mark.

    It may be in UTF-8, UTF-16, UTF-32 or a Western code page.
    """
    location = absolute(path)
    system, inner = filesystem(location)
    try:
        if (size := system.size(inner)) > limit:
            raise InputError(
                f"{location} has {size:,} bytes, over the limit of {limit:,} for this kind of "
                "file; check that it is the right one."
            )
        content: bytes = system.cat_file(inner)
    except StorageError:
        raise
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InputError(f"Cannot read {location} ({reason}); check the path.") from error
    import charset_normalizer

    if content.startswith(_WORKBOOKS):
        raise InputError(f"{location} is a workbook or an archive; save it as text, such as CSV.")
    encodings = _NARROW + _WIDE if b"\0" in content else _NARROW
    # By default it takes a table that is full of signs and quotes for noise.
    match = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=inf).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{location} is not a text file; check that it is the right one.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")

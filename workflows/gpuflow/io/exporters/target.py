"""Where an export goes."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from gpuflow.errors import InputError
from gpuflow.io.origins import Origins
from gpuflow.io.paths import PathLike, is_local

if TYPE_CHECKING:
    import xarray as xr

Writer: TypeAlias = Callable[["xr.Dataset", Path], None]


class Target:
    """Hands out drafts, which take their places only once the whole export has succeeded.

    Attributes
    ----------
    path
        The file or folder that the user named.
    suffix
        Its suffix in lower case, or ``""`` for a folder.
    """

    def __init__(self, dest: PathLike, overwrite: bool, origins: Origins | None = None) -> None:
        text = os.fspath(dest)
        if not text or not is_local(text):
            raise InputError(f"Cannot export to {text!r}; give a local file or folder.")
        self.path = Path(text).expanduser()
        self.suffix = "" if text.endswith("/") or self.path.is_dir() else self.path.suffix.lower()
        self._drafted: dict[Path, Path] = {}
        self._folder = self.path.parent if self.suffix else self.path
        self._overwrite, self._origins = overwrite, origins

    def __enter__(self) -> Self:
        # Beside the destination, so that moving a draft into place copies nothing.
        beside = self._folder if self._folder.is_dir() else self.path.parent
        try:
            self._drafts = Path(tempfile.mkdtemp(prefix=".gpuflow-export-", dir=beside))
        except OSError as error:
            raise InputError(
                f"Cannot write in {beside} ({error.strerror}); choose a folder that exists and "
                "is writable."
            ) from error
        return self

    def file(self, name: str | None = None) -> Path:
        """The path to write: for `path` itself, or for a relative `name` in the folder."""
        final = self.path if name is None else self._folder / name
        escapes = name is not None and {"", ".", ".."}.intersection(name.split("/"))
        if escapes or final in self._drafted:
            raise InputError(f"{name!r} cannot name a file of this export; rename its input.")
        self.require_free(final)
        draft = self._drafted[final] = self._drafts / final.relative_to(self._folder)
        draft.parent.mkdir(parents=True, exist_ok=True)
        return draft

    def require_free(self, final: Path) -> None:
        """Raise `InputError` unless this file may be written."""
        if final.is_dir() or any(folder.is_file() for folder in final.parents):
            raise InputError(f"Cannot write the file {final}; choose another destination.")
        if self._origins:
            self._origins.spare(final)
        if final.exists() and not self._overwrite:
            raise InputError(f"{final} exists; use --overwrite, or choose another destination.")

    def write(self, result: "xr.Dataset", writers: Mapping[str, Writer]) -> None:
        """Fill a folder with all these files, or write the one that has our suffix."""
        by_suffix = {Path(name).suffix: writer for name, writer in writers.items()}
        suffix = ".tif" if self.suffix == ".tiff" else self.suffix
        if suffix in by_suffix:
            by_suffix[suffix](result, self.file())
        elif suffix:
            raise self.unknown_format(*by_suffix, "")
        else:  # All paths first, so that a file in the way is refused before the long copies.
            for writer, path in [(writer, self.file(name)) for name, writer in writers.items()]:
                writer(result, path)

    @property
    def files(self) -> list[Path]:
        """What has been asked for so far."""
        return list(self._drafted)

    def unknown_format(self, *choices: str) -> InputError:
        """The error for a `suffix` that is not among `choices`, where ``""`` is a folder."""
        names = ", ".join(choice or "a folder" for choice in choices)
        return InputError(f"This result cannot be exported as {self.path}; choose from {names}.")

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                for final, draft in self._drafted.items():
                    final.parent.mkdir(parents=True, exist_ok=True)
                    if final.exists():  # A private file stays private.
                        shutil.copymode(final, draft)
                    draft.replace(final)
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)

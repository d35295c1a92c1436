"""Files on web servers, which may be busy, ignore ranges or list no folders."""

import asyncio
import re
import weakref
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp_retry import ExponentialRetry, RetryClient
from fsspec.implementations.http import HTTPFileSystem

from gpuflow.errors import StorageError

_BUSY = {408, 429, 502, 503, 504}
# Waits of 0.2 s to 3.2 s, 6 s in all.
_RETRIES = ExponentialRetry(
    attempts=6,
    statuses={*_BUSY, 500},
    retry_all_server_errors=False,
    exceptions={aiohttp.ClientConnectionError},
)
# Without ranges each read fetches all that lies before it, so the cost grows with the square.
_MAX_BYTES_WITHOUT_RANGES = 64 << 20
_BYTES_SKIPPED_AT_A_TIME = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


class HttpFiles(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's own takes any answer for the range it asked for, and any failure for a lost file."""

    _session: Any

    async def set_session(self) -> RetryClient:
        """The session for every request."""
        is_new = self._session is None
        session = await super().set_session()
        if is_new and self.asynchronous:  # fsspec closes only the others.
            weakref.finalize(self, self.close_session, asyncio.get_running_loop(), session)
        return RetryClient(session, retry_options=_RETRIES)

    def _raise_not_found_for_status(self, response: Any, url: str) -> None:
        if not response.ok:
            raise _refusal(url, response.status, response.reason)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        try:
            info: dict[str, Any] = await super()._info(url, **options)
        except FileNotFoundError as error:
            cause = error.__cause__ or error
            if isinstance(cause, aiohttp.ClientResponseError):
                raise _refusal(url, cause.status, cause.message) from cause
            raise cause from None
        if info.get("mimetype") == "text/html" and info.get("url", "").endswith("/"):
            info["type"] = "directory"
        return info

    async def _exists(self, path: str, **options: Any) -> bool:
        session = await self.set_session()
        async with session.get(self.encode_url(path), **self.kwargs) as response:
            if response.status in _BUSY:
                self._raise_not_found_for_status(response, path)
            return bool(response.ok)

    async def _size(self, url: str) -> int:
        size = (await self._info(url))["size"]
        if size is None:
            raise StorageError(
                f"The server gives no size for {url}; download it and give its path."
            )
        return int(size)

    async def _ls_real(self, url: str, detail: bool = True, **options: Any) -> Any:
        try:
            return await super()._ls_real(url, detail=detail, **options)
        except PermissionError as error:  # The usual answer where listings are turned off.
            raise FileNotFoundError(url) from error

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        if start is None and end is None:
            return bytes(await super()._cat_file(url, **options))
        start = start or 0
        if end is None or start < 0 or end < 0:
            start, end, _ = slice(start, end).indices(await self._size(url))
        pieces = []
        while start < end:  # A server may send less than it was asked for.
            piece, is_last = await self._get_range(url, start, end, self.kwargs | options)
            pieces.append(piece)
            start = end if is_last else start + len(piece)
        return b"".join(pieces)

    async def _get_range(
        self, url: str, start: int, end: int, options: dict[str, Any]
    ) -> tuple[bytes, bool]:
        """Bytes from `start`, and whether no more are to be had before `end`."""
        asked = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **asked}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **options) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b"", True
            self._raise_not_found_for_status(response, url)
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                return await _part_of_whole(url, response, start, end), True
            sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if not sent or not int(sent[1]) == start <= int(sent[2]):
                raise StorageError(
                    f"The server of {url} sent another range than was asked for; download the "
                    "file and give its path."
                )
            stop = int(sent[2]) + 1
            return await response.content.readexactly(min(stop, end) - start), sent[3] == str(stop)


async def _part_of_whole(url: str, response: Any, start: int, end: int) -> bytes:
    if start and max(start, response.content_length or 0) > _MAX_BYTES_WITHOUT_RANGES:
        raise StorageError(
            f"The server of {url} ignores range requests, which a file of over "
            f"{_MAX_BYTES_WITHOUT_RANGES >> 20} MiB needs; download it and give its path."
        )
    try:
        for skipped in range(0, start, _BYTES_SKIPPED_AT_A_TIME):
            await response.content.readexactly(min(_BYTES_SKIPPED_AT_A_TIME, start - skipped))
    except asyncio.IncompleteReadError:
        return b""
    try:
        return bytes(await response.content.readexactly(end - start))
    except asyncio.IncompleteReadError as error:  # The file's end. A cut reply is another error.
        return error.partial


def _refusal(url: str, status: int, reason: str | None) -> OSError:
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return FileNotFoundError(url)
    is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    return (PermissionError if is_denied else OSError)(f"HTTP {status} {reason or ''}")

"""One TLS connection that breaks leaves the others of its thread alone."""

import asyncio
import select
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from distributed import Security
from tornado.iostream import SSLIOStream, StreamClosedError

import gpuflow.runtime.cluster.dask_internals  # noqa: F401 - Importing it is the cure.


@pytest.fixture
def connect():
    """Gives our end of a new connection, which does not block, and the other."""
    security = Security.temporary()
    serving = security.get_listen_args("scheduler")["ssl_context"]
    asking = security.get_connection_args("client")["ssl_context"]

    def pair():
        ours = socket.create_connection(listener.getsockname())
        coming = pool.submit(serving.wrap_socket, listener.accept()[0], server_side=True)
        ours = stack.enter_context(asking.wrap_socket(ours))
        theirs = stack.enter_context(coming.result())
        theirs.send(b"x")
        ours.recv(1)  # The handshake's last messages come first, and would clear any error.
        ours.setblocking(False)
        return ours, theirs

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        yield pair


def reset(ours, theirs):
    ours.send(b"never read")
    select.select([theirs], [], [], 30)
    theirs.close()
    select.select([ours], [], [], 30)
    return ours


def is_healthy(connection):
    with pytest.raises(OSError) as error:  # noqa: PT011
        connection.recv(1)
    return error.type is ssl.SSLWantReadError


def test_a_reset_connection_breaks_no_other(connect):
    (witness, _), (healthy, _), first = (connect() for _ in range(3))
    with suppress(OSError):
        reset(*first).send(b"x")
    if is_healthy(witness):
        pytest.skip(f"Python forgets errors by itself with {ssl.OPENSSL_VERSION}")

    second = connect()  # Its handshake clears that error.

    async def write():
        stream = await SSLIOStream(second[0]).wait_for_handshake()
        reset(*second)
        with pytest.raises(StreamClosedError):
            await stream.write(b"x")

    asyncio.run(asyncio.wait_for(write(), 60))
    assert is_healthy(healthy)

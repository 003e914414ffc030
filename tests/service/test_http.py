import errno
import os
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import anyio
import pytest

from collector.service import http
from tests.support.processes import free_port

LARGE = Random(0).randbytes(8 << 20)  # more than a socket takes at once
ROUTES = {
    "/ok": lambda: http.Response(200, "text/plain", b"fine"),
    "/large": lambda: http.Response(200, "application/octet-stream", LARGE),
    "/bug": lambda: 1 / 0,
}
PROBE = b"GET /ok HTTP/1.1\r\nHost: x\r\n\r\n"


@asynccontextmanager
async def serving():
    port = free_port()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            await tasks.start(http.HttpServer(ROUTES).serve, "127.0.0.1", port)
            yield port
            tasks.cancel_scope.cancel()


async def read_to_end(stream):
    return b"".join([piece async for piece in stream])


async def ask(port, *pieces):
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        for piece in pieces:
            await stream.send(piece)
        head, _, body = (await read_to_end(stream)).partition(b"\r\n\r\n")
    return int(head.split()[1]), body


@pytest.mark.parametrize(
    ("request_", "status", "body"),
    [
        (PROBE, 200, b"fine"),
        (b"GET /ok?x=1 HTTP/1.0\r\n\r\n", 200, b"fine"),
        (b"GET /ok HTTP/1.1\r\n\r\n", 200, b"fine"),
        (b"HEAD /ok HTTP/1.1\r\nHost: x\r\n\r\n", 200, b""),
        (b"GET /large HTTP/1.0\r\n\r\n", 200, LARGE),
        (b"POST /ok HTTP/1.0\r\n\r\n", 405, None),
        (b"GET /other HTTP/1.0\r\n\r\n", 404, None),
        (b"CONNECT /other HTTP/1.0\r\n\r\n", 404, None),
        (b"GET /bug HTTP/1.0\r\n\r\n", 500, None),
        (b"\x00\xff\r\n\r\n", 400, None),
        (b"GET /ok HTTP/1.0\r\nX: ".ljust(16 * 1024, b"x"), 400, None),
    ],
    ids=lambda value: ascii(value[:24] if isinstance(value, bytes) else value),
)
async def test_each_request_is_answered_and_the_server_goes_on(request_, status, body):
    async with serving() as port:
        answer = await ask(port, request_[:-1], request_[-1:])
        assert answer[0] == status
        assert body is None or answer[1] == body
        assert await ask(port, PROBE) == (200, b"fine")


async def test_idle_connections_do_not_shut_a_probe_out(monkeypatch):
    monkeypatch.setattr(http, "_REQUEST_SECONDS", 600)
    async with AsyncExitStack() as stack:
        async with serving() as port:
            idle = [
                await stack.enter_async_context(await anyio.connect_tcp("127.0.0.1", port))
                for _ in range(128)
            ]
            assert await ask(port, PROBE) == (200, b"fine")
            assert await read_to_end(idle[0]) == b""
        with anyio.fail_after(60):  # cancelling the server closed the others
            assert await read_to_end(idle[-1]) == b""


async def test_a_silent_connection_is_closed(monkeypatch):
    monkeypatch.setattr(http, "_REQUEST_SECONDS", 0.05)
    async with serving() as port, await anyio.connect_tcp("127.0.0.1", port) as stream:
        assert await read_to_end(stream) == b""


async def test_running_out_of_files_does_not_end_the_server(monkeypatch, caplog):
    def fail_once(_):
        monkeypatch.undo()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr("socket.socket.accept", fail_once)
    async with serving() as port:
        assert await ask(port, PROBE) == (200, b"fine")
    assert "Too many open files" in caplog.text

"""Just enough HTTP for probes and scrapes: GET or HEAD of a fixed route, one to a connection."""

import errno
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import anyio
import h11
from anyio.abc import SocketListener, SocketStream, TaskGroup, TaskStatus

from collector.errors import CollectorError

_MAX_REQUEST_BYTES = 16 * 1024
_REQUEST_SECONDS = 10.0  # to send the request and to read the answer
_MAX_CONNECTIONS = 128
_ACCEPT_PAUSE_SECONDS = 1.0

log = logging.getLogger(__name__)


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes


def json_response(status: int, document: Any) -> Response:
    return Response(status, "application/json", json.dumps(document).encode() + b"\n")


class HttpServer:
    """Answers each connection's one request from `routes`, and closes it.

    A request is bounded in size and time, and connections in number. At that number the oldest is
    closed, so that idle ones never shut a probe out. No failure of a connection or a route ends
    the server, because that would end the collector.
    """

    def __init__(self, routes: Mapping[str, Callable[[], Response]]) -> None:
        self._routes = routes
        self._open: dict[anyio.CancelScope, None] = {}  # one for each connection, oldest first

    async def serve(
        self, host: str, port: int, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Runs until it is cancelled. It counts as started once the port is bound."""
        try:
            bound = await anyio.create_tcp_listener(local_host=host, local_port=port)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else "the host is unknown"
            if number == errno.EADDRINUSE:
                cause += ". Is a collector already running? For a second one, choose another --http"
            raise CollectorError(f"cannot serve HTTP on {host}:{port}: {cause}") from None
        async with bound, anyio.create_task_group() as tasks:
            for listener in bound.listeners:  # one for each address of the host
                assert isinstance(listener, SocketListener)
                tasks.start_soon(self._accept, listener, tasks)
            task_status.started()

    async def _accept(self, listener: SocketListener, tasks: TaskGroup) -> None:
        while True:
            try:
                stream = await listener.accept()
            except OSError as error:  # such as too many open files
                log.warning("cannot accept an HTTP connection: %s", error.strerror)
                await anyio.sleep(_ACCEPT_PAUSE_SECONDS)
            else:
                tasks.start_soon(self._serve_connection, stream)

    async def _serve_connection(self, stream: SocketStream) -> None:
        if len(self._open) >= _MAX_CONNECTIONS:
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.cancel()
        peer_left = (anyio.EndOfStream, anyio.BrokenResourceError, OSError)
        with anyio.move_on_after(_REQUEST_SECONDS) as scope, suppress(*peer_left):
            self._open[scope] = None
            try:
                await stream.send(self._answer(await _receive_head(stream)))
            finally:
                self._open.pop(scope, None)
                with anyio.CancelScope(shield=True):
                    await stream.aclose()

    def _answer(self, head: bytes) -> bytes:
        connection = h11.Connection(h11.SERVER)
        # h11 refuses HTTP/1.1 with no Host header, which hand-written probes often send. For one
        # request with no body, that is the only way in which it differs from HTTP/1.0.
        connection.receive_data(head.replace(b" HTTP/1.1\r\n", b" HTTP/1.0\r\n", 1))
        request = None
        with suppress(h11.RemoteProtocolError):
            request = connection.next_event()
        if not isinstance(request, h11.Request):
            return _encode(connection, json_response(400, {"error": "not a valid, short request"}))
        response = self._route(request.method.decode(), request.target.decode("latin-1"))
        return _encode(connection, response, with_body=request.method != b"HEAD")

    def _route(self, method: str, target: str) -> Response:
        path = target.partition("?")[0]
        if path not in self._routes:
            return json_response(404, {"routes": list(self._routes)})
        if method not in ("GET", "HEAD"):
            return json_response(405, {"methods": ["GET", "HEAD"]})
        try:
            return self._routes[path]()
        except Exception:
            log.exception("the route %s failed unexpectedly", path)
            return json_response(500, {"error": "see the collector's log"})


async def _receive_head(stream: SocketStream) -> bytes:
    """Up to the empty line that ends a request's headers, or as much as a request may hold."""
    head = b""
    while b"\r\n\r\n" not in head and len(head) < _MAX_REQUEST_BYTES:
        head += await stream.receive(_MAX_REQUEST_BYTES - len(head))
    return head


def _encode(connection: h11.Connection, response: Response, with_body: bool = True) -> bytes:
    headers = [
        ("Content-Type", response.content_type),
        ("Content-Length", str(len(response.body))),
        ("Connection", "close"),
    ]
    reason = HTTPStatus(response.status).phrase
    head = connection.send(
        h11.Response(status_code=response.status, reason=reason, headers=headers)
    )
    return head + connection.send(h11.Data(response.body)) if with_body else head

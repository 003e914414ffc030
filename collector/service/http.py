"""Just enough HTTP for probes and scrapes: GET or HEAD of a fixed route, one to a connection."""

import asyncio
import json
import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from collector.errors import CollectorError

_REQUEST_BYTES = 16 * 1024
_REQUEST_SECONDS = 10.0
_CONNECTIONS = 128


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes


def json_response(status: int, document: Any) -> Response:
    return Response(status, "application/json", json.dumps(document).encode() + b"\n")


class HttpServer:
    def __init__(self, routes: Mapping[str, Callable[[], Response]]) -> None:
        self._routes = routes
        self._open: dict[asyncio.StreamWriter, None] = {}

    async def start(self, host: str, port: int) -> asyncio.Server:
        try:
            return await asyncio.start_server(self._serve, host, port, limit=_REQUEST_BYTES)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else "the host is unknown"
            raise CollectorError(f"cannot serve HTTP on {host}:{port}: {cause}") from None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= _CONNECTIONS:  # idle connections must not shut a probe out
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.transport.abort()
        self._open[writer] = None
        gave_up = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with closing(writer), suppress(*gave_up):
            async with asyncio.timeout(_REQUEST_SECONDS):
                writer.write(self._answer(await reader.readuntil(b"\r\n\r\n")))
                await writer.drain()
        self._open.pop(writer, None)

    def _answer(self, request: bytes) -> bytes:
        method, _, rest = request.decode("latin-1").partition(" ")
        route = self._routes.get(rest.partition(" ")[0].partition("?")[0])
        if route is None:
            response = json_response(404, {"routes": list(self._routes)})
        elif method not in ("GET", "HEAD"):
            response = json_response(405, {"methods": ["GET", "HEAD"]})
        else:
            response = route()
        head = (
            f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
            f"Content-Type: {response.content_type}\r\n"
            f"Content-Length: {len(response.body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else response.body)

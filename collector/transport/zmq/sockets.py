"""A plain ZMQ socket, driven by the asyncio loop.

pyzmq's asyncio sockets cost several times as much per message, and lose one when a `recv` is
cancelled. Here the loop only says when to look, and a bounded batch is read without blocking.
"""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import zmq

from collector.errors import CollectorError, UsageError
from collector.limits import KIB
from collector.storage.filesystem import Buffer
from collector.transport.address import Address

_BATCH = 32
_COPY_BYTES = 8 * KIB  # ZMQ keeps smaller messages in shared blocks, which a view would pin
_MAX_IPC_PATH_BYTES = 107
_LINGER_MS = 500
# As plain integers: the enums' operators are slow enough to show in a profile.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def endpoint(address: Address) -> str:
    if len(os.fsencode(address.path)) > _MAX_IPC_PATH_BYTES:
        raise UsageError(f"{address}: an ipc path holds at most {_MAX_IPC_PATH_BYTES} bytes")
    return str(address)


def look_up(host: str, port: int) -> tuple[int, Any] | None:
    """A host's family and socket address: for IPv4 if it has one, else for IPv6. It may block."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    family, *_, name = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, name


def make_socket(context: "zmq.Context[Any]", kind: int, address: Address) -> "zmq.Socket[bytes]":
    try:
        made: zmq.Socket[bytes] = context.socket(kind)
    except zmq.ZMQError as error:
        raise CollectorError(f"cannot open a socket for {address}: {error}") from None
    made.linger = _LINGER_MS
    made.ipv6 = any(":" in host for host, _ in address.servers)
    made.tcp_keepalive, made.tcp_keepalive_idle, made.tcp_keepalive_intvl = 1, 30, 10
    return made


def payload(frame: zmq.Frame) -> Buffer:
    return frame.bytes if len(frame) < _COPY_BYTES else frame.buffer


class Pump:
    """Owns a socket, and hands each message's parts to `on_message`."""

    def __init__(
        self, socket: "zmq.Socket[bytes]", on_message: Callable[[list[zmq.Frame]], None]
    ) -> None:
        self.socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._due = False
        self._loop.add_reader(self._descriptor, self._read)
        self._look_again()

    def send(self, *parts: bytes) -> None:
        """Drops the message if the peer is gone or its queue is full."""
        if self.socket.closed:
            return
        try:
            for part in parts[:-1]:
                self.socket.send(part, _NOBLOCK | _MORE)
            # Without a copy, pyzmq needs a thread of its own, which it ends as the process exits.
            copy = len(parts[-1]) < _COPY_BYTES or not threading.main_thread().is_alive()
            self.socket.send(parts[-1], _NOBLOCK, copy=copy)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
        self._look_again()

    def close(self, linger: int | None = None) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self._descriptor)
            self.socket.close(linger)

    def _look_again(self) -> None:
        # The descriptor signals edges only, and any call on the socket may swallow one.
        if not self._due:
            self._due = True
            self._loop.call_soon(self._read)

    def read_all(self) -> None:
        while self._read():
            pass

    def _read(self) -> bool:
        """Returns whether there may be more."""
        self._due = False
        socket = self.socket
        for _ in range(_BATCH):
            if socket.closed or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return False
            try:
                parts = [socket.recv(_NOBLOCK, copy=False)]
            except zmq.Again:
                continue
            while parts[-1].more:
                parts.append(socket.recv(_NOBLOCK, copy=False))
            try:
                self._on_message(parts)
            except BaseException:
                self._look_again()
                raise
        self._look_again()
        return True

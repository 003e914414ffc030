"""The connecting end."""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from collector.errors import CollectorError, UsageError
from collector.filesystem import Buffer
from collector.limits import MIB
from collector.transport import keys
from collector.transport.address import Address, check_options
from collector.transport.base import Denied
from collector.transport.zmq.sockets import Pump, endpoint, make_socket, payload

_RECONNECT_MS = 40  # ZMQ adds up to as much again; a peer that appears is found within 100 ms
_RETRY_SECONDS = 0.25
_MAX_REPLY_BYTES = 2 * MIB
_QUEUED_FRAMES = 20_000  # credit bounds the bytes; this bounds probes to a frozen peer
_FAILURES_TO_BLAME_KEYS = 3  # one broken handshake may be just a peer that was killed
_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_ABSENT = "nothing is listening there"


@cache
def _context(pid: int) -> "zmq.Context[Any]":
    """One for each process: after a fork, the parent's context silently delivers nothing."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, int(context.get(zmq.SOCKET_LIMIT)))
    return context


class ZmqChannel:
    def __init__(self, address: Address) -> None:
        options = address.options
        check_options(address, options, ("key", "server-key"))
        if ("key" in options) != ("server-key" in options):
            raise UsageError(f"{address}: the options key and server-key go together")
        self._address = address
        self._endpoint = endpoint(address, binding=False)
        self._secret = keys.read_key(options["key"], keys.SECRET) if options else None
        self._server = keys.read_key(options["server-key"], keys.PUBLIC) if options else None
        self._pumps: list[Pump] = []  # the socket's, then its monitor's
        self._retry: asyncio.TimerHandle | None = None
        self._connected = False
        self._failures = 0

    def open(
        self, on_frame: Callable[[Buffer], None], on_state: Callable[[str | None], None]
    ) -> None:
        self._on_frame, self._on_state = on_frame, on_state
        on_state(_ABSENT)
        self._connect()

    def send(self, frame: bytes) -> None:
        if self._connected:
            self._pumps[0].send(frame)

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._disconnect(None)

    def _connect(self) -> None:
        socket = make_socket(_context(os.getpid()), zmq.DEALER, self._address)
        # Not IMMEDIATE: with it, a disconnect discards the peer's last acks before we read them.
        socket.reconnect_ivl = _RECONNECT_MS
        socket.handshake_ivl = 0  # a frozen peer is not a wrong key
        socket.sndhwm = _QUEUED_FRAMES
        socket.maxmsgsize = _MAX_REPLY_BYTES
        if self._secret and self._server:
            socket.curve_secretkey, socket.curve_serverkey = self._secret, self._server
            socket.curve_publickey = zmq.curve_public(self._secret)
        self._pumps = [Pump(socket, lambda parts: self._on_frame(payload(parts[-1])))]
        try:
            events = _FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            monitor = socket.get_monitor_socket(events, f"inproc://{os.urandom(8).hex()}")
            self._pumps.append(Pump(monitor, self._on_event))
            socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            self._disconnect(0)
            raise CollectorError(f"cannot connect to {self._address}: {error.strerror}") from None

    def _disconnect(self, linger: int | None) -> None:
        pumps, self._pumps, self._connected = self._pumps, [], False
        if len(pumps) == 2:
            # Before the monitor's reader goes: an event with no reader blocks all of ZMQ's I/O.
            pumps[0].socket.disable_monitor()
        for pump in pumps:
            pump.close(linger)

    def _on_event(self, parts: list[zmq.Frame]) -> None:
        event = parse_monitor_message([part.bytes for part in parts])["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._connected, self._failures = True, 0
            self._on_state(None)
            return
        self._pumps[0].read_all()
        # After a protocol error ZMQ never reconnects, so every connection gets a new socket.
        self._disconnect(0)
        self._failures += bool(event & _FAILED)
        blamed = self._failures >= _FAILURES_TO_BLAME_KEYS
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._on_state(Denied("it does not list this client's key among those allowed"))
        elif blamed and event & _FAILED:
            cause = "server-key is wrong, or it uses no keys" if self._secret else "it needs a key"
            self._on_state(Denied(f"the handshake fails: {cause} (or it is not a collector)"))
        else:
            self._on_state(_ABSENT)
        delay = _RETRY_SECONDS if self._failures > 1 else _RECONNECT_MS / 1000
        self._retry = asyncio.get_running_loop().call_later(delay, self._reconnect)

    def _reconnect(self) -> None:
        try:
            self._connect()
        except CollectorError as error:  # out of descriptors, for now
            self._on_state(str(error))
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._reconnect)

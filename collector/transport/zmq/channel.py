"""The connecting end."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from socket import AF_INET6
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from collector.errors import CollectorError, UsageError
from collector.host import ThreadWorker
from collector.limits import MIB
from collector.storage.filesystem import Buffer
from collector.transport.address import Address, is_host_name
from collector.transport.base import Denied, Ended
from collector.transport.self_connection import is_self_connection
from collector.transport.zmq.keyring import Keyring
from collector.transport.zmq.sockets import Pump, endpoint, look_up, make_socket, payload

_RECONNECT_MS = 40  # ZMQ adds up to as much again; a peer that appears is found within 100 ms
_RETRY_SECONDS = 0.25
_LOOKUP_SECONDS = 1.0
_MAX_REPLY_BYTES = 2 * MIB
_QUEUED_FRAMES = 20_000  # credit bounds the bytes; this bounds probes to a frozen peer
_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_WATCHED = _FAILED | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_ABSENT = "nothing is listening there"
_ENDED = Ended("the collector that collector.serve started there has ended")


@cache
def _context(pid: int) -> "zmq.Context[Any]":
    """One for each process: after a fork, the parent's context silently delivers nothing."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, int(context.get(zmq.SOCKET_LIMIT)))
    return context


@cache
def _resolver(pid: int) -> ThreadWorker:
    return ThreadWorker("resolver")


class ZmqChannel:
    """A DEALER that connects until it is closed. Each connection gets a new socket."""

    def __init__(self, address: Address) -> None:
        options = address.options
        if options:
            from collector.transport.zmq.options import ZmqChannelOptions

            given = ZmqChannelOptions.parse(address, options)
            if (given.key is None) != (given.server_key is None):
                raise UsageError(f"{address}: the options key and server-key go together")
        endpoint(address)  # checks it
        self._address = self._target = address  # the target may have an IPv6 address for its name
        self._keyring = Keyring(options)
        named = any(is_host_name(host) for host, _ in address.servers)
        # Started here, because an exiting process may start no thread.
        self._resolver = _resolver(os.getpid()) if named else None
        self._lookup: asyncio.Task[None] | None = None
        self._pumps: list[Pump] = []  # the socket's, then its monitor's
        self._retry: asyncio.TimerHandle | None = None
        self._connected = False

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
        private_folder = self._address.private_folder
        if private_folder and not os.path.exists(private_folder):
            self._on_state(_ENDED)
            return
        socket = make_socket(_context(os.getpid()), zmq.DEALER, self._target)
        # Not IMMEDIATE: with it, a disconnect discards the peer's last acks before we read them.
        socket.reconnect_ivl = _RECONNECT_MS
        socket.handshake_ivl = 0  # a frozen peer is not a wrong key
        socket.sndhwm = _QUEUED_FRAMES
        socket.maxmsgsize = _MAX_REPLY_BYTES
        target = endpoint(self._target)
        if secret := self._keyring.secret:
            socket.curve_secretkey, socket.curve_serverkey = secret, self._keyring.server
            socket.curve_publickey = zmq.curve_public(secret)
            # With keys, ZMQ closes a connection to itself before we can, which leaves the port in
            # TIME_WAIT. Given a source, here "any", it sets SO_REUSEADDR, so a listener may bind.
            if not self._target.path:
                target = target.replace("://", "://[*]:0;", 1)
        self._pumps = [Pump(socket, lambda parts: self._on_frame(payload(parts[-1])))]
        try:
            events = _WATCHED
            if private_folder:  # each failed try then starts over, and looks for the folder again
                events |= zmq.EVENT_CONNECT_RETRIED
            monitor = socket.get_monitor_socket(events, f"inproc://{os.urandom(8).hex()}")
            self._pumps.append(Pump(monitor, self._on_event))
            socket.connect(target)
        except zmq.ZMQError as error:
            self._disconnect(0)
            raise CollectorError(f"cannot connect to {self._address}: {error.strerror}") from None
        if self._resolver:
            self._lookup = asyncio.create_task(self._follow_name(self._resolver))

    def _disconnect(self, linger: int | None) -> None:
        if self._lookup:
            self._lookup.cancel()
        pumps, self._pumps, self._connected = self._pumps, [], False
        if len(pumps) == 2:
            # Before the monitor's reader goes: an event with no reader blocks all of ZMQ's I/O.
            pumps[0].socket.disable_monitor()
        for pump in pumps:
            pump.close(linger)

    def _on_event(self, parts: list[zmq.Frame]) -> None:
        message = parse_monitor_message([part.bytes for part in parts])
        event = message["event"]
        if event == zmq.EVENT_CONNECTED:
            if is_self_connection(message["value"]):
                self._start_over(_RECONNECT_MS / 1000)
            return
        keyring = self._keyring
        # The socket may have waited long for this peer, with keys that were replaced meanwhile.
        outdated = keyring.read_again()
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED and not outdated:
            keyring.server_key_worked()
            self._connected = True
            self._on_state(None)
            return
        self._pumps[0].read_all()
        problem = _ABSENT if outdated or not event & _FAILED else self._on_failed_handshake(event)
        slowly = isinstance(problem, Denied) or keyring.rounds_failed > 1
        # After a protocol error ZMQ never reconnects, so every connection gets a new socket.
        self._start_over(_RETRY_SECONDS if slowly else _RECONNECT_MS / 1000)
        self._on_state(problem)

    def _on_failed_handshake(self, event: int) -> str:
        """Returns the reason to show."""
        keyring = self._keyring
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            keyring.server_key_worked()  # or it could not have read ours
            return Denied("it does not list this client's key among those allowed")
        keyring.handshake_broke()
        return Denied(f"the handshake fails: {keyring.problem}") if keyring.problem else _ABSENT

    async def _follow_name(self, resolver: ThreadWorker) -> None:
        """ZMQ looks a name up for IPv4. Until it connects, see whether this one has only IPv6."""
        await asyncio.sleep(_RECONNECT_MS / 1000)
        while not self._connected:
            if found := await resolver.run(look_up, *self._address.servers[0]):
                family, name = found
                servers = (name[:2],) if family == AF_INET6 else self._address.servers
                if servers != self._target.servers and not self._connected:
                    self._target = replace(self._address, servers=servers)
                    self._start_over(0)
                    return
            await asyncio.sleep(_LOOKUP_SECONDS)

    def _start_over(self, delay: float) -> None:
        self._disconnect(0)
        self._retry = asyncio.get_running_loop().call_later(delay, self._reconnect)

    def _reconnect(self) -> None:
        try:
            self._connect()
        except CollectorError as error:  # out of descriptors, for now
            self._on_state(str(error))
            self._start_over(_RETRY_SECONDS)

"""The binding end, and its check of client keys."""

import errno
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import zmq
from zmq.utils import z85

from collector.errors import CollectorError, UsageError
from collector.host import ThreadWorker
from collector.limits import MIB
from collector.storage.filesystem import Buffer
from collector.transport import keys
from collector.transport.address import Address
from collector.transport.base import Peer
from collector.transport.zmq.port import IN_USE, Port
from collector.transport.zmq.sockets import Pump, make_socket, payload
from collector.wire.frame import MAX_FRAME_BYTES
from collector.wire.link import refusal

# Past its own limit ZMQ disconnects without a word, so that lies well above the protocol's.
_SOCKET_LIMIT_BYTES = MAX_FRAME_BYTES + 256 * MIB
_QUEUED_FRAMES = 64  # for each peer, in each direction
_REMEMBERED_STRANGERS = 1024

log = logging.getLogger(__name__)


class ListenerKeys(NamedTuple):
    secret: bytes
    allowed: frozenset[bytes]


class ZmqListener:
    """A ROUTER that many senders reach. With keys, it admits only the senders on its list."""

    problem: str | None = None

    def __init__(self, address: Address) -> None:
        from collector.transport.zmq.options import ZmqListenerOptions

        self._options = options = ZmqListenerOptions.parse(address, address.options)
        if (options.key is None) != (options.allow is None):
            raise UsageError(f"{address}: the options key and allow go together")
        if not (options.insecure or address.is_local or options.key is not None):
            raise UsageError(
                f"{address} is open to other machines and has no keys: add ?key=FILE&allow=PATH "
                "(see `collector keygen`), or allow anyone with --insecure (?insecure in a URL)"
            )
        self.address = address
        self._keys = self.read_keys()
        self._strangers: set[bytes] = set()
        self._port: Port | None = None  # set while it is open
        self._router: Pump | None = None
        self._checker: Pump | None = None

    def read_keys(self) -> ListenerKeys | None:
        """What its key files hold now."""
        key, allow = self._options.key, self._options.allow
        if key is None or allow is None:
            return None
        return ListenerKeys(keys.read_secret(key), frozenset(keys.read_public(allow)))

    def use_keys(self, new: ListenerKeys | None) -> None:
        """A new secret key ends every connection; the senders come back and lose nothing."""
        if not (new and self._keys and self._router):
            return
        self._keys = self._keys._replace(allowed=new.allowed)
        if new.secret != self._keys.secret:
            try:
                old, self._router = self._router, self._open_router(new.secret)
            except (zmq.ZMQError, OSError, CollectorError) as error:
                raise CollectorError(f"{self.address} keeps its old key: {error}") from None
            old.close()
            self._keys = new
            public = zmq.curve_public(new.secret).decode()
            log.info("%s has a new key, whose public key is %s", self.address, public)

    def open(self, on_frame: Callable[[Peer, Buffer], None]) -> None:
        self._on_frame = on_frame
        try:
            self._open()
        except (zmq.ZMQError, OSError) as error:
            cause = IN_USE if error.errno == errno.EADDRINUSE else error.strerror
            raise CollectorError(f"cannot listen on {self.address}: {cause}") from None

    def send(self, peer: Peer, frame: bytes) -> None:
        if self._router:
            self._router.send(cast(bytes, peer), frame)

    async def close(self) -> None:
        if self._port:
            ended = self._worker.run(self._release(None))
            self._worker.close()
            await ended

    def _open(self) -> None:
        # Its own, because a context has just one key checker.
        self._context: zmq.Context[Any] = zmq.Context()
        try:
            self._port = Port(self.address)
            if self._keys:
                # Without this handler, CURVE admits anyone who knows our public key.
                self._checker = Pump(self._context.socket(zmq.REP), self._check_key)
                self._checker.socket.bind("inproc://zeromq.zap.01")
            self._router = self._open_router(self._keys.secret if self._keys else None)
        except BaseException:
            self._release(0)()
            raise
        # Made here, because an exiting process may start no thread, and asyncio's refuse work.
        self._worker = ThreadWorker("linger")

    def _open_router(self, secret: bytes | None) -> Pump:
        assert self._port
        router = make_socket(self._context, zmq.ROUTER, self.address)
        try:
            router.router_mandatory = 1
            router.maxmsgsize = _SOCKET_LIMIT_BYTES
            router.rcvhwm = router.sndhwm = _QUEUED_FRAMES
            if secret:
                router.curve_server, router.curve_secretkey = True, secret
            self._port.lend(router)
        except BaseException:
            router.close(0)
            raise
        return Pump(router, self._on_message)

    def _release(self, linger: int | None) -> Callable[[], None]:
        """Close the sockets. Returns a function that blocks until the address is free."""
        context, port = self._context, self._port
        for pump in filter(None, (self._router, self._checker)):
            pump.close(linger)
        if port:
            port.close()
        self._port = self._router = self._checker = None

        def wait() -> None:
            context.term()
            if port:
                port.fork_guard.close()

        return wait

    def _on_message(self, parts: list[zmq.Frame]) -> None:
        peer, frame = parts[0].bytes, parts[-1]
        if self._keys and str(frame.get("User-Id")).encode() not in self._keys.allowed:
            self.send(peer, refusal("denied", "this client's key has been taken off the list"))
        else:
            self._on_frame(peer, payload(frame))

    def _check_key(self, request: list[zmq.Frame]) -> None:
        """Answer a request of ZAP, ZMQ's authentication protocol."""
        assert self._keys
        assert self._checker
        key = z85.encode(request[-1].bytes)
        known = key in self._keys.allowed
        if not known and key not in self._strangers:
            if len(self._strangers) >= _REMEMBERED_STRANGERS:
                self._strangers.clear()
            self._strangers.add(key)
            log.warning("%s refused the unlisted public key %s", self.address, key.decode())
        status = b"200" if known else b"400"
        self._checker.send(b"1.0", request[1].bytes, status, b"", key, b"")

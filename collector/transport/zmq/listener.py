"""The binding end, and its check of client keys."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import zmq
from zmq.utils import z85

from collector.errors import CollectorError, UsageError
from collector.filesystem import LOCAL, Buffer, Closable
from collector.host import ThreadWorker
from collector.limits import MIB
from collector.transport import keys
from collector.transport.address import Address, check_options, flag
from collector.transport.base import Peer
from collector.transport.zmq.sockets import Pump, endpoint, make_socket, payload
from collector.wire.frame import MAX_FRAME_BYTES
from collector.wire.link import refusal

# Past its own limit ZMQ disconnects without a word, so that lies well above the protocol's.
_SOCKET_LIMIT_BYTES = MAX_FRAME_BYTES + 256 * MIB
_QUEUED_FRAMES = 64  # for each peer, in each direction
_BACKLOG = 4096
_REMEMBERED_STRANGERS = 1024

log = logging.getLogger(__name__)


class ZmqListener:
    problem: str | None = None

    def __init__(self, address: Address) -> None:
        options = address.options
        check_options(address, options, ("key", "allow", "insecure"))
        if ("key" in options) != ("allow" in options):
            raise UsageError(f"{address}: the options key and allow go together")
        if not (flag(options, "insecure") or address.is_local or "key" in options):
            raise UsageError(
                f"{address} is open to other machines and has no keys: add ?key=FILE&allow=PATH "
                "(see `collector keygen`), or allow anyone with --insecure (?insecure in a URL)"
            )
        self.address = address
        self._secret = keys.read_key(options["key"], keys.SECRET) if "key" in options else None
        self.allowed = self.read_allowed()  # may be replaced at any time
        self._strangers: set[bytes] = set()
        self._context: zmq.Context[Any] | None = None
        self._pumps: list[Pump] = []  # the last is the ROUTER
        self._lock: Closable | None = None

    def read_allowed(self) -> frozenset[bytes]:
        return keys.read_allowed(self.address.options["allow"]) if self._secret else frozenset()

    def open(self, on_frame: Callable[[Peer, Buffer], None]) -> None:
        self._on_frame = on_frame
        self._context = zmq.Context()  # its own, because a context has just one key checker
        try:
            self._bind(self._context)
        except (zmq.ZMQError, OSError) as error:
            self._release(0).term()
            cause = "Address already in use" if type(error) is BlockingIOError else error.strerror
            cause = str(cause).partition(" (addr=")[0]
            raise CollectorError(f"cannot listen on {self.address}: {cause}") from None

    def send(self, peer: Peer, frame: bytes) -> None:
        if self._pumps:
            self._pumps[-1].send(cast(bytes, peer), frame)

    async def close(self) -> None:
        if self._context:
            worker = ThreadWorker("linger")  # asyncio's own threads refuse work during exit
            ended = worker.run(self._release(None).term)
            worker.close()
            await ended

    def _bind(self, context: "zmq.Context[Any]") -> None:
        target = endpoint(self.address, binding=True)
        if self.address.path and not self.address.path.startswith("@"):
            # A second bind would silently steal the path, and any bind deletes what is there.
            path = Path(self.address.path)
            if path.exists() and not path.is_socket():
                raise FileExistsError(0, "the path exists and is not a socket")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = LOCAL.lock(path.with_name(path.name + ".lock"))
        router = make_socket(context, zmq.ROUTER, self.address)
        router.router_mandatory = 1
        router.maxmsgsize = _SOCKET_LIMIT_BYTES
        router.rcvhwm = router.sndhwm = _QUEUED_FRAMES
        router.backlog = _BACKLOG
        self._pumps.append(Pump(router, self._on_message))
        if self._secret:
            # Without this handler, CURVE admits anyone who knows our public key.
            checker = context.socket(zmq.REP)
            checker.bind("inproc://zeromq.zap.01")
            self._pumps.insert(0, Pump(checker, self._check_key))
            router.curve_server, router.curve_secretkey = True, self._secret
        router.bind(target)

    def _release(self, linger: int | None) -> "zmq.Context[Any]":
        assert self._context
        context, self._context = self._context, None
        while self._pumps:
            self._pumps.pop().close(linger)
        if self._lock:
            self._lock.close()
        return context

    def _on_message(self, parts: list[zmq.Frame]) -> None:
        peer, frame = parts[0].bytes, parts[-1]
        if self._secret and str(frame.get("User-Id")).encode() not in self.allowed:
            self.send(peer, refusal("denied", "this client's key has been taken off the list"))
        else:
            self._on_frame(peer, payload(frame))

    def _check_key(self, request: list[zmq.Frame]) -> None:
        """Answer a request of ZAP, ZMQ's authentication protocol."""
        key = z85.encode(request[-1].bytes)
        known = key in self.allowed
        if not known and key not in self._strangers:
            if len(self._strangers) >= _REMEMBERED_STRANGERS:
                self._strangers.clear()
            self._strangers.add(key)
            log.warning("%s refused the unlisted public key %s", self.address, key.decode())
        status = b"200" if known else b"400"
        self._pumps[0].send(b"1.0", request[1].bytes, status, b"", key, b"")

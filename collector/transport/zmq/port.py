"""A listener's hold on its address.

We bind, and lend ZMQ the socket. So one ROUTER can take over from another, as a new key requires,
with no moment in which the address is free.
"""

import socket
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import zmq

from collector.errors import UsageError
from collector.storage.filesystem import LOCAL, lock_folder
from collector.transport.address import Address
from collector.transport.forks import ForkGuard
from collector.transport.zmq.sockets import endpoint, look_up

_BACKLOG = 4096
IN_USE = (
    "Address already in use. Is a collector or a learner already running there? For a second one, "
    "choose another address (`collector serve` takes --listen)"
)


class Port:
    def __init__(self, address: Address) -> None:
        """Raises `OSError`, or `CollectorError` if another listener has that ipc path."""
        self._endpoint = endpoint(address)
        with ExitStack() as stack:
            family, name = _claim_path(address.path, stack) if address.path else _resolve(address)
            self._socket = stack.enter_context(socket.socket(family))
            if family != socket.AF_UNIX:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.bind(name)
            self._socket.listen(_BACKLOG)
            self._socket.setblocking(False)
            self.fork_guard = ForkGuard(self._socket)  # to be closed when ZMQ has ended
            self._resources = stack.pop_all()

    def lend(self, router: "zmq.Socket[bytes]") -> None:
        with self._socket.dup() as copy:
            router.use_fd = copy.fileno()
            router.bind(self._endpoint)
            copy.detach()  # ZMQ closes it

    def close(self) -> None:
        self._resources.close()


def _claim_path(text: str, stack: ExitStack) -> tuple[int, Any]:
    if text.startswith("@"):  # Linux's abstract names, which are no files
        return socket.AF_UNIX, "\0" + text[1:]
    path = Path(text)
    if path.exists() and not path.is_socket():
        raise FileExistsError(0, "the path exists and is not a socket")
    # Only the lock tells a dead listener's socket file from a live one's.
    lock, taken = Path(f"{path}.lock"), f"cannot listen on ipc://{text}: {IN_USE}"
    stack.enter_context(closing(lock_folder(LOCAL, lock, if_taken=taken)))
    path.unlink(missing_ok=True)
    return socket.AF_UNIX, text


def _resolve(address: Address) -> tuple[int, Any]:
    host, port = address.servers[0]
    if found := look_up("0.0.0.0" if host == "*" else host, port):
        return found
    raise UsageError(f"cannot listen on {address}: the host is unknown")

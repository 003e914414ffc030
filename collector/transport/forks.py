"""Keeps a listening socket, and the connections that it has accepted, out of forked children.

A child gets a copy of every descriptor. While it has one, the address stays in use and no peer
learns that its connection has ended, even after the parent's death. ZMQ does not show the
descriptors that it accepts, so the child looks through all of its own for those with the address.
"""

import os
import select
import socket
from contextlib import suppress
from typing import Any

_ANY_HOST = ("0.0.0.0", "::")
_PATIENCE_MS = 5000  # runs out only for a fork by native code, which calls none of Python's hooks


class ForkGuard:
    """While it is open, a forked child lets go of that listener and of its connections."""

    def __init__(self, listener: socket.socket) -> None:
        self._family, self._name = listener.family, listener.getsockname()
        # Nothing is written. Each child closes its copy of the writing end when it has let go.
        self._reading, self._writing = os.pipe()
        _guards.add(self)

    def close(self) -> None:
        """Call this once the sockets are closed. It blocks until new children have let go too."""
        _guards.discard(self)
        os.close(self._writing)
        poller = select.poll()
        poller.register(self._reading)
        poller.poll(_PATIENCE_MS)
        os.close(self._reading)

    def _covers(self, family: int, name: Any) -> bool:
        if family != self._family:
            return False
        if family != socket.AF_UNIX and self._name[0] in _ANY_HOST:
            return bool(name[1] == self._name[1])
        return bool(name == self._name)


_guards: set[ForkGuard] = set()


def _is_guarded(descriptor: int) -> bool:
    try:
        found = socket.socket(fileno=descriptor)
    except OSError:  # not a socket
        return False
    try:
        return found.type == socket.SOCK_STREAM and any(
            guard._covers(found.family, found.getsockname()) for guard in _guards
        )
    finally:
        found.detach()


def _let_go() -> None:
    if not _guards:
        return
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with one, looking at a socket would make it non-blocking
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        for descriptor in filter(_is_guarded, map(int, os.listdir("/dev/fd"))):
            # Replaced, not closed: its owner may yet close that number, when it is another file's.
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    socket.setdefaulttimeout(timeout)
    while _guards:
        guard = _guards.pop()
        os.close(guard._writing)
        os.close(guard._reading)


os.register_at_fork(after_in_child=_let_go)

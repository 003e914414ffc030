"""A TCP socket can connect to itself.

While nothing listens on a port of this machine's ephemeral range, the system may choose that very
port to connect from. The socket then is its own peer, and the listener that it was waiting for
cannot have the port.
"""

import socket
import struct

_NO_LINGER = struct.pack("ii", 1, 0)


def is_self_connection(descriptor: int) -> bool:
    """Whether this socket is its own peer. If so, the caller must close it.

    That close then frees the port at once, where a usual one keeps it for a minute in TIME_WAIT.
    """
    try:
        borrowed = socket.socket(fileno=descriptor)
        try:
            if borrowed.family == socket.AF_UNIX:
                return False
            if is_itself := bool(borrowed.getsockname() == borrowed.getpeername()):
                borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            return is_itself
        finally:
            borrowed.detach()
    except (OSError, ValueError):  # the connection has ended already
        return False

"""Looks up brokers' host names, even while the process exits.

asyncio does that in an executor, which Python shuts down before a client's last flush. It also
starts threads and imports a codec on the way, and so takes locks that the main thread may hold
while a signal handler waits for that flush. All such steps are taken here, in advance.
"""

import socket
import weakref
from collections.abc import Iterable
from ipaddress import ip_address

from collector.display import quoted
from collector.errors import UsageError
from collector.host import ThreadWorker


class Resolver:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._names = {host: _encoded(host) for host in hosts if not _is_ip(host)}
        if self._names:
            self._worker = ThreadWorker("names")
            weakref.finalize(self, self._worker.close).atexit = False

    async def resolve(self, host: str) -> list[str]:
        """Its IP addresses at this moment, in the order to try them. Raises `OSError`."""
        if host not in self._names:
            return [host]
        found = await self._worker.run(
            socket.getaddrinfo, self._names[host], None, socket.AF_UNSPEC, socket.SOCK_STREAM
        )
        return list(dict.fromkeys(str(place[0]) for *_, place in found))


def _encoded(host: str) -> bytes:
    try:
        return host.encode("idna")
    except UnicodeError:
        raise UsageError(f"{quoted(host)} is not a host name") from None


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True

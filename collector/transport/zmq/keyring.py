"""The keys of a connecting end: its own, and which of the listener's to try next.

`server-key` may list several, so that a listener can change from one to another. CURVE tells of a
wrong key only by breaking the handshake, so they are tried in turn.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from collector.errors import UsageError
from collector.transport import keys

MAX_SERVER_KEYS = 8
_FAILURES_TO_BLAME = 3  # one broken handshake may be just a peer that was killed
_NO_KEY = b""


class Keyring:
    def __init__(self, options: Mapping[str, str]) -> None:
        self.secret, self._servers = _read(options) if options else (_NO_KEY, [_NO_KEY])
        # To be read again, perhaps from another directory. A pipe can be read only once.
        piped = any(Path(path).is_fifo() for path in options.values())
        self._paths = {} if piped else {k: str(Path(v).absolute()) for k, v in options.items()}
        self.server = self._servers[0]
        self._failures: Counter[bytes] = Counter()
        self._unreadable: str | None = None

    def read_again(self) -> bool:
        """Returns whether `secret` or `server` has changed. Bad files change nothing."""
        in_use = self.secret, self.server
        if self._paths:
            try:
                self.secret, self._servers = _read(self._paths)
                self._unreadable = None
            except (UsageError, OSError) as error:  # as when one is being rewritten
                self._unreadable = str(error)
        if self.server not in self._servers:
            self.server = self._servers[0]
        return (self.secret, self.server) != in_use

    def server_key_worked(self) -> None:
        self._failures.clear()

    def handshake_broke(self) -> None:
        self._failures[self.server] += 1
        self.server = self._servers[(self._servers.index(self.server) + 1) % len(self._servers)]

    @property
    def rounds_failed(self) -> int:
        """How often each of the listener's keys has failed, at least, since one worked."""
        return min(self._failures[key] for key in self._servers)

    @property
    def problem(self) -> str | None:
        """Why handshakes break, once that cannot be chance."""
        if self.rounds_failed < _FAILURES_TO_BLAME:
            return None
        cause = "server-key is wrong, or it uses no keys" if self.secret else "it needs a key"
        files = f"; the key files cannot be read again: {self._unreadable}"
        return f"{cause} (or it is not a collector){files if self._unreadable else ''}"


def _read(paths: Mapping[str, str]) -> tuple[bytes, list[bytes]]:
    secret, servers = keys.read_secret(paths["key"]), keys.read_public(paths["server-key"])
    if not 1 <= len(servers) <= MAX_SERVER_KEYS:
        raise UsageError(
            f"{paths['server-key']} holds {len(servers)} keys, "
            f"and server-key takes from 1 to {MAX_SERVER_KEYS}"
        )
    return secret, servers

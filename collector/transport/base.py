"""What a transport gives the layers above. All of it runs on one event loop, and none blocks.

A transport moves whole frames. It may lose or repeat them: the link protocol in `wire` recovers.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from collector.storage.filesystem import Buffer

Peer: TypeAlias = Hashable


class Denied(str):
    """A reason for having no connection that waiting will not mend: a wrong key or password."""


class Ended(Denied):
    """The receiver has ended, and no other will ever have its address."""


class NameLag(NamedTuple):
    """How far behind the feeds of one name are in a broker's stream."""

    name: str
    messages: int  # from the oldest that it has not acked to the stream's end
    since: float | None  # when that one was stored, in seconds since the Unix epoch


class StreamLag(NamedTuple):
    names: Sequence[NameLag] = ()
    unlisted: int = 0  # further names


class Channel(Protocol):
    """The sending end: a client's way to its collector, or a collector's way to a learner."""

    def open(
        self, on_frame: Callable[[Buffer], None], on_state: Callable[[str | None], None]
    ) -> None:
        """Start connecting, and reconnect for ever.

        `on_state` gets `None` on each new connection, and the reason whenever there is none.
        """

    def send(self, frame: bytes) -> None:
        """Queue a frame, or drop it if there is no connection or no room."""

    async def close(self) -> None:
        """Give queued frames a short, bounded time to leave."""


class Listener(Protocol):
    """The receiving end, which many senders reach."""

    @property
    def problem(self) -> str | None:
        """Why no sender can reach it now, if so."""

    def open(self, on_frame: Callable[[Peer, Buffer], None]) -> None:
        """Start listening. Raises `CollectorError` for what waiting cannot mend."""

    def send(self, peer: Peer, frame: bytes) -> None:
        """Queue a small frame, or drop it if the peer is gone or not reading."""

    async def close(self) -> None:
        """Give queued frames a short, bounded time to leave."""

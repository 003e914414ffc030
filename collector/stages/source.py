"""SOURCE, as every stage takes it: a folder, a bucket or shards, followed or not, or a live feed.

A stage that needs all of its input first calls `received.gather`, and reads the folder that it
returns. One that keeps nothing calls `episode_reader.read_episodes`. One that has durable state of
its own drives an `EpisodeReader`.
"""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from collector.dataset.locations import StoredAt, locate, names_bucket
from collector.display import quoted
from collector.errors import UsageError
from collector.storage.object_store import is_url
from collector.transport.address import SCHEMES, Address, redact

EPISODE_TIMEOUT = 300.0
IDLE_TIMEOUT = 10.0


@dataclass(frozen=True, repr=False)
class Source:
    """Where episodes come from, and when to stop taking them.

    A live or followed source ends on SIGTERM or SIGINT, when `stop` is set, after `max_episodes`,
    or after `idle_timeout` seconds without data. With no `follow` and neither limit, a feed ends
    `IDLE_TIMEOUT` seconds after its last trajectory. An episode whose last part is
    `episode_timeout` seconds late is taken as it stands, marked `interrupted`.
    """

    location: str | os.PathLike[str]
    _: KW_ONLY
    follow: bool = False
    name: str = "default"  # with `worker` and `workers`, as `subscribe` takes them
    worker: int = 0
    workers: int = 1
    episode_timeout: float = EPISODE_TIMEOUT
    idle_timeout: float | None = None
    max_episodes: int | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    notify: Callable[[str], None] = logging.getLogger("collector").info

    def __post_init__(self) -> None:
        if not isinstance(self.location, str | os.PathLike):
            raise UsageError(f"SOURCE is a folder or a URL, not {type(self.location).__name__}")
        for option in ("episode_timeout", "idle_timeout", "max_episodes"):
            if (value := getattr(self, option)) is not None and not value > 0:
                raise UsageError(f"--{option.replace('_', '-')} must be above 0, not {value}")
        if not 0 <= self.worker < self.workers:
            raise UsageError(
                f"--feed-worker counts from 0 and stays below --feed-workers: "
                f"{self.worker} of {self.workers} does not"
            )
        if self.is_live:
            Address.parse(str(self.location))
            return
        if is_url(text := os.fspath(self.location)) and not names_bucket(text):
            raise UsageError(
                f"SOURCE {quoted(redact(text))} is not a local path, s3://BUCKET/PREFIX, "
                "tcp://HOST:PORT, ipc://PATH or nats://HOST:PORT"
            )
        locate(self.location)  # so a URL that holds a secret is refused before anything shows it
        if self.workers > 1:
            raise UsageError(f"--feed-workers divides a NATS feed, and {self} is not one")
        if not os.fspath(self.location):
            raise UsageError("SOURCE is empty: give a folder or a URL")

    @classmethod
    def of(cls, source: "Source | str | os.PathLike[str]") -> "Source":
        return source if isinstance(source, Source) else cls(source)

    @property
    def place(self) -> StoredAt:
        """The folder or bucket. A live source has none."""
        return locate(self.location)

    @property
    def is_live(self) -> bool:
        feeds = tuple(f"{scheme}://" for scheme in SCHEMES)
        return isinstance(self.location, str) and self.location.startswith(feeds)

    @property
    def is_broker(self) -> bool:
        return self.is_live and Address.parse(str(self.location)).scheme == "nats"

    @property
    def waits(self) -> bool:
        """Whether more may come once all that is there has been taken."""
        return self.follow or self.is_live

    def __repr__(self) -> str:
        """Without a URL's secrets."""
        return str(Address.parse(str(self.location)) if self.is_live else self.location)

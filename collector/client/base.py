"""What `Client` and `AsyncClient` share: their options, and a session for each process."""

import logging
import math
import os
import socket
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from random import SystemRandom
from typing import TYPE_CHECKING, Any, Literal

from collector.client import sigterm
from collector.client.budget import Budget, ClientStats, Wait
from collector.client.courier import Courier
from collector.client.episode import Episode
from collector.client.session import ClientOptions, Session
from collector.client.values import check_name, check_version, labels
from collector.display import quoted
from collector.errors import CollectorError, InvalidValue, UsageError
from collector.limits import MAX_RAW_BYTES, MIB, PART_BYTES
from collector.trajectory import Trajectory
from collector.trajectory.labels import LAST_VERSION
from collector.trajectory.values import key_text
from collector.transport import background
from collector.transport.address import Address, default_url
from collector.transport.base import Channel
from collector.wire.metadata import pack_metadata

if TYPE_CHECKING:
    from collector.client.lossy import LossyFields
    from collector.trajectory.annotations import Annotation

log = logging.getLogger("collector.client")

DISCONNECT_SECONDS = 3.0  # at most, after the flush; it takes milliseconds on a healthy link
_SHORTEST_FLUSH_SECONDS = 0.001

_clients: "weakref.WeakSet[BaseClient]" = weakref.WeakSet()


def make_channel(address: Address) -> Channel:
    """Imports only the transport that is used."""
    if address.scheme == "nats":
        from collector.transport.nats import NatsChannel

        return NatsChannel(address)
    from collector.transport.zmq import ZmqChannel

    return ZmqChannel(address)


def _lossy_fields(settings: Mapping[str, str] | None) -> "LossyFields | None":
    if not isinstance(settings, Mapping | None) or not all(type(n) is str for n in settings or ()):
        raise UsageError(f"lossy is a dict such as {{'obs.front': 'h264'}}, not {quoted(settings)}")
    if not settings:
        return None
    from collector.client.lossy import LossyFields

    return LossyFields(settings)


class BaseClient(ABC):
    """The options of a client, and its session in this process. `Client` documents the arguments.

    A subclass adds the public calls, and says in `_wait` how its caller waits for room.
    """

    def __init__(
        self,
        url: str | None = None,
        actor_id: str | int | None = None,
        *,
        budget_bytes: int = 128 * MIB,
        on_full: Literal["block", "raise", "drop"] = "block",
        compression: Literal["zstd", "none"] | bool | None = "zstd",
        close_timeout: float | None = 30.0,
        part_bytes: int = PART_BYTES,
        handle_sigterm: bool = True,
        flush_interval: float | None = None,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if on_full not in ("block", "raise", "drop"):
            raise UsageError(f"on_full is 'block', 'raise' or 'drop', not {quoted(on_full)}")
        if compression not in ("zstd", "none", True, False, None):
            raise UsageError(f"compression is 'zstd' or 'none', not {quoted(compression)}")
        if handle_sigterm not in (True, False):
            raise UsageError(f"handle_sigterm is True or False, not {quoted(handle_sigterm)}")
        _check_range("budget_bytes", budget_bytes, 1, 1 << 62)
        _check_range("part_bytes", part_bytes, 1, MAX_RAW_BYTES)
        if close_timeout is not None:
            _check_range("close_timeout", close_timeout, 0, math.inf)
        if flush_interval is not None:
            _check_range("flush_interval", flush_interval, _SHORTEST_FLUSH_SECONDS, math.inf)
        self._address = Address.parse(default_url() if url is None else url)
        if actor_id is None:
            actor_id = f"{socket.gethostname()}-{os.getpid()}"
        self.actor_id = check_name("actor_id", actor_id)
        """The name that is stored with this client's episodes."""
        compress = compression in ("zstd", True)
        self._options = ClientOptions(
            str(self._address),
            self.actor_id,
            on_full,
            compress,
            int(part_bytes),
            flush_interval,
            _lossy_fields(lossy),
        )
        self._budget_bytes, self._handle_sigterm = int(budget_bytes), handle_sigterm
        self._close_timeout = math.inf if close_timeout is None else float(close_timeout)
        self._starting = threading.Lock()
        self._session: Session | None = None
        _clients.add(self)
        self._start()

    @property
    def stats(self) -> ClientStats:
        """What this client has sent, dropped and still holds, in this process, as of now."""
        return (self._session or self._start()).budget.stats

    @property
    def connected(self) -> bool:
        """Whether the collector answers at present. Recording works either way."""
        budget = (self._session or self._start()).budget
        return budget.problem is None and not budget.closed

    @abstractmethod
    def _wait(self, room: Wait) -> None:
        """Hold the caller back until the budget has room."""

    def _start(self) -> Session:
        with self._starting:
            if self._session is None:
                budget = Budget(self._budget_bytes)
                courier = Courier(
                    make_channel(self._address),
                    budget,
                    background.loop(),
                    SystemRandom(),
                    destination=self._options.destination,
                    compress=self._options.compress,
                )
                background.call(courier.open)
                self._cancel_exit = background.at_exit(self._close_at_exit)
                if self._handle_sigterm:
                    sigterm.protect(self, self._close_timeout)
                self._session = Session(self._options, budget, courier, self._wait)
            return self._session

    def _forward(self, trajectory: Trajectory) -> str:
        t = trajectory
        header = labels(t.policy_version, t.group_id, t.group_size, t.task_id, t.metadata or None)
        header |= {"id": check_name("id", t.id), "actor_id": check_name("actor_id", t.actor_id)}
        place = ("created_ns", "length", "part", "first_step", "last", "interrupted")
        header |= {key: getattr(t, key) for key in place}
        if t.last_policy_version != t.policy_version:
            header[LAST_VERSION.name] = check_version(t.last_policy_version)
        note = _annotation(t, None, t.annotations) if t.annotations and t.last else None
        session = self._session or self._start()
        id = session.publish(t.steps, t.final, header)
        if note:  # dated as the episode is, so that it replaces no later value
            session.annotate(note, t.created_ns)
        return id

    def _annotate(self, episode: Any, group_id: object, values: Mapping[str, Any]) -> None:
        (self._session or self._start()).annotate(_annotation(episode, group_id, values))

    def _forward_annotation(self, annotation: "Annotation") -> int:
        """Send a stored annotation with its own date, so that it replaces no later value.

        Returns the size of its values in bytes.
        """
        header = _annotation(annotation.id, annotation.group_id, annotation.values)
        size = len(header["metadata"])
        (self._session or self._start()).annotate(header, annotation.created_ns)
        return size

    def _close_blocking(self, timeout: float | None) -> None:
        """If this is interrupted, the client goes on sending, and the next close takes over."""
        if session := self._session:
            try:
                if not session.budget.closed:
                    session.stop_recording()
                    flush_blocking(session, timeout)
            except CollectorError:
                self._shut_down(session).block(DISCONNECT_SECONDS)
                raise
            self._shut_down(session).block(DISCONNECT_SECONDS)

    def _shut_down(self, session: Session) -> Wait:
        if not session.budget.closed:
            if dropped := session.budget.stats.dropped_steps:
                actor = quoted(self.actor_id)
                log.warning("actor %s dropped %d steps on a full budget", actor, dropped)
            background.spawn(session.shut_down)
        self._cancel_exit()
        sigterm.release(self)
        return session.budget.when_disconnected()

    def _close_at_exit(self) -> None:
        # All of a process's clients wait at once, not one after another.
        self._close_or_log(max(0.0, _exit_began() + self._close_timeout - time.monotonic()))

    def _stop_for_good(self) -> None:
        if session := self._session:
            session.process_is_ending = True
        self._stop_recording()

    def _stop_recording(self) -> None:
        if session := self._session:
            session.stop_recording()
            session.courier.wake()

    def _close_or_log(self, timeout: float) -> None:
        try:
            self._close_blocking(timeout)
        except CollectorError as error:
            report_loss(error)


def open_clients(url: str) -> list[BaseClient]:
    """The clients that send from this process to `url`."""
    # `copy` is one step, in which no other thread can add a client.
    clients = [reference() for reference in _clients.data.copy()]  # type: ignore[attr-defined]
    return [
        client
        for client in clients
        if client and client._session and not client._session.budget.closed
        if client._options.destination == url
    ]


def _annotation(episode: Any, group_id: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of an annotation's header."""
    if not values:
        raise InvalidValue("annotate needs a value, as in annotate(episode, reward=1.0)")
    id, own_group_id = _id_and_group(episode)
    header = labels(None, own_group_id if group_id is None else group_id, None, None, None)
    header["id"] = check_name("the episode's id", id)
    return header | {"metadata": pack_metadata(values, "annotation")}


def _id_and_group(episode: Any) -> tuple[str, str | None]:
    """From a trajectory, an episode that is being recorded, or an id.

    Not from just anything with an `id`: a group has one too, and its values would reach no episode.
    """
    episode = getattr(episode, "_episode", episode)  # inside an `AsyncEpisode`
    if isinstance(episode, Trajectory):
        return episode.id, episode.group_id
    if isinstance(episode, Episode):
        return episode.id, episode._labels.get("group_id")
    if (id := key_text(episode)) is None:
        given = type(episode).__name__
        raise InvalidValue(f"annotate takes one episode, or the episode's id, and not a {given}")
    return id, None


@cache
def _exit_began() -> float:
    return time.monotonic()


def flush_blocking(session: Session, timeout: float | None, open_episodes: bool = True) -> None:
    flushed, check = session.flush(open_episodes)
    flushed.block(timeout)
    check(timeout)


def report_loss(error: CollectorError) -> None:
    """For when raising would be lost, or would hide the error that is already on its way."""
    log.error("closing with data that may be lost: %s", error)


def _check_range(name: str, value: Any, least: float, most: float) -> None:
    try:
        if least <= value <= most:
            return
    except TypeError:
        pass
    raise UsageError(f"{name} must be a number from {least} to {most}, not {quoted(value)}")


def _after_fork() -> None:
    for client in _clients:
        client._starting = threading.Lock()
        if session := client._session:
            if not session.closing:
                client._session = None  # the next use draws a new writer id
            session.disown()


os.register_at_fork(after_in_child=_after_fork)

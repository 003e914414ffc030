"""Connections to a broker, which end with a reason and never hang.

nats-py's own reconnecting is off: it hides outages, and gives up. Work runs on one connection, is
cancelled when that is lost, and starts again on the next.
"""

import asyncio
import errno
import json
import logging
import os
import random
import re
import socket
import ssl
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeAlias

from anyio import CancelScope
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from collector.display import printable, quoted
from collector.errors import CollectorError, Unavailable, UsageError
from collector.host import ThreadWorker
from collector.limits import KIB
from collector.tasks import (
    Backoff,
    UnexpectedCancellation,
    Wakeup,
    load_anyio_backend,
    run_until_first_ends,
)
from collector.transport.address import Address, is_host_name
from collector.transport.base import Denied
from collector.transport.nats.options import BrokerOptions
from collector.transport.nats.security import load_security
from collector.transport.self_connection import is_self_connection
from collector.wire.chunks import PREFIX_BYTES

log = logging.getLogger("collector.nats")

BEAT_SECONDS = 1.0  # between heartbeats, which check that the other end still answers
# Silence is counted in beats and not by the clock, so that a pause of our own is not the peer's.
SILENT_BEATS = 6
REQUEST_SECONDS = 5.0
CLOSE_SECONDS = 2.0
RETRY_SECONDS = 0.25
HEADER_BYTES = 128  # count against max_payload, which nats-py does not check

_CONNECT_SECONDS = 3
_CHUNK_BYTES = 512 * KIB
_LEAST_PAYLOAD = KIB

Work: TypeAlias = Callable[["Connection"], Awaitable[None]]


class NoAnswer(Unavailable):
    """A request ran out of time."""


class _NotAdmitted(CollectorError):
    """The broker and we do not trust each other."""


class _NatsClient(Client):
    @property
    def has_dead_task(self) -> bool:
        """Whether it has stopped reading or writing. Its `flush` then succeeds with no ping."""
        return any(task is None or task.done() for task in (self._reading_task, self._flusher_task))

    async def _process_connect_init(self) -> None:
        # nats-py calls this as soon as its socket has connected.
        transport = self._transport._bare_io_writer.transport  # type: ignore[union-attr]
        if is_self_connection(transport.get_extra_info("socket").fileno()):
            transport.abort()
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        await super()._process_connect_init()

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py writes what is queued even to a broken socket, and then fails to end its tasks.
        self._pending_data_size = 0
        await super()._close(status, do_cbs)


def retry_backoff(scale: float = 1) -> Backoff:
    """Pauses that stay short, so that work goes on promptly even after a long outage."""
    return Backoff(scale * RETRY_SECONDS, 1.5 * scale * RETRY_SECONDS, random.Random())


def status_of(message: Msg) -> str | None:
    """The code of a message from the broker itself, such as 503 for "nobody listens there"."""
    return message.headers.get("Status") if message.headers and not message.data else None


class Broker:
    """Runs work on a connection to one of an address's servers, and closes it afterwards.

    Making one reads the files that its options name, and does every import that connecting needs.
    """

    def __init__(self, address: Address, options: BrokerOptions) -> None:
        self.address = address
        self._options = options
        self._security = load_security(address, options)
        self._resolver = _Resolver(host for host, _ in address.servers)
        load_anyio_backend()

    async def run(self, work: Work) -> None:
        """Do the work on one connection. Raises `Unavailable` if waiting may help."""
        connection = await self._connect()
        try:
            await run_until_first_ends(partial(work, connection), connection.watch)
        except (errors.Error, UnexpectedCancellation) as error:
            raise connection.explain(error) from None
        finally:
            await connection.abort()

    async def keep(self, work: Work, on_problem: Callable[[str], None]) -> None:
        """Do the work on one connection after another, until it returns. Reports each failure."""
        transient, lasting = retry_backoff(), retry_backoff(scale=8)

        async def connected(connection: Connection) -> None:
            transient.reset()
            await work(connection)

        while True:
            try:
                return await self.run(connected)
            except Unavailable as error:
                on_problem(str(error))
                pause = transient.next_pause()
            except Exception as error:
                if not isinstance(error, CollectorError):
                    log.exception("unexpected failure on %s", self.address)
                reason = printable(error)
                on_problem(Denied(reason) if isinstance(error, _NotAdmitted) else reason)
                pause = lasting.next_pause()
            await asyncio.sleep(pause)

    async def _connect(self) -> "Connection":
        failures: list[CollectorError] = []
        for host, port in random.sample(self.address.servers, len(self.address.servers)):
            address = replace(self.address, servers=((host, port),))
            try:
                ips = await self._resolver.resolve(host)
            except OSError as error:
                failures.append(Unavailable(f"no broker at {address}: {error.strerror or error}"))
                continue
            for ip in ips:
                connection = Connection(address)
                try:
                    await connection.open(ip, self._security)
                except BaseException as error:
                    await connection.abort()
                    if not isinstance(error, CollectorError):
                        raise
                    failures.append(error)
                else:
                    return connection
        failure = min(failures, key=lambda error: (isinstance(error, Unavailable), str(error)))
        if not isinstance(failure, Unavailable):
            with suppress(UsageError):  # the files may have been renewed
                self._security = load_security(self.address, self._options)
        raise failure


class Connection:
    """One connection to one server. `publish` never waits, so callers limit what is in flight.

    nats-py can swallow a cancellation, so use this only in a job of `run_until_first_ends`.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._client = _NatsClient()
        self._error: Exception | None = None
        self._lost = Wakeup()
        self.publish = self._client.publish
        self.new_inbox = self._client.new_inbox

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    def chunk_bytes(self, limit: int = -1) -> int:
        """The data that one message can carry, under a further `limit` if that is positive."""
        payload = min(self.max_payload, limit) if limit > 0 else self.max_payload
        if payload < _LEAST_PAYLOAD:
            raise CollectorError(f"{self.address} limits messages to {payload} bytes: allow 1 KiB")
        return min(_CHUNK_BYTES, payload - HEADER_BYTES - PREFIX_BYTES)

    async def open(self, ip: str, security: dict[str, Any]) -> None:
        [(host, port)] = self.address.servers
        try:
            connect = partial(
                self._client.connect,
                str(replace(self.address, servers=((ip, port),))),
                tls_hostname=host,
                name="collector",
                error_cb=self._on_error,
                closed_cb=self._on_closed,
                connect_timeout=_CONNECT_SECONDS,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # the first connect retries whatever the line above says
                reconnect_time_wait=0,
                pending_size=0,  # with a limit, `publish` waits, and then ignores cancellation
                **security,
            )
            await run_until_first_ends(connect)  # as a job, it cannot swallow our cancellation
            if not self._client.is_connected:
                raise ConnectionResetError("it closed the connection")
        except (errors.Error, OSError, ValueError, UnexpectedCancellation) as error:
            if "tls" in security and isinstance(error, ConnectionResetError | BrokenPipeError):
                # Under TLS 1.3 a server judges our certificate after our handshake has ended.
                self._error = ssl.SSLError()
            raise self.explain(error) from None
        self._error = None
        self._lost = Wakeup()  # forgets a first try that failed

    async def subscribe(
        self, subject: str, handle: Callable[[Msg], None], group: str = ""
    ) -> Subscription:
        async def callback(message: Msg) -> None:
            handle(message)

        return await self._client.subscribe(subject, group, callback)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        seconds: float = REQUEST_SECONDS,
        headers: dict[str, str] | None = None,
    ) -> Msg | None:
        """The reply, or `None` if nobody listens on the subject."""
        try:
            return await self._client.request(subject, payload, seconds, headers=headers)
        except errors.NoRespondersError:
            return None
        except TimeoutError:
            raise NoAnswer(f"{self.address} did not answer a request on {subject}") from None
        except errors.Error as error:
            raise self.explain(error) from None

    async def api(
        self, call: str, body: object = None, seconds: float = REQUEST_SECONDS
    ) -> dict[str, Any]:
        """A JetStream call's answer, which has an `error` if it failed."""
        payload = b"" if body is None else json.dumps(body).encode()
        reply = await self.request(f"$JS.API.{call}", payload, seconds)
        if reply is None:
            raise Unavailable(f"{self.address} has no JetStream: start the server with -js")
        return dict(json.loads(reply.data))

    async def flush(self) -> None:
        """Wait until the server has read all that was published.

        nats-py's `flush` lets its ping overtake what is queued; a message to ourselves cannot.
        """
        inbox, echo = self.new_inbox(), asyncio.Event()
        with suppress(errors.Error):  # `watch` tells of a lost connection
            await self.subscribe(inbox, lambda _: echo.set())
            await self.publish(inbox)
            await echo.wait()

    async def watch(self) -> NoReturn:
        """Raise once the connection is closed, or the server is silent."""
        silent = 0
        while silent < SILENT_BEATS:
            heard = self._client.stats["in_msgs"]
            try:
                await self._client.flush(BEAT_SECONDS)  # type: ignore[arg-type]
            except TimeoutError:
                silent = silent + 1 if heard == self._client.stats["in_msgs"] else 0
                pause = 0.0
            else:
                silent, pause = 0, BEAT_SECONDS
            if await self._lost.wait(pause) or self._client.has_dead_task:
                raise self.explain(errors.ConnectionClosedError())
        raise self.explain(TimeoutError())

    async def abort(self) -> None:
        # `close` waits for a frozen server to read, and nats-py offers no other way to the socket.
        writer = getattr(self._client._transport, "_bare_io_writer", None)
        if writer is not None:
            writer.transport.abort()
        with CancelScope(shield=True), suppress(errors.Error, OSError, RuntimeError):
            await run_until_first_ends(self._client.close, partial(asyncio.sleep, CLOSE_SECONDS))

    def explain(self, error: Exception) -> CollectorError:
        """The first cause, in our words. nats-py tells the server's errors only by their text."""
        cause = self._error or self._client.last_error or error
        text = printable(str(cause).removeprefix("nats: "), 200)
        if re.search("(?i)authorization|authentication (expired|revoked)", text):
            return _NotAdmitted(
                f"{self.address} refused the credentials: the token, password or creds file is "
                "wrong, missing or expired"
            )
        if "permissions violation" in text.lower():
            return _NotAdmitted(f"{self.address} denies these credentials a subject: {text}")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _NotAdmitted(
                f"{self.address} has a TLS certificate that is not trusted "
                f"({cause.verify_message}): check tls-ca and the host name"
            )
        if isinstance(cause, ssl.SSLError):
            return _NotAdmitted(f"{self.address} broke off TLS: check tls-cert and tls-key")
        if isinstance(cause, errors.SecureConnWantedError):
            return _NotAdmitted(f"{self.address} does not offer TLS, which the URL asks for")
        if isinstance(cause, TimeoutError):
            text = "it does not answer"
        elif isinstance(cause, OSError) and cause.errno and cause.errno > 0:
            text = os.strerror(cause.errno).lower()
        return Unavailable(f"no broker at {self.address}: {text}")

    async def _on_error(self, error: Exception) -> None:
        self._error = self._error or error
        self._lost.set()

    async def _on_closed(self) -> None:
        self._lost.set()


class _Resolver:
    """Looks up brokers' host names, even while the process exits.

    asyncio does that in an executor, which Python shuts down before a client's last flush. It also
    starts threads and imports a codec on the way, and so takes locks that the main thread may hold
    while a signal handler waits for that flush. This takes all such steps when it is made.
    """

    def __init__(self, hosts: Iterable[str]) -> None:
        self._names = {host: _encoded(host) for host in hosts if is_host_name(host)}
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

"""Connections to a broker, which end with a reason and never hang.

nats-py's own reconnecting is off: it hides outages, and gives up. Work runs on one connection, is
cancelled when that is lost, and starts again on the next.
"""

import asyncio
import json
import logging
import os
import random
import re
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from collector.display import printable
from collector.errors import CollectorError, Unavailable, UsageError
from collector.limits import KIB
from collector.transport.address import Address
from collector.transport.base import Denied
from collector.transport.nats.names import Resolver
from collector.transport.nats.options import BrokerOptions
from collector.transport.nats.security import load_security
from collector.wire.chunks import PREFIX_BYTES

log = logging.getLogger("collector.nats")

BEAT_SECONDS = 1.0
# Silence is counted in beats and not by the clock, so that a pause of our own is not the peer's.
SILENT_BEATS = 6
REQUEST_SECONDS = 5.0
CLOSE_SECONDS = 2.0
RETRY_SECONDS = 0.25
HEADER_BYTES = 128  # count against max_payload, which nats-py does not check

_CONNECT_SECONDS = 3
_CHUNK_BYTES = 512 * KIB
_LEAST_PAYLOAD = KIB

Job: TypeAlias = Coroutine[Any, Any, None]
Work: TypeAlias = Callable[["Connection"], Job]


class NoAnswer(Unavailable):
    """A request ran out of time."""


class _NotAdmitted(CollectorError):
    """The broker and we do not trust each other."""


class _NatsClient(Client):
    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py writes what is queued even to a broken socket, and then fails to end its tasks.
        self._pending_data_size = 0
        await super()._close(status, do_cbs)


async def race(*jobs: Job) -> None:
    """Run jobs until the first ends, as it ends."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        await stop(*tasks)


async def stop(*tasks: "asyncio.Task[None]") -> None:
    """Cancel tasks until they end: nats-py swallows a cancellation in several places."""
    interrupted = False
    while running := [task for task in tasks if task.cancel()]:
        try:
            await asyncio.wait(running, timeout=0.1)
        except asyncio.CancelledError:
            interrupted = True
    for task in tasks:
        if not task.cancelled():
            task.exception()  # or asyncio logs it as never retrieved
    if interrupted:
        raise asyncio.CancelledError


async def wait(event: asyncio.Event, seconds: float | None = None) -> bool:
    """Whether the event came in time. It is left clear for the next wait."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    came = event.is_set()
    event.clear()
    return came


def status_of(message: Msg) -> str | None:
    """The code of a message from the broker itself, such as 503 for "nobody listens there"."""
    return message.headers.get("Status") if message.headers and not message.data else None


class Broker:
    """The servers of an address. Making one reads the files that its options name."""

    def __init__(self, address: Address, options: BrokerOptions) -> None:
        self.address = address
        self._options = options
        self._security = load_security(address, options)
        self._resolver = Resolver(host for host, _ in address.servers)

    async def run(self, work: Work) -> None:
        """Do the work on one connection. Raises `Unavailable` if waiting may help."""
        connection = await self._connect()
        try:
            await race(work(connection), connection.watch())
        except errors.Error as error:
            raise connection.explain(error) from None
        finally:
            await connection.abort()

    async def keep(self, work: Work, on_problem: Callable[[str], None]) -> None:
        """Do the work on one connection after another, until it returns."""
        while True:
            pause = RETRY_SECONDS
            try:
                return await self.run(work)
            except Unavailable as error:
                on_problem(str(error))
            except Exception as error:
                if not isinstance(error, CollectorError):
                    log.exception("unexpected failure on %s", self.address)
                reason = printable(error)
                on_problem(Denied(reason) if isinstance(error, _NotAdmitted) else reason)
                pause *= 8
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))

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
                    await race(connection.open(ip, self._security))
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
    """One connection to one server. Nothing here pushes back, so each user keeps a window."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._client = _NatsClient()
        self._error: Exception | None = None
        self._lost = asyncio.Event()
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
            await self._client.connect(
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
            if not self._client.is_connected:
                raise ConnectionResetError("it closed the connection")
        except (errors.Error, OSError, ValueError) as error:
            if "tls" in security and isinstance(error, ConnectionResetError | BrokenPipeError):
                # Under TLS 1.3 a server judges our certificate after our handshake has ended.
                self._error = ssl.SSLError()
            raise self.explain(error) from None
        self._error = None
        self._lost.clear()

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
        while silent < SILENT_BEATS and not self._lost.is_set():
            heard = self._client.stats["in_msgs"]
            try:
                await self._client.flush(BEAT_SECONDS)  # type: ignore[arg-type]
            except TimeoutError:
                silent = silent + 1 if heard == self._client.stats["in_msgs"] else 0
            else:
                silent = 0
                if await wait(self._lost, BEAT_SECONDS):
                    self._lost.set()
        raise self.explain(
            errors.ConnectionClosedError() if self._lost.is_set() else TimeoutError()
        )

    async def abort(self) -> None:
        # `close` waits for a frozen server to read, and nats-py offers no other way to the socket.
        writer = getattr(self._client._transport, "_bare_io_writer", None)
        if writer is not None:
            writer.transport.abort()
        with suppress(errors.Error, OSError, RuntimeError):
            await race(self._client.close(), asyncio.sleep(CLOSE_SECONDS))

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

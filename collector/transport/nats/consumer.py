"""Reading a stream: in order with a temporary consumer, or by looking up single messages.

A purge can make a consumer skip messages. It cannot affect a look-up, so readers check with those.
"""

import base64
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from nats.aio.msg import Msg

from collector.errors import Unavailable
from collector.tasks import Wakeup
from collector.transport.nats.connection import REQUEST_SECONDS, Connection, status_of
from collector.transport.nats.stream import NO_MESSAGE, Stream, checked, code_of, time_ns
from collector.transport.nats.subjects import ALL, partition_subject

IDLE_SECONDS = 60  # without a pull, after which the broker removes a consumer

# A cluster places a consumer at random, for a while even on a dead node, which never answers. So
# the first tries are short; the last are long enough for a busy server with a large stream.
_CREATE_SECONDS = (0.5, 0.5, 0.5, 1, 1, 1, 2, 5, 20)
_PULL_SECONDS = 2
_LATE_SECONDS = 0.5
_PULL_MESSAGES = 1024
_NANOSECONDS = 10**9


class StoredMessage(NamedTuple):
    seq: int
    stored_ns: int  # by the broker's clock
    subject: str
    data: bytes
    headers: bytes = b""

    @property
    def partition(self) -> str:
        return self.subject.rpartition(".")[2]


async def stored_message(
    connection: Connection, stream: str, **which: object
) -> StoredMessage | None:
    answer = await connection.api(f"STREAM.MSG.GET.{stream}", which)
    if code_of(answer) == NO_MESSAGE:
        return None
    message = checked(answer, f"read from the stream {stream}")["message"]
    data, headers = (base64.b64decode(message.get(key, "")) for key in ("data", "hdrs"))
    return StoredMessage(
        message["seq"], time_ns(message["time"]), message["subject"], data, headers
    )


async def next_stored(
    connection: Connection, stream: str, partition: str, seq: int
) -> StoredMessage | None:
    """The first message of a partition, or of any, whose number is at least `seq`."""
    subject = ">" if partition == ALL else partition_subject(stream, partition)
    return await stored_message(connection, stream, seq=seq, next_by_subj=subject)


async def end_of_known(
    connection: Connection, stream: Stream, partition: str, end: int, newest_ns: int
) -> int:
    """The first number below `end` that is unused or was stored after `newest_ns`; else `end`.

    A broker loses only its newest messages, so this is a binary search. It tries the two ends
    first, which settles it unless some were lost.
    """
    low = max(stream.first_seq, 1)
    high = end = min(end, stream.last_seq + 1)
    guesses = iter((high - 1, low))
    while low < high:
        guess = max(low, next(guesses, (low + high) // 2))
        message = await next_stored(connection, stream.name, partition, guess)
        if message is None or message.seq >= high:
            high = guess
        elif message.stored_ns > newest_ns:
            high, end = guess, message.seq
        else:
            low = message.seq + 1
    return end


class Consumer:
    """A temporary JetStream consumer: a stream's messages in order, from a given one.

    It raises `Unavailable` if a message that the broker sent is lost on the way. nats-py's `fetch`
    has no limit in bytes, so this makes the pull requests itself.
    """

    def __init__(self, connection: Connection, stream: str, pull_bytes: int) -> None:
        self._connection = connection
        self._stream = stream
        self._path = ""
        self._inbox = connection.new_inbox()
        self._pull_bytes = pull_bytes
        self.idle = False  # the last pull ran out of time, and brought nothing
        self.pending = 1  # messages that it has yet to bring, as far as is known
        self._pulls = 0
        self._pulled_at = 0  # `_count` when the last pull began
        self._wanted = 0  # messages that the open pull may still bring
        self._pull_one = False
        self._count = 0  # of messages received, which the broker numbers too
        self._arrived: list[Msg] = []
        self._arrival = Wakeup()

    @asynccontextmanager
    async def reading(self, subject: str | None, start: int) -> AsyncIterator[None]:
        subscription = await self._connection.subscribe(f"{self._inbox}.*", self._on_message)
        await self._create(subject, start)
        yield
        # After a failure the connection goes, and the broker removes the consumer in time.
        await subscription.unsubscribe()
        await self.remove()

    async def _create(self, subject: str | None, start: int) -> None:
        for seconds in _CREATE_SECONDS:
            name = f"feed-{os.urandom(8).hex()}"
            self._path = f"{self._stream}.{name}"
            config = {
                "name": name,
                "deliver_policy": "by_start_sequence",
                "opt_start_seq": start,
                "ack_policy": "none",
                "filter_subject": subject or "",
                "inactive_threshold": IDLE_SECONDS * _NANOSECONDS,
                "mem_storage": True,
                "num_replicas": 1,
            }
            request = {"stream_name": self._stream, "config": config}
            try:
                answer = await self._connection.api(
                    f"CONSUMER.CREATE.{self._path}", request, seconds
                )
            except Unavailable:
                await self.remove()
            else:
                self.pending = checked(answer, f"read the stream {self._stream}")["num_pending"]
                return
        raise Unavailable(f"the stream {self._stream} does not answer")

    async def remove(self) -> None:
        subject = f"$JS.API.CONSUMER.DELETE.{self._path}"
        await self._connection.publish(subject, b"", self._connection.new_inbox())

    async def next(self) -> list[StoredMessage]:
        """Some messages, or none after a short while."""
        if not self._wanted:
            await self._pull()
        if not await self._wait_for_message(_PULL_SECONDS + _LATE_SECONDS):
            # 2.9 drops a pull without a word if a message comes just as the pull runs out.
            await self._pull()
            if not await self._wait_for_message(REQUEST_SECONDS):
                raise Unavailable(f"the stream {self._stream} does not answer")
        arrived, self._arrived = self._arrived, []
        messages = []
        for message in arrived:
            if message.reply.startswith("$JS.ACK."):
                messages.append(self._accept(message))
            # From 2.10 on, "409 Batch Completed" follows a full pull, maybe after the next began.
            elif message.subject == self._reply_subject:
                await self._end_pull(status_of(message))
        return messages

    async def _wait_for_message(self, seconds: float) -> bool:
        while not self._arrived:
            if not await self._arrival.wait(seconds):
                return False
        return True

    @property
    def _reply_subject(self) -> str:
        """The last pull's own."""
        return f"{self._inbox}.{self._pulls}"

    def _on_message(self, message: Msg) -> None:
        self._arrived.append(message)
        self._arrival.set()

    async def _pull(self) -> None:
        self._wanted = 1 if self._pull_one else _PULL_MESSAGES
        request = {
            "batch": self._wanted,
            "max_bytes": 0 if self._pull_one else self._pull_bytes,
            "expires": int(_PULL_SECONDS * _NANOSECONDS),
        }
        self._pull_one = self.idle = False
        self._pulls, self._pulled_at = self._pulls + 1, self._count
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._path}"
        await self._connection.publish(subject, json.dumps(request).encode(), self._reply_subject)

    def _accept(self, message: Msg) -> StoredMessage:
        tokens = message.reply.split(".")
        start = 5 if len(tokens) == 9 else 7  # with a domain
        seq, count, stored_ns, pending = tokens[start : start + 4]
        self.pending = int(pending)
        self._expect(int(count), self._count + 1)
        self._count += 1
        self._wanted = max(self._wanted - 1, 0)
        return StoredMessage(int(seq), int(stored_ns), message.subject, message.data)

    async def _end_pull(self, status: str | None) -> None:
        brought_nothing, self._wanted = self._count == self._pulled_at, 0
        if status == "409" and not brought_nothing:
            return  # it reached its bytes, or its number of messages
        self._pull_one = status == "409"  # the next message alone is over the bytes of a pull
        self.idle = brought_nothing and not self._pull_one
        # No later message may come to reveal that the last ones were lost on the way.
        answer = await self._connection.api(f"CONSUMER.INFO.{self._path}")
        if "error" in answer:
            raise Unavailable(f"the broker lost our place in the stream {self._stream}")
        self.pending = 0 if self.idle else answer["num_pending"]
        self._expect(answer["delivered"]["consumer_seq"], self._count)

    def _expect(self, count: int, expected: int) -> None:
        if count != expected:
            raise Unavailable(f"messages of the stream {self._stream} were lost on the way")

"""Single messages, looked up in a stream itself. A purge can move a consumer, but not these."""

import base64
from typing import NamedTuple

from collector.transport.nats.connection import Connection
from collector.transport.nats.stream import NO_MESSAGE, Stream, checked, code_of, time_ns
from collector.transport.nats.subjects import ALL, partition_subject


class StoredMessage(NamedTuple):
    seq: int
    stored_ns: int  # by the broker's clock
    subject: str
    data: bytes
    headers: bytes = b""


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

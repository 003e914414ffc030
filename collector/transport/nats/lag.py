"""How far behind each name that reads a stream is, by the positions that its feeds have stored."""

from collector.transport.base import NameLag, StreamLag
from collector.transport.nats.connection import Connection
from collector.transport.nats.consumer import StoredMessage, next_stored
from collector.transport.nats.positions import Position, Positions, position_in
from collector.transport.nats.stream import Stream, code_of, find_stream
from collector.transport.nats.subjects import ALL, positions_stream

MAX_NAMES = 32  # each is a metric's label, and costs up to two requests for each partition


async def measure_lag(connection: Connection, stream_name: str) -> StreamLag:
    """Of the first `MAX_NAMES` in alphabetical order. It changes nothing on the broker."""
    if code_of(await connection.api(f"STREAM.INFO.{positions_stream(stream_name)}")) is not None:
        return StreamLag()  # no feed has come yet
    if (stream := await find_stream(connection, stream_name)) is None:
        return StreamLag()
    positions = Positions(connection, stream)
    names = sorted({subject.split(".")[-2] for subject in await positions.subjects("*")})
    lags = []
    for name in names[:MAX_NAMES]:
        if found := await positions.load(name, verify=False):
            is_alone = found.keys() == {(name, ALL)}
            partitions = [ALL] if is_alone else map(str, range(stream.partitions))
            own = [position_in(found, name, partition) for partition in partitions]
            if oldest := await _oldest_not_done(connection, stream, own):
                lags.append(NameLag(name, stream.last_seq + 1 - oldest.seq, oldest.stored_ns / 1e9))
            else:
                lags.append(NameLag(name, 0, None))
    return StreamLag(lags, len(names[MAX_NAMES:]))


async def _oldest_not_done(
    connection: Connection, stream: Stream, positions: list[Position]
) -> StoredMessage | None:
    """A look-up brings a whole message, so it asks only where an older one could be."""
    oldest, end = None, stream.last_seq + 1
    for position in sorted(positions, key=lambda each: each.done.next_gap()):
        seq = position.done.next_gap()
        while seq < end:
            message = await next_stored(connection, stream.name, position.partition, seq)
            if message is None or message.seq >= end:
                break
            if message.seq not in position.done:
                oldest, end = message, message.seq
            seq = position.done.next_gap(message.seq)
    return oldest

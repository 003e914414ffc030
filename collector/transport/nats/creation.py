"""Making the two streams, without harm to one that the broker has on disk and does not show.

Without `max_file_store`, a server before 2.12.5 allows itself 75% of the disk that is free when it
starts. If a stream's size does not fit that, the server keeps the files and says that there is no
such stream. A new stream of that name takes those files over, and 2.9 cuts them to the new size.

So a stream is made with no size, which cuts nothing, and is given one only if it proves to be new.
If it is not, it stays as it is: feeds can read it, sinks refuse it, and the settings on the
broker's disk are still the old ones, for a start at which they fit.
"""

import asyncio
import os
import random
from collections.abc import Sequence
from typing import Any

from collector.display import format_size
from collector.errors import CollectorError
from collector.limits import GIB, MIB
from collector.transport.nats.connection import RETRY_SECONDS, Connection, log
from collector.transport.nats.stream import (
    NO_SPACE,
    OUR_DESCRIPTION,
    UNSIZED,
    Stream,
    StreamOptions,
    checked,
    code_of,
    find_stream,
    no_leader,
)
from collector.transport.nats.subjects import partition_subject, position_subject, positions_stream

# JetStream's error codes
_NAME_IN_USE = 10058
_SIZE_REQUIRED = 10113
_OVER_ACCOUNT_LIMIT = 10122

_NO_SIZE = -1
_DEFAULT_PARTITIONS = 16
# A default size is one that the broker can reserve three times. It then takes a quarter of the free
# disk at most, and fits again after a restart even if it is full and other files have grown. The
# broker does not tell its limit, so a sink asks for the triple, and then shrinks the stream. The
# odd byte lets another sink recognise a triple, and finish the job.
_DEFAULT_SIZE_BY_TRIAL = {3 * size + 1: size for size in (8 * GIB >> n for n in range(14))}
_POSITIONS_SIZES = [64 * MIB >> halved for halved in range(11)]


def not_restored(stream: Stream) -> str:
    return (
        f"the broker did not restore the stream {stream.name} when it started, most likely because "
        f"the stream's size is over its storage limit. The {format_size(stream.used_bytes)} in it "
        "are kept: raise max_file_store in the broker's jetstream section, and restart the broker"
    )


async def ensure_stream(connection: Connection, settings: StreamOptions) -> Stream:
    """The stream, made if there is none, and fit to be trusted with the only copy of a record."""
    description = OUR_DESCRIPTION + os.urandom(8).hex()
    stream = await find_stream(connection, settings.name)
    if stream is None:
        await _create(connection, settings, description)
        stream = await _found(connection, settings.name)
    if stream.unrestored:
        raise CollectorError(not_restored(stream))
    if reason := _why_unusable(stream, settings):
        raise CollectorError(f"the stream {stream.name} {reason}")
    # Updates at the same moment upset a broker's count of reserved bytes. So the sink that made the
    # stream gives it its size, and another steps in only if that one seems to have died.
    made_here = stream.config.get("description") == description
    for _ in range(0 if made_here else random.randint(8, 16)):
        if stream.unsized or _is_on_trial(stream, settings):
            await asyncio.sleep(RETRY_SECONDS)
            stream = await _found(connection, settings.name)
    if stream.unsized:
        stream = await _resize(connection, stream, _sizes(settings))
    if _is_on_trial(stream, settings):
        stream = await _resize(connection, stream, [_DEFAULT_SIZE_BY_TRIAL[stream.max_bytes]])
    if settings.max_bytes is not None and settings.max_bytes > stream.max_bytes:
        stream = await _resize(connection, stream, [settings.max_bytes])
    return stream


async def ensure_positions_stream(connection: Connection, stream: Stream) -> None:
    """It has no size if the account allows that, so that a broker always restores it."""
    name = positions_stream(stream.name)
    if await _exists(connection, name):
        return
    config = {
        "name": name,
        "subjects": [position_subject(stream.name, "*", "*")],
        "storage": "file",
        "discard": "new",
        "max_msgs_per_subject": 1,
        "num_replicas": stream.config["num_replicas"],
    }
    answer = await _first_that_fits(connection, "CREATE", config, [_NO_SIZE])
    if code_of(answer) == _SIZE_REQUIRED:
        answer = await _first_that_fits(connection, "CREATE", config, _POSITIONS_SIZES)
    if code_of(answer) != _NAME_IN_USE:
        checked(answer, f"create the stream {name}")


async def _create(connection: Connection, settings: StreamOptions, description: str) -> None:
    name, partitions = settings.name, settings.partitions or _DEFAULT_PARTITIONS
    config = {
        "name": name,
        "description": description,
        "subjects": [partition_subject(name, index) for index in range(partitions)],
        "storage": "file",
        "retention": "limits",
        "discard": "new",
        "max_msgs": UNSIZED,
        "num_replicas": settings.replicas or 1,
    }
    answer = await _first_that_fits(connection, "CREATE", config, [_NO_SIZE])
    if code_of(answer) == _SIZE_REQUIRED:
        # Here the only sign of an earlier stream is that somebody has read it.
        if settings.max_bytes is None and await _exists(connection, positions_stream(name)):
            raise CollectorError(
                f"the stream {name} is gone, and the broker may have failed to restore it: raise "
                "max_file_store in the broker's jetstream section, and restart the broker. If the "
                f"stream was deleted on purpose, delete the stream {positions_stream(name)} too"
            )
        answer = await _first_that_fits(connection, "CREATE", config, _sizes(settings))
    if code_of(answer) != _NAME_IN_USE:  # or another sink just made it
        checked(answer, f"create the stream {name} (replicas={config['num_replicas']})")


async def _found(connection: Connection, name: str) -> Stream:
    if (stream := await find_stream(connection, name)) is None:
        raise no_leader(name)
    return stream


def _is_on_trial(stream: Stream, settings: StreamOptions) -> bool:
    return stream.max_bytes in _DEFAULT_SIZE_BY_TRIAL and stream.max_bytes != settings.max_bytes


def _sizes(settings: StreamOptions) -> list[int]:
    return [settings.max_bytes] if settings.max_bytes else list(_DEFAULT_SIZE_BY_TRIAL)


async def _resize(connection: Connection, stream: Stream, sizes: Sequence[int]) -> Stream:
    """Give it the first size that fits, but never less than it holds: the broker would cut it."""
    sizes = [max(size, stream.used_bytes) for size in sizes]
    config = stream.config | ({"max_msgs": -1} if stream.unsized else {})
    answer = await _first_that_fits(connection, "UPDATE", config, sizes)
    stream = Stream(
        checked(answer, f"give the stream {stream.name} max-bytes={format_size(sizes[-1])}")
    )
    if stream.max_bytes not in _DEFAULT_SIZE_BY_TRIAL:
        log.info("the stream %s has max-bytes=%s", stream.name, format_size(stream.max_bytes))
    return stream


async def _first_that_fits(
    connection: Connection, call: str, config: dict[str, Any], sizes: Sequence[int]
) -> dict[str, Any]:
    """The answer for the first size that the broker does not find too large, or for the last."""
    for size in sizes:
        answer = await connection.api(
            f"STREAM.{call}.{config['name']}", config | {"max_bytes": size}
        )
        too_large = code_of(answer) in (*NO_SPACE, _OVER_ACCOUNT_LIMIT)
        # A cluster that lacks the space has no code of its own for that.
        if not too_large and "storage" not in str(answer.get("error")):
            break
    return answer


async def _exists(connection: Connection, name: str) -> bool:
    return "error" not in await connection.api(f"STREAM.INFO.{name}")


def _why_unusable(stream: Stream, settings: StreamOptions) -> str | None:
    config = stream.config
    for key, safe in (("storage", "file"), ("retention", "limits"), ("discard", "new")):
        if config[key] != safe:
            return f"would lose data with {key}={config[key]}: it needs {key}={safe}"
    if config.get("max_msgs_per_subject", -1) > 0:
        return "would lose data with max_msgs_per_subject: remove that limit"
    if config.get("no_ack") or config.get("sealed"):
        return "is sealed or has no_ack, so it acknowledges nothing"
    if settings.partitions not in (None, stream.partitions):
        return f"has {stream.partitions} partitions, and the URL asks for {settings.partitions}"
    if (settings.replicas or 1) > config["num_replicas"]:
        return (
            f"has replicas={config['num_replicas']}, and the URL asks for {settings.replicas}: "
            f"take that option out, or run `nats stream edit {stream.name} "
            f"--replicas={settings.replicas}`, and the same for {positions_stream(stream.name)}"
        )
    return None

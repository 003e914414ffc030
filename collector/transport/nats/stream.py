"""The JetStream stream that holds the records: its settings, and the checks on one that exists."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest

from collector.errors import CollectorError, Unavailable, UsageError
from collector.limits import GIB, MAX_INTEGER, MIB
from collector.text import format_size, parse_size, printable, quoted
from collector.transport.address import flag
from collector.transport.nats.connection import Connection, log
from collector.transport.nats.subjects import is_plain, partition_subject

STREAM_OPTIONS = ("stream", "replicas", "max-bytes", "partitions", "reclaim")
MAX_PARTITIONS = 64

# JetStream's error codes
NO_MESSAGE = 10037
_NAME_IN_USE = 10058
_NO_STREAM = 10059
_NO_SPACE = (10023, 10047)
_NO_PEERS = 10005

_DEFAULT_PARTITIONS = 16
# The first that the broker can hold. The smaller ones are not round, to leave room for positions.
_DEFAULT_SIZES = [8 * GIB, *(15 * GIB >> halved for halved in range(1, 13))]
_MARK = "collector trajectories "


@dataclass(frozen=True)
class Settings:
    """What a URL asks for. `None` takes the default, or whatever an existing stream has."""

    name: str
    replicas: int | None
    max_bytes: int | None
    partitions: int | None
    reclaim: bool

    @classmethod
    def parse(cls, options: Mapping[str, str]) -> "Settings":
        name = options.get("stream", "trajectories")
        if not is_plain(name):
            raise UsageError(f"stream={quoted(name)}: use 1 to 64 letters, digits, - and _")
        size = parse_size(options["max-bytes"]) if "max-bytes" in options else None
        if size is not None and not MIB <= size <= MAX_INTEGER:
            raise UsageError(f"max-bytes={quoted(options['max-bytes'])}: use 1MiB or more")
        replicas = _count(options, "replicas", 5)
        partitions = _count(options, "partitions", MAX_PARTITIONS)
        return cls(name, replicas, size, partitions, flag(options, "reclaim"))


def _count(options: Mapping[str, str], name: str, most: int) -> int | None:
    if name not in options:
        return None
    if options[name] not in map(str, range(1, most + 1)):
        raise UsageError(f"{name}={quoted(options[name])}: use a whole number from 1 to {most}")
    return int(options[name])


class Stream:
    """A stream as the broker described it at one moment."""

    def __init__(self, info: dict[str, Any]) -> None:
        self.config = config = info["config"]
        self.name: str = config["name"]
        self.max_bytes: int = config["max_bytes"] if config["max_bytes"] > 0 else MAX_INTEGER
        self.free_bytes: int = self.max_bytes - info["state"]["bytes"]
        self.last_seq: int = info["state"]["last_seq"]
        self.partitions = len(config.get("subjects", ()))
        # Tells it from an earlier stream of its name. A server's `created` can move on a restart.
        mark = config.get("description", "")
        birth = mark if mark.startswith(_MARK) else info["created"]
        self.identity = xxh3_64_intdigest(birth.encode())
        if not self.partitions or set(config["subjects"]) != set(self.subjects):
            raise CollectorError(
                f"the stream {self.name} does not have the subjects "
                f"{partition_subject(self.name, 0)}, .1 and so on: choose another with ?stream="
            )

    @property
    def subjects(self) -> list[str]:
        return [partition_subject(self.name, index) for index in range(self.partitions)]


def code_of(answer: Mapping[str, Any]) -> int | None:
    return answer["error"].get("err_code", 0) if "error" in answer else None


def checked(answer: dict[str, Any], doing: str) -> dict[str, Any]:
    """The answer to a call, unless it is an error."""
    if (error := answer.get("error")) is None:
        return answer
    passing = error.get("code") == 503 or code_of(answer) in (_NO_PEERS, _NO_STREAM)
    kind = Unavailable if passing else CollectorError
    raise kind(f"the broker cannot {doing}: {printable(error.get('description'), 200)}")


async def find_stream(connection: Connection, name: str) -> Stream | None:
    answer = await connection.api(f"STREAM.INFO.{name}")
    if code_of(answer) == _NO_STREAM:
        return None
    return Stream(checked(answer, f"describe the stream {name}"))


async def ensure_stream(connection: Connection, settings: Settings) -> Stream:
    """The stream, made if there is none, and fit to be trusted with the only copy of a record."""
    stream = await find_stream(connection, settings.name) or await _create(connection, settings)
    if fault := _fault(stream, settings):
        raise CollectorError(f"the stream {stream.name} {fault}")
    if settings.max_bytes is not None and settings.max_bytes > stream.max_bytes:
        config = stream.config | {"max_bytes": settings.max_bytes}
        answer = await connection.api(f"STREAM.UPDATE.{stream.name}", config)
        stream = Stream(checked(answer, f"raise max-bytes of the stream {stream.name}"))
    return stream


async def _create(connection: Connection, settings: Settings) -> Stream:
    name, partitions = settings.name, settings.partitions or _DEFAULT_PARTITIONS
    config = {
        "name": name,
        "description": _MARK + os.urandom(8).hex(),
        "subjects": [partition_subject(name, index) for index in range(partitions)],
        "storage": "file",
        "retention": "limits",
        "discard": "new",
        "num_replicas": settings.replicas or 1,
    }
    await create(connection, config, [settings.max_bytes] if settings.max_bytes else _DEFAULT_SIZES)
    if (stream := await find_stream(connection, name)) is None:
        raise Unavailable(f"the stream {name} is still being created")
    return stream


async def create(connection: Connection, config: dict[str, Any], sizes: Sequence[int]) -> None:
    """Make a stream of the first size that the broker can reserve, unless someone else just did."""
    name = config["name"]
    for size in sizes:
        answer = await connection.api(f"STREAM.CREATE.{name}", config | {"max_bytes": size})
        # A cluster that lacks the space has no code of its own for that.
        if code_of(answer) not in _NO_SPACE and "storage" not in str(answer.get("error")):
            break
    if code_of(answer) != _NAME_IN_USE:
        settings = f"max-bytes={format_size(size)}, replicas={config['num_replicas']}"
        checked(answer, f"create the stream {name} ({settings})")
        log.info("created the stream %s (%s)", name, settings)


def _fault(stream: Stream, settings: Settings) -> str | None:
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
        return f"has replicas={config['num_replicas']}, and the URL asks for {settings.replicas}"
    return None

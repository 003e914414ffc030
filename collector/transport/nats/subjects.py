"""Every subject that we use. Users' text reaches one only through `token`, or as a hash."""

import re

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from collector.display import quoted
from collector.errors import UsageError
from collector.limits import MAX_NAME_CHARS
from collector.wire.record import WireRecord

ALL = "all"  # in place of a partition's number
COMMITS = "commit-"  # starts what stands in that place for a worker's commits

_PLAIN = re.compile(r"[A-Za-z0-9_-]{1,64}")


def is_plain(name: str) -> bool:
    return _PLAIN.fullmatch(name) is not None


def token(name: str) -> str:
    """A name as one short token of a subject, with no dot, space or wildcard."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise UsageError(f"a name is text of 1 to {MAX_NAME_CHARS} characters, not {quoted(name)}")
    if is_plain(name):
        return name
    return "~" + xxh3_128_hexdigest(name.encode(errors="surrogatepass"))


def ingest_subject(name: str) -> str:
    # Outside every stream's subjects, or the stream would answer in the collector's place.
    return f"collector.ingest.{token(name)}"


def partition_subject(stream: str, partition: int | str) -> str:
    return f"collector.stream.{stream}.{partition}"


def positions_stream(stream: str) -> str:
    return f"{stream}-positions"


def position_subject(stream: str, *tokens: str) -> str:
    return ".".join(("collector.position", stream, *tokens))


def partition_of(record: WireRecord, partitions: int, place: int = 0) -> int:
    """The same for all parts of a trajectory, and for all of a group, on every collector."""
    key = record.value("group_id", place) or record.value("id", place)
    return xxh3_64_intdigest(key.encode()) % partitions

"""The JetStream stream that holds the records: what a URL asks for, and what the broker has."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import Field, field_validator
from xxhash import xxh3_64_intdigest

from collector.display import printable, quoted
from collector.errors import CollectorError, Unavailable
from collector.limits import MAX_INTEGER, MIB
from collector.transport.nats.connection import Connection, NoAnswer
from collector.transport.nats.options import BrokerOptions
from collector.transport.nats.subjects import is_plain, partition_subject
from collector.transport.options import ByteCount
from collector.wire.record import BLOCK_VERSION, PLAIN_VERSION

MAX_PARTITIONS = 64

OUR_DESCRIPTION = "collector trajectories "  # starts the description of each stream a sink makes
# As a stream's `max_msgs`, this says that a sink made it and has not yet given it a size.
UNSIZED = 2**53 - 1

# JetStream's error codes
NO_MESSAGE = 10037
NO_SPACE = (10023, 10047)
_NO_STREAM = 10059
_NO_PEERS = 10005


def _count_up_to(most: int) -> Any:
    return Field(None, ge=1, le=most, description=f"a whole number from 1 to {most}")


class StreamOptions(BrokerOptions):
    """What a URL asks for. `None` takes the default, or whatever an existing stream has."""

    name: str = Field("trajectories", alias="stream")
    replicas: int | None = _count_up_to(5)
    max_bytes: ByteCount | None = Field(None, ge=MIB, le=MAX_INTEGER, description="1MiB or more")
    partitions: int | None = _count_up_to(MAX_PARTITIONS)
    reclaim: bool = False
    # The newest record version that all readers take. A sink cannot ask them.
    format: int = Field(PLAIN_VERSION, ge=PLAIN_VERSION, le=BLOCK_VERSION, description="1 or 2")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not is_plain(name):
            raise ValueError(f"use 1 to 64 letters, digits, - and _, and not {quoted(name)}")
        return name


class Stream:
    """A stream as the broker described it at one moment."""

    def __init__(self, info: dict[str, Any]) -> None:
        self.config = config = info["config"]
        self.name: str = config["name"]
        self.max_bytes: int = config["max_bytes"] if config["max_bytes"] > 0 else MAX_INTEGER
        state = info["state"]
        self.used_bytes: int = state["bytes"]
        self.free_bytes: int = self.max_bytes - self.used_bytes
        self.first_seq: int = state["first_seq"]
        self.last_seq: int = state["last_seq"]
        self.unsized: bool = config["max_msgs"] == UNSIZED
        # It shows the files of a stream that the broker did not restore: see `creation`.
        self.unrestored = (
            self.unsized
            and self.last_seq > 0
            and (not state["messages"] or time_ns(state["first_ts"]) < time_ns(info["created"]))
        )
        self.partitions = len(config.get("subjects", ()))
        # Tells it from an earlier stream of its name. A server's `created` can move on a restart.
        description = config.get("description", "")
        origin = description if description.startswith(OUR_DESCRIPTION) else info["created"]
        self.identity = xxh3_64_intdigest(origin.encode())
        if not self.partitions or set(config["subjects"]) != set(self.subjects):
            raise CollectorError(
                f"the stream {self.name} does not have the subjects "
                f"{partition_subject(self.name, 0)}, .1 and so on: choose another with ?stream="
            )

    @property
    def subjects(self) -> list[str]:
        return [partition_subject(self.name, index) for index in range(self.partitions)]


def time_ns(text: str) -> int:
    """A time as JetStream writes it. `datetime` alone would cut it to microseconds."""
    fraction = re.search(r"\.(\d{1,9})", text)
    seconds = int(datetime.fromisoformat(text).replace(microsecond=0).timestamp())
    return seconds * 10**9 + (int(fraction[1].ljust(9, "0")) if fraction else 0)


def code_of(answer: Mapping[str, Any]) -> int | None:
    return answer["error"].get("err_code", 0) if "error" in answer else None


def checked(answer: dict[str, Any], doing: str) -> dict[str, Any]:
    """The answer to a call, unless it is an error."""
    if (error := answer.get("error")) is None:
        return answer
    transient = error.get("code") == 503 or code_of(answer) in (_NO_PEERS, _NO_STREAM)
    kind = Unavailable if transient else CollectorError
    reason = printable(error.get("description"), 200)
    if code_of(answer) in NO_SPACE:
        reason += " (give it more with max_file_store in its jetstream section, and restart it)"
    raise kind(f"the broker cannot {doing}: {reason}")


def no_leader(name: str) -> Unavailable:
    """A cluster never forgets a stream. One that its servers did not restore is only silent."""
    return Unavailable(
        f"the stream {name} does not answer. If that lasts, see the brokers' logs: they may have "
        "no leader, or may need a higher max_file_store to restore the stream"
    )


async def find_stream(connection: Connection, name: str) -> Stream | None:
    try:
        answer = await connection.api(f"STREAM.INFO.{name}")
    except NoAnswer:
        raise no_leader(name) from None
    if code_of(answer) == _NO_STREAM:
        return None
    return Stream(checked(answer, f"describe the stream {name}"))

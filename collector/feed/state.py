"""A feed's state, as `state_dict` gives it. It is made of dicts, lists, text and integers.

    {"version": 1, "reader": "ZMQ", "commit": 1798500000000000,
     "sources": {SOURCE: {WRITER: [[FIRST, LAST], ...]}}}

The runs of `seq` are what was acked or skipped, and is not known to be committed. Sources and
writers are in hex.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from collector.display import printable, quoted
from collector.errors import NewerFormat, UsageError
from collector.limits import MAX_INTEGER
from collector.wire.part_set import PartSet

VERSION = 1

_Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Number = Annotated[int, Field(ge=1, le=MAX_INTEGER)]


class _Document(BaseModel):
    version: _Number
    reader: str
    commit: _Number
    sources: dict[_Id, dict[_Id, list[tuple[_Number, _Number]]]]


class FeedState(NamedTuple):
    reader: str
    number: int
    sources: dict[bytes, PartSet]

    def as_dict(self) -> dict[str, Any]:
        sources = {
            source.hex(): _as_lists(parts) for source, parts in self.sources.items() if parts
        }
        return {
            "version": VERSION,
            "reader": self.reader,
            "commit": self.number,
            "sources": sources,
        }


def _as_lists(parts: PartSet) -> dict[str, list[list[int]]]:
    return {writer.hex(): list(map(list, own.runs())) for writer, own in parts.by_writer.items()}


def parse_state(state: object, reader: str) -> FeedState:
    """Raises `UsageError` unless it is a state of that reader."""
    if isinstance(state, dict) and not _looks_like_state(state):
        for key in (key for key, value in state.items() if _looks_like_state(value)):
            raise _not_a_state(f"pass only the feed's state, which is under {quoted(key)} in it")
    if isinstance(state, dict) and type(found := state.get("version")) is int and found > VERSION:
        raise NewerFormat("the feed's state", found, VERSION)
    try:
        document = _Document.model_validate(state)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise _not_a_state(f"{where}: {first['msg']}" if where else quoted(state)) from None
    if document.reader != reader:
        raise UsageError(
            f"the state is of another feed ({printable(document.reader)}), not of this one "
            f"({reader}): commit it there, and start this one with resume=None"
        )
    sources = {}
    for source, writers in document.sources.items():
        runs = [(bytes.fromhex(w), *run) for w, own in writers.items() for run in own]
        if any(first > last for _, first, last in runs):
            raise _not_a_state("a run ends before it starts")
        sources[bytes.fromhex(source)] = PartSet(runs)
    return FeedState(reader, document.commit, sources)


def _looks_like_state(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= _Document.model_fields.keys()


def _not_a_state(why: str) -> UsageError:
    return UsageError(f"this is not what feed.state_dict() gave: {printable(why, 200)}")

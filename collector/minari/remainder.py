"""What a Minari dataset has no place for, kept so that an export imports again exactly.

That is an episode's id, labels and metadata, every field but `obs`, `action` and `reward`, and
their keys that lie outside their spaces. It is a record in the wire format, so it has a version
and a checksum, as base64 in an attribute of the episode: HDF5 bounds the size of a binary
attribute, and not of a text. A remainder that is too large for one record takes several, with
commas between them.
"""

import base64
import binascii
from dataclasses import replace
from typing import Any

from collector.errors import DamagedData
from collector.gym.spaces import key_outside_space
from collector.limits import MAX_RAW_BYTES
from collector.trajectory import FieldPath, Trajectory, flatten, nest, split
from collector.trajectory.parts import concatenate
from collector.wire.codec import decode, encode
from collector.wire.record import parse

ATTRIBUTE = "collector_record"
_IN_MINARI = ("obs", "action", "reward")
_RECORD_BYTES = MAX_RAW_BYTES // 2


def pack_remainder(episode: Trajectory) -> str:
    """The text of the episode's `ATTRIBUTE`."""

    def is_outside(path: FieldPath) -> bool:
        return bool(key_outside_space(path, episode.metadata))

    def rest_of(fields: dict[str, Any], name: str) -> Any:
        # An empty dict holds each field's place, and so the order of the fields.
        leaves = flatten({name: fields[name]})
        if not any(map(is_outside, leaves)):
            return {}
        return nest({path: leaf if is_outside(path) else {} for path, leaf in leaves.items()})[name]

    steps = episode.steps | {name: rest_of(episode.steps, name) for name in _IN_MINARI}
    final = episode.final | {"obs": rest_of(episode.final, "obs")}
    rest = replace(episode, steps=steps, final=final)
    return ",".join(base64.b64encode(encode(part)).decode() for part in split(rest, _RECORD_BYTES))


def with_remainder(episode: Trajectory, packed: str) -> Trajectory:
    """The episode that was exported, given what Minari holds of it."""
    try:
        records = (base64.b64decode(text, validate=True) for text in packed.split(","))
        parts = [decode(parse(record)) for record in records]
    except (binascii.Error, AttributeError, TypeError, ValueError) as error:
        raise DamagedData(f"its attribute {ATTRIBUTE} is damaged") from error
    rest = concatenate(parts)
    if len(rest) != len(episode):
        raise DamagedData(f"it has {len(episode)} steps, and was exported with {len(rest)}")
    return replace(
        rest,
        steps=rest.steps | {name: _joined(name, rest.steps, episode.steps) for name in _IN_MINARI},
        final=rest.final | {"obs": _joined("obs", rest.final, episode.final)},
    )


def _joined(name: str, rest: dict[str, Any], held: dict[str, Any]) -> Any:
    if not isinstance(rest.get(name), dict | tuple) or not rest[name]:
        return held[name]
    return nest(flatten({name: rest[name]}) | flatten({name: held[name]}))[name]

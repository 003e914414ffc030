"""The labels that a user may put on an episode, and the other values that describe a part.

The checks of a record's header, the codec, and the columns of Arrow files, CSV files and shards all
follow from these lists. Their order is the order of those columns.

A new label is a line in `LABELS`, an attribute of `Trajectory`, a keyword of the clients, and an
attribute in `client/vector/labels.py` and `gym/recorder.py`. It is also a new column, so the
readers in `formats/` must then allow for older files, which lack it.
"""

from typing import NamedTuple

from collector.limits import MAX_INTEGER


class Label(NamedTuple):
    """An optional attribute of `Trajectory`, which is None unless the user gave it."""

    name: str
    type: type[int] | type[str]  # a 64-bit integer, or a text that is limited like any name
    least: int = -MAX_INTEGER - 1  # of an integer


LABELS = (
    Label("policy_version", int),
    Label("group_id", str),
    Label("group_size", int, least=1),
    Label("task_id", str),
)
LABEL_NAMES = tuple(label.name for label in LABELS)
# Only the parts in which the policy changed have this key, and only their files have the column.
LAST_VERSION = Label("last_policy_version", int)

# Every attribute of `Trajectory` that is a single value, with its type.
ATTRIBUTE_TYPES: dict[str, type] = {
    "id": str,
    "actor_id": str,
    "part": int,
    "first_step": int,
    "length": int,
    "last": bool,
    "interrupted": bool,
    "created_ns": int,
    **{label.name: label.type for label in LABELS},
}
ATTRIBUTES = tuple(ATTRIBUTE_TYPES)

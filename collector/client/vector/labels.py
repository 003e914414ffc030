"""A vector's labels, which are attributes that may be set at any time."""

from types import MappingProxyType
from typing import Any

from collector.client.values import labels
from collector.client.vector.steps import Labels
from collector.errors import InvalidValue
from collector.limits import MAX_METADATA_BYTES
from collector.trajectory.labels import LABEL_NAMES
from collector.wire.block_header import ENV_INDEX_BYTES
from collector.wire.metadata import unpack_metadata

_NONE = dict.fromkeys((*LABEL_NAMES, "metadata"))


def checked_label(name: str, value: Any) -> Any:
    """A label's value in the form that a record's header has. Raises `InvalidValue`."""
    checked = labels(**(_NONE | {name: value})).get(name)
    if name == "metadata" and checked:
        check_metadata_size(len(checked))
    return checked


def check_metadata_size(size: int) -> None:
    if size > (most := MAX_METADATA_BYTES - ENV_INDEX_BYTES):
        raise InvalidValue(f"metadata takes {size} bytes; the limit in a vector is {most}")


class LabelValues:
    """The labels as they were given, and as a step takes them."""

    def __init__(self, *given: Any) -> None:
        """`given` has the arguments of the function `labels`, in their order."""
        self.given: dict[str, Any] = {}
        self.current: tuple[int | None, Labels] = None, {}  # the policy's version, and the rest
        for name, value in zip(_NONE, given, strict=True):
            self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        checked, (version, rest) = checked_label(name, value), self.current
        if name == "policy_version":
            self.current = checked, rest
        elif checked != rest.get(name):
            self.current = version, {**rest, name: checked}
        # Read-only, since a change in place would not be stored.
        is_metadata = name == "metadata" and checked
        self.given[name] = MappingProxyType(unpack_metadata(checked)) if is_metadata else value


def _label(name: str) -> Any:
    return property(
        lambda self: self._labels.given[name], lambda self, value: self._labels.set(name, value)
    )


class WithLabels:
    """The label attributes that `Vector` and `AsyncVector` share."""

    __slots__ = ("_labels",)  # so that a misspelt label is an error
    _labels: LabelValues

    policy_version = _label("policy_version")
    """The version of the policy that takes the next step. Set it when the weights change."""
    group_id = _label("group_id")
    """The group of the episodes that begin from now on."""
    group_size = _label("group_size")
    """How many episodes that group will have."""
    task_id = _label("task_id")
    """The task of the episodes that begin from now on."""
    metadata = _label("metadata")
    """The metadata of the episodes that begin from now on. To change it, set a new dict."""

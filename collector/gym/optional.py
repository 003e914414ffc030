"""Optional values: infos, and the keys of an observation or action that its Dict space lacks.

Environments put anything there. So one that cannot be recorded is left out and counted, where any
other value would raise in the actor's loop.
"""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from collector.display import quoted
from collector.errors import InvalidValue
from collector.gym.spaces import key_outside_space
from collector.limits import MAX_FIELDS
from collector.trajectory import FieldPath, flatten, path_name

_MOST_NAMES, _OTHER_NAMES = 1000, "others"  # an environment may invent a key in every step


class LeftOut:
    """Takes optional values out of a step's private fields, and counts them by field."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def note(self, path: FieldPath, why: object) -> None:
        counts, name = self.counts, path_name(path)
        is_first = not counts
        counts[name if name in counts or len(counts) < _MOST_NAMES else _OTHER_NAMES] += 1
        if is_first:
            warnings.warn(
                f"{quoted(name)} is left out of the recording, because {why}. The wrapper's "
                "`left_out` counts all such values; it will not warn again",
                stacklevel=2,
            )

    def remove_refused(
        self, fields: dict[str, Any], error: InvalidValue, metadata: Mapping[str, Any]
    ) -> bool:
        """Take out the value that `error` refuses. Returns False if it is not optional."""
        path = error.path or ("info",)  # with no path, the fields are too large or too many in all
        if path[0] == "info":
            # The field at fault may be one that earlier steps had, and this one has not.
            return any(self._remove(fields, path[:n], error) for n in range(len(path), 0, -1))
        outside = key_outside_space(path, metadata)
        return bool(outside) and self._remove(fields, outside, error)

    def limit_infos(self, fields: dict[str, Any], known: set[FieldPath]) -> None:
        """Keep an episode's infos from using up its fields. `known` has those of earlier steps."""
        paths = flatten({"info": fields["info"]})
        if paths.keys() <= known:
            return
        # The other fields count twice, since `final` has some of them again.
        room = MAX_FIELDS - 2 * len(flatten(fields | {"info": None}))
        for path in paths:
            if path in known or len(known) < room:
                known.add(path)
            else:
                self._remove(fields, path, f"an episode has at most {MAX_FIELDS} fields")

    def _remove(self, fields: dict[str, Any], path: FieldPath, why: object) -> bool:
        """A place in a tuple cannot be taken out, so the nearest key above it is."""
        node: Any = fields
        holder, depth = None, 0
        for at, key in enumerate(path):
            if isinstance(node, dict) and key in node:
                holder, depth = node, at
            elif isinstance(node, dict):  # it has gone already, with the tuple that held it
                return False
            elif not (isinstance(node, tuple) and key in range(len(node))):
                break
            node = node[key]
        if holder is None:
            return False
        del holder[path[depth]]
        self.note(path[: depth + 1], why)
        return True

"""Fields that a user has named on the command line."""

from collections.abc import Iterable

from collector.display import printable, quoted
from collector.errors import UsageError
from collector.trajectory.tree import FieldPath, path_name

_LISTED = 30


def covering_names(path: FieldPath) -> list[str]:
    """The names that choose a field: its own, and then those of the fields above it."""
    return [path_name(path[:depth]) for depth in range(len(path), 0, -1)]


class NameChoice:
    """`obs` covers every field that is nested in it, and `obs.front` one.

    It notes which fields it is asked about, so that a mistyped name can be refused afterwards.
    """

    def __init__(self, flag: str, names: Iterable[str]) -> None:
        self._flag = flag
        self._names = set(names)
        self.unused = set(self._names)
        self._known: dict[str, None] = {}

    def __contains__(self, path: FieldPath) -> bool:
        if not self._names:
            return False
        if len(self._known) < _LISTED:
            self._known[path_name(path)] = None
        covering = self._names.intersection(covering_names(path))
        self.unused -= covering
        return bool(covering)

    def refuse_unused(self) -> None:
        if self.unused:
            known = printable(", ".join(self._known), 300) or "none"
            raise UsageError(
                f"{self._flag} {quoted(min(self.unused))} is no field. There are {known}"
            )

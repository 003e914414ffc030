"""Fields that a user has named on the command line."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice

from collector.display import printable, quoted
from collector.errors import UsageError
from collector.trajectory.tree import FieldPath, path_name

_LISTED = 30


def covering_names(path: FieldPath) -> list[str]:
    """The names that choose a field: its own, and then those of the fields above it."""
    return [path_name(path[:depth]) for depth in range(len(path), 0, -1)]


def nearest_hint(name: str, paths: Iterable[FieldPath]) -> str:
    """The end of an error about a mistyped name. A list of all fields may be too long to show."""
    known = {each for path in paths for each in covering_names(path)}
    nearest = get_close_matches(name, known, 1, cutoff=0)
    return f"; the nearest is {quoted(nearest[0])}" if nearest else ""


class NameChoice:
    """`obs` covers every field that is nested in it, and `obs.front` one.

    It notes which fields it is asked about, so that a mistyped name can be refused afterwards.
    """

    def __init__(self, flag: str, names: Iterable[str]) -> None:
        self._flag = flag
        self._names = set(names)
        self.unused = set(self._names)
        self._known: dict[FieldPath, None] = {}

    def __contains__(self, path: FieldPath) -> bool:
        if not self._names:
            return False
        if self.unused:
            self._known[path] = None
        covering = self._names.intersection(covering_names(path))
        self.unused -= covering
        return bool(covering)

    def refuse_unused(self) -> None:
        if self.unused:
            name, listed = min(self.unused), map(path_name, islice(self._known, _LISTED))
            known = printable(", ".join(listed), 300) or "none"
            hint = nearest_hint(name, self._known)
            raise UsageError(f"{self._flag} {quoted(name)} is no field. There are {known}{hint}")

"""Repeats, overlaps and gaps among a folder's parts, for `verify`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from collector.dataset.taken import scratch_database
from collector.trajectory import Trajectory
from collector.trajectory.coverage import Coverage, PartSpan

EXAMPLES = 10  # of each kind


class Survey:
    """Call `add` with every part, and then `report`.

    Their spans wait in a database, and memory holds those of one episode at a time.
    """

    def __init__(self, *, whole_folder: bool) -> None:
        """One file alone has no gaps to speak of: the other steps are in other files."""
        self._kinds = ("repeats", "overlaps", "gaps") if whole_folder else ("repeats", "overlaps")
        self._db = scratch_database()
        self._db.execute(f"CREATE TABLE parts (id TEXT, file TEXT, {', '.join(PartSpan._fields)})")

    def add(self, part: Trajectory, file: str) -> None:
        row = (part.id, file, *PartSpan.of(part))
        self._db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def keep_only(self, files: Iterable[str]) -> None:
        """Forget the parts of other files, which `compact` has replaced since they were shown."""
        self._db.execute("CREATE TABLE kept (file TEXT PRIMARY KEY)")
        self._db.executemany("INSERT INTO kept VALUES (?)", zip(files))
        self._db.execute("DELETE FROM parts WHERE file NOT IN kept")

    def report(self) -> dict[str, Any]:
        """For each kind, its `count` and some `examples`."""
        report: dict[str, Any] = {kind: {"count": 0, "examples": []} for kind in self._kinds}
        rows = self._db.execute("SELECT * FROM parts ORDER BY id, rowid")
        for id_, group in groupby(rows, itemgetter(0)):
            for kind, example in _findings([(row[1], PartSpan(*row[2:])) for row in group]):
                if found := report.get(kind):
                    found["count"] += 1
                    if found["count"] <= EXAMPLES:
                        found["examples"].append({"id": id_, **example})
        return report

    def close(self) -> None:
        self._db.close()


def _findings(stored: list[tuple[str, PartSpan]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of one episode's parts, each with its file's name, in the order of the files."""
    spans = [span for _, span in stored]
    steps, seen = Coverage(), set()
    for (file, span), start in zip(stored, steps.starts(spans), strict=True):
        example = {"first_step": start, "length": span.length, "file": file}
        new = sum(b - a for a, b in steps.add_steps(start, start + span.length))
        if (cut := (start, span.length, span.last)) in seen:
            yield "repeats", example
        elif new < span.length:
            yield "overlaps", example
        seen.add(cut)
    whole = Coverage()
    whole.add(spans)
    for start, stop in whole.gaps()[:1]:
        yield "gaps", {"first_step": start, "length": stop - start}

"""Which parts a folder holds. Each commit stores this with its files, to hold each part once.

A record comes again when a collector was killed between its commit and its checkpoint. It also does
when another collector has taken over the folder, or a spool was restored from a copy, so the latest
writers are remembered even when this collector has no more need of them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from collector.trajectory.ranges import Ranges, limit_runs, runs_of
from collector.wire.part_set import PartSet

REMEMBERED_WRITERS = 4096
MAX_RUNS = 200_000


def _parse(state: object) -> PartSet:
    """A `FolderWriter` may have left a state of another kind."""
    parts = PartSet()
    for writer, runs in state.items() if isinstance(state, dict) else ():
        if type(writer) is bytes:
            # Release 0.1.0 stored only the highest number, which proves nothing about the rest.
            with suppress(TypeError, ValueError):
                checked = Ranges([(runs, runs)] if type(runs) is int else runs)
                parts.add((writer, *run) for run in checked.runs())
    return parts


def _pack(parts: PartSet) -> dict[bytes, list[tuple[int, int]]]:
    return {writer: numbers.runs() for writer, numbers in parts.by_writer.items()}


class StoredRecords:
    """The parts that are in the folder, or in its open files.

    Annotations count as parts. They commit first, with a state that lists only those of them that
    the folder's own state may lack.
    """

    def __init__(self, state: object, annotations_state: object = None) -> None:
        self._parts, self._annotations = _parse(state), _parse(annotations_state)
        self._parts.add(self._annotations)

    def new_parts(self, writer: bytes, seqs: Sequence[int]) -> list[range]:
        """The places among these numbers of the parts that are not in the folder."""
        return self._parts.places_missing(writer, seqs)

    def add(self, writer: bytes, seqs: Sequence[int], *, are_annotations: bool = False) -> None:
        runs = [(writer, run.start, run.stop - 1) for run in runs_of(seqs)]
        self._parts.add(runs)
        if are_annotations:
            self._annotations.add(runs)

    def forget_old(self, is_needed: Callable[[bytes], bool]) -> None:
        by_writer = self._parts.by_writer  # the one that was added to longest ago is first
        old = islice(by_writer, max(0, len(by_writer) - REMEMBERED_WRITERS))
        for writer in [writer for writer in old if not is_needed(writer)]:
            del by_writer[writer]
        limit_runs(by_writer.values(), MAX_RUNS)

    def take_states(self) -> tuple[object, object]:
        """The two states of a commit. If that fails, start again from those that are stored."""
        annotations, self._annotations = self._annotations, PartSet()
        return _pack(self._parts), _pack(annotations)

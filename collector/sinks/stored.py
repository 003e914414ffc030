"""Which parts a folder holds. Each commit stores this with its files, to hold each part once.

A record comes again when a collector was killed between its commit and its checkpoint. It also does
when another collector has taken over the folder, or a spool was restored from a copy, so the latest
writers are remembered even when this collector has no more need of them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from collector.trajectory.ranges import Ranges, limit_runs

REMEMBERED_WRITERS = 4096
MAX_RUNS = 200_000


def _parse(state: object) -> dict[bytes, Ranges]:
    """A `FolderWriter` may have left a state of another kind."""
    writers = {}
    for writer, runs in state.items() if isinstance(state, dict) else ():
        if type(writer) is bytes:
            # Release 0.1.0 stored only the highest number, which proves nothing about the rest.
            with suppress(TypeError, ValueError):
                writers[writer] = Ranges([(runs, runs)] if type(runs) is int else runs)
    return writers


def _pack(writers: dict[bytes, Ranges]) -> dict[bytes, list[tuple[int, int]]]:
    return {writer: numbers.runs() for writer, numbers in writers.items()}


class StoredRecords:
    """For each writer, the numbers of its parts that are in the folder, or in its open files.

    Annotations count as parts. They commit first, with a state that lists only those of them that
    the folder's own state may lack.
    """

    def __init__(self, state: object, annotations_state: object = None) -> None:
        self._writers = _parse(state)  # the one that was added to longest ago first
        self._annotations = _parse(annotations_state)
        for writer, numbers in self._annotations.items():
            for first, last in numbers.runs():
                self.add(writer, range(first, last + 1))

    def new_parts(self, writer: bytes, seqs: Sequence[int]) -> list[range]:
        """The places among these numbers of the parts that are not in the folder."""
        numbers = self._writers.get(writer)
        return [range(len(seqs))] if numbers is None else numbers.places_missing(seqs)

    def add(self, writer: bytes, seqs: Sequence[int], *, are_annotations: bool = False) -> None:
        writers = self._writers
        numbers = writers[writer] = writers.pop(writer) if writer in writers else Ranges()
        numbers.add_all(seqs)
        if are_annotations:
            self._annotations.setdefault(writer, Ranges()).add_all(seqs)

    def forget_old(self, is_needed: Callable[[bytes], bool]) -> None:
        old = islice(self._writers, max(0, len(self._writers) - REMEMBERED_WRITERS))
        for writer in [writer for writer in old if not is_needed(writer)]:
            del self._writers[writer]
        limit_runs(self._writers.values(), MAX_RUNS)

    def take_states(self) -> tuple[object, object]:
        """The two states of a commit. If that fails, start again from those that are stored."""
        annotations, self._annotations = self._annotations, {}
        return _pack(self._writers), _pack(annotations)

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


class StoredRecords:
    """For each writer, the numbers of its parts that are in the folder, or in its open files."""

    def __init__(self, state: object) -> None:
        """From a commit's `state`. A `FolderWriter` may have left one of another kind."""
        self._writers: dict[bytes, Ranges] = {}  # the one that was added to longest ago first
        for writer, runs in state.items() if isinstance(state, dict) else ():
            if type(writer) is bytes:
                # Release 0.1.0 stored only the highest number, which proves nothing about the rest.
                with suppress(TypeError, ValueError):
                    self._writers[writer] = Ranges([(runs, runs)] if type(runs) is int else runs)

    def new_parts(self, writer: bytes, seqs: Sequence[int]) -> list[range]:
        """The places among these numbers of the parts that are not in the folder."""
        numbers = self._writers.get(writer)
        return [range(len(seqs))] if numbers is None else numbers.places_missing(seqs)

    def add(self, writer: bytes, seqs: Sequence[int]) -> None:
        writers = self._writers
        numbers = writers[writer] = writers.pop(writer) if writer in writers else Ranges()
        numbers.add_all(seqs)

    def forget_old(self, is_needed: Callable[[bytes], bool]) -> None:
        old = islice(self._writers, max(0, len(self._writers) - REMEMBERED_WRITERS))
        for writer in [writer for writer in old if not is_needed(writer)]:
            del self._writers[writer]
        limit_runs(self._writers.values(), MAX_RUNS)

    def state(self) -> dict[bytes, list[tuple[int, int]]]:
        return {writer: numbers.runs() for writer, numbers in self._writers.items()}

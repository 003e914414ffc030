"""What a learner has committed of one lane's parts, kept in the spool's checkpoint.

That checkpoint is the spool's own, and not the learner's. Without this it knows only each writer's
first pending record. A restart would then bring back all that was settled after that record, and a
checkpointed learner would train on it twice.
"""

import asyncio
from collections.abc import Callable, Iterable

from collector.spool.checkpoint import SavedCommits
from collector.spool.store import Spool
from collector.trajectory.ranges import limit_runs
from collector.wire.news import SOURCE_BYTES, FeedCommit
from collector.wire.part_set import PartSet, pack_runs, parse_runs

MAX_RUNS = 65_536  # past this the lowest are forgotten, and may come again after a restart


class Commits:
    """The parts that were committed, for as long as a restart could bring them back."""

    def __init__(self, spool: Spool) -> None:
        self.source = spool.host.random.randbytes(SOURCE_BYTES)
        self.number = 0
        self.parts = PartSet()
        self._spool = spool
        self._waiting: list[asyncio.Event] = []  # for the next checkpoint
        spool.note_change()

    def restore(self, saved: Iterable[SavedCommits]) -> None:
        """From the lane as it was saved. A lane that inherits several goes on as the first."""
        for each in reversed([each for each in saved if each.source]):
            self.source, self.number = each.source, each.number
            self.parts.add(parse_runs(each.runs))

    async def store(self, commit: FeedCommit) -> None:
        """Takes effect at once, and returns when it is durable. Raises `BadMessage`."""
        self.parts.add(parse_runs(commit.runs))
        self.number = max(self.number, commit.number)
        self._waiting.append(stored := asyncio.Event())
        self._spool.ask_for_checkpoint()
        await stored.wait()

    def snapshot(
        self, is_pending: Callable[[bytes], bool]
    ) -> tuple[SavedCommits, Callable[[], None]]:
        """What a checkpoint keeps, and what to call once that is durable."""
        by_writer, waiting = self.parts.by_writer, self._waiting.copy()
        for writer in [writer for writer in by_writer if not is_pending(writer)]:
            del by_writer[writer]
        limit_runs(by_writer.values(), MAX_RUNS)

        def saved() -> None:
            for stored in waiting:
                stored.set()
            self._waiting = [each for each in self._waiting if not each.is_set()]

        return SavedCommits(self.source, self.number, pack_runs(self.parts)), saved

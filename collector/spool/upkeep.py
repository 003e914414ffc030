"""Keeps the spool small: checkpoint, then unlink; copy stragglers forward; forget writers."""

import asyncio
import logging
from collections.abc import Callable

from collector.limits import KIB
from collector.spool.checkpoint import Checkpoint, CheckpointWriter, SavedLane
from collector.spool.entry import Segment
from collector.spool.store import Spool

_ROUND_SECONDS = 1.0
_LEAST_PAUSE_SECONDS = 0.02
_WORTH_RECLAIMING_BYTES = 64 * KIB  # below this, an idle segment stays open for the next record
# Copy a segment forward when no more than this share of it is pending.
_SPARSE, _SPARSE_WHEN_SHORT = 0.25, 0.875

# Gives each lane's state, and a function to call once that is durable.
Snapshot = Callable[[], tuple[dict[str, SavedLane], Callable[[], None]]]

log = logging.getLogger(__name__)


class Upkeep:
    """Decides when to write a checkpoint, and which segments to free or to copy forward.

    A segment is unlinked only after a durable checkpoint that shows all its records as settled.
    """

    def __init__(self, spool: Spool, snapshot: Snapshot, forget_seconds: float) -> None:
        self.forget_seconds = forget_seconds
        self.problem: str | None = None  # why the last checkpoint failed
        self._spool, self._snapshot = spool, snapshot
        self._checkpoints = CheckpointWriter(spool.host.fs, spool.directory)
        self._worker = spool.host.worker("checkpoint")
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        spool, loop = self._spool, asyncio.get_running_loop()
        next_round = loop.time() + _ROUND_SECONDS
        while True:
            await spool.upkeep_wanted(next_round - loop.time())
            if loop.time() >= next_round - _LEAST_PAUSE_SECONDS:
                next_round = loop.time() + _ROUND_SECONDS
                spool.next_round(self.forget_seconds)
            elif not (spool.is_short or spool.is_checkpoint_awaited or self._settled()):
                continue
            if await self.checkpoint():
                await self._compact()
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)

    async def checkpoint(self, *, closing: bool = False) -> bool:
        """Save the lanes' progress and free what it allows. False if the disk refuses."""
        try:
            async with self._turn:
                await self._checkpoint(closing)
        except OSError as error:
            if not self.problem:
                log.error("cannot write the spool's checkpoint, and will keep trying: %s", error)
            self.problem = (
                "cannot write the spool's checkpoint, so no space is freed: "
                f"{error.strerror or error}"
            )
        else:
            if self.problem:
                log.info("the spool's checkpoint can be written again")
            self.problem = None
        return self.problem is None

    def close(self) -> None:
        self._worker.close()

    async def _checkpoint(self, closing: bool) -> None:
        spool = self._spool
        await spool.end_segment_if(self._is_settled if closing else self._should_end)
        # The segments and the checkpoint are chosen at one instant, so that it covers them.
        settled = self._settled()
        if not (spool.has_changed or settled):
            return
        lanes, saved = self._snapshot()
        checkpoint = spool.checkpoint(lanes)
        try:
            await self._save_then_unlink(checkpoint, settled)
        except BaseException:  # a cancellation too: the closing checkpoint must not be skipped
            spool.note_change()
            raise
        saved()

    async def _save_then_unlink(self, checkpoint: Checkpoint, settled: list[Segment]) -> None:
        await self._worker.run(self._checkpoints.write, checkpoint)
        await self._spool.unlink(settled)

    def _settled(self) -> list[Segment]:
        return list(filter(self._is_settled, self._spool.closed_segments()))

    def _should_end(self, active: Segment) -> bool:
        spool = self._spool
        if spool.is_short:  # no write may come to end a full one, and only then can it be compacted
            return not active.entries or (active.size >= spool.segment_bytes and not spool.problem)
        is_worth_it = active.size >= _WORTH_RECLAIMING_BYTES and self._is_sparse(active, _SPARSE)
        return is_worth_it and spool.is_old(active)

    @staticmethod
    def _is_settled(segment: Segment) -> bool:
        return not segment.entries

    @staticmethod
    def _is_sparse(segment: Segment, share: float) -> bool:
        return segment.live_bytes <= segment.size * share

    async def _compact(self) -> None:
        spool = self._spool
        closed = [s for s in spool.closed_segments() if s.entries]
        waste = sum(s.size - s.live_bytes for s in closed)
        if spool.problem or waste < min(_WORTH_RECLAIMING_BYTES, spool.segment_bytes):
            return
        urgent = spool.is_short and waste > 2 * spool.segment_bytes
        budget, share = spool.segment_bytes, _SPARSE_WHEN_SHORT if urgent else _SPARSE
        for source in sorted(closed, key=lambda s: s.live_bytes / s.size):
            if budget <= 0 or not self._is_sparse(source, share):
                break
            # A sink is probably still on its way through a young one.
            if urgent or spool.is_old(source):
                budget -= source.live_bytes
                try:
                    await spool.copy_forward(source)
                except OSError as error:
                    log.error("cannot read the spool: %s", error)
                    return

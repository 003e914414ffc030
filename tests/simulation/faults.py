"""Mistakes to plant in the real code, one at a time. A simulation that misses one proves little."""

from unittest.mock import patch

from collector.formats.folder.commit import Committer
from collector.service.backlog import Backlog
from collector.service.commits import Commits
from collector.service.ingest import Ingest
from collector.service.lane import Lane
from collector.sinks.stored import StoredRecords
from collector.spool.log import LogWriter
from collector.spool.upkeep import Upkeep
from collector.spool.writers import Writers
from collector.trajectory.ranges import Ranges, runs_of
from collector.wire.part_set import parse_runs
from tests.simulation.trainer import Trainer


def _rename_then_record(self, state):
    commit = self._next_commit(state)
    self.sync_directory()
    self.rename_files(commit.renames)
    self.write_record(commit)
    self.last, self._digests = commit, []


async def _unlink_then_save(self, checkpoint, settled):
    await self._spool.unlink(settled)
    await self._worker.run(self._checkpoints.write, checkpoint)


def _ack_at_once(self, link, record):
    link.settle(link.received + 1, link.received + record.count)
    link.freed += record.count
    link.freed_bytes += len(record.data)
    self.owe_ack(link)


def _above(highest, seqs, places):
    return runs_of([place for run in places for place in run if seqs[place] > highest])


def _above_the_highest(self, writer, seqs):
    return _above(writer.stored.highest, seqs, _new_parts(self, writer, seqs))


def _above_the_folders_highest(self, writer, seqs):
    highest = self._parts.by_writer.get(writer, Ranges()).highest
    return _above(highest, seqs, [range(len(seqs))])


def _settle_whole_blocks(self, key, parts=None):
    return _settle(self, key)


async def _commit_then_save(self, feed, model):
    model["feed"] = feed.state_dict()
    await self._commit(feed, model["feed"])
    await self._save(model)


def _restore_without_parts(self, saved):
    _restore(self, [each._replace(runs=b"") for each in saved])


async def _confirm_at_once(self, commit):
    self.parts.add(parse_runs(commit.runs))
    self.number = max(self.number, commit.number)
    self._spool.ask_for_checkpoint()


def _states_without_annotations(self):
    return _take_states(self)[0], {}


_new_parts, _settle = Writers.new_parts, Backlog.settle
_restore, _take_states = Commits.restore, StoredRecords.take_states

FAULTS = {
    "ack-before-sync": (LogWriter, "_sync", lambda self, file: None),
    "no-directory-sync": (LogWriter, "_sync_name", lambda self: None),
    "rename-before-commit-record": (Committer, "commit", _rename_then_record),
    "unlink-before-checkpoint": (Upkeep, "_save_then_unlink", _unlink_then_save),
    "dedupe-state-forgotten": (Writers, "save", lambda self, now: {}),
    "early-ack-of-duplicate": (Ingest, "_on_duplicate", _ack_at_once),
    "high-water-mark-in-the-spool": (Writers, "new_parts", _above_the_highest),
    "high-water-mark-in-a-folder": (StoredRecords, "new_parts", _above_the_folders_highest),
    "folder-forgets-too-soon": (Lane, "may_come_again", lambda self, writer: False),
    "block-settled-by-one-part": (Backlog, "settle", _settle_whole_blocks),
    "folder-forgets-annotations": (StoredRecords, "take_states", _states_without_annotations),
    "commit-before-save": (Trainer, "_checkpoint", _commit_then_save),
    "spool-forgets-commits": (Commits, "restore", _restore_without_parts),
    "commit-confirmed-before-sync": (Commits, "store", _confirm_at_once),
}


def planted(name):
    return patch.object(*FAULTS[name])

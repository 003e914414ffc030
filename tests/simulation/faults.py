"""Mistakes to plant in the real code, one at a time. A simulation that misses one proves little."""

from unittest.mock import patch

from collector.formats.folder.commit import Committer
from collector.service.ingest import Ingest
from collector.service.lane import Lane
from collector.sinks.stored import StoredRecords
from collector.spool.log import LogWriter
from collector.spool.upkeep import Upkeep
from collector.spool.writers import Writers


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
    link.settle(link.received + 1, link.received + 1)
    link.freed += 1
    link.freed_bytes += len(record.data)
    self.owe_ack(link)


def _at_or_below_the_highest(self, writer, seq):
    return _is_duplicate(self, writer, seq) or bool(writer.stored.runs(1, seq))


def _folder_has_a_higher(self, key):
    return key[0] in self._writers and bool(self._writers[key[0]].runs(1, key[1]))


_is_duplicate = Writers.is_duplicate

FAULTS = {
    "ack-before-sync": (LogWriter, "_sync", lambda self, file: None),
    "no-directory-sync": (LogWriter, "_sync_name", lambda self: None),
    "rename-before-commit-record": (Committer, "commit", _rename_then_record),
    "unlink-before-checkpoint": (Upkeep, "_save_then_unlink", _unlink_then_save),
    "dedupe-state-forgotten": (Writers, "save", lambda self, now: {}),
    "early-ack-of-duplicate": (Ingest, "_on_duplicate", _ack_at_once),
    "high-water-mark-in-the-spool": (Writers, "is_duplicate", _at_or_below_the_highest),
    "high-water-mark-in-a-folder": (StoredRecords, "__contains__", _folder_has_a_higher),
    "folder-forgets-too-soon": (Lane, "may_come_again", lambda self, writer: False),
}


def planted(name):
    return patch.object(*FAULTS[name])

"""Mistakes to plant in the real code, one at a time. A simulation that misses one proves little."""

from unittest.mock import patch

from collector.files.commit import Committer
from collector.service.ingest import Ingest
from collector.spool.log import LogWriter
from collector.spool.upkeep import Upkeep
from collector.spool.writers import Writers


def _rename_then_record(self, state):
    commit = self._next_commit(state)
    self.sync_directory()
    self.rename_files(commit.renames)
    self.write_record(commit)
    self.last, self._digests = commit, []


async def _unlink_then_save(self, checkpoint, victims):
    await self._spool.unlink(victims)
    await self._worker.run(self._checkpoints.write, checkpoint)


def _ack_at_once(self, link, record):
    link.settle(link.received + 1, link.received + 1)
    link.freed += 1
    link.freed_bytes += len(record.data)
    self.owe_ack(link)


FAULTS = {
    "ack-before-sync": (LogWriter, "_sync", lambda self, file: None),
    "no-directory-sync": (LogWriter, "_sync_name", lambda self: None),
    "rename-before-commit-record": (Committer, "commit", _rename_then_record),
    "unlink-before-checkpoint": (Upkeep, "_save_then_unlink", _unlink_then_save),
    "dedupe-state-forgotten": (Writers, "save", lambda self, now: {}),
    "early-ack-of-duplicate": (Ingest, "_on_duplicate", _ack_at_once),
}


def planted(name):
    return patch.object(*FAULTS[name])

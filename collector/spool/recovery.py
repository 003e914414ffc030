"""Reads a spool back after any stop, and makes what it found durable. It decodes no payload."""

import logging
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from collector.errors import DamagedData
from collector.spool import segment
from collector.spool.checkpoint import Checkpoint, SavedWriter, read_checkpoint
from collector.spool.entry import Entry, Segment
from collector.storage.filesystem import FileSystem, read_file
from collector.trajectory.ranges import Ranges

QUARANTINE = "quarantine"
_QUARANTINED_FILES = 32
_JUST_HEARD = SavedWriter([], 0.0, False)

log = logging.getLogger(__name__)


@dataclass
class Recovered:
    checkpoint: Checkpoint
    checkpoint_lost: bool = False  # then every entry is pending for every lane
    segments: list[Segment] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # those pending for some lane, by serial
    writers: dict[bytes, SavedWriter] = field(default_factory=dict)
    last_serial: int = 0
    damaged_records: int = 0  # a block counts by its parts


def recover(fs: FileSystem, directory: Path) -> Recovered:
    try:
        state = Recovered(read_checkpoint(fs, directory) or Checkpoint())
    except DamagedData as error:
        log.error("%s: sinks get all that the spool holds again, so expect repeats", error)
        state = Recovered(Checkpoint(), checkpoint_lost=True)
    checkpoint = state.checkpoint
    state.writers, state.last_serial = dict(checkpoint.writers), checkpoint.through
    entries: dict[int, Entry] = {}
    found: defaultdict[bytes, Ranges] = defaultdict(Ranges)
    for name in fs.list(directory):
        if (number := segment.number_of(name)) is None:
            continue
        scan = _repair(fs, directory, number, state)
        state.segments.append(current := Segment(number, scan.end))
        for offset, serial, arrived, route, record in scan.found:
            writer = record.writer
            found[writer].add_all(record.seqs)
            if serial > checkpoint.through:
                state.last_serial = max(state.last_serial, serial)
                state.writers[writer] = _JUST_HEARD
            elif not any(
                checkpoint.is_pending(s, writer, serial) for s in checkpoint.lanes.values()
            ):
                continue
            if original := entries.get(serial):  # it was copied forward
                original.segment.remove(original)
            state.writers.setdefault(writer, _JUST_HEARD)
            entries[serial] = Entry(serial, record, arrived, route)
            current.add(entries[serial], offset)
    fs.sync_directory(directory)
    state.entries = [entries[serial] for serial in sorted(entries)]
    _count_shortfalls(directory, state)
    _note_what_is_stored(state, found)
    return state


def _note_what_is_stored(state: Recovered, found: defaultdict[bytes, Ranges]) -> None:
    """After damage the checkpoint may name a record that is lost, so only the log counts."""
    saved = {} if state.damaged_records else state.checkpoint.writers
    for id, writer in state.writers.items():
        for run in saved[id].stored if id in saved else ():
            found[id].add(*run)
        state.writers[id] = writer._replace(stored=found[id].runs())


def _count_shortfalls(directory: Path, state: Recovered) -> None:
    kept = {each.number: each.live_parts for each in state.segments}
    for extent in state.checkpoint.shortfalls({each.number: each.size for each in state.segments}):
        lost = max(1, extent.parts - kept.get(extent.number, 0))
        state.damaged_records += lost
        path = directory / segment.file_name(extent.number)
        log.error("%s is missing or cut short: %d acknowledged parts are lost", path, lost)


def _repair(fs: FileSystem, directory: Path, number: int, state: Recovered) -> segment.Scan:
    path = directory / segment.file_name(number)
    data = read_file(fs, path)
    scan = segment.scan(number, data)
    for flaw in scan.damage:
        state.damaged_records += flaw.lost_parts
        loss = "what they held is lost" if flaw.lost_parts else "they held no record"
        log.error("%s: bytes %d to %d are damaged; %s", path, flaw.start, flaw.end, loss)
        _quarantine(fs, directory, f"{path.name}.{flaw.start}", data[flaw.start : flaw.end])
    if scan.end < len(data):
        log.info("%s: cut %d bytes of an unfinished write", path, len(data) - scan.end)
    with closing(fs.open(path, "update")) as file:
        if scan.end < len(data):
            file.truncate(scan.end)
        if scan.proven < scan.end:
            # What we read may be only in the page cache, and after a failed sync not even dirty.
            # Duplicates of it are about to be acknowledged, so it must be on disk first. That
            # goes for the last mark too: a hole there would pass for the start of a torn tail.
            start = max(0, scan.proven - segment.ENTRY_BYTES)
            file.write(start, [memoryview(data)[start : scan.end]])
        file.sync()
        if scan.proven < scan.end:
            with suppress(OSError):
                file.write(scan.end, [segment.mark(number, scan.end)])
    return scan


def _quarantine(fs: FileSystem, directory: Path, name: str, data: bytes) -> None:
    """Keep damaged bytes for a person to look at, if there is room."""
    folder = directory / QUARANTINE
    with suppress(OSError):
        fs.make_directory(folder)
        if len(fs.list(folder)) < _QUARANTINED_FILES:
            with closing(fs.open(folder / name, "create")) as file:
                file.write(0, [data])

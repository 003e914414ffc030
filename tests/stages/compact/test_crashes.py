"""`compact` dies at each of its disk calls, on a disk that keeps only what POSIX promises."""

import errno
import random
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest

from collector.dataset.store import ListedFile, Listing, UnreadFiles
from collector.dataset.stream import annotated_episodes
from collector.formats.folder.journal import JOURNAL
from collector.formats.folder.listing import ANNOTATIONS, committed_names
from collector.formats.folder.reader import StoredFile
from collector.formats.folder.writer import FolderWriter
from collector.stages.compact import commits
from collector.stages.compact.run import Compaction
from collector.trajectory import split
from collector.trajectory.annotations import Annotation
from tests.simulation.disk import Crash, Disk, Mount
from tests.support.trajectories import simple

FOLDER = Path("/data")
PARTS = [list(split(simple(number, steps=4), 48)) for number in range(4)]
# Each commit's episode and part numbers. Two commits are merged at a time, and episode 1 crosses.
COMMITS = [[(0, 0), (1, 0)], [(0, 1), (3, 0)], [(2, 0), (3, 1)], [(1, 1), (2, 1)]]
DROPPED = "actor-1"


class DiskStore:
    location = key = str(FOLDER)

    def __init__(self, disk, before=lambda operation, path: None):
        self.fs = Mount(disk, before)

    def listing(self, known=None):
        return Listing(self.files(""), self.files(f"{ANNOTATIONS}/"))

    def files(self, prefix):
        names = committed_names(FOLDER / prefix, fs=self.fs)
        data = self.fs.disk.files(FOLDER / prefix)
        return [ListedFile(self, prefix + name, len(data[name]), 0) for name in names]

    def read(self, name, offset, size):
        with closing(self.fs.open(FOLDER / name, "read")) as file:
            return file.read(offset, size)


@pytest.fixture
def new_disk(monkeypatch):
    def make(seed=0):
        disk = Disk(random.Random(seed))
        with FolderWriter(FOLDER, fs=Mount(disk)) as writer:
            for state, places in enumerate(COMMITS, 1):
                for episode, part in places:
                    writer.add(PARTS[episode][part])
                writer.annotate(Annotation(1, bytes(16), state, f"actor-{state - 1}", {"n": state}))
                writer.commit(state)
        return disk

    half = sum(file.size for file in DiskStore(make()).listing().episodes[3:])
    monkeypatch.setattr(commits, "MERGE_BYTES", half)
    return make


def content(disk):
    """The episodes, and how many steps are stored: a repeat or a leftover part would show there."""
    store = DiskStore(disk)
    episodes = annotated_episodes(UnreadFiles(store), lambda stream: stream.present(True))
    found = [(e.id, e.interrupted, e.steps["obs"].tobytes(), e.annotations) for e in episodes]
    files = (StoredFile(file.name, file.read_at, file.size) for file in store.files(""))
    return found, sum(head.length for file in files for _, heads in file.scan() for head in heads)


def compact_until(disk, call, failure=None):
    """Whether it got to its end. At that call it dies, or the call raises `failure`."""
    calls = count()

    def before(operation, path):
        if next(calls) == call:
            if failure:
                raise failure
            mount.alive = False

    mount = Mount(disk, before)
    with suppress(Crash, OSError):
        Compaction(DiskStore(disk), mount, [DROPPED]).run()
    return next(calls) <= call


def assert_finished(disk, after):
    assert compact_until(disk, 10**6)
    disk.lose_power(0)
    assert content(disk) == after
    listing = DiskStore(disk).listing()
    assert DROPPED.encode() not in b"".join(disk.files(FOLDER).values())
    for folder, files in zip((FOLDER, FOLDER / ANNOTATIONS), listing, strict=True):
        others = set(disk.files(folder)) - {Path(file.name).name for file in files}
        assert others <= {"_commit", JOURNAL, ".lock", ".compact.lock"}


@pytest.mark.parametrize("fault", ["kill", "power cut", "error"])
def test_at_every_disk_call(new_disk, fault):
    before = content(new_disk())
    after = [episode for episode in before[0] if episode[0] != DROPPED], before[1] - 4
    assert (len(before[0]), before[1]) == (4, 16)
    seen = set()
    for call in count():
        disk = new_disk(call)
        if compact_until(disk, call, OSError(errno.EIO, "failed") if fault == "error" else None):
            break
        if fault == "power cut":
            disk.lose_power(0.5)
        assert content(disk) in (before, after), call
        seen.add(content(disk) == after)
        compact_until(disk, disk.random.randrange(4, 20))  # the recovery dies too
        disk.lose_power()
        with FolderWriter(FOLDER, fs=Mount(disk)) as writer:
            assert writer.state == len(COMMITS)
        assert content(disk) in (before, after), call
        assert_finished(disk, after)
    assert (call > 80, seen) == (True, {False, True})


@pytest.mark.parametrize("seed", range(8))
def test_recovery_does_not_trust_a_journal_that_was_never_synced(new_disk, seed):
    def die_after(operation, ending, times):
        def before(*call):
            mount.alive = len(done) < times
            done.extend([call] if call[0] == operation and call[1].name.endswith(ending) else [])

        mount, done = Mount(disk, before), []
        with pytest.raises(Crash):
            Compaction(DiskStore(disk), mount).run()

    want = content(disk := new_disk(seed))
    die_after("rename", f"{JOURNAL}.tmp", times=2)  # that one hides the old files
    die_after("unlink", ".arrow", times=2)
    disk.lose_power(0.5)
    assert content(disk) == want


def test_a_sink_restarts_and_commits_between_any_two_calls(new_disk):
    disk, added = new_disk(), []

    def restart_and_commit(operation, path):
        with FolderWriter(FOLDER, fs=Mount(disk)) as writer:
            assert writer.state == len(COMMITS) + len(added)
            added.append(simple(len(added), steps=1, actor_id="new"))
            writer.add(added[-1])
            writer.commit(writer.state + 1)

    report = Compaction(DiskStore(disk), Mount(disk, restart_and_commit)).run()
    episodes, steps = content(disk)
    assert report["episodes_joined"] > 0
    assert [episode[0] for episode in episodes[4:]] == [episode.id for episode in added]
    assert steps == 16 + len(added)


def test_a_listing_that_races_with_compact_has_each_part_once(new_disk):
    want = DiskStore(new_disk()).files("")
    for call in count():
        disk, ended = new_disk(), []

        def compact_first(operation, path, disk=disk, ended=ended, call=call):
            if operation == "list" and not ended:
                ended.append(compact_until(disk, call))

        names = [file.name for file in DiskStore(disk, compact_first).files("")]
        assert names == [file.name for file in DiskStore(disk).files("")]
        if ended == [True]:
            break
    assert len(names) < len(want)

import asyncio
import errno
import itertools
import os
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector.dataset.check import verify
from collector.errors import CollectorError, Unavailable, UsageError
from collector.formats.folder.writer import MAX_OPEN_FILES, FolderWriter
from collector.host import Host
from collector.sinks.files import FileSink
from collector.storage.filesystem import LOCAL
from collector.trajectory import Ragged, Trajectory
from tests.support.folders import KINDS, committed_files, flip_bit, read_files, write
from tests.support.outbox import WRITER, MemoryOutbox, records, running, until
from tests.support.trajectories import every_kind, simple


class InlineWorker:
    def __init__(self, name):
        pass

    def run(self, function, *arguments):
        future = asyncio.get_running_loop().create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self):
        pass


class Watched:
    """The disk, or one of its files. `before(name, arguments)` sees each call, and may raise."""

    def __init__(self, before, inner=LOCAL):
        self._before, self._inner = before, inner

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name != "close":
                self._before(name, arguments)
            if name in ("sync", "sync_directory"):  # no power is cut here, and they are slow
                return None
            result = getattr(self._inner, name)(*arguments, **options)
            return Watched(self._before, result) if name == "open" else result

        return call


def make(folder, kind="arrow", fs=LOCAL, **options):
    options = {name.replace("_", "-"): str(value) for name, value in options.items()}
    sink = FileSink(kind, folder, options, Host(fs=fs, worker=InlineWorker))
    sink.prepare()
    return sink


async def store(folder, given, kind="arrow", **options):
    """One life of a collector whose lane holds `given`."""
    sink, outbox = make(folder, kind, **options), MemoryOutbox(given, closed=True)
    try:
        await sink.run(outbox)
    finally:
        sink.close()
    return outbox


def stored_ids(folder):
    """With repeats, which `read` would hide."""
    return [part.id for part in read_files(committed_files(folder))]


async def fail_each_disk_call(top, kind, restart, given, after_failure, after_recovery):
    """Store `given()` again and again, each time in a new folder and with a later call failing.

    `after_failure` gets the folder and the `seq` of each settled part, and `after_recovery` the
    folder.
    """
    for failing in itertools.count(1):
        countdown = 0

        def fail(name, arguments):
            nonlocal countdown
            if (countdown := countdown - 1) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")

        folder = top / str(failing)
        sink = make(folder, kind, Watched(fail), roll_bytes=3000)
        outbox, countdown = MemoryOutbox(given(), closed=True), failing
        try:
            await sink.run(outbox)
        except OSError:
            outbox.give_back()
        else:
            sink.close()
            break
        after_failure(folder, {seq for _, seq in outbox.settled})
        assert verify(folder) == []
        if not restart:
            await sink.run(outbox)
        sink.close()
        if restart:  # with a lane that had no time for a checkpoint
            await store(folder, given(), kind, fs=Watched(fail))
        after_recovery(folder)
        assert verify(folder) == []
        assert not list(folder.rglob(".*.tmp"))
    assert failing > 40


@pytest.mark.parametrize(("kind", "restart"), [("arrow", False), ("arrow", True), ("csv", True)])
async def test_a_failure_at_any_disk_call_stores_each_part_once(tmp_path, kind, restart):
    sent = [replace(simple(n, 80), final={}) if n % 2 else simple(n, 80) for n in range(4)]

    def has_settled(folder, settled):
        assert {sent[seq - 1].id for seq in settled} <= set(stored_ids(folder))

    def has_all(folder):
        assert stored_ids(folder) == [trajectory.id for trajectory in sent]

    await fail_each_disk_call(tmp_path, kind, restart, lambda: records(sent), has_settled, has_all)


async def test_a_folder_that_is_replaced_under_an_open_file_loses_nothing(tmp_path):
    folder, old = tmp_path / "out", tmp_path / "old"

    def rotate(name, arguments):
        if name == "write" and list(folder.glob(".0*.tmp")) and not old.exists():
            folder.rename(old)
            folder.mkdir()

    sink = make(folder, fs=Watched(rotate))
    outbox = MemoryOutbox(records([simple(0)]), closed=True)
    with pytest.raises(Unavailable, match="was moved or removed"):
        await sink.run(outbox)
    outbox.give_back()
    await sink.run(outbox)
    sink.close()
    assert (stored_ids(folder), verify(folder)) == (["actor-0"], [])


async def test_a_commit_syncs_each_step_before_the_next(tmp_path):
    calls = []
    outbox = MemoryOutbox(records([simple()]), closed=True)
    outbox.report = lambda problem: calls.clear()
    outbox.delivered = lambda keys: calls.append("delivered")

    def note(name, arguments):
        if name.startswith("sync") or name == "rename":
            calls.append(name if name != "rename" else arguments[1].suffix or arguments[1].name)

    sink = make(tmp_path, fs=Watched(note))
    await sink.run(outbox)
    sink.close()
    data, record = ["sync", "sync_directory"], ["sync", "_commit", "sync_directory"]
    assert calls == [*data, *record, ".arrow", "sync_directory", "delivered"]


async def test_the_folder_stays_locked_until_a_cancelled_call_has_ended(tmp_path):
    entered, leave = threading.Event(), threading.Event()

    def hang(name, arguments):
        if name == "rename":
            entered.set()
            leave.wait(60)

    def is_free():
        try:
            FolderWriter(tmp_path).close()
        except CollectorError:
            return False
        return True

    sink = FileSink("arrow", tmp_path, {}, Host(fs=Watched(hang)))
    sink.prepare()
    async with running(sink, MemoryOutbox()):
        await until(entered.is_set)
    sink.close()
    assert not is_free()
    leave.set()
    await until(is_free)


async def test_nothing_is_settled_or_visible_before_the_roll(tmp_path):
    sink, outbox = make(tmp_path, roll_seconds=3600), MemoryOutbox(records([simple()]))
    async with running(sink, outbox) as task:
        await until(lambda: outbox.taken)
        assert (outbox.settled, stored_ids(tmp_path)) == ([], [])
        outbox.close()
        await task
    sink.close()
    assert stored_ids(tmp_path) == ["actor-0"]


async def test_it_commits_early_when_its_lane_cuts_a_wait_short(tmp_path):
    class Pressed(MemoryOutbox):
        async def take(self, count, size, timeout=None):
            return [] if self.taken else await super().take(count, size, timeout)

    sink, outbox = make(tmp_path, roll_seconds=3600), Pressed(records([simple()]))
    async with running(sink, outbox):
        await until(lambda: outbox.settled)
    sink.close()
    assert stored_ids(tmp_path) == ["actor-0"]


async def test_it_rolls_on_size(tmp_path):
    await store(tmp_path, records(simple(n, 1000) for n in range(40)), roll_bytes="100kB")
    sizes = [path.stat().st_size for path in committed_files(tmp_path)]
    assert len(sizes) >= 5
    assert max(sizes) < 300_000


async def test_many_layouts_keep_few_files_open(tmp_path):
    sent = [Trajectory(id=str(n), actor_id="a", steps={f"f{n}": np.ones(1)}) for n in range(200)]
    counts = []
    fs = Watched(lambda *_: counts.append(len(os.listdir("/dev/fd"))))
    await store(tmp_path, records(sent), fs=fs)
    assert max(counts) - min(counts) <= MAX_OPEN_FILES + 2
    assert stored_ids(tmp_path) == [trajectory.id for trajectory in sent]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_record_that_cannot_be_stored_is_rejected_alone(tmp_path, kind):
    text = Trajectory(id="t", actor_id="a", steps={"say": Ragged.of_strings("text", [b"\xff"])})
    hollow = np.zeros((1 << 24, 0))
    huge = Trajectory(id="h", actor_id="a", steps={f"f{n}": hollow for n in range(50)})
    outbox = await store(tmp_path, records([simple(0), text, huge, simple(1)]), kind)
    assert "'say' is not valid UTF-8" in outbox.rejected[WRITER, 2]
    assert "takes over" in outbox.rejected[WRITER, 3]
    assert stored_ids(tmp_path) == ["actor-0", "actor-1"]


async def test_csv_leaves_out_large_fields_and_counts_them(tmp_path, caplog):
    image, small = np.ones((2, 101), np.uint8), np.ones((2, 100), np.uint8)
    steps = {"image": image, "small": small, "pair": (image, np.arange(2))}
    given = Trajectory(id="x", actor_id="a", steps=steps, final={"image": image[0]})
    outbox = await store(tmp_path, records([given]), "csv", max_field_values=100)
    assert outbox.counts == {"fields_left_out": 3}
    assert [line.split("'")[1] for line in caplog.messages] == ["image", "pair.0", "final.image"]
    (got,) = collector.read(tmp_path)
    assert (list(got.steps), got.final) == (["small", "pair"], {})
    assert [list(column) for column in got.steps["pair"]] == [[None, None], [0, 1]]


@pytest.mark.parametrize(("compression", "small"), [("auto", 1), ("lz4", 1), ("none", 0)])
async def test_pixels_are_compressed(tmp_path, compression, small):
    frames = np.zeros((16, 210, 160, 3), np.uint8)
    given = Trajectory(id="x", actor_id="a", steps={"obs": frames})
    await store(tmp_path, records([given]), compression=compression)
    (path,) = committed_files(tmp_path)
    assert (path.stat().st_size < frames.nbytes / 20) == small
    assert np.array_equal(next(collector.read(path)).steps["obs"], frames)


async def test_a_damaged_commit_record_is_reported_and_costs_nothing(tmp_path, caplog):
    sent = [simple(0), every_kind()]
    await store(tmp_path, records(sent[:1]))
    flip_bit(tmp_path / "_commit", -1)
    outbox = await store(tmp_path, records(sent))
    assert outbox.counts == {"damaged_commit_records": 1}
    assert "_commit is damaged" in caplog.text
    assert [t.id for t in collector.read(tmp_path)] == ["actor-0", "every-kind"]
    assert verify(tmp_path) == []


async def test_it_adds_to_a_folder_that_an_import_wrote(tmp_path):
    with FolderWriter(tmp_path) as writer:
        writer.add(simple(0))
        writer.commit(state={"imported": "one"})
    await store(tmp_path, records([simple(1)]))
    assert stored_ids(tmp_path) == ["actor-0", "actor-1"]


async def test_it_makes_its_folder_again_if_that_is_removed(tmp_path):
    sink = make(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    await sink.run(MemoryOutbox(records([simple()]), closed=True))
    sink.close()
    assert stored_ids(tmp_path / "out") == ["actor-0"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("arrow", {"roll-second": "1"}, "did you mean roll-seconds"),
        ("arrow", {"roll-seconds": "nan"}, "roll-seconds is a number above 0"),
        ("arrow", {"roll-seconds": "soon"}, "roll-seconds is a number above 0"),
        ("arrow", {"roll-bytes": "big"}, "roll-bytes: 'big' is not a size"),
        ("arrow", {"roll-bytes": "0"}, "roll-bytes must be above 0"),
        ("arrow", {"compression": "gzip"}, "one of auto, zstd, lz4, none"),
        ("csv", {"compression": "zstd"}, "unknown option 'compression'"),
    ],
)
def test_a_bad_option_is_named_before_the_disk_is_touched(tmp_path, kind, options, message):
    with pytest.raises(UsageError, match=message):
        FileSink(kind, tmp_path / "out", options, Host())
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    def read_only(name, arguments):
        if name == "open" and arguments[1] == "create":
            raise OSError(errno.EACCES, "Permission denied")

    (tmp_path / "file").touch()
    with pytest.raises(CollectorError, match=r"cannot write to .*/file: it is a file"):
        make(tmp_path / "file")
    with pytest.raises(CollectorError, match=r"cannot write to .*/out: Permission denied"):
        make(tmp_path / "out", fs=Watched(read_only))
    with FolderWriter(tmp_path / "out"), pytest.raises(CollectorError, match="out is in use"):
        make(tmp_path / "out")
    with pytest.raises(UsageError, match="out holds arrow files"):
        make(write(tmp_path / "out", [simple()]), "csv")

"""A file sink keeps annotations as it keeps parts: durably, and each once."""

import errno
import itertools
import shutil

import pytest

from collector.dataset.annotations import rows_in
from collector.dataset.check import verify
from tests.sinks.test_files import Watched, make, store, stored_ids
from tests.support.folders import KINDS, annotation_files, annotations_in, flip_bit, listed
from tests.support.outbox import MemoryOutbox, annotations, records
from tests.support.trajectories import simple


def stored_seqs(folder):
    """With repeats, which `read` would hide."""
    return [row.seq for row in rows_in(listed(annotation_files(folder)))]


def scored_run():
    """One score comes before its episode, and one is replaced."""
    return [
        annotations([("actor-0", {"reward": 1})], first=1),
        *records([simple(0, 200), simple(1, 200)], first=2),
        annotations([("actor-1", {"reward": 2}), ("actor-1", {"reward": 3})], first=4),
    ]


SCORES = {"actor-0": {"reward": 1}, "actor-1": {"reward": 3}}


@pytest.mark.parametrize(("kind", "restart"), [("arrow", False), ("arrow", True), ("csv", True)])
async def test_a_failure_at_any_disk_call_stores_each_annotation_once(tmp_path, kind, restart):
    for failing in itertools.count(1):
        countdown = 0

        def fail(name, arguments):
            nonlocal countdown
            if (countdown := countdown - 1) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")

        folder = tmp_path / str(failing)
        sink = make(folder, kind, Watched(fail), roll_bytes=3000)
        outbox, countdown = MemoryOutbox(scored_run(), closed=True), failing
        try:
            await sink.run(outbox)
        except OSError:
            outbox.give_back()
        else:
            sink.close()
            break
        assert {seq for _, seq in outbox.settled} - {2, 3} <= set(stored_seqs(folder))
        assert verify(folder) == []
        if not restart:
            await sink.run(outbox)
        sink.close()
        if restart:  # with a lane that had no time for a checkpoint
            await store(folder, scored_run(), kind, fs=Watched(fail))
        assert (stored_seqs(folder), stored_ids(folder)) == ([1, 4, 5], list(SCORES))
        assert (annotations_in(folder), verify(folder)) == (SCORES, [])
        assert not list(folder.rglob(".*.tmp"))
    assert failing > 40


@pytest.mark.parametrize("kind", KINDS)
async def test_a_folder_without_annotations_has_no_trace_of_them(tmp_path, kind):
    await store(tmp_path, records([simple()]), kind)
    assert not (tmp_path / "_annotations").exists()


async def test_a_damaged_commit_record_of_annotations_costs_nothing(tmp_path, caplog):
    await store(tmp_path, scored_run()[:3])
    flip_bit(tmp_path / "_annotations" / "_commit", -1)
    outbox = await store(tmp_path, scored_run())
    assert outbox.counts == {"damaged_commit_records": 1}
    assert "_annotations/_commit is damaged" in caplog.text
    assert (annotations_in(tmp_path), verify(tmp_path)) == (SCORES, [])


@pytest.mark.parametrize("removed", ["out", "out/_annotations"])
async def test_annotations_in_an_open_file_outlive_the_removal_of_its_folder(tmp_path, removed):
    folder, removals = tmp_path / "out", [tmp_path / removed]

    def remove(name, arguments):
        if name == "write" and removals and list(folder.glob("_annotations/.0*.tmp")):
            shutil.rmtree(removals.pop())

    sink, outbox = make(folder, fs=Watched(remove)), MemoryOutbox(scored_run(), closed=True)
    with pytest.raises(Exception, match="was moved or removed"):
        await sink.run(outbox)
    outbox.give_back()
    await sink.run(outbox)
    sink.close()
    assert (annotations_in(folder), verify(folder)) == (SCORES, [])

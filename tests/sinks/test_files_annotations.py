"""A file sink keeps annotations as it keeps parts: durably, and each once."""

import shutil

import pytest

from collector.dataset.annotations import rows_in
from collector.dataset.check import verify
from tests.sinks.test_files import Watched, fail_each_disk_call, make, store, stored_ids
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
    def has_settled(folder, settled):
        assert settled - {2, 3} <= set(stored_seqs(folder))

    def has_all(folder):
        assert (stored_seqs(folder), stored_ids(folder)) == ([1, 4, 5], list(SCORES))
        assert annotations_in(folder) == SCORES

    await fail_each_disk_call(tmp_path, kind, restart, scored_run, has_settled, has_all)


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

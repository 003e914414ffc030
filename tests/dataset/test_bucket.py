"""Reading `s3://`, against MinIO. `tests/cli/test_urls.py` has the commands."""

import logging
import os
import pickle
import random
import signal
import traceback
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import collector
from collector import CollectorError, DamagedData, Dataset, Trajectory, UsageError
from collector.dataset import bucket_store, check, object_reader
from collector.dataset.locations import locate
from collector.dataset.range_cache import PAGE_BYTES, RangeCache
from collector.dataset.store import FileDeleted
from collector.errors import NewerFormat, Unavailable
from collector.formats.folder.listing import FileName
from collector.limits import KIB, MIB
from collector.storage.object_store import BucketUrl, ObjectStore
from tests.dataset.test_same_as_read import assert_same_as_read, random_annotations, with_reward
from tests.support.buckets import URL, objects_of, put, upload
from tests.support.folders import annotate, annotations_in, cut, write
from tests.support.gateway import Request
from tests.support.minio import BUCKET, KEY, SECRET
from tests.support.random_folders import random_parts, store
from tests.support.trajectories import assert_same, simple


def ids(episodes):
    return [episode.id for episode in episodes]


def delete(minio, name):
    """pyarrow then leaves an empty object in the name of the folder."""
    minio.files.delete_file(f"{BUCKET}/a/{name}")


def record_fetches(gateway):
    """A list that gains the name and the size of each range that is fetched from now on."""
    fetched = []

    def answer(request):
        response = request.forward()
        if request.command == "GET" and request.path.endswith(".arrow"):
            fetched.append((request.path.removeprefix(f"/{BUCKET}/a/"), len(response[2])))
        return response

    gateway.answer = answer
    return fetched


def noise(number, size):
    steps = {"x": np.random.default_rng(number).integers(0, 256, (8, size // 8), np.uint8)}
    return Trajectory(id=str(number), actor_id="a", steps=steps)


@pytest.mark.parametrize("seed", range(2))
def test_a_dataset_is_as_read_while_three_collectors_add_to_a_prefix(minio, tmp_path, seed):
    rng = random.Random(seed)
    parts = [with_reward(rng, part) for part in random_parts(rng)]
    for turn, uploader in enumerate([2, 0, 1, 0]):
        folder = tmp_path / str(uploader)
        store(folder, parts[turn::4], "arrow", batch_bytes=8 * KIB, commit_parts=200)
        annotate(folder, random_annotations(rng))
        assert_same_as_read(rng, upload(folder, uploader))


def test_an_episode_is_whole_and_comes_once_though_its_actor_moved(minio, tmp_path):
    upload(annotate(write(tmp_path / "new", [cut(3, 6, part=1, last=True)]), {"e": {"r": 2}}), 1)
    upload(write(tmp_path / "old", [cut(0, 3), simple(1)]), 2)
    upload(write(tmp_path / "new", [simple(1)]), 1)
    for episodes in (list(collector.read(URL)), list(Dataset(Path(URL)))):
        assert ids(episodes) == ["e", simple(1).id]
        assert (episodes[0].steps["t"].tolist(), episodes[0].interrupted) == ([*range(6)], False)
        assert episodes[0].annotations == {"r": 2}


def test_episodes_come_in_the_order_of_their_puts(minio, tmp_path):
    for number, uploader in enumerate([2, 1, 2, 0]):
        upload(write(tmp_path / str(uploader), [simple(number)]), uploader)
    assert ids(collector.read(URL)) == ids(map(simple, range(4)))


def test_2500_objects_list_completely_and_a_second_opening_fetches_only_what_is_new(
    minio, tmp_path, request, monkeypatch
):
    [(name, data)] = objects_of(write(tmp_path / "0", [simple(0)])).items()
    uploader, first = name[:16], FileName.parse(name[17:])
    copies = {f"{uploader}/{first._replace(commit=n)}": data for n in range(1, 2500)}
    last = objects_of(write(tmp_path / "last", [simple(1)])).popitem()[1]
    put(copies | {f"{uploader}/{first._replace(commit=2500)}": last}, threads=8)
    upload(annotate(tmp_path / "0", {simple(0).id: {"why": "x" * 300}}))
    monkeypatch.setattr(bucket_store, "server_name", lambda: "MinIO, directly or not")
    assert ids(Dataset(URL)) == ids(map(simple, range(2)))
    assert check.inspect(locate(URL))["files"] == 2501

    new = objects_of(annotate(write(tmp_path / "1", [simple(2)]), {simple(2).id: {"r": 1}}), 1)
    put(new)
    fetched = record_fetches(request.getfixturevalue("gateway"))
    data = Dataset(URL)
    assert (len(data), sorted(name for name, _ in fetched)) == (3, sorted(new))
    assert [e.annotations for e in data] == [{"why": "x" * 300}, {}, {"r": 1}]


def test_a_new_file_of_annotations_that_sorts_first_is_the_only_one_fetched(gateway, tmp_path):
    """Times of puts are in whole seconds on S3, so this is common."""

    def with_equal_times(request):
        status, headers, body = recording(request)
        start, *rest = body.split(b"<LastModified>")
        rest = [b"2020-01-01T00:00:00.000Z" + each[each.index(b"<") :] for each in rest]
        return status, headers, b"<LastModified>".join([start, *rest])

    fetched, recording = record_fetches(gateway), gateway.answer
    gateway.answer = with_equal_times
    upload(annotate(write(tmp_path / "1", [simple(0)]), {simple(0).id: {"a": "a" * 300}}), 1)
    Dataset(URL)
    put(new := objects_of(annotate(tmp_path / "0", {simple(0).id: {"b": "b" * 300}})))
    fetched.clear()
    data = Dataset(URL)
    assert [name for name, _ in fetched] == list(new)
    assert data[0].annotations == {"a": "a" * 300, "b": "b" * 300}

    # Two collectors' files now differ in nothing but their folder, and a stage must read both.
    for number in (2, 3):
        upload(write(tmp_path / str(number), [simple(number)]), number)
        assert collector.shard(URL, tmp_path / "shards")["num_records"] == number


def test_get_fetches_under_2_mib_and_a_stream_fetches_each_byte_about_once(gateway, tmp_path):
    episodes = [noise(number, 32 * KIB) for number in range(768)]
    [size] = map(len, objects_of(write(tmp_path / "0", episodes)).values())
    Dataset(upload(tmp_path / "0"))
    fetched = record_fetches(gateway)
    assert_same(Dataset(URL).get("300"), episodes[300])
    assert 0 < sum(size for _, size in fetched) < 2 * MIB < size / 10
    assert len(fetched) <= 4

    fetched.clear()
    assert_same(list(collector.read(URL)), episodes)
    assert sum(size for _, size in fetched) < 1.01 * size
    assert len(fetched) < 16  # for 24 batches


def test_the_cache_gives_the_objects_bytes_and_keeps_no_more_than_its_limit():
    rng, cache = random.Random(0), RangeCache(4 * PAGE_BYTES)
    objects = [rng.randbytes(size) for size in (10, 3 * PAGE_BYTES, 9 * PAGE_BYTES + 5)]
    for _ in range(300):
        data = objects[key := rng.randrange(3)]
        offset, size = rng.randrange(len(data)), rng.choice([0, 9, PAGE_BYTES, 6 * PAGE_BYTES])
        size = min(size, len(data) - offset)
        found = cache.read(key, lambda at, n, data=data: data[at : at + n], offset, size)
        assert found == data[offset : offset + size]
        assert sum(map(len, cache._pages.values())) <= 4 * PAGE_BYTES


def test_a_follower_waits_for_the_prefix_and_lists_only_what_is_new(gateway, tmp_path, caplog):
    follower = collector.read(URL, follow=True, timeout=30)
    assert f"waiting for {URL}" in caplog.text
    for number, uploader in enumerate([1, 0, 1]):
        folder = annotate(tmp_path / str(uploader), {simple(number).id: {"n": number}})
        upload(write(folder, [simple(number)]), uploader)
        gateway.requests.clear()
        episode = next(follower)
        assert (episode.id, episode.annotations) == (simple(number).id, {"n": number})
    listings = [path for _, path in gateway.requests if "list-type" in path]
    assert len(listings) == 6
    assert all("start-after" in path or "delimiter" in path for path in listings)


def test_half_a_commit_is_read_only_once_its_collector_seems_lost(minio, tmp_path, monkeypatch):
    parts = [simple(0), cut(3, 6, part=1, last=True), cut(0, 3)]
    *early, late = objects_of(write(tmp_path / "0", parts)).items()
    follower = collector.read(put(dict(early)), follow=True, timeout=30)
    assert ids(Dataset(URL)) == []
    with monkeypatch.context() as patch:
        patch.setattr(bucket_store, "UNFINISHED_COMMIT_SECONDS", 0)
        assert [e.interrupted for e in Dataset(URL)] == [False, True]
    put(dict([late]))
    assert [e.interrupted for e in (*Dataset(URL), next(follower), next(follower))] == [False] * 4


def test_objects_that_a_lifecycle_rule_deletes_are_left_out(minio, tmp_path, caplog):
    for number in range(3):
        upload(write(tmp_path / "0", [simple(number)]))
    Dataset(URL)
    before, reading = Dataset(URL), collector.read(URL)
    delete(minio, "_format")
    delete(minio, minio.names("a")[1])
    assert ids(Dataset(URL)) == ids(reading) == [simple(0).id, simple(2).id]
    assert "was deleted before it was read" in caplog.text
    with pytest.raises(FileDeleted, match=f"^{URL}/0+/0+2-"):
        before[1]


def test_damage_and_a_later_format_are_named(minio, tmp_path):
    [(name, data)] = objects_of(write(tmp_path / "0", [simple(0)])).items()
    for number, damaged in enumerate([b"", data[:-9], b"?" + data[1:]]):
        store = ObjectStore(BucketUrl("s3", BUCKET, str(number) * 3))
        store.create(name, damaged)
        with pytest.raises(DamagedData, match=f"^{store.url}/{name} is damaged"):
            Dataset(str(store.url))
    store.create("_format", b'{"version": 2}')
    with pytest.raises(NewerFormat, match="upgrade it"):
        collector.read(str(store.url))


def in_a_fork(work):
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(40)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_fork_and_its_own_fork_read_and_leave_their_parent_able_to(minio, tmp_path):
    for number in range(4):
        annotate(write(tmp_path / "0", [simple(number)]), {simple(number).id: {"n": number}})
    expected = annotations_in(upload(tmp_path / "0"))
    Dataset(URL)
    data = Dataset(URL)  # it has made requests, and has none of the bytes

    def child():
        assert_same(data[0], simple(0))
        in_a_fork(lambda: assert_same(data[1], simple(1)))
        object_reader._proxy._process.kill()  # another takes its place
        assert annotations_in(URL) == expected
        with pytest.raises(CollectorError, match="no such bucket"):
            Dataset("s3://other/a")

    in_a_fork(child)
    assert_same(data[2], simple(2))
    pickled = pickle.dumps(data)
    assert not any(text.encode() in pickled for text in (KEY, SECRET, minio.endpoint))
    assert_same(pickle.loads(pickled)[3], simple(3))


def test_a_reader_outlasts_an_outage_and_then_gives_up_with_the_cause(
    gateway, tmp_path, caplog, monkeypatch
):
    for number in range(2):
        upload(write(tmp_path / "0", [simple(number)]))
    reading, turns = collector.read(URL), count()
    faults = [lambda request: None, lambda request: request.refuse(503, "SlowDown")]
    gateway.answer = lambda request: [*faults, Request.forward][next(turns)](request)
    assert_same(next(reading), simple(0))
    assert "throttling requests (503 SlowDown): trying again" in caplog.text
    monkeypatch.setattr(bucket_store, "PATIENCE_SECONDS", 0.2)
    gateway.answer = faults[1]
    with pytest.raises(Unavailable, match="throttling"):
        next(reading)


def test_each_failure_names_its_cause_and_no_secret(gateway, tmp_path, monkeypatch, caplog):
    def failure(url=URL, **variables):
        with mock.patch.dict(os.environ, variables), pytest.raises(CollectorError) as caught:
            Dataset(url)
        shown = "".join(traceback.format_exception(caught.value, limit=0)) + caplog.text
        assert not any(text in shown for text in (KEY, SECRET, "hunter2", "127.0.0.1"))
        return str(caught.value)

    caplog.set_level(logging.DEBUG, "collector")
    monkeypatch.setattr(bucket_store, "OPENING_SECONDS", 0.2)
    upload(write(tmp_path / "0", [simple(0)]))
    [name, _] = gateway.minio.names("a")
    assert "AWS_SECRET_ACCESS_KEY is wrong" in failure(AWS_SECRET_ACCESS_KEY="hunter2")
    assert "does not know AWS_ACCESS_KEY_ID" in failure(AWS_ACCESS_KEY_ID="hunter2")
    assert "no such bucket" in failure("s3://other/a")
    assert "no collector has written to s3://runs/b" in failure("s3://runs/b")
    for near in (f"s3://{BUCKET}", f"{URL}/{name[:16]}/"):
        assert failure(near).endswith(f"did you mean {URL}?")
    for piece in (name, "_annotations"):
        assert "give the sink's own URL" in failure(f"{URL}/{piece}")
    gateway.answer = lambda request: request.refuse(403, "AccessDenied")
    assert "the keys do not allow it" in failure(AWS_SESSION_TOKEN="hunter2")
    gateway.minio.kill()
    assert "cannot be reached" in failure(AWS_ENDPOINT_URL=gateway.minio.endpoint)


@pytest.mark.parametrize("kind", [str, Path])
def test_urls_are_told_from_paths(kind):
    for scheme in ("s3", "gs", "az", "S3"):
        assert locate(kind(f"{scheme}://b/runs/a/")) == BucketUrl(scheme.lower(), "b", "runs/a")
    for path in ("s3/a", "runs3:/a", "runs/12:30/a"):
        assert locate(kind(path)) == Path(path)
    for before in (" ", "'", '"', "\ufeff", "arrow:", "arrow: "):
        with pytest.raises(UsageError, match="starts with s3://: remove"):
            locate(kind(f"{before}s3://b/a"))
    for url in ("s3://me:hunter2@b/a", "s3://b/a?key=hunter2", "https://me:hunter2@b/a"):
        with pytest.raises(UsageError) as caught:
            locate(kind(url))
        assert "hunter2" not in str(caught.value)

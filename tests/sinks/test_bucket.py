"""The `arrow:s3://` sink, against MinIO. `test_contract.py` has what it shares with other sinks."""

import asyncio
import json
import os
import re
import shutil
import threading
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import collector
from collector.errors import CollectorError, DamagedData, NewerFormat, Unavailable
from collector.host import Host
from collector.sinks.bucket import BucketSink
from collector.storage.filesystem import LocalFileSystem
from collector.storage.object_store import BucketUrl, ObjectStore
from tests.support.folders import flip_bit
from tests.support.gateway import Request
from tests.support.minio import BUCKET, KEY, SECRET, Minio
from tests.support.outbox import MemoryOutbox, annotations, block, records, running, until
from tests.support.processes import free_url, run, wait_for
from tests.support.trajectories import assert_same, simple

URL = BucketUrl("s3", BUCKET, "a")
SINK = f"arrow:{URL}?roll-seconds=0.05"
# Two files of episodes, and one of annotations.
EPISODES = [simple(0), replace(simple(1), final={}), simple(2)]
GIVEN = [*records(EPISODES), annotations([(EPISODES[0].id, {"reward": 1.0})], first=4)]


async def deliver(spool, given, url=URL, host=None, **options):
    """As a collector that starts, is given these from its spool, and stops."""
    sink = BucketSink(url, spool, options, host or Host())
    sink.prepare()
    outbox = given if isinstance(given, MemoryOutbox) else MemoryOutbox(given, closed=True)
    try:
        await sink.run(outbox)
    finally:
        sink.close()
        await until(lambda: sink._committer._lock is None)
    return outbox


def assert_each_once(minio, prefix="a"):
    for got, want in zip(minio.parts(prefix), EPISODES, strict=True):
        assert_same(got, want)
    assert minio.dataset(f"{prefix}/_annotations").to_table()["number"].to_pylist() == [1.0]


def staged(spool):
    return sorted((spool / "staging").rglob("*.arrow"))


def refuse_data(request):
    return request.refuse(503, "SlowDown") if request.puts_data else request.forward()


async def leave_staged(gateway, spool, given=GIVEN):
    gateway.answer, outbox = refuse_data, MemoryOutbox(given, closed=True)
    with pytest.raises(Unavailable, match="throttling"):
        await deliver(spool, outbox)
    assert not outbox.settled
    gateway.answer = Request.forward


async def test_objects_are_put_in_order_under_one_id_with_annotations_first(gateway, tmp_path):
    await deliver(tmp_path, GIVEN)
    assert_each_once(gateway.minio)
    await deliver(tmp_path, records([simple(3)], first=5))
    puts = [path for method, path in gateway.requests if method == "PUT" and ".arrow" in path]
    (uploader,) = ObjectStore(URL).folders("_annotations")
    uploader = uploader.removeprefix("_annotations/")
    assert [re.sub(r"-\w{8}\.arrow", "", path).replace(uploader, "ID") for path in puts] == [
        "/runs/a/_annotations/ID/0000000001-1of1",
        "/runs/a/ID/0000000001-1of2",
        "/runs/a/ID/0000000001-2of2",
        "/runs/a/ID/0000000002-1of1",
    ]
    assert json.loads(gateway.minio.get("a/_format")) == {"version": 1}
    assert staged(tmp_path) == []


async def test_what_comes_again_after_a_kill_is_settled_and_not_stored_again(minio, tmp_path):
    await deliver(tmp_path, GIVEN[1:])
    assert len((await deliver(tmp_path, GIVEN)).settled) == 4
    assert sorted(part.id for part in minio.parts("a")) == [t.id for t in EPISODES]


async def test_nothing_is_settled_and_two_commits_wait_while_a_put_does(gateway, tmp_path):
    let_through, sent = threading.Event(), [simple(n) for n in range(6)]
    gateway.answer = lambda r: (not r.puts_data or let_through.wait(60)) and r.forward()
    sink, outbox = BucketSink(URL, tmp_path, {"roll-bytes": "1"}, Host()), MemoryOutbox()
    sink.prepare()
    async with running(sink, outbox):
        outbox.put(records(sent))
        await until(lambda: len(staged(tmp_path)) == 2)
        await asyncio.sleep(0.2)
        assert (len(staged(tmp_path)), outbox.settled) == (2, [])
        let_through.set()
        await until(lambda: len(outbox.settled) == 6)
    sink.close()
    assert [part.id for part in gateway.minio.parts("a")] == [t.id for t in sent]


async def test_a_block_that_spans_commits_is_stored_once(minio, tmp_path, monkeypatch):
    monkeypatch.setattr("collector.sinks.files._CALL_EFFORT", 2000)
    sent = [simple(n) for n in range(30)]
    outbox = await deliver(tmp_path, [block(sent)], **{"roll-bytes": "1"})
    assert len(outbox.settled) == 30
    assert len(minio.names("a")) > 3
    assert [part.id for part in minio.parts("a")] == [t.id for t in sent]


@pytest.mark.parametrize("lands", ["before the retry", "after the retry", "during the retry"])
async def test_a_put_with_no_answer_is_stored_once(gateway, tmp_path, lands):
    late = []

    def answer(request):
        if request.puts_data and "2of2" in request.path:
            late.append(request)
            if len(late) == 1:
                return lands == "before the retry" and request.forward() and None
            if lands == "during the retry":
                late[0].forward()
        return request.forward()

    gateway.answer = answer
    with pytest.raises(Unavailable, match="connection to the server broke"):
        await deliver(tmp_path, GIVEN)
    if lands == "during the retry":
        with pytest.raises(Unavailable, match="came first"):
            await deliver(tmp_path, GIVEN)
    outbox = await deliver(tmp_path, reversed(GIVEN))
    assert late[0].forward()[0] == 412
    assert (len(outbox.settled), outbox.counts) == (4, {})
    assert_each_once(gateway.minio)


class Killed(Exception):
    pass


class DyingDisk(LocalFileSystem):
    """Nothing is renamed or removed after the first `changes` times."""

    def __init__(self, changes):
        self.left = changes

    def _change(self):
        self.left -= 1
        if self.left < 0:
            raise Killed

    def rename(self, source, target):
        self._change()
        super().rename(source, target)

    def unlink(self, path):
        self._change()
        super().unlink(path)


async def test_a_kill_at_any_step_on_the_disk_stores_each_part_once(minio, tmp_path):
    for changes in count(1):
        spool, url = tmp_path / str(changes), replace(URL, prefix=str(changes))
        try:
            await deliver(spool, GIVEN, url, Host(fs=DyingDisk(changes)))
        except Killed:
            assert len((await deliver(spool, GIVEN, url)).settled) == 4
            assert_each_once(minio, url.prefix)
            assert staged(spool) == []
        else:
            break
    assert changes > 12


@pytest.mark.parametrize(
    "harm",
    [
        lambda files: flip_bit(files[0], 1500),
        lambda files: files[0].unlink(),
        lambda files: files[1].unlink(),
        lambda files: [file.unlink() for file in files],
        lambda files: flip_bit(files[0].with_name("_uploaded"), 20),
    ],
    ids=["a flipped bit", "the first is gone", "the last is gone", "all are gone", "_uploaded"],
)
async def test_harm_to_waiting_files_has_their_parts_written_again(gateway, tmp_path, harm):
    await leave_staged(gateway, tmp_path)
    harm(staged(tmp_path))
    with pytest.raises(DamagedData, match="staging"):
        await deliver(tmp_path, GIVEN)
    await deliver(tmp_path, GIVEN)
    assert_each_once(gateway.minio)


@pytest.mark.parametrize("final", [simple(0).final, {}], ids=["same name", "other name"])
async def test_a_copy_of_a_spool_takes_an_id_of_its_own(minio, tmp_path, final):
    await deliver(tmp_path / "first", records([simple(0)]))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    await deliver(tmp_path / "first", records([simple(1)], first=2))
    outbox = await deliver(tmp_path / "copy", records([replace(simple(2), final=final)], b"x" * 16))
    assert outbox.counts == {"uploader_changes": 1}
    assert len(ObjectStore(URL).folders()) == 2
    assert sorted(part.id for part in minio.parts("a")) == [simple(n).id for n in range(3)]


async def test_a_prefix_of_a_later_release_or_another_program_is_left_alone(minio, tmp_path):
    for prefix, data, error in (("a", b'{"version": 2}', NewerFormat), ("b", b"[", DamagedData)):
        ObjectStore(url := replace(URL, prefix=prefix)).create("_format", data)
        with pytest.raises(error, match=f"s3://runs/{prefix}"):
            await deliver(tmp_path, GIVEN, url)
        assert minio.names(prefix) == ["_format"]


def ignore_conditions(request):
    answer = request.forward()
    return (200, {"ETag": '"1"'}, b"") if answer[0] == 412 else answer


def test_a_failing_bucket_shows_in_health_and_holds_up_no_other_sink(gateway, serve):
    faults = [
        (lambda r: r.refuse(403, "SignatureDoesNotMatch"), "broken", "ACCESS_KEY is wrong"),
        (lambda r: r.refuse(404, "NoSuchBucket"), "broken", "no such bucket"),
        (ignore_conditions, "broken", "ignores conditional puts"),
        (refuse_data, "retrying", "throttling"),
    ]
    gateway.answer = lambda request: None
    service, sent, shown = serve(SINK, "null", args=["--log-level", "debug"]), [], ""
    with collector.Client(service.url) as client:
        for gateway.answer, state, cause in faults:
            sent.append(client.publish({"reward": [1.0]}))
            client.flush()
            wait_for(lambda cause=cause: cause in service.get("/healthz")[1])
            wait_for(lambda: service.status()["sinks"][1]["delivered"] == len(sent))
            sink = service.status()["sinks"][0]
            assert (sink["state"], sink["backlog"]) == (state, len(sent))
            shown += "".join(service.get(route)[1] for route in ("/healthz", "/status", "/metrics"))
            service.kill()  # so that the pause between tries stays short
            service.start()
    gateway.answer = Request.forward
    assert service.stop() == 0
    assert gateway.minio.dataset("a").to_table()["id"].to_pylist() == sent
    assert not any(secret in shown + service.log for secret in (KEY, SECRET))


def test_commit_returns_once_the_objects_are_there_and_the_page_reads_them(minio, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "s3.md").read_text()
    recipe = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    with collector.serve(tmp_path / "run", sinks=f"arrow:{URL}") as server:
        with collector.Client() as client:
            sent = client.publish({"reward": [1.0, 2.0]})
            client.annotate(sent, score=0.5)
        server.commit()
        exec(recipe.replace("my-bucket/runs/a", f"{BUCKET}/a"), names := {})
    assert names["returns"] == [(sent, 3.0)]
    assert names["data"].get(sent).annotations == {"score": 0.5}
    assert names["annotations"].select(["id", "number"]).to_pylist() == [
        {"id": sent, "number": 0.5}
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sink", "csv:s3://runs/a"], "a csv: sink takes a folder"),
        (["--sink", "s3://runs/a"], "arrow:s3://BUCKET/PREFIX"),
        (["--sink", "arrow:s3:/runs/a"], "is s3://BUCKET/PREFIX"),
        (["--sink", f"arrow:s3://{KEY}:{SECRET}@runs/a"], "from environment variables"),
        (["--sink", "arrow: s3://runs/a"], "remove the space, quote"),
        (["--sink", "arrow:s3://runs/a/_annotations"], "give the sink's own URL"),
        (["--sink", "null", "--spool", "s3://runs/a"], "--spool is invalid: it needs a local"),
        (["--sink", "null", "--spool", f"https://{KEY}:{SECRET}@runs/a"], "needs a local path"),
    ],
)
def test_what_cannot_work_on_a_url_says_so_and_makes_no_folder(tmp_path, flags, cause):
    (here := tmp_path / "here").mkdir()
    with Minio(tmp_path / "minio").in_environment():
        result = run("serve", "--http", "off", "--listen", free_url(), *flags, cwd=here)
    assert (result.returncode, os.listdir(here)) == (2, [])
    assert cause in result.stderr
    assert SECRET not in result.stderr


def test_a_command_that_writes_files_does_not_take_a_url_for_a_path(tmp_path):
    result = run("keygen", "gs://runs/key", cwd=tmp_path)
    assert (result.returncode, os.listdir(tmp_path)) == (2, [])
    assert "needs a local path, and not a URL (gs://)" in result.stderr


def test_a_bad_option_is_refused_at_the_start(minio, tmp_path):
    for options in ({"roll-bytes": "2GiB"}, {"timeout": "0"}, {"secret-key": SECRET}):
        with pytest.raises(CollectorError, match=next(iter(options))) as caught:
            BucketSink(URL, tmp_path, options, Host())
        assert SECRET not in str(caught.value)

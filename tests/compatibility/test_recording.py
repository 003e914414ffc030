"""Every kind of value that a release recorded comes back, from wherever that release put it."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import collector
from collector.wire.record import parse
from tests.chaos.chaos import stored_parts
from tests.compatibility.described import assert_described, describe, describe_steps
from tests.compatibility.fixtures import files_in
from tests.support.commands import output
from tests.support.peers import RawSender
from tests.support.processes import free_url

SHARDS = ("shards-parquet", "shards-jsonl")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@pytest.fixture
def run(stored):
    return stored / "recording"


@pytest.fixture
def recorded(expected):
    return expected["recording"]


@pytest.mark.parametrize("name", ["arrow", "csv", *SHARDS])
def test_it_is_read_in_order_and_by_id(run, recorded, name):
    episodes = recorded.get(name, recorded["episodes"])
    assert_described(collector.read(run / name), episodes)
    data = collector.Dataset(run / name)
    assert_described(map(data.get, data.index["id"].to_pylist()), episodes)


@pytest.mark.parametrize("name", SHARDS)
def test_a_window_crosses_the_parts_of_a_large_record(run, recorded, name):
    large = recorded["episodes"][recorded["large_record"]]
    window = collector.Dataset(run / name).window(large["id"], 1, 2)
    assert describe_steps(window.steps) == {key: each[1:3] for key, each in large["steps"].items()}


@pytest.mark.parametrize("name", SHARDS)
def test_shards_take_nothing_twice_and_keep_their_annotations(run, recorded, name):
    collector.shard(run / "arrow", run / name)
    assert_described(collector.read(run / name), recorded["episodes"])


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_a_folder_knows_which_of_the_spools_records_it_has(run, recorded, serve, tmp_path, kind):
    """Without its checkpoint, the spool delivers everything again."""
    shutil.copytree(run / "spool", spool := tmp_path / "collector-0/spool")
    (spool / "checkpoint").write_bytes(b"lost")
    before = sorted(run.glob(f"{kind}/**/0*"))
    server = serve(f"{kind}:{run / kind}?name={kind}", "arrow:new")
    assert server.stop() == 0
    assert_described(collector.read(server.folder / "new"), recorded["episodes"])
    assert sorted(run.glob(f"{kind}/**/0*")) == before


def test_a_spool_delivers_what_it_owes_and_nothing_else(run, recorded, serve, tmp_path):
    shutil.copytree(run / "spool", tmp_path / "collector-0/spool")
    server = serve("arrow:owed?name=out", "arrow:settled?name=arrow")
    assert server.stop() == 0
    assert_described(collector.read(server.folder / "owed"), recorded["episodes"])
    assert list(stored_parts(server.folder / "settled")) == []


def test_a_learner_gets_the_rollout_in_a_spool(run, recorded, serve, tmp_path):
    shutil.copytree(run / "spool", tmp_path / "collector-0/spool")
    serve(f"{(url := free_url())}?name=out")
    with collector.subscribe(url) as feed:
        rollout = next(feed.rollouts(timeout=60))
    got = {name: describe(getattr(rollout, name)) for name in recorded["rollout"]}
    assert got == recorded["rollout"]


def test_a_collector_takes_the_records_that_the_clients_sent(run, recorded, serve):
    server = serve("arrow:out")
    with RawSender(server.url) as sender:
        for path in files_in(run / "records"):
            count = parse(record := path.read_bytes()).count
            sender.hello()
            sender.data(0, record, counts=[count])
            sender.settled(count)
    assert server.stop() == 0
    assert_described(collector.read(server.folder / "out"), recorded["episodes"])


def test_the_records_have_each_form_that_the_writer_means_them_to(run):
    """A client chooses the form, partly by its timing. If this fails, write the fixtures again."""
    records = [parse(path.read_bytes()) for path in files_in(run / "records")]
    plain = [bytes(record.data) for record in records if record.version == 1]
    blocks = [bytes(record.data) for record in records if record.version == 2]
    for sign in (b"full_schema", b"last_policy_version", ZSTD_MAGIC):
        assert any(sign in data for data in plain), sign
    for sign in (b"RLCW", b"for_rollout", b"annotation", b"h264:", b"av1:", b"jpeg:", b"hevc:"):
        assert any(sign in data for data in blocks), sign
    assert any(record.count > 1 and b"json" in bytes(record.data) for record in records)


def test_a_dead_letter_is_replayed_to_its_sink(run, recorded, serve):
    server = serve("arrow:out?name=older")
    output("dead-letters", "replay", run / "spool", "--url", server.url)
    assert server.stop() == 0
    name = recorded["dead_letter"]
    assert_described(collector.read(server.folder / "out"), {name: recorded["episodes"][name]})


def test_an_import_publishes_no_episode_or_annotation_that_its_ledger_has(run, recorded, serve):
    server = serve("null")
    options = "--to", server.url, "--ledger", run / "ledger.imported", "--json"
    report = json.loads(output("import", "folder", run / "arrow", *options))
    assert report["already_imported"] == len(recorded["episodes"])
    assert server.status()["acknowledged"]["parts"] == 0


def test_a_frame_cache_of_two_cameras(run, recorded):
    cache = collector.FrameCache(run / "frames")
    assert list(cache.cameras) == recorded["frames"]["cameras"]
    assert [sample["mask"].tolist() for sample in cache][:2] == [[[False]] * 2, [[True]] * 2]
    images = cache[-1]["rgb"][:, 0].transpose(0, 2, 3, 1)
    assert list(map(describe, images)) == recorded["frames"]["last_sample"]


def test_a_parquet_export_still_has_the_columns_that_it_had(run, tmp_path):
    """Users' queries read these files, and nothing of ours does."""
    output("export", "parquet", run / "arrow", "--out", tmp_path / "new", "--exclude", "screen")
    then, now = pq.read_table(run / "export"), pq.read_table(tmp_path / "new")
    assert then.num_rows
    for name in then.column_names:  # by `repr`, in which a NaN equals itself
        assert (now[name].type, repr(now[name].to_pylist())) == (
            then[name].type,
            repr(then[name].to_pylist()),
        ), name


def test_a_minari_export_is_imported_as_it_was_recorded(stored, expected, tmp_path):
    output("import", "minari", stored / "minari/exported-v0", "--out", tmp_path / "back")
    assert_described(collector.read(tmp_path / "back"), expected["minari"]["episodes"])

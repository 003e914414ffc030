"""Episodes that are gone through a part at a time. Here `large` is scaled down to kilobytes."""

import json
import tracemalloc
from importlib import import_module
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest

import collector
from collector import Client, Dataset, ShardReader, ShardWriter, Trajectory, read, shard
from collector.dataset.shard_files import LoneShard
from collector.errors import DamagedData
from collector.limits import KIB, MIB
from collector.stages.received import gather
from collector.stages.shard.check import verify
from collector.stages.source import Source
from collector.stages.tensorize.check import STEPS as STEP_NUMBERS
from collector.torch import TransitionDataset, WindowDataset
from collector.trajectory import join, split
from collector.trajectory.parts import some_steps
from tests.support.commands import output
from tests.support.folders import annotate, flip_bit, write
from tests.support.processes import free_url
from tests.support.trajectories import assert_same, ragged, simple

pytestmark = pytest.mark.filterwarnings("ignore:there is no L1bit")

FORMATS = ("parquet", "jsonl")


def scale(monkeypatch, part_bytes):
    monkeypatch.setattr("collector.trajectory.large.LARGE_BYTES", 4 * part_bytes)
    monkeypatch.setattr("collector.dataset.windows._WHOLE_BYTES", part_bytes)
    for module in ("trajectory.large", "torch.slices", "dataset.fetch"):
        monkeypatch.setattr(f"collector.{module}.PART_BYTES", part_bytes)


@pytest.fixture
def small_parts(monkeypatch):
    scale(monkeypatch, KIB)


def long(number, steps=300, **labels):
    episode = simple(number, steps, metadata={"seed": number}, policy_version=3, **labels)
    episode.steps["hits"] = ragged([np.arange(t % 3, dtype=np.int32) for t in range(steps)])
    return episode


def mixed():
    """Large records at each place in a group, and a small group after them."""
    grouped = {"group_id": "g", "group_size": 5}
    return [
        long(0),
        *(long(n, 300 if n in (2, 3, 5) else 4, **grouped) for n in range(1, 6)),
        long(6, interrupted=True),
        simple(7),
    ]


def in_parts(folder, episodes, part_bytes=700):
    return write(folder, [part for episode in episodes for part in split(episode, part_bytes)])


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("kind", FORMATS)
def test_large_records_come_back_whole_by_every_way_of_reading(tmp_path, kind):
    given, out = mixed(), tmp_path / "out"
    folder = annotate(in_parts(tmp_path / "in", given), {"actor-3": {"reward": 1000.0}})
    shard(folder, out, format=kind)
    (listed,) = (reader := ShardReader(out)).manifest["shards"]
    assert reader.manifest["schema_version"] == 2
    assert [large["row_index"] for large in listed["large_records"]] == [0, 2, 3, 5, 6]
    for each in (reader, ShardReader(reader.files[0])):
        assert_same(list(each.iterate_records()), given)
        assert_same([each.record_at(n) for n in range(8)], given)
        assert_same(each.load_group("g"), given[1:6])
        assert each.record_lengths().tolist() == list(map(len, given))
    assert [t.annotations for t in read(out)] == [t.annotations for t in read(folder)]
    rewards = [1000.0 if t.id == "actor-3" else t.steps["reward"].sum(dtype=float) for t in given]
    index = (out / reader.manifest["record_index_path"]).read_text().splitlines()
    assert [json.loads(row)["reward"] for row in index] == pytest.approx(rewards)
    assert Dataset(out).index["reward"].to_pylist() == pytest.approx(rewards)
    assert verify(out) == verify(reader.files[0]) == []
    for number, source in enumerate((out, Dataset(out), Dataset(folder), given)):
        shard(source, tmp_path / str(number))
        assert_same(list(read(tmp_path / str(number))), given)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_window_on_a_large_record_reads_only_its_own_parts(tmp_path, kind):
    given = long(0)
    shard([simple(1), given], tmp_path, format=kind)
    (file,) = ShardReader(tmp_path).files
    edges = np.cumsum(LoneShard(file).large[1].num_steps).tolist()
    for data in (Dataset(file), Dataset(tmp_path)):
        for start, stop in [(0, 0), (0, 300), (edges[0], edges[1]), (5, edges[1] + 1), (300, 300)]:
            want = some_steps(given, range(start, stop))
            assert_same(data.window(given.id, start, stop - start), want)
    flip_bit(file, file.stat().st_size // 4)
    data = Dataset(tmp_path)
    assert_same(data.window(given.id, 290, 10), some_steps(given, range(290, 300)))
    with pytest.raises(DamagedData, match="checksum"):
        data.get(given.id)


@pytest.mark.usefixtures("small_parts")
def test_only_the_files_that_need_it_have_version_2(tmp_path):
    def versions():
        reader = ShardReader(tmp_path)
        seals = (pq.read_metadata(file).metadata[b"collector.seal"] for file in reader.files)
        return [each["schema_version"] for each in (reader.manifest, *map(json.loads, seals))]

    with ShardWriter(tmp_path, shard_size=2) as writer:
        for episode in (simple(0), simple(1)):
            writer.write(episode)
        writer.flush()
        assert versions() == [1, 1]
        writer.write(changed := long(2))
        changed.steps["obs"][:] = 0
        writer.flush()
        early = ShardReader(tmp_path)
        writer.write(simple(3))
    assert versions() == [2, 1, 2]
    assert_same(early.record_at(2), long(2))


@pytest.mark.usefixtures("small_parts")
def test_large_episodes_with_gaps_late_steps_and_short_groups_are_as_read_joins_them(tmp_path):
    parts = list(split(long(0, 600), 700))
    before, late = parts[:8] + parts[20:], parts[8:20]
    short = long(1, group_id="g", group_size=2)
    report = shard([*before, short], tmp_path)
    assert (report["num_records"], report["records_set_aside"]["short"]) == (1, 1)
    assert_same(list(read(tmp_path / "side")), [short])
    shard([*late, other := long(2, group_id="g", group_size=2)], tmp_path)
    assert_same(list(read(tmp_path)), [join(before), short, other])
    (rest,) = read(tmp_path / "side")
    assert (rest.id, rest.first_step) == ("actor-0#8", late[0].first_step)
    assert_same(rest.steps, join(late).steps)


@pytest.mark.usefixtures("small_parts")
def test_parts_that_cannot_be_joined_are_refused_before_they_are_stored(tmp_path):
    *parts, ending = split(long(0), 700)
    ending.steps["obs"] = ragged(["text"] * len(ending))
    with pytest.raises(DamagedData, match="disagree on the type of field 'obs'"):
        shard([*parts, ending], tmp_path)
    assert shard([simple(1)], tmp_path)["num_records"] == 1


@pytest.mark.usefixtures("small_parts")
def test_tensors_are_the_same_from_parts_as_from_whole_episodes(tmp_path):
    given = [long(0), long(1, 4), long(2)]
    collector.tensorize(write(tmp_path / "whole", given[:2]), tmp_path / "want")
    folder = in_parts(tmp_path / "in", given)
    shard(folder, tmp_path / "shards")
    sources = [Source(path, max_episodes=2) for path in (folder, tmp_path / "shards")]
    for source in (*sources, Dataset(folder)[:2]):
        collector.tensorize(source, tmp_path / "got")
        for file in (tmp_path / "want").glob("*.npy"):
            assert_same(np.load(tmp_path / "got" / file.name), np.load(file))
    assert np.load(tmp_path / "got" / STEP_NUMBERS).tolist() == [*range(300), *range(4)]


@pytest.mark.usefixtures("small_parts")
def test_a_list_that_is_empty_all_through_a_part_is_still_stacked(tmp_path):
    with collector.serve(tmp_path / "run") as served, Client(served.url, part_bytes=KIB) as client:
        episode = client.episode()
        for step in range(40):
            episode.step(obs=np.zeros(200, np.uint8), hits=[1.0] * (step > 30))
        episode.end()
    collector.tensorize(tmp_path / "run", tmp_path / "out")
    assert np.load(tmp_path / "out" / "mask.npy").ravel().tolist() == [t > 30 for t in range(40)]


def transitions(path, **options):
    items = TransitionDataset(path, **options)
    return [(item.episode, item.step, dict(item)) for item in items]


def windows(length, stride):
    def items(path, **options):
        dataset = WindowDataset(path, length, stride=stride, keep_short=True, **options)
        return [(item, item.first_step) for item in dataset]

    return items


@pytest.mark.parametrize("items", [transitions, windows(7, 3), windows(5, 40), windows(90, 90)])
def test_slices_of_large_episodes_give_the_items_that_whole_ones_give(tmp_path, monkeypatch, items):
    gap = list(split(long(3, 600), 700))
    folder = write(in_parts(tmp_path / "in", [long(0), long(1, 4)]), gap[:10] + gap[12:])
    want, want_of_shards = items(folder), items([Dataset(folder)[:2]])
    scale(monkeypatch, KIB)
    assert_same(items(folder), want)
    shard(Dataset(folder)[:2], tmp_path / "shards")
    assert_same(items(tmp_path / "shards"), want_of_shards)
    shares = [items(folder, shuffle=True, rank=rank, world_size=2) for rank in (0, 1)]

    def place(item):
        return item[0].id, item[0].first_step, item[1]

    assert_same(sorted(shares[0] + shares[1], key=place), sorted(want, key=place))


@pytest.mark.usefixtures("small_parts")
def test_shuffled_batches_mix_episodes_that_are_each_larger_than_the_buffer(tmp_path):
    folder = in_parts(tmp_path, [long(n, 900) for n in range(4)])
    items = iter(TransitionDataset(folder, shuffle=True, shuffle_bytes=16 * KIB))
    batches = iter(lambda: {item.episode.id for item in islice(items, 32)}, set())
    counts = list(map(len, batches))
    assert counts.count(1) < len(counts) / 5


STEPS, SIDE = 128, 362  # 48 MiB


def camera_parts():
    for step in range(STEPS):
        steps = {
            "image": np.full((1, SIDE, SIDE, 3), step, np.uint8),
            "hits": ragged([np.ones(step % 3)]),
            "reward": np.ones(1),
        }
        last = step + 1 == STEPS
        yield Trajectory(id="e", actor_id="a", steps=steps, part=step, first_step=step, last=last)


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    """The episode in a folder and in shards, with every cache of parts scaled down too."""
    root = tmp_path_factory.mktemp("camera")
    with pytest.MonkeyPatch.context() as patch:
        scale(patch, MIB // 2)
        patch.setattr("collector.dataset.batches._CACHED_BYTES", MIB)
        patch.setattr("collector.dataset.spill._MEMORY_BYTES", MIB)
        patch.setattr("collector.stages.shard.state._MEMORY_BYTES", MIB)
        shard(write(root / "folder", camera_parts()), root / "shards")
        yield root


def steps_sharded(source, out):
    shard(source, out)
    return ShardReader(out).record_lengths().sum()


def steps_verified(path, out):
    output("verify", path)
    return Dataset(path).index["length"][0].as_py()


def steps_viewed(path, out, *options):
    return json.loads(output("view", path, "--save", out, "--json", *options))["steps"]


def steps_in_frames(path, out):
    output("frames", path, "--out", out, "--field", "image", "--size", "8x8", "--max-episodes", "1")
    return len(collector.FrameCache(out))


def steps_in_tensors(source, out):
    collector.tensorize(source, out, objects=["hits"])
    return len(np.load(out / STEP_NUMBERS))


USES = {
    "shard": steps_sharded,
    "shard a Dataset": lambda path, out: steps_sharded(Dataset(path), out),
    "verify": steps_verified,
    "frames": steps_in_frames,
    "tensorize": steps_in_tensors,
    "tensorize a Dataset": lambda path, out: steps_in_tensors(Dataset(path), out),
    "view": steps_viewed,
    "view one": lambda path, out: steps_viewed(path, out, "--episode", "e"),
    "receive": lambda path, out: (
        Dataset(gather(Source(path, follow=True, max_episodes=1), out)).index["length"][0].as_py()
    ),
    "shuffle": lambda path, out: sum(
        1 for _ in TransitionDataset(path, next_fields="image", shuffle=True, shuffle_bytes=4 * MIB)
    ),
}


@pytest.mark.parametrize("source", ["folder", "shards"])
@pytest.mark.parametrize("use", USES)
def test_memory_does_not_follow_an_episodes_size(camera, tmp_path, use, source):
    import_module("collector.stages.view")  # or that would be traced too
    tracemalloc.start()
    try:
        assert USES[use](camera / source, tmp_path / "out.rrd") == STEPS
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()


def test_a_large_episode_is_sharded_from_a_feed(camera, tmp_path, serve):
    url = free_url()
    with Client(serve(url).url, on_full="block") as client:
        for part in camera_parts():
            client.forward(part)
    shard(Source(url, max_episodes=1), tmp_path / "out")
    assert_same(list(read(tmp_path / "out")), [join(list(camera_parts()))])
    assert len(ShardReader(tmp_path / "out").manifest["shards"][0]["large_records"]) == 1


def test_a_stages_state_gives_its_disk_back(tmp_path, monkeypatch):
    scale(monkeypatch, MIB // 4)
    shard(split(simple(0, 100_000), MIB // 4), tmp_path)
    assert ShardReader(tmp_path).files[0].stat().st_size > MIB
    assert (tmp_path / ".state" / "state.sqlite").stat().st_size < MIB // 4

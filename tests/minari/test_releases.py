"""Datasets in the layouts of each release of Minari, and episodes of any length."""

import json
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import serialize_space

import collector
from collector.gym.spaces import restore
from collector.limits import PART_BYTES
from collector.minari import remainder
from collector.minari.exporting import export_minari
from collector.minari.importing import MinariSource
from tests.support.processes import run
from tests.support.trajectories import assert_same, every_kind, simple

pytestmark = [
    pytest.mark.usefixtures("private_folders"),
    pytest.mark.filterwarnings("ignore::UserWarning:minari"),
]

VECTOR, CHOICE = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
FORMATS = ["hdf5", "arrow", "parquet"]


def fields(steps, **others):
    """An episode under Minari's names."""
    return {
        "observations": np.arange(2 * steps + 2, dtype=np.float32).reshape(-1, 2),
        "actions": np.arange(steps) % 3,
        "rewards": np.arange(steps) / 2,
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
    } | others


def write(folder, episodes, data_format, observations=VECTOR, actions=CHOICE, jpeg=False):
    """With the installed Minari's own writer."""
    storage = MinariStorage.new(
        folder / "data", observations, actions, None, data_format, jpeg_encoding=jpeg
    )
    storage.update_metadata({"dataset_id": "made-v0", "minari_version": minari.__version__})
    storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    return folder


def restate(folder, without=(), **changes):
    path = folder / "data" / "metadata.json"
    stated = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in without
    }
    path.write_text(json.dumps(stated | changes))


def write_04(folder, episodes, observations=VECTOR, **attributes):
    """As Minari 0.4 did: one file, whose attributes describe the dataset."""

    def store(group, tree):
        for name, values in tree.items():
            if isinstance(values, dict):
                store(group.create_group(name), values)
            else:
                group[name] = values

    (folder / "data").mkdir(parents=True)
    with h5py.File(folder / "data" / "main_data.hdf5", "w") as file:
        file.attrs.update(dataset_id="old-v0", minari_version="~=0.4", total_episodes=len(episodes))
        file.attrs.update(attributes)
        if observations is not None:
            file.attrs["observation_space"] = serialize_space(observations)
            file.attrs["action_space"] = serialize_space(CHOICE)
        store(file, {f"episode_{number}": episode for number, episode in enumerate(episodes)})
    return folder


def edit(folder):
    return h5py.File(folder / "data" / "main_data.hdf5", "a")


def imported(folder):
    warnings = []
    episodes = list(MinariSource(str(folder), warnings.append))
    assert warnings == []
    return episodes


def assert_holds(episode, stored):
    assert isinstance(episode, collector.Trajectory), episode
    observations = stored["observations"]
    if isinstance(observations, tuple):
        before, last = tuple(x[:-1] for x in observations), tuple(x[-1] for x in observations)
    else:
        before, last = observations[:-1], observations[-1]
    steps = {"obs": before, "action": stored["actions"], "reward": stored["rewards"]}
    steps |= {"terminated": stored["terminations"], "truncated": stored["truncations"]}
    assert_same({name: episode.steps[name] for name in steps}, steps)
    assert_same(episode.final["obs"], last)


def plainly_read(folder, number):
    """One episode of the public datasets, with nothing but h5py or pyarrow."""
    if "arrow" in folder.name:
        table = pa.ipc.open_file(folder / f"data/{number}/part-0.arrow").read_all().to_pydict()
        images = np.array(table.pop("observations"), np.uint8).reshape(-1, 40, 40, 3)
        seed = json.loads((folder / f"data/{number}/metadata.json").read_text())["seed"]
        return {name: np.array(rows[:-1]) for name, rows in table.items()} | {
            "observations": images
        }, seed
    with h5py.File(folder / "data" / "main_data.hdf5", "r") as file:
        group = file[f"episode_{number}"]
        names = ("actions", "rewards", "terminations", "truncations")
        stored = {name: np.atleast_1d(group[name][()]) for name in names}
        seen = group["observations"]
        stored["observations"] = (
            tuple(seen[f"_index_{i}"][:] for i in range(3)) if "bj" in folder.name else seen[:]
        )
        return stored, int(group.attrs["seed"])


@pytest.mark.parametrize(
    ("name", "steps", "env_id"),
    [
        ("043-cart-a-v0", 12, "CartPole-v1"),
        ("050-bj-hdf5-v0", 2, "Blackjack-v1"),
        ("052-img-arrow-v0", 12, None),
        ("052-img-hdf5-v0", 12, None),
    ],
)
def test_the_public_datasets_import_right(real_data, tmp_path, name, steps, env_id):
    folder = real_data / "minari" / name
    done = run("import", "minari", folder, "--out", tmp_path / "out", "--json")
    assert (done.returncode, done.stderr, json.loads(done.stdout)["steps"]) == (0, "", steps)
    episodes = list(collector.read(tmp_path / "out"))
    assert [episode.metadata["minari"]["episode"] for episode in episodes] == [0, 1]
    for number, episode in enumerate(episodes):
        stored, seed = plainly_read(folder, number)
        assert_holds(episode, stored)
        assert (episode.metadata["seed"], episode.metadata["env_id"]) == (seed, env_id)
        assert restore(episode.metadata["observation_space"]).contains(episode.final["obs"])


def test_a_dataset_of_04_imports_with_its_environment_seeds_and_own_fields(tmp_path):
    spec = json.loads(gymnasium.spec("CartPole-v1").to_json())
    spec |= {"autoreset": False, "apply_api_compatibility": False}  # as Gymnasium 0.29 wrote
    episodes = [fields(n + 1, state={"qpos": np.arange(n + 2.0)}) for n in range(11)]
    folder = write_04(tmp_path, episodes, env_spec=json.dumps(spec))
    with edit(folder) as file:
        file["episode_0"].attrs["seed"] = "None"
        file["episode_2"].attrs.update(seed=7, total_steps=1)  # the last of three pieces

    got = imported(folder)
    for episode, stored in zip(got, episodes, strict=True):
        assert_holds(episode, stored)
    assert (got[0].metadata["seed"], got[2].metadata["seed"]) == (None, 7)
    assert_same(got[1].steps["info"], {"state": {"qpos": np.arange(2.0)}})
    assert_same(got[1].final["info"], {"state": {"qpos": np.float64(2)}})
    assert gymnasium.envs.registration.EnvSpec.from_json(
        got[0].metadata["env_spec"]
    ) == gymnasium.spec("CartPole-v1")
    for other in (folder / "data", folder / "data" / "main_data.hdf5"):
        assert [episode.id for episode in imported(other)] == [episode.id for episode in got]


def test_a_combined_dataset_of_04_has_links_and_no_spaces(tmp_path):
    pair = (np.arange(3), np.arange(3.0))
    source = write_04(
        tmp_path / "one", [fields(2, observations={"_index_0": pair[0], "_index_1": pair[1]})], None
    )
    folder = write_04(tmp_path / "both", [], None, total_episodes=1)
    with edit(folder) as file:
        file["episode_0"] = h5py.ExternalLink(source / "data" / "main_data.hdf5", "/episode_0")
    assert_holds(*imported(folder), fields(2, observations=pair))
    shutil.rmtree(source)
    assert f"{source}/data/main_data.hdf5 is missing" in str(*imported(folder))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 2), (32, 32)], ids=str)
def test_the_lone_action_of_050_gets_its_axis_of_steps(tmp_path, shape):
    episode = fields(1, actions=np.full((1, *shape), 2, np.uint8))
    folder = write(tmp_path, [episode] * 2, "hdf5", actions=spaces.Box(0, 255, shape, np.uint8))
    with edit(folder) as file:
        del file["episode_0/actions"]
        file["episode_0/actions"] = episode["actions"][0]
    for got in imported(folder):
        assert_holds(got, episode)


@pytest.mark.parametrize("data_format", FORMATS)
def test_images_are_raw_or_jpeg_though_the_dataset_does_not_say(tmp_path, data_format):
    noise = np.random.default_rng(0).integers(0, 256, (4, *IMAGE.shape), np.uint8)
    # Equal images make JPEG files of equal length, which HDF5 stores in another way.
    episodes = [fields(3, observations=images) for images in (noise, np.full_like(noise, 90))]
    for name in ("raw", "jpeg"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, episodes, data_format, IMAGE, jpeg=name == "jpeg")
        restate(tmp_path / name, without=["jpeg_encoding"])

    for got, episode in zip(imported(tmp_path / "raw"), episodes, strict=True):
        assert_holds(got, episode)
    decoded = minari.MinariDataset(tmp_path / "jpeg" / "data")
    for got, episode in zip(imported(tmp_path / "jpeg"), decoded, strict=True):
        assert_holds(got, fields(3, observations=episode.observations))


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_key_with_a_slash_keeps_its_name(tmp_path, data_format):
    space = spaces.Dict({"arm/joints": VECTOR, "arm/tip/at": VECTOR})
    rows = fields(2)["observations"]
    observations = {"arm/joints": rows, "arm/tip/at": -rows}
    (got,) = imported(write(tmp_path, [fields(2, observations=observations)], data_format, space))
    assert_same(got.final["obs"], {"arm/joints": rows[-1], "arm/tip/at": -rows[-1]})


def rewrite_table(folder, change):
    """Replaces the blocks of episode 0."""
    (path,) = (folder / "data" / "0").glob("part-0.*")
    if path.suffix == ".arrow":
        table, writer = pa.ipc.open_file(path.read_bytes()).read_all(), pa.ipc.new_file
    else:
        table, writer = pq.read_table(path), pq.ParquetWriter
    blocks = change(table.combine_chunks())
    with writer(path, blocks[0].schema) as file:
        for block in blocks:
            file.write_table(block)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
@pytest.mark.parametrize(
    ("shape", "stated"),
    [((2, 3), b"2,3"), ((2, 3), b"\2\3"), ((49,), b"1"), ((1,), b"1"), ((), b"")],
    ids=str,
)
def test_an_infos_shape_is_read_in_both_spellings(tmp_path, data_format, shape, stated):
    values = np.arange(3 * np.prod(shape), dtype=np.float32).reshape(3, *shape)
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
    field = pa.field("x", lists.type, metadata={"shape": stated})
    infos = pa.StructArray.from_arrays(
        [pa.StructArray.from_arrays([lists], fields=[field])], ["in"]
    )
    folder = write(tmp_path, [fields(2)], data_format)
    rewrite_table(folder, lambda table: [table.append_column("infos", infos)])
    assert_same(imported(folder)[0].steps["info"], {"in": {"x": values[:2]}})


@pytest.mark.parametrize("data_format", FORMATS)
def test_an_episode_of_40000_steps_is_whole_and_so_is_the_next(tmp_path, data_format):
    episodes = [fields(40_000, infos={"t": np.arange(40_001)}), fields(3)]
    got = imported(write(tmp_path, episodes, data_format))
    for episode, stored in zip(got, episodes, strict=True):
        assert_holds(episode, stored)
    assert_same(got[0].steps["info"], {"t": np.arange(40_000)})


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_the_end_that_minari_stored_first_is_put_last(tmp_path, data_format):
    def end_first(table):
        table = table.take(np.argsort([row[0] for row in table["observations"].to_pylist()]))
        return [table.slice(block << 15, 1 << 15) for block in (4, 0, 1, 2, 3)]

    episode = fields(140_000)
    assert_holds(*imported(write(tmp_path, [episode], data_format)), episode)
    rewrite_table(tmp_path, end_first)
    assert_holds(*imported(tmp_path), episode)


def test_an_episode_whose_order_minari_may_have_lost_comes_with_a_warning(tmp_path):
    warnings = []
    (episode,) = MinariSource(str(write(tmp_path, [fields(170_000)], "arrow")), warnings.append)
    assert np.array_equal(np.sort(episode.steps["reward"]), fields(170_000)["rewards"])
    assert episode.steps["terminated"][-1]
    assert "episode 0 may have blocks of 32,768 steps in the wrong order" in "".join(warnings)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_an_episode_larger_than_a_part_reaches_a_folder_and_a_collector(
    tmp_path, serve, data_format
):
    images = np.random.default_rng(0).integers(0, 256, (5000, *IMAGE.shape), np.uint8)
    assert images.nbytes > PART_BYTES
    episode = fields(len(images) - 1, observations=images)
    folder, service = write(tmp_path, [episode], data_format, IMAGE), serve(f"arrow:{tmp_path}/b")
    for destination in (["--out", tmp_path / "a"], ["--to", service.url]):
        done = run("import", "minari", folder, *destination)
        assert (done.returncode, done.stderr) == (0, "")
    assert service.stop() == 0
    for name in "ab":
        assert_holds(*collector.read(tmp_path / name), episode)


def test_further_fields_that_outgrow_a_record_come_back(monkeypatch):
    monkeypatch.setattr(remainder, "_RECORD_BYTES", 1)
    odd, plain = every_kind(), simple(steps=3)
    odd.steps |= plain.steps
    odd.final |= plain.final
    assert remainder.pack_remainder(odd).count(",") == 2
    export_minari([odd], "long-v0")
    assert_same(list(MinariSource("long-v0")), [odd])


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_damaged_and_missing_episodes_are_named_and_the_others_imported(tmp_path, data_format):
    data = write(tmp_path, [fields(3)] * 6, data_format) / "data"
    rewrite_table(tmp_path, lambda table: [table[:3]])
    cut = data / "1" / f"part-0.{data_format}"
    cut.write_bytes(cut.read_bytes()[:-30])
    (data / "2" / "metadata.json").write_text("{")
    shutil.rmtree(data / "3")
    restate(tmp_path, total_episodes=5)  # as when the writer was killed in the sixth

    short, torn, unlabelled, sound, missing = imported(tmp_path)
    assert "episode 0: it has 2 of its 3 steps" in str(short)
    assert f"{data}, episode 1: " in str(torn)
    assert "episode 2: metadata.json is not JSON" in str(unlabelled)
    assert_holds(sound, fields(3))
    assert str(missing) == f"{data} lacks 1 of its 5 episodes, of which the first is episode 3"


def test_a_description_that_an_editor_saved_is_read(tmp_path):
    path = write(tmp_path, [fields(2)], "arrow") / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-16", newline="\r\n")
    assert_holds(*imported(tmp_path), fields(2))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "data/metadata.json").unlink(), "metadata.json is missing"),
        (lambda folder: (folder / "data/main_data.hdf5").write_text("version 1"), "signature"),
        (lambda folder: restate(folder, data_format="zarr"), "'zarr' is not hdf5, arrow or"),
        (lambda folder: restate(folder, action_space="{"), "its action_space cannot be read"),
        (lambda folder: restate(folder, env_spec="{}"), "its env_spec cannot be read"),
        (lambda folder: restate(folder, without=["dataset_id"]), "'dataset_id' is missing"),
    ],
)
def test_a_dataset_that_cannot_be_opened_is_refused_with_the_cause(tmp_path, harm, message):
    harm(write(tmp_path, [fields(2)], "hdf5"))
    with pytest.raises(collector.DamagedData, match=f"not a sound Minari dataset: .*{message}"):
        MinariSource(str(tmp_path))

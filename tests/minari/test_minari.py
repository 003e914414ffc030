import importlib
import json
import subprocess
import sys
from dataclasses import replace

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces

import collector
from collector.errors import MissingExtra
from collector.formats.folder.writer import FolderWriter
from collector.gym import Record
from collector.gym.spaces import restore
from collector.minari.exporting import export_minari
from collector.minari.importing import MinariSource
from tests.support.environments import Dice, assert_recorded, at, every_space, play
from tests.support.processes import run
from tests.support.trajectories import assert_same, every_kind, ragged, simple

pytestmark = [
    pytest.mark.usefixtures("private_folders"),
    pytest.mark.filterwarnings("ignore::UserWarning:minari"),
]


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def test_a_recording_exports_equal_and_imports_again_exactly(serve, tmp_path):
    service, space = serve(f"arrow:{tmp_path / 'arrow'}"), every_space()
    with Record(Dice(space, space), service.url, infos=True) as env:
        env.policy_version = 4
        played = play(env, 2**64 - 1, samples(space, 12))
    assert service.stop() == 0

    done = run("export", "minari", tmp_path / "arrow", "dice/all/first-v0", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["steps"] == 12
    dataset = minari.load_dataset("dice/all/first-v0")
    assert list(minari.list_local_datasets()) == ["dice/all/first-v0"]
    assert (dataset.observation_space, dataset.action_space) == (space, space)
    assert (dataset.total_episodes, dataset.total_steps) == (len(played), 12)
    assert next(iter(dataset.storage.get_episode_metadata([0])))["seed"] == 2**64 - 1
    for episode, (rows, final) in zip(dataset, played, strict=True):
        for step, row in enumerate([*rows, final]):
            assert_same(at(episode.observations, step), row["obs"])
            assert_same(at(episode.infos, step), row["info"])
        for step, row in enumerate(rows):
            assert_same(at(episode.actions, step), row["action"])
        assert episode.rewards.tolist() == [row["reward"] for row in rows]
        assert episode.terminations.tolist() == [row["terminated"] for row in rows]
        assert episode.truncations[-1] == (not rows[-1]["terminated"])

    done = run("import", "minari", "dice/all/first-v0", "--out", tmp_path / "back")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(list(collector.read(tmp_path / "back")), list(collector.read(tmp_path / "arrow")))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_dataset_from_minaris_own_collector_imports_equal(data_format):
    space = every_space()
    env = minari.DataCollector(
        Dice(space, space), record_infos=True, data_format=data_format, jpeg_encoding=False
    )
    played = []
    for seed in range(4):
        env.reset(seed=seed, options={"level": 3})
        (episode, *_) = play(Dice(space, space), seed, samples(space, 4))
        played.append(episode)
        for row in episode[0]:
            env.step(row["action"])
    env.create_dataset("dice-v0")

    got = list(MinariSource("dice-v0"))
    for episode in got:  # Minari stores rewards that are all 0 as integers
        episode.steps["reward"] = episode.steps["reward"].astype(float)
    assert_recorded(got, played, infos=True)
    assert [episode.metadata["seed"] for episode in got] == [0, 1, 2, 3]
    assert got[0].metadata["options"] == {"level": 3}
    assert restore(got[0].metadata["observation_space"]) == space
    assert [episode.id for episode in MinariSource("dice-v0")] == [episode.id for episode in got]


def test_the_environment_can_be_recovered_after_an_import_and_an_export():
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=3))
    play(env, 0, [0] * 3)
    env.create_dataset("pole-v0")
    export_minari(MinariSource("pole-v0"), "pole-v1")
    spec = minari.load_dataset("pole-v1").recover_environment().spec
    assert (spec.id, spec.max_episode_steps) == ("CartPole-v1", 3)


def test_episodes_with_no_recorded_spaces_export(cartpole_episodes):
    pairs = cartpole_episodes
    episodes = [replace(simple(n), steps=s, final=f, length=-1) for n, (s, f) in enumerate(pairs)]
    export_minari(episodes, "expert-v0")
    dataset = minari.load_dataset("expert-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (57, 26_964)
    assert sum(len(episode.observations) for episode in dataset) == 27_021
    assert_same(list(MinariSource("expert-v0")), episodes)


def test_fields_and_labels_that_minari_has_no_place_for_come_back():
    odd, plain = every_kind(), simple(steps=3)
    odd.steps |= plain.steps | {"log_prob": np.arange(3.0)}
    odd.final |= plain.final
    many = [odd, *map(simple, range(70))]
    export_minari(many, "odd-v0")
    assert minari.load_dataset("odd-v0")[0].infos["log_prob"].tolist() == [0, 1, 2]
    assert_same(list(MinariSource("odd-v0")), many)


def test_interrupted_episodes_are_marked_truncated_or_skipped_and_counted():
    whole, cut = simple(0, steps=2), simple(1, steps=2, interrupted=True)
    whole.steps["terminated"] = np.array([False, True])
    report = export_minari([whole, cut], "kept-v0")
    assert (report.episodes, report.interrupted, report.marked_truncated) == (2, 1, 1)
    flags = [episode.truncations.tolist() for episode in minari.load_dataset("kept-v0")]
    assert flags == [[False, False], [False, True]]
    report = export_minari([whole, cut], "left-v0", skip_interrupted=True)
    assert (report.episodes, report.interrupted, report.skipped) == (1, 0, {"interrupted": 1})


def test_annotations_are_left_out_with_a_warning(tmp_path):
    with collector.serve(tmp_path / "run"), collector.Client() as client:
        client.forward(simple(0))
        client.forward(simple(1))
        client.annotate(simple(1), reward=1.0)
    done = run("export", "minari", tmp_path / "run", "scored-v0", "--json")
    report = json.loads(done.stdout)
    assert (report["episodes"], report["annotations_left_out"]) == (2, 1)
    assert done.stderr == "collector: warning: left out the annotations of 1 episode\n"


def test_what_minari_cannot_hold_is_counted_by_reason(tmp_path):
    uneven, slashed = simple(3, steps=2), simple(4)
    uneven.steps["action"] = ragged([np.zeros(1), np.zeros(2)])
    slashed.steps["action"] = {"a/b": slashed.steps["action"]}
    with FolderWriter(tmp_path / "arrow") as writer:
        for episode in (
            simple(0),
            replace(simple(1), final={}),
            simple(2, steps=0),
            uneven,
            slashed,
            replace(simple(5), last=False, final={}),
        ):
            writer.add(episode)
    done = run("export", "minari", tmp_path / "arrow", "some-v0", "--json")
    assert json.loads(done.stdout)["skipped"] == {
        "no final 'obs'": 1,
        "no steps": 1,
        "'action' is neither text nor an array of one shape on every step": 1,
        "HDF5 cannot name field 'action.a/b'": 1,
    }
    assert "4 of 5 episodes are not in the dataset" in done.stderr
    assert "left out 1 unfinished episode" in done.stderr


def recorded(receiver, env, steps=12):
    with Record(env, receiver.client, infos=True) as env:
        play(env, 0, samples(env.action_space, steps))
    return receiver.episodes()


def test_minigrid_exports_with_its_missions_as_text(receiver):
    episodes = recorded(receiver, gymnasium.make("minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=5))
    assert export_minari(episodes, "grid-v0").episodes == len(episodes) > 2
    dataset = minari.load_dataset("grid-v0")
    assert isinstance(dataset.observation_space["mission"], spaces.Text)
    assert dataset[1].observations["mission"][0] == episodes[1].final["obs"]["mission"]
    assert_same(list(MinariSource("grid-v0")), episodes)


def test_integer_keys_keys_outside_the_space_and_json_infos_come_back(receiver):
    class SaysMore(Dice):
        def _info(self):
            return {"tags": ["a"] * self.left, "none": [], "odd": [1] if self.left else ["end"]}

    def add(obs):
        return ({**obs[0], "more": "x"} if obs[0][1] else obs[0], obs[1])

    space = spaces.Tuple([spaces.Dict({1: spaces.Discrete(2)}), spaces.Discrete(2)])
    episodes = recorded(
        receiver, gymnasium.wrappers.TransformObservation(SaysMore(space), add, None)
    )
    assert any("more" in episode.steps["obs"][0] for episode in episodes)
    assert export_minari(episodes, "more-v0").episodes == len(episodes)
    assert all(list(e.observations[0]) == ["1"] for e in minari.load_dataset("more-v0"))
    assert_same(list(MinariSource("more-v0")), episodes)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_that_minari_lacks_is_named(receiver, space):
    episodes = recorded(receiver, Dice(spaces.Dict(inner=spaces.Tuple([space]))))
    why = f"skipped: its observation_space has a {type(space).__name__} space, which Minari cannot"
    with pytest.raises(collector.CollectorError, match=why):
        export_minari(episodes, "none-v0")


def test_a_failed_export_leaves_nothing(tmp_path):
    mixed = [simple(n, metadata={"env_id": name}) for n, name in enumerate("aab")]
    with pytest.raises(collector.UsageError, match=r"'actor-2' differ in env_id.*'a' or 'b' with"):
        export_minari(mixed, "space/mixed-v0")
    with pytest.raises(collector.CollectorError, match="2 skipped: its env_id is 'a'; 1 skipped"):
        export_minari(mixed, "space/mixed-v0", env_id="c")
    assert list((tmp_path / "minari").iterdir()) == []
    assert export_minari(mixed, "space/mixed-v0", env_id="a").episodes == 2
    with pytest.raises(collector.UsageError, match="exists"):
        export_minari(mixed, "space/mixed-v0", env_id="b")


KILLED_EXPORT = """
import os
from collector.minari.exporting import export_minari
from tests.support.trajectories import simple
export_minari(map(simple, range(2)), "space/kept-v0", progress=lambda *_: os._exit(9))
"""


def test_the_next_export_clears_what_a_killed_one_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT]).returncode == 9
    assert not minari.list_local_datasets()
    export_minari([simple()], "space/kept-v0")
    assert list(minari.list_local_datasets()) == ["space/kept-v0"]
    assert not list((tmp_path / "minari").rglob(".*"))


def test_relative_paths_work_both_ways(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "sets")
    export_minari([simple()], "space/near-v0")
    for name in ("space/near-v0", "sets/space/near-v0"):
        assert_same(list(MinariSource(name)), [simple()])


def test_an_option_that_cannot_part_two_pairs_of_spaces_is_not_suggested():
    wider = simple(1)
    wider.steps["action"] = np.zeros((len(wider), 9))
    with pytest.raises(collector.UsageError, match="differ in action_space") as refusal:
        export_minari([simple(0), wider], "mixed-v0")
    assert "--env-id" not in str(refusal.value)


@pytest.mark.parametrize("name", ["no-version", "../up-v0", "/root-v0", "a//b-v0", ""])
def test_a_bad_dataset_id_is_refused(name):
    with pytest.raises(collector.UsageError, match="is not a Minari id"):
        export_minari([simple()], name)


def test_a_damaged_episode_is_named_and_the_others_are_imported():
    path = export_minari(map(simple, range(4)), "hurt-v0").path
    with h5py.File(path / "data" / "main_data.hdf5", "a") as file:
        del file["episode_0/rewards"]
        file["episode_1/observations"].resize(2, axis=0)
        file["episode_2"].attrs["collector_record"] = "AAAA" * 20
    *errors, sound = MinariSource(str(path))
    for index, error in enumerate(errors):
        assert f"{path / 'data'}, episode {index}: " in str(error)
    assert_same(sound, simple(3))


def test_a_dataset_cannot_make_the_import_run_code(tmp_path):
    path = export_minari([simple()], "code-v0").path / "data" / "metadata.json"
    stated = json.loads(path.read_text())
    del stated["action_space"]
    spec = gymnasium.envs.registration.EnvSpec(
        "X-v0", "os:mkdir", kwargs={"path": f"{tmp_path}/ran"}
    )
    path.write_text(json.dumps(stated | {"env_spec": spec.to_json()}))
    with pytest.raises(collector.DamagedData, match="states no spaces"):
        MinariSource("code-v0")
    assert not (tmp_path / "ran").exists()


def test_a_missing_reader_is_not_blamed_on_the_dataset(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "collector.minari.hdf5_files")
    monkeypatch.delitem(sys.modules, "collector.minari.importing")
    with pytest.raises(MissingExtra, match=r"rl-collector\[minari\]"):
        importlib.import_module("collector.minari.importing")


def test_what_is_no_dataset_is_named(tmp_path):
    with pytest.raises(collector.UsageError, match="'absent-v0' is neither"):
        MinariSource("absent-v0")
    (tmp_path / "metadata.json").write_text("{")
    with pytest.raises(collector.DamagedData, match="is not a sound Minari dataset"):
        MinariSource(str(tmp_path))

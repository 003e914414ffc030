import json
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import collector
from collector import CollectorError
from collector.errors import UsageError
from collector.torch import EpisodeDataset, GroupDataset, TransitionDataset, WindowDataset, collate
from collector.trajectory import Trajectory, split
from tests.support.folders import annotate, cut, write
from tests.support.trajectories import assert_same, simple

LENGTHS = [3, 0, 7, 1, 4]


def counting(number, steps):
    """Observations count up from 100 times the episode's number."""
    obs = 100 * number + np.arange(steps + 1)
    fields = {"obs": {"at": obs[:-1]}, "reward": np.ones(steps, np.float32)}
    return Trajectory(id=str(number), actor_id="a", steps=fields, final={"obs": {"at": obs[-1]}})


def members(group, count, size):
    return [simple(10 * group + m, group_id=f"g{group}", group_size=size) for m in range(count)]


@pytest.fixture(scope="module", params=["folder", "shards"])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / request.param
    episodes = [counting(*pair) for pair in enumerate(LENGTHS)]
    if request.param == "folder":
        return write(path, [part for episode in episodes for part in split(episode, 24)])
    collector.shard(episodes, path, shard_size=2)
    return path


def test_episodes_come_whole(store):
    for got, pair in zip(EpisodeDataset(store), enumerate(LENGTHS), strict=True):
        assert_same(got, counting(*pair))


def test_the_next_observation_crosses_parts_and_ends_in_final(store):
    dataset = TransitionDataset(store, shuffle=True)
    [batch] = DataLoader(dataset, batch_size=100, collate_fn=collate)
    at = batch["obs"]["at"]
    assert len(batch) == len(dataset) == sum(LENGTHS)
    assert batch["next"]["obs"]["at"].tolist() == (at + 1).tolist()
    assert [100 * int(i) + t for i, t in zip(batch.ids, batch.first_steps, strict=True)] == [*at]
    assert sorted(at[batch.last].tolist()) == [2, 206, 300, 403]


def test_an_episode_with_no_final_has_its_last_next_observation_masked(tmp_path):
    write(tmp_path, [replace(counting(0, 2), final={}, interrupted=True)])
    batch = collate(list(TransitionDataset(tmp_path)))
    assert batch.masks["next"]["obs"]["at"].tolist() == [True, False]
    with pytest.raises(UsageError, match="no field 'state'"):
        list(TransitionDataset(tmp_path, next_fields=["state"]))
    with pytest.raises(UsageError, match="next_key"):
        list(TransitionDataset(tmp_path, next_key="reward"))


def test_no_transition_or_window_spans_a_lost_part(tmp_path):
    whole = Trajectory(id="e", actor_id="a", steps={"obs": np.arange(9)}, final={"obs": 9})
    first, _, last = split(whole, 3 * 8)
    write(tmp_path, [first, last])
    batch = collate(list(TransitionDataset(tmp_path)))
    assert batch["obs"].tolist() == batch.first_steps == [0, 1, 2, 6, 7, 8]
    assert batch["next"]["obs"].tolist() == [1, 2, 0, 7, 8, 9]
    assert batch.masks["next"]["obs"].tolist() == [True, True, False, True, True, True]
    assert all(batch.interrupted)
    windows = [(w.first_step, w.steps["obs"].tolist()) for w in WindowDataset(tmp_path, 2)]
    assert windows == [(0, [0, 1]), (6, [6, 7])]


def test_transitions_follow_the_steps_and_not_the_parts_numbers(tmp_path):
    write(tmp_path, [cut(0, 2), cut(4, 6, part=1), cut(5, 7, part=2), cut(9, 9, part=3, last=True)])
    items = TransitionDataset(tmp_path, next_fields="t")
    pairs = [(item["t"], item["next"]["t"]) for item in items]
    assert pairs == [(0, 1), (1, None), (4, 5), (5, 6), (6, None)]


@pytest.mark.parametrize(
    ("kind", "left"), [(EpisodeDataset, 1), (GroupDataset, 1), (TransitionDataset, 5)]
)
def test_a_deleted_files_episodes_are_left_out_unless_ranks_must_be_even(tmp_path, kind, left):
    write(write(tmp_path, [simple(0)]), [simple(1)])
    loose, even = (pickle.loads(pickle.dumps(kind(tmp_path, even=e))) for e in (None, "drop"))
    min(tmp_path.glob("*.arrow")).unlink()
    with pytest.warns(UserWarning, match="was deleted"):
        assert len(list(loose)) == left
    with pytest.raises(CollectorError, match="ranks cannot stay even"):
        list(even)


def test_cartpole_transitions(cartpole_episodes, tmp_path):
    pairs = cartpole_episodes[:5]
    episodes = [
        Trajectory(id=str(n), actor_id="a", steps=steps, final=final)
        for n, (steps, final) in enumerate(pairs)
    ]
    batch = collate(list(TransitionDataset(write(tmp_path, episodes))))
    want = np.vstack([x for steps, final in pairs for x in (steps["obs"][1:], final["obs"])])
    assert np.array_equal(batch["next"]["obs"], want)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [(0, 3), (200, 3), (203, 3), (400, 3)]),
        ({"stride": 2}, [(0, 3), (200, 3), (202, 3), (204, 3), (400, 3)]),
        ({"stride": 4, "keep_short": True}, [(0, 3), (200, 3), (204, 3), (300, 1), (400, 3)]),
        (
            {"keep_short": True},
            [(0, 3), (200, 3), (203, 3), (206, 1), (300, 1), (400, 3), (403, 1)],
        ),
    ],
)
def test_windows_stay_inside_episodes_and_end_with_the_following_observation(store, options, want):
    windows = list(WindowDataset(store, 3, **options))
    got = [[*w.steps["obs"]["at"], w.final["obs"]["at"]] for w in windows]
    assert got == [list(range(first, first + steps + 1)) for first, steps in want]
    assert [(w.first_step, len(w)) for w in windows] == [(f % 100, n) for f, n in want]


def steps_of(dataset):
    return [int(item["obs"]["at"]) for item in dataset]


@settings(max_examples=30)
@given(st.integers(1, 20), st.sampled_from([None, "drop", "pad"]), st.booleans(), st.booleans())
def test_ranks_divide_the_items(store, ranks, even, shuffle, tight):
    options = {"even": even, "shuffle": shuffle, "shuffle_bytes": 1 if tight else 1 << 20}
    datasets = [TransitionDataset(store, rank=r, world_size=ranks, **options) for r in range(ranks)]
    shares = list(map(steps_of, datasets))
    seen, total = Counter(step for share in shares for step in share), sum(LENGTHS)
    assert list(map(len, shares)) == list(map(len, datasets))
    assert max(map(len, shares)) - min(map(len, shares)) <= (0 if even else 1)
    assert len(seen) == (total // ranks * ranks if even == "drop" else total)
    assert seen.total() == (-(-total // ranks) * ranks if even == "pad" else len(seen))


def test_the_order_depends_on_the_seed_and_the_epoch_alone(store):
    def order(seed, epoch):
        dataset = TransitionDataset(store, shuffle=True, seed=seed)
        dataset.set_epoch(epoch)
        return tuple(steps_of(dataset))

    assert order(1, 2) == order(1, 2)
    assert len({order(1, 2), order(2, 1), order(1, 3)}) == 3


def test_persistent_workers_follow_set_epoch(store):
    dataset = TransitionDataset(store, shuffle=True)
    loader = DataLoader(dataset, collate_fn=collate, num_workers=2, persistent_workers=True)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(steps_of(loader))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == steps_of(TransitionDataset(store))


def test_a_folders_groups_are_whole(tmp_path):
    whole, short, over = members(0, 2, 2), members(1, 1, 2), members(2, 3, 2)
    write(tmp_path, [whole[0], *short, *over, simple(99), whole[1]])
    with pytest.warns(UserWarning, match="left out 2 episodes"):
        groups = [[member.id for member in group] for group in GroupDataset(tmp_path)]
    assert groups == [["actor-0", "actor-1"], ["actor-20", "actor-21"], ["actor-99"]]
    with pytest.warns(UserWarning, match="left out 1 episodes"):
        assert len(GroupDataset(tmp_path, keep_short=True)) == 4


def test_an_empty_folder_has_no_items(tmp_path):
    assert list(WindowDataset(tmp_path, 2, even="pad", rank=1, world_size=2, shuffle=True)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"even": True},
        {"rank": 2, "world_size": 2},
        {"rank": 0},
        {"rank": "0", "world_size": "2"},
        {"seed": -1},
        {"seed": None},
    ],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        EpisodeDataset(tmp_path, **options)


def test_a_size_as_text_is_refused_before_the_first_epoch(tmp_path):
    with pytest.raises(UsageError, match="shuffle_bytes is a number of bytes, not '1GiB'"):
        WindowDataset(tmp_path, 2, shuffle=True, shuffle_bytes="1GiB")


def test_a_url_or_a_fractional_length_is_refused(tmp_path):
    with pytest.raises(UsageError, match="read it with LiveDataset"):
        EpisodeDataset("tcp://127.0.0.1:7777")
    with pytest.raises(UsageError, match="length must be a whole number"):
        WindowDataset(tmp_path, 2.5)


def test_two_ranks_with_two_workers_each_see_every_group_once_an_epoch(tmp_path):
    episodes = [member for group in range(11) for member in members(group, 3, 3)]
    collector.shard(episodes, tmp_path / "shards", shard_size=9)
    script = Path(__file__).with_name("rank.py")
    ranks = [
        subprocess.Popen([sys.executable, script, tmp_path, str(rank), start])
        for rank, start in enumerate(["fork", "spawn"])
    ]
    try:
        assert [rank.wait(250) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    epochs = json.loads((tmp_path / "seen.json").read_text())
    for first, second in epochs:
        assert (len(first), len(second)) == (6 * 3, 5 * 3)
        assert Counter(first + second) == {f"g{group}": 3 for group in range(11)}
    assert set(epochs[0][0]) != set(epochs[1][0])


@pytest.mark.parametrize("sharded", [False, True])
def test_every_dataset_has_the_annotations_in_its_batches(tmp_path, sharded):
    given = {"0": {"reward": 1}, "1": {}, "2": {"why": "x" * 1000}}
    path = annotate(write(tmp_path / "in", [counting(n, 2) for n in range(3)]), given)
    if sharded:
        collector.shard(path, path := tmp_path / "out")
    kinds = EpisodeDataset, GroupDataset, TransitionDataset
    for dataset in (*(kind(path) for kind in kinds), WindowDataset(path, 1)):
        rows = [
            row
            for batch in DataLoader(dataset, batch_size=2, collate_fn=collate, num_workers=2)
            for row in zip(batch.ids, batch.to("cpu").annotations, strict=True)
        ]
        assert {id for id, _ in rows} == set(given)
        assert all(annotations == given[id] for id, annotations in rows)

import pickle
import random
import re
import shutil
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, Subset

import collector
from collector import Dataset, Trajectory, UsageError
from collector.dataset.store import LocalStore
from collector.stages.compact.run import compact
from collector.torch import (
    EpisodeDataset,
    GroupDataset,
    StepDataset,
    TransitionDataset,
    collate,
    steps,
)
from collector.trajectory import flatten, large, split
from collector.trajectory.tree import named_tuple
from tests.support.folders import cut, write
from tests.support.random_folders import store
from tests.support.trajectories import every_kind, ragged, simple

WAYS = pytest.mark.parametrize("cache_bytes", [1 << 20, 0], ids=["table", "files"])


def random_episode(rng, number):
    t = 100 * number + np.arange(1, rng.randrange(12) + 2)
    obs = {"at": np.stack([t, -t], 1).astype("f4"), "pair": named_tuple("xy", [t % 2 == 0, t])}
    fields = {
        "obs": {"at": obs["at"][:-1], "pair": named_tuple("xy", [x[:-1] for x in obs["pair"]])},
        "action": t[:-1].astype("i4" if rng.random() < 0.1 else "i8"),
        "reward": (t[:-1] % 100).astype(ml_dtypes.bfloat16),
    }
    final = {"obs": {"at": obs["at"][-1]}} if rng.random() < 0.7 else {}
    return Trajectory(id=str(number), actor_id="a", steps=fields, final=final)


def sliced(episode, path, step):
    """A field's value at a step, and whether there is one."""
    column = flatten(episode.steps)[path]
    if 0 <= step < len(episode):
        return column[step].tolist(), True
    if step == len(episode) and path in flatten(episode.final):
        return flatten(episode.final)[path].tolist(), True
    return np.zeros(column.shape[1:]).tolist(), False


@pytest.mark.parametrize("seed", range(24))
def test_it_is_equal_to_slicing_what_read_gives(tmp_path, monkeypatch, seed):
    compacted = [None, None, "before it is made", "while it is open"][seed // 6]
    rng = random.Random(seed)
    parts = [list(split(random_episode(rng, n), rng.choice([60, 999]))) for n in range(9)]
    turns = [turn for each in parts for turn in [iter(each)] * len(each)]
    rng.shuffle(turns)
    path = store(tmp_path / "in", [next(turn) for turn in turns], commit_parts=7)
    episodes, seen = list(collector.read(path)), []
    if compacted == "before it is made":
        compact(path)
    if seed % 4 == 3:
        collector.shard(path, path := tmp_path / "shards")
        episodes = list(collector.read(path))
    monkeypatch.setattr(large, "LARGE_BYTES", rng.choice([0, 1 << 20]))
    offsets = {name: rng.sample(range(-4, 5), 3) for name in ("obs", "action")}
    dataset = StepDataset(path, offsets, cache_bytes=0 if seed % 3 == 2 else 1 << 20)
    if compacted == "while it is open":
        compact(tmp_path / "in")
    for batch in DataLoader(dataset, batch_size=rng.choice([2, 16]), shuffle=True):
        values, masks = flatten(batch), flatten(batch.masks)
        assert batch["obs"]["pair"]._fields == ("x", "y")
        for row, (number, step) in enumerate(zip(batch.episode, batch.step.tolist(), strict=True)):
            seen.append((int(number), step))
            for field in (field for field in values if field[-1] != -1):
                each = offsets.get(field[0])
                want = [sliced(episodes[number], field, step + offset) for offset in each or [0]]
                got, mask = values[field][row], masks[field][row]
                got, mask = (got, mask) if each else (got[None], mask[None])
                assert got.shape == mask.shape
                assert got.tolist() == [value for value, _ in want]
                assert [m.unique().item() for m in mask] == [present for _, present in want]
    assert sorted(seen) == [(n, t) for n, e in enumerate(episodes) for t in range(len(e))]


@WAYS
def test_offsets_do_not_cross_a_gap(tmp_path, cache_bytes):
    write(tmp_path, [cut(0, 2), cut(4, 6, part=2), cut(9, 9, part=4, last=True)])
    batch = StepDataset(tmp_path, {"t": [-1, 0, 1]}, cache_bytes=cache_bytes)[range(4)]
    assert batch["t"].tolist() == [[0, 0, 1], [0, 1, 0], [0, 4, 5], [4, 5, 0]]
    assert batch.masks["t"].tolist() == [[False, True, True], [True, True, False]] * 2


def test_ragged_fields_are_padded_and_text_is_listed(tmp_path):
    fields = {
        "seen": ragged([np.array([1]), None, np.array([2, 3])]),
        "said": ragged(["a", "b", None]),
        "t": np.arange(3),
    }
    write(tmp_path, [Trajectory(id="e", actor_id="a", steps=fields), simple(steps=1)])
    dataset = StepDataset(tmp_path, {"seen": [0, 1], "said": [-1, 0]}, fields=["t"])
    batch = dataset[[0, 2, 3]].to("cpu")
    assert batch["seen"].tolist() == [[[1, 0], [0, 0]], [[2, 3], [0, 0]], [[0, 0], [0, 0]]]
    assert batch.masks["seen"].sum((1, 2)).tolist() == [1, 2, 0]
    assert batch["said"] == [[None, "a"], ["b", None], [None, None]]
    assert (batch.masks["t"].tolist(), "obs" in batch) == ([True, True, False], False)


def test_every_kind_of_field_comes_as_collate_gives_it(tmp_path):
    episode = every_kind()
    got, want = StepDataset(write(tmp_path, [episode]))[range(len(episode))], collate([episode])
    for ours, theirs in ((got, want.steps), (got.masks, want.masks)):
        ours, theirs = flatten(ours), flatten(theirs)
        assert ours.keys() == theirs.keys()
        for path, leaf in theirs.items():
            if isinstance(leaf, torch.Tensor):
                assert (ours[path].dtype, ours[path].shape) == (leaf.dtype, leaf.shape[1:]), path
                assert repr(ours[path].tolist()) == repr(leaf[0].tolist()), path
            else:
                assert ours[path] == (leaf[0] if isinstance(leaf, list) else leaf), path


@WAYS
def test_it_works_with_torchs_own_parts(tmp_path, cache_bytes):
    dataset = StepDataset(
        write(tmp_path, [cut(0, 6, last=True)]), {"t": [0, 1]}, cache_bytes=cache_bytes
    )
    batches = BatchSampler(RandomSampler(dataset), 4, drop_last=False)
    for loader in (
        DataLoader(dataset, batch_size=4, shuffle=True, num_workers=1),
        DataLoader(dataset, batch_size=4, collate_fn=collate),
        DataLoader(dataset, batch_size=None, sampler=batches),
        DataLoader(ConcatDataset([Subset(dataset, [0, 1]), Subset(dataset, range(2, 6))]), 4),
        DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=4),
    ):
        rows = [row for b in loader for row in zip(b["t"].tolist(), b.step.tolist(), strict=True)]
        assert sorted(rows) == [([t, t + 1], t) for t in range(6)]
    assert dataset[-1]["t"].tolist() == [5, 6]
    with pytest.raises(IndexError, match="there are 6 steps"):
        dataset[6]


def test_a_spawned_worker_shares_the_table_and_needs_no_stored_file(tmp_path):
    dataset = StepDataset(write(tmp_path / "in", [cut(0, 6, last=True)]))
    shutil.rmtree(tmp_path / "in")
    (batch,) = DataLoader(dataset, batch_size=6, num_workers=1, multiprocessing_context="spawn")
    assert batch["t"].tolist() == list(range(6))


def test_a_large_episode_is_never_joined(tmp_path, monkeypatch):
    write(tmp_path, [cut(0, 4), cut(4, 8, part=1, last=True)])
    monkeypatch.setattr(large, "LARGE_BYTES", 8 * 4)
    monkeypatch.setattr("collector.trajectory.parts._concatenate", None)
    dataset = StepDataset(tmp_path, {"t": [0, 1]})
    monkeypatch.setattr(LocalStore, "read", None)
    assert dataset[[3, 7]]["t"].tolist() == [[3, 4], [7, 8]]


def test_a_large_episode_is_not_judged_by_the_small_steps_of_the_first(tmp_path, monkeypatch):
    parts = [cut(0, 4), cut(4, 8, part=1, last=True)]
    for part in parts:
        part.steps["image"] = np.zeros((4, 100), np.uint8)
    write(tmp_path, [replace(cut(0, 2, last=True), id="small"), *parts])
    monkeypatch.setattr(large, "LARGE_BYTES", 200)
    monkeypatch.setattr("collector.trajectory.parts._concatenate", None)
    dataset = StepDataset(tmp_path, fields=["t"])
    monkeypatch.setattr(LocalStore, "read", None)
    assert dataset[[1, 9]]["t"].tolist() == [1, 7]


def test_with_no_room_for_the_table_it_is_only_slower(tmp_path, monkeypatch, caplog):
    write(tmp_path, [cut(0, 6, last=True)])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    assert StepDataset(tmp_path)[3]["t"] == 3
    monkeypatch.undo()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert StepDataset(tmp_path)[3]["t"] == 3
    assert caplog.text.count("TMPDIR") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": {"ob": [0]}}, "no field 'ob': there are .*'obs'"),
        ({"fields": "rewards"}, "no field 'rewards'"),
        ({"offsets": [0, 1]}, "offsets is like"),
        *(({"offsets": {"obs": bad}}, "offsets of 'obs'") for bad in (1, [], [0.5], range(10**12))),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        StepDataset(write(tmp_path, [simple()]), **options)


def test_a_rare_field_is_not_taken_for_a_mistake(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(steps, "_SEARCHED_EPISODES", 2)
    ending = cut(2, 3, part=1, last=True)
    ending.steps["won"] = np.array([True])
    write(tmp_path, [simple(0), cut(0, 2), ending, simple(1)])
    data = StepDataset(tmp_path, fields=["won"])
    assert data[list(range(len(data)))].masks["won"].nonzero().tolist() == [[7]]
    assert "no field 'won' so far" in caplog.text


def test_offsets_may_be_a_tensor(tmp_path):
    data = StepDataset(write(tmp_path, [cut(0, 3, last=True)]), {"t": torch.arange(3)})
    assert data[1]["t"].tolist() == [1, 2, 3]


def test_every_dataset_takes_a_filter_and_several_folders(tmp_path):
    episodes = [replace(simple(n), group_id=str(n % 2), group_size=2) for n in range(4)]
    collector.shard(episodes[1::2], tmp_path / "odd")
    both = [write(tmp_path / "even", episodes[::2]), tmp_path / "odd"]
    odd = Dataset(both).filter(pc.field("group_id") == "1")
    assert [episode.id for episode in EpisodeDataset(odd)] == ["actor-1", "actor-3"]
    assert [[member.id[-1] for member in g] for g in GroupDataset(both)] == [["0", "2"], ["1", "3"]]
    assert (len(StepDataset(odd)), len(StepDataset(odd[:0], {"obs": [1]}))) == (10, 0)


def with_fields(id, **fields):
    return Trajectory(id=id, actor_id="a", steps=fields)


@pytest.mark.parametrize(
    ("odd", "shown"), [(np.zeros(2, "i8"), "int64"), (ragged(["a", "b"]), "text")]
)
def test_episodes_that_cannot_share_a_batch_are_named(tmp_path, odd, shown):
    usual = with_fields("usual", action=np.zeros((2, 3), "f4"), t=np.arange(2))
    write(tmp_path, [usual, with_fields("odd", action=odd, t=np.arange(2))])
    message = rf"'action' is float32\[3\] in episode {{}}, and {shown}.* in episode {{}}.*fields="
    with pytest.raises(UsageError, match=message.format("'usual'", "'odd'")):
        StepDataset(tmp_path)
    unread = StepDataset(tmp_path, cache_bytes=0)
    with pytest.raises(UsageError, match=message.format("number 0", "number 1")):
        unread[[0, 1, 2]]
    with pytest.raises(UsageError, match=r"'action' mixes .* episodes 'usual' and 'odd'.*filter"):
        collate(list(Dataset(tmp_path)))
    assert StepDataset(tmp_path, fields=["t"])[[0, 3]]["t"].tolist() == [0, 1]


def test_episodes_whose_dtypes_cannot_share_a_batch_are_named(tmp_path):
    values = [np.array([1], "i1"), np.array([2**63 + 1], "u8"), np.array([-(2**62) - 1], "i8")]
    write(tmp_path, [with_fields(str(n), x=x) for n, x in enumerate(values)])
    with pytest.raises(UsageError, match=r"uint64 in episode number 1, and int64 in .* 2"):
        StepDataset(tmp_path)[[1, 2]]


def test_a_final_value_of_another_form_is_named(tmp_path):
    write(tmp_path, [replace(cut(0, 2, last=True), final={"t": np.zeros(3)})])
    with pytest.raises(UsageError, match=r"episode 'e'.*final.*int64 and float64\[3\]"):
        StepDataset(tmp_path, {"t": [0, 1]})[1]


@pytest.mark.parametrize(
    ("ids", "options", "warning"),
    [
        (["text"], {}, "field 'said'.*fields="),
        (["plain", "text"], {}, "1 of 2 episodes.*field 'said'.*fields="),
        (["plain"], {"cache_bytes": 8}, "cache_bytes.*fields="),
        (["plain", "text"], {"fields": ["t"]}, None),
        (["text"], {"cache_bytes": 0}, None),
    ],
)
def test_slow_batches_get_one_warning_with_the_cause(tmp_path, caplog, ids, options, warning):
    t = np.arange(2)
    write(tmp_path, [with_fields("plain", t=t), with_fields("text", t=t, said=ragged(["a", "b"]))])
    StepDataset(Dataset(tmp_path).select(ids), **options)[[0, 1]]
    assert len(caplog.messages) == bool(warning)
    assert not warning or re.search(warning, caplog.messages[0])


def test_a_dotted_name_says_how_to_reach_the_field(tmp_path):
    episode = with_fields("e", obs={"cam": np.zeros(2)})
    dataset = StepDataset(write(tmp_path, [episode]))
    transition = next(iter(TransitionDataset(tmp_path)))
    for batch in (dataset[0], dataset[[0, 1]], collate([episode]), transition):
        with pytest.raises(KeyError, match=re.escape("['obs']['cam']")):
            batch["obs.cam"]
        with pytest.raises(KeyError, match=r"no field 'ob': there are \['obs'"):
            batch["ob"]

import enum
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch

from collector import BudgetFull, InvalidValue, Ragged, UsageError
from collector.trajectory.dtypes import BY_NAME
from tests.support.trajectories import AWKWARD_NAMES, assert_same, every_kind

f32 = np.float32
Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize("part_bytes", [1 << 20, 1], ids=["one part", "a part a step"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 0, 0.5], np.array([0, 0, 0.5])),
        ([0.5, 1, True], np.array([0.5, 1, 1])),
        ([True, False, 2], np.array([1, 0, 2])),
        ([f32(0.1), f32(0.2), 0.1], np.array([f32(0.1), f32(0.2), 0.1])),
        ([f32(0.1), f32(2)], np.array([0.1, 2], f32)),
        ([np.uint8(200), np.int8(-1)], np.array([200, -1], np.int16)),
        ([1, 1, 2**63, 2], np.array([1, 1, 2**63, 2], np.uint64)),
        ([1, -(2**63)], np.array([1, -(2**63)])),
        ([2**60, 0.5], np.array([2**60, 0.5])),
        ([1, 2j], np.array([1, 2j])),
        ([np.array(3), np.array(4), 5], np.array([3, 4, 5])),
        ([np.ones(2, "u1"), np.full(2, 0.5, f32)], np.array([[1, 1], [0.5, 0.5]], f32)),
        ([ml_dtypes.bfloat16(3), np.float16(0.5)], np.array([3, 0.5], f32)),
        ([np.array([1, 2], ">i4")], np.array([[1, 2]], np.int32)),
        ([enum.IntEnum("Move", "up").up], np.array([1])),
        ([np.arange(2), np.arange(0), np.arange(3)], [np.arange(2), np.arange(0), np.arange(3)]),
        ([None, 1, None, 2.5], [None, np.float64(1), None, np.float64(2.5)]),
        (["a", "", None, "é"], ["a", "", None, "é"]),
        ([b"\0", bytearray(b"ab")], [b"\0", b"ab"]),
        ([None, None], [None, None]),
        ([{}, None, {"a": 1}], {"a": [None, None, np.int64(1)]}),
        ([{}, {}], {}),
        ([(1, "a"), (2,)], (np.array([1, 2]), ["a", None])),
        ([Pair(1, {"c": 2})], Pair(np.array([1]), {"c": np.array([2])})),
    ],
    ids=str,
)
def test_a_field_holds_all_its_values_without_loss(wire, values, expected, part_bytes):
    assert_same(wire.record(values, part_bytes=part_bytes), expected)


def test_every_dtype_keeps_its_bits(wire):
    noise = np.random.default_rng(0).integers(0, 256, 96, np.uint8)
    steps = {
        name: (noise & 1 if name == "bool" else noise).view(dtype).reshape(3, -1)
        for name, dtype in BY_NAME.items()
    }
    steps |= {f"{name} scalar": array[:, 0] for name, array in steps.items()}
    episode = wire.client().episode()
    for t in range(3):
        episode.step(**{name: array[t] for name, array in steps.items()})
    episode.end()
    assert_same(wire.episode().steps, steps)


@pytest.mark.parametrize("part_bytes", [1 << 20, 1], ids=["one part", "a part a step"])
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (np.ones(2), "text"),
        ("text", np.ones(2)),
        (np.ones(2), 1),
        (np.ones(2), [[1, 2]]),
        (1, 2**64),
        (2**53 + 1, 0.5),
        (0.5, 2**53 + 1),
        (np.array([2**53 + 1]), np.array([0.5])),
        (-1, 2**63),
        (1, np.ones(2)),
        (np.ones(2), {"a": 1}),
        (np.ones(2), {}),
        ({"a": np.ones(2)}, 1),
        ({"a": np.ones(2)}, (1,)),
        ({"a": 1}, {"": 1}),
        ("text", "\ud800"),
        (np.ones(2), np.array(["a", "b"])),
        (np.ones(2), np.array([None, 1])),
        (np.ones(2), np.ma.masked_array([1.0, 2], [0, 1])),
        (np.ones(2), torch.ones(2, device="meta")),
    ],
    ids=ascii,
)
def test_a_bad_value_is_refused_by_name_and_leaves_no_trace(wire, good, bad, part_bytes):
    episode = wire.client(part_bytes=part_bytes).episode()
    for t in range(3):
        episode.step(t=t, awkward=good)
    with pytest.raises(InvalidValue, match="awkward"):
        episode.step(t=0.5, new=1, awkward=bad)
    with pytest.raises(InvalidValue, match="late"):
        episode.end(late=object())
    episode.step(t=3, awkward=good)
    episode.end()
    steps = wire.episode().steps
    assert list(steps) == ["t", "awkward"]
    assert_same(steps["t"], np.arange(4))


def test_what_is_given_is_copied(wire):
    client = wire.client()
    small, large, metadata = np.zeros(3), np.zeros((300, 400)), {"a": [1]}
    episode = client.episode(metadata=metadata)
    for _ in range(3):
        episode.step(small=small, large=large.T)
        small += 1
        large[0, 1] += 1
    episode.end(large=large)
    client.publish({"large": large}, final={"small": small})
    large[:], small[:] = -1, -1
    metadata["a"].append(2)
    stepped, whole = wire.episode(), wire.episode()
    assert stepped.steps["small"][:, 0].tolist() == [0, 1, 2]
    assert stepped.steps["large"][:, 1, 0].tolist() == [0, 1, 2]
    assert (
        stepped.final["large"][0, 1] == whole.steps["large"][0, 1] == whole.final["small"][0] == 3
    )
    assert stepped.metadata == {"a": [1]}


def test_torch_tensors_keep_their_dtype(wire):
    half = torch.tensor([[1.5, -2], [3, 4]], dtype=torch.bfloat16).T
    grad = torch.ones(2, requires_grad=True) * 2
    wire.client().publish({"half": half, "grad": grad}, final={"half": half[0, 0]})
    episode = wire.episode()
    expected = np.array([[1.5, 3], [-2, 4]], ml_dtypes.bfloat16)
    assert_same(episode.steps, {"half": expected, "grad": np.array([2, 2], f32)})
    assert_same(episode.final["half"], expected[0, 0])


def test_one_episodes_types_do_not_reach_the_next(wire):
    client = wire.client()
    for value in (0.5, 0.5, 1, f32(1), np.ones(2), np.ones(3), "a"):
        episode = client.episode()
        episode.step(x=value)
        episode.step(x=value)
        episode.end()
        expected = [value] * 2 if isinstance(value, str) else np.array([value] * 2)
        assert_same(wire.episode().steps, {"x": expected})
    client.episode().end(only="final")
    assert wire.episode().steps == {}


def test_in_publish_a_list_gives_one_value_per_step(wire):
    steps = {"tokens": [np.arange(2), np.arange(1)], "pair": ([0, 0.5], [{"a": "x"}, None])}
    wire.client().publish(steps, policy_version=np.int64(3), metadata={"n": f32(0.5), "t": (1,)})
    episode = wire.episode()
    assert isinstance(episode.steps["tokens"], Ragged)
    assert_same(episode.steps, steps | {"pair": (np.array([0, 0.5]), {"a": ["x", None]})})
    assert (episode.policy_version, episode.metadata) == (3, {"n": 0.5, "t": [1]})


@pytest.mark.parametrize(
    ("steps", "options", "named"),
    [
        ({"a": np.ones(2), "b": np.ones(3)}, {}, "'b' has 3 steps, but 'a' has 2"),
        ({"a": 1.0}, {}, "'a' has no time axis"),
        ({"a": "text"}, {}, "'a' has no time axis"),
        ({"a": {"b": [np.ones(2), "x"]}}, {}, "a.b"),
        ([{"a": 1}], {}, "steps must be a dict"),
        ({"x" * 1025: [1]}, {}, "over 1024 characters"),
        ({}, {"group_size": 0}, "group_size"),
        ({}, {"group_id": ""}, "group_id"),
        ({}, {"policy_version": "7"}, "policy_version"),
        ({}, {"metadata": {"k": [b"bytes"]}}, r"metadata\['k'\]\[0\]"),
        ({}, {"metadata": {1.5: 2}}, "key that is not text"),
    ],
)
def test_publish_names_what_it_refuses(wire, steps, options, named):
    client = wire.client()
    with pytest.raises(InvalidValue, match=named):
        client.publish(steps, **options)
    assert client.stats.sent == 0


def test_publish_takes_an_array_of_text_like_a_list(wire):
    wire.client().publish({"say": np.array(["a", "bb"])})
    assert_same(wire.episode().steps["say"], ["a", "bb"])


def test_any_text_is_a_field_name(wire):
    names = [*AWKWARD_NAMES, "self", "fields", "episode", "others", "row", "v0", "type", "pattern"]
    step = {name: number for number, name in enumerate(names)}
    episode = wire.client().episode()
    episode.step(**step)
    episode.step(**dict(reversed(step.items())))
    episode.end(**step)
    got = wire.episode()
    assert_same(got.steps, {name: np.array([number] * 2) for name, number in step.items()})
    assert list(got.final.items()) == list(step.items())


@pytest.mark.parametrize("part_bytes", [1 << 20, 100])
def test_forward_keeps_everything(wire, part_bytes):
    wire.client(part_bytes=part_bytes).forward(every_kind())
    assert_same(wire.episode(), every_kind())


def test_an_ended_episode_takes_no_more(wire):
    episode = wire.client().episode()
    for _ in range(3):
        episode.step(x=1)
    episode.end()
    with pytest.raises(UsageError, match="has ended"):
        episode.step(x=1)
    assert episode.interrupt() == episode.id
    assert not wire.episode().interrupted


def test_large_arrays_come_back_whatever_the_lengths_of_earlier_episodes(wire):
    client = wire.client(part_bytes=200_000)
    frames = np.random.default_rng(0).integers(0, 256, (60, 2, 100, 200), np.uint8)
    for length in (4, 4, 2, 5, 12, 1, 4):
        episode, frames = client.episode(), frames[1:]
        for t in range(length):
            episode.step(a=frames[t, 0], b=frames[t, 1].T)
        episode.end()
        expected = {"a": frames[:length, 0], "b": frames[:length, 1].transpose(0, 2, 1)}
        assert_same(wire.episode().steps, expected)


def test_a_large_step_that_the_budget_refused_leaves_no_hole(wire, monkeypatch):
    monkeypatch.setattr("collector.client.episode._LONGEST_LEASE_BYTES", 0)
    client = wire.client(on_full="raise", budget_bytes=1 << 20)
    frames = np.random.default_rng(0).integers(0, 256, (4, 20_000), np.uint8)
    for refuse in (False, True):
        episode = client.episode()
        for t, frame in enumerate(frames):
            if refuse and t == 1:
                client.publish({"filler": frames})
                client._session.budget.limit = 1
                with pytest.raises(BudgetFull):
                    episode.step(frame=frame)
                client._session.budget.limit = 1 << 20
                wire.episode()
            else:
                episode.step(frame=frame)
        episode.end()
        assert_same(wire.episode().steps["frame"], frames[[0, 2, 3]] if refuse else frames)

"""The values that people have: lists, JSON, and whatever stands for a plain kind."""

import array
import dataclasses
import datetime
import enum
import pickle
import types
import uuid
from collections import deque, namedtuple
from decimal import Decimal
from pathlib import PurePosixPath

import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
import torch
from tensordict import TensorDict

from collector import InvalidValue
from collector.trajectory.values import plain_copy
from tests.support.trajectories import assert_same

f32, i64 = np.float32, np.int64
Point = namedtuple("Point", "x y")
Side = enum.Enum("Side", "short long")
Keys = enum.Flag("Keys", "up fire")
NOON = datetime.datetime(2030, 1, 2, 12, tzinfo=datetime.UTC)
CHAT = [{"role": "user", "content": "é?"}, {"role": "tool", "args": {"n": 1, "ids": [1, 2]}}]

in_parts = pytest.mark.parametrize("part_bytes", [1 << 20, 1], ids=["one part", "a part a step"])


@dataclasses.dataclass
class Pose:
    at: object
    side: Side = Side.long


class Message(pydantic.BaseModel):
    role: str
    sent: datetime.date


class ByArrayProtocol:
    def __array__(self, dtype=None, copy=None):
        return np.arange(2, dtype=f32)


class ByDLPack:
    def __dlpack__(self, **options):
        return torch.arange(2, dtype=torch.float32).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


class Broken:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("the simulator has closed")


STANDS_FOR = [
    (jnp.arange(2, dtype="float32"), np.arange(2, dtype=f32)),
    (ByArrayProtocol(), np.arange(2, dtype=f32)),
    (ByDLPack(), np.arange(2, dtype=f32)),
    (array.array("h", [1, 2]), np.array([1, 2], np.int16)),
    (
        TensorDict({"a": {"b": torch.ones(2)}, "say": "hi"}),
        {"a": {"b": np.ones(2, f32)}, "say": "hi"},
    ),
    (types.MappingProxyType({"a": 1}), {"a": i64(1)}),
    ({3: 1, np.int8(-4): 2, Side.long: 3}, {"3": i64(1), "-4": i64(2), "long": i64(3)}),
    (np.array([(1, 0.5)], "i1,f4"), {"f0": np.array([1], "i1"), "f1": np.array([0.5], f32)}),
    ([101, 7592], np.array([101, 7592])),
    ([0, -0.5], np.array([0, -0.5])),
    ([[True], [False]], np.array([[True], [False]])),
    ([(0, 1), (2, 3)], np.array([[0, 1], [2, 3]])),
    ([1, 2**63], np.array([1, 2**63], np.uint64)),
    ([f32(1), torch.tensor(2.0)], np.array([1, 2], f32)),
    ([np.ones(2, "u1")] * 3, np.ones((3, 2), "u1")),
    (deque([1, 2]), np.array([1, 2])),
    (range(2), np.array([0, 1])),
    ({9, 1, 5}, np.array([1, 5, 9])),
    (CHAT, CHAT),
    ([], []),
    ([1, True], [1, True]),
    ([1, None], [1, None]),
    ([[1], [2, 3]], [[1], [2, 3]]),
    ([2**53 + 1, 0.5, 2**100], [2**53 + 1, 0.5, 2**100]),
    (np.array(["a", "b"]), ["a", "b"]),
    ([Side.short, Pose(1)], ["short", {"at": 1, "side": "long"}]),
    ([b"\xff", (1,), Point(1, "a"), {1: 2}], [b"\xff", (1,), Point(1, "a"), {1: 2}]),
    ([{"$bytes": 1, "$ref": "#"}, float("nan")], [{"$bytes": 1, "$ref": "#"}, float("nan")]),
    ([{"image": np.ones((1, 2), "u1")}, 1j], [{"image": np.ones((1, 2), "u1")}, np.complex128(1j)]),
    (Point(1, Point("a", ())), Point(i64(1), Point("a", ()))),
    (Pose(np.ones(2)), {"at": np.ones(2), "side": "long"}),
    (Message(role="user", sent=NOON.date()), {"role": "user", "sent": "2030-01-02"}),
    (types.SimpleNamespace(a="b"), {"a": "b"}),
    (Side.short, "short"),
    (Keys.up | Keys.fire, i64(3)),
    (NOON, "2030-01-02T12:00:00+00:00"),
    (np.datetime64("2030-01-02T03:04"), "2030-01-02T03:04"),
    (datetime.timedelta(minutes=1.5), np.float64(90)),
    (np.timedelta64(1500, "ms"), np.float64(1.5)),
    (PurePosixPath("a/b"), "a/b"),
    (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (Decimal("0.10"), "0.10"),
]


def at_step(steps, t):
    if isinstance(steps, dict):
        return {key: at_step(column, t) for key, column in steps.items()}
    if isinstance(steps, tuple):
        items = [at_step(column, t) for column in steps]
        return type(steps)(*items) if hasattr(steps, "_fields") else tuple(items)
    return steps[t]


def test_each_value_is_stored_by_its_rule_in_step_publish_and_final(wire):
    client = wire.client()
    for given, stored in STANDS_FOR:
        episode = client.episode()
        episode.step(x=given)
        episode.step(x=plain_copy(("x",), given))
        episode.end(x=given)
        client.publish({"x": [given, given]}, {"x": given})
        for got in (wire.episode(), wire.episode()):
            for value in (at_step(got.steps["x"], 0), at_step(got.steps["x"], 1), got.final["x"]):
                assert_same(value, stored, repr(given))


@in_parts
@pytest.mark.parametrize(
    "values",
    [
        [1, "text", 2.5, None, True],
        ["text", b"bytes"],
        [1, [1], [1.5, 2]],
        [[1], [[1]], []],
        [[], "text"],
        [[], CHAT, [], [1]],
        [{"a": 1}, 5, {"b": [1, "x"]}],
        ["text", {"a": {"b": None}}, {}],
        [{}, 1],
        [{"a": 1}, (1,)],
        [Point(1, "a"), None, "text"],
        [{"a": 1}, {"a": "text"}, {"a": {"b": 1}}, 0],
    ],
    ids=str,
)
def test_a_field_that_changes_its_form_comes_back_equal(wire, values, part_bytes):
    column = wire.record(values, part_bytes=part_bytes)
    assert column.kind == "json"
    assert column == values
    assert list(column) == values
    assert [getattr(v, "_fields", None) for v in column] == [
        getattr(v, "_fields", None) for v in values
    ]


@in_parts
@pytest.mark.parametrize("dtype", ["u1", "i4", "f2", "f4", "c8"])
@pytest.mark.parametrize("order", [1, -1])
def test_arrays_in_a_list_keep_their_dtype_when_the_field_becomes_json(
    wire, dtype, order, part_bytes
):
    small, large = np.ones((4, 4, 3), dtype), np.ones((5, 4, 3), dtype)
    values = [[small, small], [], [small], [small, large]][::order]
    assert_same(wire.record(values, part_bytes=part_bytes), values)
    nested = [{"crops": [small]}, "none"][::order]
    assert_same(wire.record(nested, part_bytes=part_bytes), nested)
    wire.client(part_bytes=part_bytes).publish({"x": values})
    assert_same(wire.episode().steps["x"], values)


@in_parts
def test_a_list_of_numpy_numbers_keeps_its_dtype_when_the_field_becomes_json(wire, part_bytes):
    got = wire.record([[f32(0.1), f32(2)], "text"], part_bytes=part_bytes)
    assert_same(got, [np.array([0.1, 2], f32), "text"])


def test_a_tuple_is_padded_to_its_longest_as_in_release_0_1_0(wire):
    got = wire.record([(1, 2), (1, 2, 3)])
    assert [at_step(got, t) for t in range(2)] == [(1, 2, None), (1, 2, 3)]


@pytest.mark.parametrize("name", ["shape", "sum"])
def test_a_ragged_that_is_taken_for_an_array_says_what_it_has(wire, name):
    column = wire.record([[1], [2, 3]])
    with pytest.raises(AttributeError, match=rf"'{name}'.*\.shapes.*\.values.*\.tolist\(\)"):
        getattr(column, name)
    assert not hasattr(column, name)
    assert pickle.loads(pickle.dumps(column)) == column


@in_parts
def test_only_the_argument_that_changes_its_form_becomes_json(wire, part_bytes):
    calls = [{"name": "add", "args": {"n": 1, "x": 1}}, {"name": "say", "args": {"n": 2, "x": "a"}}]
    got = wire.record(calls, part_bytes=part_bytes)
    assert_same(got, {"name": ["add", "say"], "args": {"n": np.array([1, 2]), "x": [1, "a"]}})


def test_within_a_part_none_and_empty_dicts_survive_the_change_to_json(wire):
    values = [{}, {"a": 1}, {"a": None}, None, {"b": ()}, "text"]
    assert list(wire.record(values)) == values


def test_a_value_below_a_field_does_not_push_that_field_out(wire):
    episode = wire.client().episode()
    episode.step(x=1, info={})
    episode.step(x={"a": 2}, info={})
    episode.end()
    assert_same(wire.episode().steps, {"info": {}, "x": [1, {"a": 2}]})


@in_parts
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[], [0], [0, 1]], [np.arange(0), np.arange(1), np.arange(2)]),
        ([np.arange(2), np.array([]), []], [np.arange(2), np.arange(0), np.arange(0)]),
        ([np.array([]), None, [], np.arange(1)], [np.arange(0), None, np.arange(0), np.arange(1)]),
        ([[], np.ones((1, 4), f32), np.array([])], [np.ones((n, 4), f32) for n in (0, 1, 0)]),
        ([np.ones((0, 3)), np.ones((1, 4), "u1")], [np.ones((0, 3), "u1"), np.ones((1, 4), "u1")]),
        ([np.zeros(0, f32)] * 2, np.zeros((2, 0), f32)),
        ([np.array([]), "text"], [[], "text"]),
        ([np.ones(1, f32), 0.5, f32(2)], np.array([[1], [0.5], [2]])),
        ([0.5, np.ones(1), torch.ones(1, 1)], np.array([0.5, 1, 1])),
    ],
    ids=str,
)
def test_empty_and_single_values_take_their_fields_form(wire, values, expected, part_bytes):
    assert_same(wire.record(values, part_bytes=part_bytes), expected)


@in_parts
def test_tuples_whose_names_differ_between_steps_have_none(wire, part_bytes):
    polar = namedtuple("Polar", "r angle")
    got = wire.record([Point(1, 2), polar(3, 4)], part_bytes=part_bytes)
    assert_same(got, (np.array([1, 3]), np.array([2, 4])))


def test_a_named_tuple_that_was_read_can_be_pickled(wire):
    point = pickle.loads(pickle.dumps(wire.record([Point(1, 2)])))
    assert (point.x, point.y) == (1, 2)


def test_ids_and_metadata_follow_the_same_rules(wire):
    client = wire.client()
    metadata = {7: Pose(np.arange(2)), "when": NOON.date(), "who": np.str_("me")}
    client.publish(
        Point([1], ["a"]), Pose(1), group_id=np.int64(7), task_id=Side.long, metadata=metadata
    )
    got = wire.episode()
    assert (got.group_id, got.task_id) == ("7", "long")
    assert got.metadata == {"7": {"at": [0, 1], "side": "long"}, "when": "2030-01-02", "who": "me"}
    assert_same(got.steps, {"x": np.array([1]), "y": ["a"]})
    assert_same(got.final, {"at": i64(1), "side": "long"})


def test_metadata_keeps_numpy_nanoseconds_as_the_integers_that_release_0_1_0_stored(wire):
    times = [np.datetime64(5, "ns"), np.timedelta64(5, "ns"), np.timedelta64(5, "ms")]
    wire.client().publish({"x": [1]}, metadata={"times": times})
    assert wire.episode().metadata == {"times": [5, 5, 0.005]}


def test_a_vector_takes_lists_of_numbers_and_keeps_names(wire):
    with wire.client().vector(2) as envs:
        envs.step({"at": Point([1, 2], jnp.ones(2)), 5: ByDLPack()}, done=[0, 0])
        envs.step({"at": ([3, 4], jnp.ones(2)), 5: ByDLPack()}, done=[1, 0])
        with pytest.raises(InvalidValue, match="'at' is of type list, where only numbers"):
            envs.step({"at": ["a", "b"]}, done=[0, 0])
    expected = {"at": Point(np.array([1, 3]), np.ones(2, f32)), "5": np.zeros(2, f32)}
    assert_same(wire.episode().steps, expected)


def test_a_list_is_copied_in_the_call(wire):
    episode, chat, tokens = wire.client().episode(), [], [1]
    for turn in range(2):
        chat.append({"turn": turn})
        episode.step(chat=chat, tokens=tokens)
        tokens[0] += 1
    episode.end()
    expected = {"chat": [[{"turn": 0}], [{"turn": 0}, {"turn": 1}]], "tokens": np.array([[1], [2]])}
    assert_same(wire.episode().steps, expected)


def _holds_itself():
    items = []
    items.append(items)
    return items


def _doubled(times):
    items = ["a"]
    for _ in range(times):
        items = [items, items, None]
    return items


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Broken, "reading it failed: 'the simulator has closed'"),
        (lambda: [{"f": print}], "of type builtin_function_or_method"),
        (_holds_itself, "holds itself"),
        (lambda: _doubled(50), "holds too much"),
        (lambda: [[0] * 100_000] * 100_000, "holds too much"),
        (lambda: range(10**12), "holds too much"),
        (lambda: ["\ud800"], "not valid Unicode"),
        (lambda: ["a", 10**5000], "thousands of digits"),
        (lambda: {1: 0, "1": 0}, "stands twice"),
        (lambda: {0.5: 0}, "text or an integer"),
        (lambda: [{Side.long: 0, "long": 0}], "two keys"),
    ],
)
def test_what_cannot_be_recorded_is_refused_with_its_path(wire, make, cause):
    with pytest.raises(InvalidValue, match=cause) as refusal:
        wire.client().episode().step(info={"odd": make()})
    assert refusal.value.path == ("info", "odd")
    assert "info.odd" in str(refusal.value)

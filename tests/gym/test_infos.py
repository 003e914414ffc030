"""Infos hold anything. What can be recorded is, and the rest never stops the loop."""

import dataclasses
import datetime
import enum
import threading
import warnings
from collections import deque, namedtuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from collector.gym import Record, RecordVector
from collector.limits import MAX_FIELDS
from tests.support.environments import at
from tests.support.trajectories import assert_same

Position = enum.Enum("Position", ["Short", "Long"])
Point = namedtuple("Point", ["x", "y"])


@dataclasses.dataclass
class Order:
    price: float
    note: object


class Unreadable:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("not now")


class Tells(gymnasium.Env):
    """One episode, which gives these infos in turn."""

    observation_space, action_space = gymnasium.spaces.Discrete(99), gymnasium.spaces.Discrete(2)

    def __init__(self, infos):
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, self.infos[0]

    def step(self, action):
        self.t += 1
        return self.t, 1.0, self.t == len(self.infos) - 1, False, self.infos[self.t]


def record(receiver, infos, *, steps=None, keys=True):
    """The episode, which must have every step and its last observation, and what was left out."""
    steps = steps or len(infos) - 1
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        Record(Tells(infos), receiver.client, infos=keys) as env,
    ):
        env.reset()
        for _ in range(steps):
            env.step(0)
    assert len(warned) == bool(env.left_out)
    episode = receiver.episodes()[-1]
    assert [*episode.steps["obs"], episode.final["obs"]] == list(range(steps + 1))
    assert episode.interrupted == (steps < len(infos) - 1)
    return episode, env.left_out


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (Position.Long, "Long"),
        (["open", "shut"], ["open", "shut"]),
        ([{"role": "user"}, 3], [{"role": "user"}, 3]),
        (np.array(["a", "b"]), ["a", "b"]),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (Order(0.5, Position.Short), {"price": 0.5, "note": "Short"}),
        ({3: True}, {"3": True}),
        (Point(1, 2.0), Point(1, 2.0)),
        # As release 0.1.0 stored them:
        ([1, 2], np.array([1, 2])),
        ([True, 2], np.array([1, 2])),
        ([(1, 2.5), np.ones(2)], np.array([[1, 2.5], [1, 1]])),
        ([np.float32(1)], np.ones(1, np.float32)),
        ([], np.zeros(0)),
        (deque([0.5]), np.array([0.5])),
        (bytearray(b"a"), np.array([97], np.uint8)),
        (torch.ones(2, requires_grad=True), np.ones(2, np.float32)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_environments_put_there_is_recorded(receiver, given, wanted):
    episode, left_out = record(receiver, [{"it": given}] * 3)
    assert left_out == {}
    assert_same(at(episode.steps["info"], 1), {"it": wanted})
    assert_same(episode.final["info"], {"it": wanted})


def test_a_named_tuple_keeps_its_names(receiver):
    episode, _ = record(receiver, [{"at": Point(t, -t)} for t in range(3)])
    assert (episode.steps["info"]["at"].y.tolist(), episode.final["info"]["at"].x) == ([0, -1], 2)


def test_a_list_is_copied_before_it_changes(receiver):
    history, numbers = [{"turn": 0}], [0]
    with Record(
        Tells([{"history": history, "numbers": numbers}] * 2), receiver.client, infos=True
    ) as env:
        env.reset()
        history[0]["turn"] = numbers[0] = 1
        env.step(0)
    (episode,) = receiver.episodes()
    assert_same(at(episode.steps["info"], 0), {"history": [{"turn": 0}], "numbers": np.array([0])})


def holds_itself():
    loop = {}
    loop["left"] = loop["right"] = loop
    return loop


@pytest.mark.parametrize(
    "bad",
    [
        object(),
        threading.Lock(),
        print,
        Unreadable(),
        [1, object()],
        (1, object()),
        np.array([object()]),
        torch.ones(1).to_sparse(),
        "\ud800",
        holds_itself(),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("steps", [3, 2], ids=["ended", "interrupted"])
def test_what_cannot_be_recorded_is_left_out_with_one_warning_and_a_count(receiver, bad, steps):
    episode, left_out = record(receiver, [{"bad": bad, "t": t} for t in range(4)], steps=steps)
    assert left_out == {"info.bad": steps + 1}
    assert_same(episode.steps["info"], {"t": np.arange(steps)})
    assert episode.final["info"] == {"t": steps}


def test_only_the_value_at_fault_is_left_out_and_the_info_is_not_changed(receiver):
    info = {"deep": {"order": Order(1.0, object()), "text": "\ud800"}, "": 1, (1, 2): 3}
    episode, left_out = record(receiver, [info] * 2)
    assert episode.final["info"] == {"deep": {"order": {"price": 1.0}}}
    assert left_out == dict.fromkeys(
        ["info.deep.order.note", "info.''", "info.(1, 2)", "info.deep.text"], 2
    )
    assert (len(info), len(info["deep"])) == (3, 2)


def test_the_warning_names_the_field_and_the_cause(receiver):
    env = Record(Tells([{"lock": threading.Lock()}]), receiver.client, infos=True)
    with pytest.warns(UserWarning, match=r"'info\.lock' is left out .* of type lock.*`left_out`"):
        env.reset()


@pytest.mark.parametrize("keys", [True, ["a"]])
@pytest.mark.parametrize("info", [None, 7, object()], ids=lambda value: type(value).__name__)
def test_an_info_that_is_no_dict(receiver, info, keys):
    episode, _ = record(receiver, [{"a": 1}, info, {"a": 2}], keys=keys)
    assert episode.final["info"] == {"a": 2}


def test_infos_that_come_and_go_are_none_where_they_are_absent(receiver):
    infos = [{}, {"a": 1}, {"b": {"c": "x"}}, {"a": None, "b": None}, {"a": 2.5}, {"z": 1}]
    episode, left_out = record(receiver, infos)
    assert list(episode.steps["info"]["a"]) == [None, 1, None, None, 2.5]
    assert list(episode.steps["info"]["b"]["c"]) == [None, None, "x", None, None]
    assert (episode.final["info"], left_out) == ({"z": 1}, {})


@pytest.mark.parametrize(
    "values",
    [
        [1, "one", 2],
        [np.int64(1), "one", np.float32(2)],
        ["none", {"cause": "wall"}, 3],
        [{"cause": "wall"}, "none", {"cause": "pit"}],
        [[1, 2], ["a"], [[1], [2, 3]]],
        [[], ["a"], []],
        [[np.ones(2), np.ones(2)], [np.ones(1), np.ones(2)], []],
    ],
    ids=str,
)
def test_an_info_that_changes_its_type_is_recorded(receiver, values):
    episode, left_out = record(receiver, [{"it": value} for value in [*values, None]])
    assert (episode.steps["info"]["it"] == values, left_out) == (True, {})


def test_an_array_that_changes_its_type_is_left_out_where_it_does(receiver):
    values = [np.ones((2, 2)), "lost", {"why": "fog"}, np.ones((1, 2)), "seen"]
    episode, left_out = record(receiver, [{"map": value, "t": 0} for value in values])
    assert episode.steps["info"]["map"] == [values[0], None, None, values[3]]
    assert episode.final["info"]["map"] == "seen"
    assert sum(left_out.values()) == 2


def test_infos_cannot_use_up_an_episodes_fields(receiver):
    infos = [{f"{t}-{n}": n for n in range(2000)} for t in range(4)]
    episode, left_out = record(receiver, infos)
    kept = len(episode.steps["info"])
    assert MAX_FIELDS - 20 < kept < MAX_FIELDS
    assert sum(left_out.values()) == 6000 - kept + 1  # and the final info, as a whole
    assert len(left_out) <= 1001


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_a_vector_warns_once_for_all_its_environments(receiver, mode):
    infos = [{"position": Position.Long, "tags": ["a"], "bad": object(), 4: t} for t in range(3)]
    made = SyncVectorEnv([lambda: Tells(infos)] * 2, autoreset_mode=mode)
    envs = RecordVector(made, receiver.client, infos=True)
    with warnings.catch_warnings(record=True, action="always") as warned:
        envs.reset()
        envs.step([0, 0])
        envs.step([0, 0])
    resets = 2 if mode is AutoresetMode.SAME_STEP else 1
    assert (len(warned), envs.left_out) == (1, {"info.bad": 2 * (2 + resets)})
    finals = [episode.final["info"] for episode in receiver.episodes()]
    assert finals == [{"position": "Long", "tags": ["a"], "4": 2}] * 2


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_listed_key_that_never_came_is_warned_of_once(receiver, is_vector):
    tells, keys = Tells([{}, {"prob": 1}, {}]), ["porb", "prob"]
    if is_vector:
        env = RecordVector(SyncVectorEnv([lambda: tells]), receiver.client, infos=keys)
    else:
        env = Record(tells, receiver.client, infos=keys)
    env.reset()
    env.step(env.action_space.sample())
    with warnings.catch_warnings(record=True, action="always") as warned:
        env.close()
        env.close()
        Record(tells, receiver.client, infos=keys).close()  # it has had no info at all
    [message] = [str(warning.message) for warning in warned]
    assert "'porb'" in message
    assert "'prob'" not in message

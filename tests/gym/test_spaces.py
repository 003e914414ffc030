import json

import numpy as np
import pytest
from gymnasium import spaces

from collector import DamagedData, UsageError
from collector.gym.spaces import MAX_BOUNDS, describe, restore
from tests.support.environments import every_space


@pytest.mark.parametrize(
    "space",
    [
        every_space(),
        spaces.Box(-np.inf, np.inf, ()),
        spaces.Box(0, 1, (0, 2)),
        spaces.Box(0, 1, (3,), bool),
        spaces.Box(0, 2**64 - 1, (2,), np.uint64),
        spaces.Box(0, np.broadcast_to(np.array([1, 2, 3]), (90, 90, 3)), dtype=np.uint8),
        spaces.Discrete(3, dtype=np.uint8),
        spaces.MultiDiscrete([[2, 3], [2, 3]], np.int32),
        spaces.MultiBinary(4),
        spaces.Tuple([]),
        spaces.Dict({1: spaces.Discrete(2), "2": spaces.Discrete(3)}),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Text(3)),
        spaces.Sequence(spaces.Discrete(2), stack=True),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_survives_strict_json_and_stays_small(space):
    text = json.dumps(describe(space, "obs"), allow_nan=False)
    assert restore(json.loads(text)) == space
    assert len(text) < 1000


def test_a_dict_keeps_its_order():
    space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))])
    assert list(restore(describe(space, "obs"))) == ["z", "a"]


def test_very_many_distinct_bounds_give_their_hull_and_say_so():
    described = describe(spaces.Box(0, np.arange(1, MAX_BOUNDS + 2), dtype=np.int32), "obs")
    assert described["widened"]
    assert restore(described) == spaces.Box(0, MAX_BOUNDS + 1, (MAX_BOUNDS + 1,), np.int32)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (spaces.Dict({"": spaces.Discrete(2)}), "'obs.0' has the key ''"),
        (spaces.Dict({1: spaces.Discrete(2), "1": spaces.Discrete(2)}), "'obs.0' has the key '1'"),
        (spaces.Sequence(spaces.Dict({0.5: spaces.Discrete(2)})), "'obs.0' has the key 0.5"),
    ],
)
def test_a_key_that_cannot_name_a_field_is_refused_by_its_place(inner, message):
    with pytest.raises(UsageError, match=message):
        describe(spaces.Tuple([inner]), "obs")


@pytest.mark.parametrize("description", [{"type": "Cone"}, {"type": "Dict", "spaces": 3}, "Box"])
def test_a_foreign_description_is_an_error_of_ours(description):
    with pytest.raises(DamagedData, match="does not describe a space"):
        restore(description)

"""Mistakes with a vector's attributes, which would otherwise go unseen."""

import numpy as np
import pytest

import collector


@pytest.mark.parametrize("name", ["polcy_version", "num_envs"])
def test_only_labels_can_be_set(wire, name):
    with pytest.raises(AttributeError, match=name):
        setattr(wire.client().vector(2), name, 3)


def test_metadata_is_a_copy_that_cannot_be_changed_in_place(wire):
    envs = wire.client().vector(2, metadata=(given := {"a": 1}))
    given["b"] = 2
    with pytest.raises(TypeError):
        envs.metadata["c"] = 3
    envs.metadata = {**envs.metadata, "d": 4}
    envs.step({"x": np.zeros(2)}, done=(True, False))
    assert wire.part().metadata == {"a": 1, "d": 4, "env_index": 0}


def test_a_bool_is_no_number_of_environments_and_text_is_no_field(wire):
    with pytest.raises(collector.UsageError, match="num_envs"):
        wire.client().vector(True)
    with pytest.raises(collector.InvalidValue, match="'x' is of type str, where only numbers"):
        wire.client().vector(2).step({"x": "ab"}, done=[False, False])

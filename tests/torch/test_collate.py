from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from collector.errors import UsageError
from collector.torch import collate
from collector.trajectory import Trajectory, flatten, split
from collector.trajectory.parts import is_column
from tests.support.trajectories import every_kind, ragged, simple, trajectories


def episode(**steps):
    return Trajectory(id="e", actor_id="a", steps=steps)


def test_episodes_are_padded_with_lengths_masks_and_labels():
    short, long = simple(0, 2, policy_version=4), simple(1, 3)
    batch = collate([short, long])
    assert (len(batch), batch.lengths.tolist()) == (2, [2, 3])
    assert batch.mask.tolist() == [[True, True, False], [True] * 3]
    assert batch["obs"][0].tolist() == [*short.steps["obs"].tolist(), [0, 0, 0]]
    assert torch.equal(batch.masks["obs"], batch.mask[..., None].expand(2, 3, 3))
    assert np.array_equal(batch.final["obs"], [short.final["obs"], long.final["obs"]])
    assert (batch.ids, batch.policy_versions) == ([short.id, long.id], [4, None])


def test_token_ids_over_2_to_the_53_survive_beside_dense_empty_and_absent_steps():
    big = 2**53 + 1
    batch = collate(
        [
            episode(tokens=ragged([np.array([big, 0, 2**63 - 1]), None])),
            episode(tokens=np.array([[big + 2]])),
            episode(tokens=np.zeros((1, 0))),
            episode(other=np.ones(1)),
        ]
    )
    assert batch["tokens"].dtype == torch.int64
    assert batch["tokens"][:2, 0].tolist() == [[big, 0, 2**63 - 1], [big + 2, 0, 0]]
    assert batch.masks["tokens"].sum(-1).tolist() == [[3, 0], [1, 0], [0, 0], [0, 0]]


def test_every_kind_of_field_keeps_its_dtype_and_nesting_through_a_worker():
    [batch] = DataLoader([every_kind()] * 2, batch_size=2, collate_fn=collate, num_workers=1)
    batch = batch.to("cpu")
    assert batch["obs"]["image"].dtype == torch.uint8
    assert [tensor.dtype for tensor in batch["obs"]["pair"]] == [torch.float32, torch.bool]
    assert (batch["half"].dtype, batch["half"][1].tolist()) == (torch.bfloat16, [0.5, 0, 3])
    assert batch["say"][1] == every_kind().steps["say"].tolist()
    assert batch.masks["blob"][0].tolist() == [True, False, True]
    assert batch.masks["boxes"][0].sum((1, 2)).tolist() == [8, 0, 2]
    assert (batch["info"], batch["a.b"], batch.final["why"]) == ({}, (), ["done", "done"])
    assert not batch.masks["never"].any()


@settings(max_examples=60)
@given(trajectories(), st.integers(1, 64))
def test_the_masked_values_are_the_recorded_bytes_and_the_rest_is_zero(trajectory, part_bytes):
    parts = list(split(trajectory, part_bytes))
    batch = collate([trajectory, *parts])
    values, masks = flatten(batch.steps), flatten(batch.masks)
    for path, column in flatten(trajectory.steps).items():
        if is_column(column) and isinstance(values[path], torch.Tensor):
            flat = values[path].reshape(-1, 1).view(torch.uint8).numpy()
            mask = masks[path].reshape(-1).numpy()
            assert flat[mask].tobytes() == 2 * getattr(column, "values", column).tobytes()
            assert not flat[~mask].any()


def test_a_groups_members_are_consecutive_rows():
    batch = collate([[simple(0), simple(1)], [simple(2)]])
    assert (batch.group_index.tolist(), batch["obs"].shape) == ([0, 0, 1], (3, 5, 3))


def test_moving_a_batch_moves_every_tensor_and_keeps_masks_small():
    batch = collate([simple()]).to("meta")
    moved = [batch["obs"], batch.masks["obs"], batch.final["obs"], batch.lengths]
    assert {tensor.device.type for tensor in moved} == {"meta"}
    assert (batch.masks["obs"].shape, batch.masks["obs"].stride(2)) == ((1, 5, 3), 0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (episode(x=np.array([0.5])), "'x' mixes float64 and int64"),
        (episode(x=np.ones((1, 2), int)), "'x' mixes 0-D arrays and 1-D arrays"),
        (episode(x={"y": np.ones((1, 2))}), "nested differently"),
        (3, "not Trajectory, int"),
    ],
)
def test_what_cannot_share_a_tensor_is_refused_by_name(other, message):
    with pytest.raises(UsageError, match=message):
        collate([episode(x=np.array([2**53 + 1])), other])


def _of(**final):
    return Trajectory(id="e", actor_id="a", steps={}, final=final)


def test_json_and_values_that_differ_between_episodes_come_as_lists():
    chat = [{"role": "user"}]
    batch = collate([_of(chat=chat, arg=1, call={"n": 1}), _of(chat=[], arg="a", call=2), _of()])
    expected = {"chat": [chat, [], None], "arg": [1, "a", None], "call": [{"n": 1}, 2, None]}
    assert batch.final == expected
    assert batch.final_masks["chat"].tolist() == [True, True, False]


def test_an_episode_with_only_empty_values_decides_no_dtype_or_rank():
    batch = collate([_of(x=[]), _of(x=np.array([])), _of(x=np.ones((1, 2), np.int32))])
    assert (batch.final["x"].dtype, batch.final["x"].shape) == (torch.int32, (3, 1, 2))
    assert batch.final_masks["x"].sum((1, 2)).tolist() == [0, 0, 2]


def test_a_named_tuple_keeps_its_names():
    batch = collate([_of(at=namedtuple("Point", "x y")(1, 2))]).to("cpu")
    assert batch.final["at"].y.tolist() == [2]

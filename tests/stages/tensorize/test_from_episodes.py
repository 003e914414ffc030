import numpy as np
import pytest

import collector
from collector.errors import UsageError
from collector.stages.source import Source
from collector.stages.tensorize import check, fill
from collector.trajectory import Trajectory
from tests.support.folders import flip_bit, write
from tests.support.processes import free_url, run
from tests.support.trajectories import ragged


def lists(*rows, dtype=np.float32):
    return ragged([None if row is None else np.array(row, dtype) for row in rows])


def episode(id, **steps):
    return Trajectory(id=id, actor_id="a", steps=steps)


def battles():
    """The second has equal lengths, and so plain arrays. The third has no `hp`."""
    allies = {"x": np.array([[8.0], [9.0]])}
    varying = {"x": lists([1, 2, 3], []), "hp": lists([0, 5, 6], None, dtype=np.int64)}
    equal = {"x": np.array([[4, 5]], np.float32), "hp": np.array([[7, 8]])}
    won = np.array([False, True])
    return [
        episode(
            "one", obs={"enemies": varying, "allies": allies, "view": np.ones((2, 4))}, won=won
        ),
        episode("second", obs={"enemies": equal}, won=np.array([True])),
        episode("3", obs={"enemies": {"x": lists([6])}}, won=np.array([False])),
    ]


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize("store", ["folder", "shards"])
def test_steps_are_events_and_dicts_of_lists_are_objects(
    stage, tmp_path, monkeypatch, store, batch_bytes
):
    monkeypatch.setattr(fill, "BATCH_BYTES", batch_bytes)
    write(tmp_path / "folder", battles())
    collector.shard(battles(), tmp_path / "shards")
    built = stage(tmp_path / store, accept="won")
    assert built.layout.feature_map() == {
        "obs.allies": {"x": [1]},
        "obs.enemies": {"hp": [2, 4, 6], "x": [3, 5, 7]},
    }
    assert built.data[..., 1].tolist() == [[8, 1, 2, 3], [9, 0, 0, 0], [0, 4, 5, 0], [0, 6, 0, 0]]
    assert built.data[..., 0].tolist() == [[0, 0, 5, 6], [0] * 4, [0, 7, 8, 0], [0] * 4]
    assert built.mask[..., 0].tolist() == [[0, 1, 1, 1], [0] * 4, [0, 1, 1, 0], [0] * 4]
    assert np.array_equal(built.mask[..., 1], built.data[..., 1] != 0)
    assert built.accept.tolist() == [False, True, True, False]
    ids, steps = (np.load(tmp_path / "out" / n, "r") for n in ("trajectory_id.npy", "step.npy"))
    assert (ids.tolist(), steps.tolist()) == (["one", "one", "second", "3"], [0, 1, 0, 0])


def test_a_grown_folder_rebuilds(stage, tmp_path):
    source = write(tmp_path / "in", battles()[:1])
    assert [stage(source).reused, stage(source).reused] == [False, True]
    assert len(stage(write(source, battles()[1:])).data) == 4


def test_parquet_after_trajectories_leaves_no_stale_ids(stage, objects, tmp_path):
    stage(write(tmp_path / "folder", battles()))
    stage(objects(jet={"pt": [1]}))
    assert not (tmp_path / "out" / "trajectory_id.npy").exists()


def test_object_picks_scalars_and_single_fields_too(stage, tmp_path):
    source = write(tmp_path / "in", [episode("e", me={"hp": np.array([3])}, v=np.array([[1, 2]]))])
    with pytest.raises(UsageError, match="name one with --object"):
        stage(source)
    assert stage(source, objects=["v", "me"]).data.tolist() == [[[3, 0], [0, 1], [0, 2]]]


def test_token_ids_stay_exact_beside_an_episode_of_floats(stage, tmp_path):
    episodes = [
        episode("a", tokens=np.array([[2**53 + 1, 5]])),
        episode("b", tokens=np.array([[1.0]])),
    ]
    built = stage(write(tmp_path / "in", episodes), dtype="int64")
    assert built.data[..., 0].tolist() == [[2**53 + 1, 5], [1, 0]]


def test_each_column_of_a_matrix_is_a_feature(stage, tmp_path):
    boxes = np.arange(33, dtype=np.float32).reshape(3, 11)
    column = ragged([boxes[:2], boxes[:0], None, boxes[2:]])
    episodes = [episode("a", obs={"box": column}), episode("b", obs={"box": boxes[None, :1]})]
    built = stage(write(tmp_path / "in", episodes))
    assert built.layout.names[-2:] == ["box.09", "box.10"]
    assert built.mask.all(2).sum(1).tolist() == [2, 0, 0, 1, 1]
    assert np.array_equal(built.data[built.mask].reshape(4, 11), boxes[[0, 1, 2, 0]])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (ragged(["orc", None]), "holds text"),
        (np.ones((2, 2), np.complex64), "holds complex"),
        (np.ones((2, 2, 2, 2)), "has 3 dimensions"),
        (ragged([np.ones((1, 2)), np.ones((1, 3))]), "has rows of different widths"),
    ],
)
def test_a_field_that_cannot_be_stacked_is_named_and_can_be_left_out(
    stage, tmp_path, column, message
):
    source = write(tmp_path / "in", [episode("e", foes={"x": lists([1], []), "odd": column})])
    with pytest.raises(UsageError, match=f"in: field 'foes.odd' {message}"):
        stage(source)
    assert stage(source, exclude=["foes.odd"]).layout.names == ["x"]


def test_a_missing_verdict_is_an_error(stage, tmp_path):
    source = write(tmp_path / "in", [*battles(), episode("4", reward=np.zeros(1))])
    with pytest.raises(UsageError, match="field 'won' has 0 values at event 4"):
        stage(source, accept="won")


def test_published_observations_become_the_same_tensors_from_a_folder_and_live(
    serve, stage, tmp_path
):
    url = free_url()
    server = serve(f"arrow:{tmp_path / 'arrow'}", url)
    counts = [[2, 0, 5], [1, 1], [3]]
    with collector.Client(server.url, actor_id="a") as client:
        for steps in counts:
            recording = client.episode()
            for count in steps:
                enemies = {"x": np.arange(count) + 0.5, "hp": np.full(count, count)}
                recording.step(obs={"enemies": enemies}, reward=1.0)
            recording.end()
    live = stage(Source(url, max_episodes=3), "live", sizes={"obs.enemies": 4})
    assert server.stop() == 0
    done = run("tensorize", tmp_path / "arrow", "--out", tmp_path / "out", "--size=obs.enemies=4")
    assert done.returncode == 0, done.stderr
    every = [count for steps in counts for count in steps]
    want = [[[n, i + 0.5] if i < n else [0, 0] for i in range(4)] for n in every]
    assert live.data.tolist() == np.load(tmp_path / "out" / "data.npy").tolist() == want
    assert np.array_equal(live.mask, live.data != 0)
    assert check.verify(tmp_path / "live") == []
    flip_bit(received := next((tmp_path / "live" / "received").glob("*.arrow")), 1000)
    assert received.name in check.verify(tmp_path / "live")[0]

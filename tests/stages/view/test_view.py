import json
import socket
import subprocess
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from rerun.chunk import RrdReader

import collector
from collector.formats.folder.writer import FolderWriter
from collector.stages.episode_reader import LateAnnotations
from collector.stages.source import Source
from collector.stages.view import open_source, view
from collector.stages.view.recording import Recording
from collector.trajectory import Ragged, Trajectory
from tests.support.commands import call
from tests.support.folders import annotate
from tests.support.processes import COMMAND, free_port, free_url, run, wait_for
from tests.support.recordings import pixels, rows, scalars, stuck_viewer, tensor, texts, viewer
from tests.support.trajectories import every_kind, simple, trajectories

EPISODES = [simple(0, 3, "a"), simple(1, 2, "b"), simple(2, 4, "a", policy_version=7)]


def write(folder, episodes):
    with FolderWriter(folder) as writer:
        for episode in episodes:
            writer.add(episode)
    return folder


def draw(file, episodes, **options):
    with closing(Recording("test", save=file, overwrite=True)) as recording:
        view(episodes, recording, **options)
    return rows(file)


def total(episode):
    return pytest.approx(episode.steps["reward"].sum())


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", EPISODES)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "view.rrd"


def test_an_actors_episodes_follow_one_another_by_step(folder, file):
    done = run("view", folder, "--save", file, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout).items() >= {"episodes": 3, "steps": 9, "actors": 2}.items()
    found, (first, other, second) = rows(file), EPISODES
    for field in ("obs", "action", "reward"):
        values = np.concatenate([first.steps[field], second.steps[field]]).reshape(7, -1).tolist()
        assert scalars(found[f"/steps/a/{field}"], "step") == [(t, *values[t]) for t in range(7)]
    assert [row["episode"] for row in found["/steps/a/obs"]] == [0, 0, 0, 1, 1, 1, 1]
    assert scalars(found["/returns/a"], "step") == [(2, total(first)), (6, total(second))]
    assert scalars(found["/returns/b"], "episode") == [(0, total(other))]
    assert scalars(found["/final/b/obs"], "step") == [(1, *other.final["obs"])]
    assert texts(found["/episodes/a"], "step")[1] == (
        3,
        "id=a-2 actor_id=a policy_version=7 steps=4",
    )


def test_each_kind_of_field_is_shown_in_its_own_way(file):
    episode = every_kind()
    found = {path.replace("/walker\\/é\\ 3", ""): rs for path, rs in draw(file, [episode]).items()}
    images = [pixels(row) for row in found["/steps/obs/image"]]
    np.testing.assert_array_equal(images, episode.steps["obs"]["image"])
    assert scalars(found["/steps/obs/pair/1"], "step") == [(0, 1), (1, 0), (2, 1)]
    assert scalars(found["/steps/half"], "step") == [(0, 0.5), (1, 0), (2, 3)]
    assert scalars(found["/steps/wave"], "step")[0] == (0, 1, 2)
    assert scalars(found["/steps/bonus"], "step") == [(1, 0.1)]
    assert texts(found["/steps/say"], "step") == list(enumerate(episode.steps["say"]))
    assert texts(found["/steps/blob"], "step")[0] == (0, "2 B: b'\\x00\\xff'")
    tokens = [(row["step"], tensor(row).tolist()) for row in found["/steps/tokens"]]
    assert tokens == [(0, [0, 1]), (2, [0, 1, 2])]
    assert texts(found["/final/why"], "step") == [(2, "done")]
    assert not found.keys() & {"/steps/never", "/steps/hollow", "/steps/info", "/returns"}


@pytest.mark.parametrize(
    ("shape", "dtype", "component"),
    [
        ((64,), "float32", "Scalars:scalars"),
        ((65,), "float32", "Tensor:data"),
        ((84, 84), "uint8", "Image:buffer"),
        ((3, 32, 32), "float32", "Image:buffer"),
        ((4, 84, 84), "uint8", "Tensor:data"),
        ((5, 5, 3), "float32", "Tensor:data"),
    ],
)
def test_shape_and_type_tell_images_from_tensors(file, shape, dtype, component):
    episode = Trajectory(id="e", actor_id="a", steps={"x": np.zeros((1, *shape), dtype)})
    assert component in draw(file, [episode])["/steps/a/x"][0]


@settings(max_examples=40)
@given(trajectories())
def test_any_episode_can_be_drawn(tmp_path, episode):
    found = draw(tmp_path / "any.rrd", [episode])
    (described,) = [rs for path, rs in found.items() if path.startswith("/episodes/")]
    assert f"steps={len(episode)}" in described[0]["TextLog:text"][0]


def test_the_layout_has_a_panel_for_each_field(file):
    draw(file, EPISODES)
    layouts = [rows(file, store) for store in RrdReader(file).blueprints()]
    origins = [
        {
            row["ViewBlueprint:space_origin"][0]
            for rs in layout.values()
            for row in rs
            if "ViewBlueprint:space_origin" in row
        }
        for layout in layouts
    ]
    fields = {f"/steps/{a}/{field}" for a in "ab" for field in ("obs", "action", "reward")}
    assert len(layouts) == 2  # the third episode brought nothing new
    assert max(origins, key=len) == {"/returns", "/episodes", *fields}


def test_filters_choose_actors_and_episodes(folder, file):
    options = ("--actor", "a", "--episode", "a-2", "--episode", "b-1", "--reward", "action")
    assert run("view", folder, "--save", file, *options).returncode == 0
    returns = {path: scalars(rs, "step") for path, rs in rows(file).items() if "returns" in path}
    assert returns == {"/returns/a": [(3, EPISODES[2].steps["action"].sum())]}
    done = run("view", folder, "--save", file, "--overwrite", "--actor", "nobody")
    assert "no episode matches" in done.stderr
    assert "/returns/a" not in rows(file)


def test_a_reward_field_that_no_episode_has_is_named(folder, file):
    done = run("view", folder, "--save", file, "--reward", "rewards")
    assert (done.returncode, "returns: 0" in done.stdout) == (0, True)
    assert "no episode has numbers in 'rewards'" in done.stderr


def test_mistakes_get_one_line_and_leave_the_file_alone(folder, file):
    file.write_text("precious")
    for args, cause in [
        ((folder,), "needs --save"),
        ((folder, "--save", file), "exists"),
        ((folder / "nowhere", "--save", file, "--overwrite"), "nowhere"),
        ((folder, "--save", file, "--overwrite", "--episode", "nope"), "has no episode 'nope'"),
        ((folder, "--save", file, "--overwrite", "--episode", "...-2"), "whole id"),
    ]:
        done = run("view", *args)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        assert cause in done.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert "in use" in run("view", url, "--save", file, "--overwrite").stderr
    assert file.read_text() == "precious"


def test_a_viewer_gets_the_folder_and_its_layout(folder, tmp_path):
    port, seen_file = free_port(), tmp_path / "seen.rrd"
    with viewer(port, seen_file) as seen:
        assert run("view", folder, "--connect", f"127.0.0.1:{port}").returncode == 0
        wait_for(lambda: len(seen().get("/returns/a", ())) == 2)
        with pytest.warns(Warning, match="footer"):
            assert RrdReader(seen_file).blueprints()


def test_an_absent_viewer_is_a_failure_when_it_was_the_only_output(folder):
    done = run("view", folder, "--connect", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "absent or too slow" in done.stderr


def test_a_stuck_viewer_holds_up_neither_the_collector_nor_the_file(serve, file):
    url = free_url()
    service = serve(url)
    with stuck_viewer() as address:
        command = [*COMMAND, "view", url, "--follow", "--save", file, "--connect", address]
        with subprocess.Popen([*command, "--max-episodes", "30"], stderr=subprocess.PIPE) as live:
            try:
                noise = np.random.default_rng(0).integers(0, 256, (4, 1024, 1024), np.uint8)
                with collector.Client(service.url, actor_id="a") as client:
                    for number in range(30):
                        client.publish({"camera": noise, "reward": np.full(4, number)})
                assert b"absent or too slow" in live.communicate(timeout=120)[1]
            finally:
                live.kill()
    assert (live.returncode, service.stop()) == (0, 0)  # 3 would mean data left in the spool
    returns = RrdReader(file).store().stream().filter(content="/returns/a")
    totals = [
        v for chunk in returns for (v,) in chunk.to_record_batch()["Scalars:scalars"].to_pylist()
    ]
    assert sorted(totals) == [4 * number for number in range(30)]
    file.unlink()


def test_viewing_a_stream_takes_nothing_from_a_learner(serve, broker, file):
    with collector.Client(serve(broker.url).url, actor_id="a") as client:
        sent = client.publish({"reward": np.ones(3)})
    done = run("view", broker.url, "--save", file, "--max-episodes", 1)
    assert done.returncode == 0, done.stderr
    assert scalars(rows(file)["/returns/a"], "step") == [(2, 3)]
    assert broker.stored("trajectories-positions") == 0
    with collector.subscribe(broker.url) as feed:
        assert feed.get(timeout=60).id == sent


def test_cartpole_returns_are_their_lengths(cartpole_episodes, file):
    episodes = [
        Trajectory(id=str(number), actor_id="expert", steps=steps, final=final)
        for number, (steps, final) in enumerate(cartpole_episodes)
    ]
    found = draw(file, episodes)
    assert scalars(found["/returns/expert"], "episode") == list(enumerate(map(len, episodes)))
    assert len(found["/steps/expert/obs"]) == 26_964


def test_json_is_shown_as_its_text(file):
    calls = Ragged.of_strings("json", [b'{"tool":"add"}', None, b"5"])
    episode = Trajectory(id="e", actor_id="a", steps={"call": calls}, final={"chat": [{"n": 1}]})
    found = draw(file, [episode])
    assert texts(found["/steps/a/call"], "step") == [(0, '{"tool":"add"}'), (2, "5")]
    assert texts(found["/final/a/chat"], "step") == [(2, '[{"n":1}]')]


def test_annotations_are_drawn_at_their_episodes_last_step(folder, file):
    annotate(folder, {"a-2": {"reward": 1, "why": {"é": [1]}}, "b-1": {"reward": True}})
    found = draw(file, open_source(Source(folder)))
    assert scalars(found["/annotations/a/reward"], "step") == [(6, 1)]
    assert scalars(found["/annotations/b/reward"], "step") == [(1, 1)]
    assert texts(found["/annotations/a/why"], "episode") == [(1, '{"é": [1]}')]
    assert "annotations={'reward': True}" in texts(found["/episodes/b"], "step")[0][1]


def test_an_annotation_that_comes_later_is_drawn_at_its_episode(folder, file):
    source = Source(folder, follow=True)

    def scored_afterwards():
        items = open_source(source)
        yield from islice(items, len(EPISODES))
        annotate(folder, {"a-0": {"reward": 5}})
        yield next(items)
        items.close()

    found = draw(file, scored_afterwards())
    assert scalars(found["/annotations/a/reward"], "step") == [(2, 5)]


def test_the_returns_are_those_of_the_index_unless_a_field_is_named(tmp_path, file):
    paid, unpaid = {"reward": np.array([1.5])}, {"obs": np.zeros(1)}
    stored = [
        Trajectory(id="0", actor_id="a", steps=paid),
        Trajectory(id="1", actor_id="a", steps=unpaid),
        Trajectory(id="2", actor_id="a", steps=paid, metadata={"reward": 3}),
        Trajectory(id="3", actor_id="a", steps=paid, final={"reward": np.float64(4)}),
        Trajectory(id="4", actor_id="a", steps=paid),
    ]
    folder = annotate(write(tmp_path / "data", stored), {"0": {"reward": 77}, "1": {"reward": 2}})

    def returns(*options):
        assert call("view", folder, "--save", file, "--overwrite", *options).stderr == ""
        return [value for _, value in scalars(rows(file)["/returns/a"], "episode")]

    assert returns() == collector.Dataset(folder).index["reward"].to_pylist() == [77, 2, 3, 4, 1.5]
    assert returns("--episode", "1") == [2]
    assert returns("--reward", "reward") == [1.5] * 4


def test_a_reward_that_comes_later_is_drawn_as_the_return_once(file):
    episode = Trajectory(id="e", actor_id="a", steps={"obs": np.zeros(2)})
    late = [LateAnnotations("e", {"reward": 5}), LateAnnotations("e", {"reward": 5, "why": "tidy"})]
    with closing(Recording("test", save=file)) as recording:
        assert view([episode, *late], recording)["returns"] == 1
    assert scalars(rows(file)["/returns/a"], "step") == [(1, 5)]


def test_a_shortened_id_is_explained_before_view_waits_for_it(folder, file):
    options = ("--follow", "--idle-timeout", 0.1, "--episode", "...-2")
    assert "whole id" in run("view", folder, "--save", file, *options).stderr.splitlines()[0]

"""The Python blocks that a newcomer pastes first, against real collectors with no sink given."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import collector
from collector.formats.folder.listing import is_folder
from tests.support.folders import write
from tests.support.pages import ROOT, blocks_of
from tests.support.processes import wait_for
from tests.support.trajectories import assert_same, simple

ARROW = Path("data/arrow")


@pytest.fixture
def run_page(serve, monkeypatch):
    """Runs a page's blocks in order, with `names` defined, and returns the stored episodes."""
    service = serve()
    monkeypatch.chdir(service.folder)
    monkeypatch.setenv("COLLECTOR_URL", service.url)

    def run(page, first=0, **names):
        for statement in ast.parse("\n".join(blocks_of(page)[first:])).body:
            if "collector.read(" in ast.unparse(statement):  # the files follow within seconds
                wait_for(lambda: is_folder(ARROW) and list(collector.read(ARROW)))
            exec(compile(ast.Module([statement], []), page, "exec"), names)
        assert service.stop() == 0
        return list(collector.read(ARROW))

    return run


def test_the_first_example_is_one_script_that_records_reads_back_and_prints(tmp_path):
    (tmp_path / "first.py").write_text(blocks_of("README.md")[0])
    result = subprocess.run(
        [sys.executable, "first.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    (played,) = collector.read(tmp_path / "runs/a")
    assert (played.metadata["env_id"], played.metadata["seed"]) == ("CartPole-v1", 0)
    assert played.steps["terminated"].tolist() == [False] * (len(played) - 1) + [True]
    assert result.stdout == f"{len(played)} ({len(played)}, 4) {played.final['obs']}\n"


def test_the_readme_records_without_gymnasium(run_page):
    obs, last_obs = np.arange(3.0), np.ones(3)
    names = {"obs": obs, "action": 1, "reward": 0.5, "last_obs": last_obs}
    (walked,) = run_page("README.md", first=1, collector=collector, **names)
    assert (walked.actor_id, walked.policy_version) == ("walker-3", 7)
    assert_same(
        walked.steps, {"obs": obs[None], "action": np.array([1]), "reward": np.array([0.5])}
    )
    assert_same(walked.final, {"obs": last_obs})


def test_the_gymnasium_page_records_with_both_wrappers(run_page):
    stored = run_page("docs/gymnasium.md")
    assert sum(len(episode) for episode in stored if episode.task_id is None) == 100
    assert {
        (episode.task_id, episode.policy_version, *set(episode.steps["action"].tolist()))
        for episode in stored
        if "log_prob" in episode.steps
    } == {("left", 7, 0), ("right", 7, 1)}


def test_the_client_page_reads_back_its_episode(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks_of("docs/client.md")[0], {})
    assert capsys.readouterr().out == "10 (10, 4) [10 10 10 10]\n"


def test_the_cameras_page_stores_a_video_that_plays_by_itself(tmp_path, monkeypatch):
    import av

    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks_of("docs/cameras.md")), names := {})
    assert abs(names["front"][30].mean() - 120) < 3
    with av.open("part.h264") as video:
        assert len(list(video.decode())) == len(names["packets"]) > 1


def test_the_vector_page_records_every_environment(run_page):
    stored = run_page("docs/vector.md")
    assert sum(map(len, stored)) == 256 * 32
    assert {episode.metadata["env_index"] for episode in stored} == set(range(256))
    assert all(np.abs(e.final["obs"]).max() > 4 for e in stored if not e.interrupted)


def test_the_serve_page_reads_while_it_records(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks_of("docs/serve.md")[0], {})
    assert capsys.readouterr().out == "1\n"


def test_the_sb3_page_labels_each_episode_with_the_policy_that_began_it(run_page):
    stored = sorted(run_page("docs/sb3.md"), key=lambda episode: episode.created_ns)
    for index in range(2):
        own = [episode for episode in stored if episode.metadata["env_index"] == index]
        starts = np.cumsum([0, *map(len, own)])
        assert starts[-1] == 256
        assert [episode.policy_version for episode in own] == list(starts[:-1] // 128 * 256)


def test_the_pettingzoo_page_records_a_match(run_page):
    stored = run_page("docs/pettingzoo.md")
    assert {episode.metadata["agent"]: episode.policy_version for episode in stored} == {
        "archer_0": 7,
        "archer_1": 7,
        "knight_0": 3,
        "knight_1": 3,
    }
    assert len({episode.group_id for episode in stored}) == 1
    assert all(set(e.steps["log_prob"]) == {-1.79} and not e.interrupted for e in stored)


def test_the_datasets_page_queries_and_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        Path("runs/a/arrow"), [simple(n, steps=10 + n, metadata={"reward": n}) for n in range(12)]
    )
    exec("\n".join(blocks_of("docs/datasets.md")[:3]), names := {})
    assert (names["episode"].id, names["window"].first_step) == ("actor-11", 2)
    assert names["exist"].shape[:2] == (21, 8)
    assert (len(names["passed"]), len(names["top"])) == (0, 10)

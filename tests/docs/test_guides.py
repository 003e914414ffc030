"""Each page of docs/guides, typed into a shell. It must print what it shows, and do its job."""

import json
import os
import re
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import collector
from tests.support.guides import GUIDES, ROOT, Command, shell_in
from tests.support.minio import Minio, minio_program, skip_without_minio
from tests.support.nats import server_program


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """`follow(page)` gives what each command printed. Its files are in the working folder."""
    monkeypatch.chdir(tmp_path)

    def follow(page, **env):
        printed = {}
        with shell_in(tmp_path, **env) as shell:
            for command in shell.follow(page):
                assert command.is_as_shown, f"$ {command.typed}\n{command.printed}{command.errors}"
                printed[command.typed] = command.printed
        return printed

    return follow


def test_the_first_recording_stores_all_three_ways(follow):
    printed = follow("first-recording.md")
    assert [episode.metadata["seed"] for episode in collector.read("runs/first")] == [0, 1, 2]
    (walked,) = collector.read("runs/walk")
    assert walked.steps["obs"]["position"][:, 0].tolist() == [t / 2 for t in range(10)]
    assert walked.final["obs"]["position"].tolist() == [5, 2.5]
    assert [episode.actor_id for episode in collector.read("data")] == ["walker-1", "walker-2"]
    assert "walker-2" in printed["collector status"]


def test_ppo_learns_from_every_episode_that_is_stored(follow):
    printed = follow("ppo.md")
    ended = re.findall(r"(\d+) episodes ended", printed["python train.py"])
    index = collector.Dataset("runs/ppo").index.to_pylist()
    returns = [row["reward"] for row in index if not row["interrupted"]]
    assert len(returns) == sum(map(int, ended))
    assert np.mean(returns[:500]) < 30
    assert np.mean(returns[-500:]) > 150
    assert Image.open("curve.png").format == "PNG"


def test_ppo_run_again_after_a_crash_trains_only_on_its_own_rollouts(tmp_path):
    watched_update = """
import os

def update(rollout):
    print("trained on", rollout.policy_version, flush=True)
    if rollout.policy_version == 1:
        exec(os.environ.get("CRASH", ""))
"""
    with shell_in(tmp_path) as shell:
        files = shell.files("ppo.md")
        (tmp_path / "actor.py").write_text(files["actor.py"].replace("2048", "8"))
        (tmp_path / "train.py").write_text(files["train.py"].replace("range(24)", "range(3)"))
        (tmp_path / "ppo.py").write_text(files["ppo.py"] + watched_update)
        assert "ZeroDivisionError" in shell.type("! CRASH=1/0 python train.py")[1]
        assert "Killed" in shell.type("CRASH='os.kill(os.getpid(), 9)' python train.py")[0]
        printed, _ = shell.type("python train.py")
    assert re.findall(r"trained on (\d)", printed) == ["0", "1", "2"]


def test_the_killed_trainer_ends_with_each_group_once(follow):
    printed = follow("language-models.md")
    prompts = [f"prompt-{number}" for number in range(8)]
    assert json.loads(Path("checkpoint.json").read_text())["model"] == prompts
    chats = list(collector.read("data"))
    assert Counter(chat.group_id for chat in chats) == dict.fromkeys(prompts, 4)
    for chat in chats:
        assert chat.annotations == {"reward": "*" in chat.steps["messages"][0][1]["content"]}
    assert "What is 59 times 63?" in printed["collector show data ...-1"]


def test_the_robot_keeps_its_steps_through_a_kill_and_is_exported(follow):
    follow("robot-cameras.md")
    rescued = collector.Dataset("runs/rescued")
    assert Counter((len(e), e.interrupted) for e in rescued) == {(60, False): 5, (25, True): 1}
    frames = np.asarray(Image.open("frames.png"))
    assert np.abs(frames[92, 274].astype(int) - (220, 20, 60)).max() < 15  # the ball
    exported = pq.read_table("datasets/arm/data")["observation.state"].to_pylist()
    recorded = [episode.steps["obs"]["joints"] for episode in collector.Dataset("runs/arm")]
    assert np.array_equal(exported, np.concatenate(recorded))


def test_exploring_exports_the_good_episodes_and_merges_the_files(follow):
    follow("exploring.md")
    episodes = list(collector.read("runs/poles"))
    assert Counter(episode.policy_version for episode in episodes) == {0: 10, 1: 10, 2: 10}
    good = {episode.id: len(episode) for episode in episodes if len(episode) >= 100}
    assert Counter(pq.read_table("table")["id"].to_pylist()) == good
    assert len(list(Path("runs/poles/arrow").glob("*.arrow"))) == 1
    assert Path("poles.rrd").stat().st_size > 10_000


def test_two_hosts_reach_one_learner_and_one_bucket(follow, tmp_path):
    skip_without_minio()
    programs = [Path(program).parent for program in (server_program(), minio_program())]
    path = os.pathsep.join(map(str, [*programs, os.environ["PATH"]]))
    # The guide starts its own server and exports its keys. Until then, these keep all on loopback.
    variables = Minio(tmp_path / "unused").variables
    printed = follow("cluster.md", PATH=path, HOME=str(tmp_path), **variables)
    assert "2 of 200 episodes" in printed["collector ls s3://runs/first --sort actor --limit 2"]
    assert len(list(Path("store/runs/first").glob("[!_]*"))) == 2  # a folder for each collector


@pytest.mark.parametrize("page", sorted(path.name for path in GUIDES.glob("*.md")))
def test_a_guide_is_followed_here_and_installs_extras_that_exist(page):
    assert f'follow("{page}"' in Path(__file__).read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = re.findall(r"'(?:\.|rl-collector)\[(.*?)\]", (GUIDES / page).read_text())
    assert {extra for each in named for extra in each.split(",")} <= set(
        project["optional-dependencies"]
    )


@pytest.mark.parametrize(
    ("shown", "numbers_vary", "expected"),
    [
        ("id 3fa-1\nsteps 12\nok\n", False, True),
        ("id 3fa-1\nsteps 13\nok\n", False, False),
        ("id 3fa-1\nsteps 12\n", False, False),
        ("...\nsteps 12\n...\n", False, True),
        ("id  e07-25\nsteps 1,300\nok\n", True, True),
        ("id 3fa-1\nparts 12\nok\n", True, False),
    ],
)
def test_output_counts_as_shown_only_if_it_is(shown, numbers_vary, expected):
    command = Command("ls", shown, numbers_vary, printed="id 3fa-1\nsteps 12\nok\n", errors="")
    assert command.is_as_shown is expected

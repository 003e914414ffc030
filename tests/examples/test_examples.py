import os
import re
import signal
import subprocess
import sys
from argparse import ArgumentTypeError
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest
import torch

import collector
from collector.feed.rollout import Rollout
from collector.formats.folder.listing import is_folder
from examples.cartpole import ppo
from examples.folders import new_folder
from examples.tokens import group_advantages
from tests.support.processes import free_url, wait_for

ROOT = Path(__file__).parents[2]


def output(module, *args):
    command = [sys.executable, "-m", module, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


def last_number(text, pattern):
    return float(re.findall(pattern, text)[-1])


def test_the_endless_actor_ends_on_sigterm_with_whole_groups(serve, tmp_path):
    folder = tmp_path / "arrow"
    service = serve(f"arrow:{folder}")
    command = [sys.executable, ROOT / "examples" / "actor.py", "--pause", "0.02"]
    env = os.environ | {"COLLECTOR_URL": service.url}
    with subprocess.Popen(
        command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as actor:
        try:
            wait_for(lambda: is_folder(folder) and next(collector.read(folder), None))
        finally:
            actor.send_signal(signal.SIGTERM)
        said = actor.communicate(timeout=60)[0]
    assert (actor.returncode, service.stop()) == (0, 0)
    episodes = list(collector.read(folder))
    assert f"published {len(episodes)} episodes" in said
    assert set(Counter(episode.group_id for episode in episodes).values()) == {4}
    assert not any(episode.interrupted for episode in episodes)


def test_cartpole_improves_through_a_killed_collector(tmp_path):
    said = output("examples.cartpole.train", tmp_path, "--target", 80, "--crash-at", 1)
    episodes = [each for each in collector.read(tmp_path / "arrow") if not each.interrupted]
    assert "killing the collector" in said
    assert f"{len(episodes)} whole episodes are in" in said
    lengths = {}
    for episode in episodes:
        lengths.setdefault(episode.policy_version, []).append(len(episode))
    assert sorted(lengths) == list(range(len(lengths)))
    assert np.mean(lengths[max(lengths)]) > 2 * np.mean(lengths[0])
    assert (tmp_path / "returns.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("terminated", "final_value"), [(True, 0), (False, 3)])
def test_only_a_terminated_episode_is_not_bootstrapped(terminated, final_value):
    """An episode of two steps, a reset, and one step of the next. A value is its observation."""
    done = np.array([[False], [True], [False], [False]])
    rollout = Rollout(
        steps={
            "obs": np.c_[[1.0, 2, 0, 5]],
            "reward": np.ones((4, 1)),
            "terminated": done & terminated,
        },
        done=done,
        active=~np.roll(done, 1),
        final={"obs": np.array([3.0])},
        next={"obs": np.array([7.0])},
        policy_version=0,
        actor_id="a",
    )
    second = 0.05 + 0.99 * final_value - 2
    first = 0.05 + 0.99 * 2 - 1 + 0.99 * 0.95 * second
    got = ppo.advantages(rollout, lambda obs: obs)[rollout.active]
    assert got.tolist() == pytest.approx([first, second, 0.05 + 0.99 * 7 - 5])


def test_a_clone_balances_the_pole(tmp_path):
    said = output("examples.cloning", tmp_path, "--episodes", 4)
    assert "of 2000 steps" in said
    assert last_number(said, r"clone: (\d+)") > 150  # random actions get about 22


def test_token_rollouts_move_the_policy_toward_the_reward(tmp_path):
    said = output("examples.tokens", tmp_path, "--prompts", 16)
    assert "128 rollouts in 16 groups" in said
    assert last_number(said, r"to ([\d.]+)") > 0.55


def test_advantages_are_relative_to_the_own_group():
    got = group_advantages(torch.tensor([1.0, 3, 10, 10, 10]), torch.tensor([0, 0, 1, 1, 1]))
    assert got.tolist() == pytest.approx([-1, 1, 0, 0, 0], abs=1e-4)


def test_grpo_learns_to_call_the_tool_on_two_ranks(tmp_path):
    feeds = "--judge", free_url(), "--trainer", free_url()
    said = output("examples.grpo.run", tmp_path, "--updates", 40, *feeds)
    rewards = list(map(float, re.findall(r"mean reward ([\d.]+)", said)))
    assert len(rewards) == 40
    assert np.mean(rewards[-10:]) > np.mean(rewards[:10]) + 0.15
    best = next(each for each in collector.read(tmp_path) if each.annotations.get("reward") == 1)
    (user, call), (tool, answer) = best.steps["messages"]
    assert (user["role"], tool["role"], answer["content"]) == ("user", "tool", tool["content"])
    assert call["tool_calls"][0]["name"] == best.metadata["tool"]


def test_past_frames_tell_the_direction(tmp_path):
    said = output("examples.pixels", tmp_path, "--episodes", 12)
    assert last_number(said, r"right on (\d+)% of 288 samples") > 80


def test_the_recorder_benchmark_runs():
    rows = output("benchmarks.recorders", "--tiny").splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["CartPole-v1", "ALE/Breakout-v5"]


def test_an_example_refuses_the_folder_of_an_earlier_run(tmp_path):
    assert new_folder(str(tmp_path / "run")) == tmp_path / "run"
    (tmp_path / "run" / "arrow").mkdir(parents=True)
    with pytest.raises(ArgumentTypeError, match="holds an earlier run"):
        new_folder(str(tmp_path / "run"))


def test_the_arm_survives_its_kill_is_exported_and_learns(tmp_path):
    said = output("examples.arm.run", tmp_path, "--episodes", 4, "--updates", 20)
    assert "killing the actor and the collector" in said
    assert "episodes: 4\nsteps: 160\n" in said
    assert "videos_copied: 4" in said
    stored = pyarrow.dataset.dataset(tmp_path / "arrow", format="arrow").to_table(["length"])
    assert sum(stored["length"].to_pylist()) == 160 + 21  # with those of the killed episode
    first, last = map(float, re.findall(r"loss (\S+)", said))
    assert last < first / 2

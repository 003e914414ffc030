"""Short runs of the trainer's part of `make chaos`."""

import re
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests.chaos.training import plan
from tests.chaos.training_audit import MUST_BE_NONE, count, surviving


def chaos(folder, transport, *options):
    """In a process of its own, since it needs a fork server of its own."""
    command = [sys.executable, "-m", "tests.chaos.training", "--transport", transport, *options]
    command += ["--folder", folder]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("transport", ["zmq", "nats"])
def test_a_kill_between_save_and_commit_loses_and_repeats_no_group(tmp_path, transport):
    strikes = "--strike", "judge", "any", "--strike", "collector trainer", "after-save"
    done = chaos(tmp_path, transport, *strikes)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("mistake", "moment", "problem"),
    [
        ("no-resume", "after-save", r"\d+ repeated\nFAILED"),
        ("commit-first", "before-save", "older than the last commit"),
    ],
)
def test_a_mistake_in_the_trainer_is_caught(tmp_path, mistake, moment, problem):
    done = chaos(tmp_path, "zmq", "--plant", mistake, "--strike", "trainer", moment)
    assert done.returncode == 1
    assert re.search(problem, done.stderr), done.stderr


def test_it_takes_the_options_of_the_other_half_of_make_chaos(tmp_path):
    done = chaos(tmp_path, "zmq", "--kills", "1", "--seed", "2", "--seconds", "0")
    assert "only 0 of 1 strikes fitted" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("journal", "skipped", "counted", "wrong"),
    [
        ("1 0 a:x, 1 1 b:x", "c", 1, {}),
        ("1 0 a:x, 1 1 b:x", "c", 0, {"miscounted": 1}),
        ("1 0 a:x, 1 1 b:x, 1 2 c:x", "", 0, {"lost": 1}),  # the checkpoint lacks that update
        ("1 0 a:x, 1 1 b:x, 2 1 b:x c:x", "", 0, {}),
        ("1 0 a:x, 1 1 b:x, 2 1 c:x", "", 0, {"lost": 1}),
        ("1 0 a:x, 1 1 b:x, 1 1 b:x c:x", "", 0, {"repeated": 1}),
        ("1 0 a:x, 1 1 b:x", "b", 1, {"lost": 1, "repeated": 1}),
        ("1 0 a:x, 1 1 b:y", "c", 1, {"torn": 1}),
    ],
)
def test_the_audit_counts_only_the_updates_in_the_checkpoint(journal, skipped, counted, wrong):
    trained, _ = surviving([["update", *line.split()] for line in journal.split(",")], 2)
    counts = count(trained, skipped, counted, dict.fromkeys("abc", "x"))
    assert {key: counts[key] for key in MUST_BE_NONE if counts[key]} == wrong


def test_a_plan_has_exactly_the_kills_that_were_asked_for():
    assert sum(len(victims.split()) for victims, _ in plan(31, Random(1))) == 31

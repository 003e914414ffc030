"""Short runs of the trainer's part of `make chaos`."""

from random import Random

import pytest

from tests.chaos.training import chaos, plan
from tests.chaos.training_audit import MUST_BE_NONE, count, surviving


@pytest.mark.parametrize("transport", ["zmq", "nats"])
def test_a_kill_between_save_and_commit_loses_and_repeats_no_group(tmp_path, transport):
    strikes = [("judge", "any"), ("collector trainer", "after-save")]
    assert chaos(tmp_path, transport, strikes, Random(1)) == []


def test_a_trainer_that_does_not_resume_is_caught(tmp_path):
    (problem,) = chaos(tmp_path, "zmq", [("trainer", "after-save")], Random(1), "no-resume")
    assert problem.endswith("repeated")


def test_a_trainer_that_commits_before_it_saves_cannot_start_again(tmp_path):
    (problem,) = chaos(tmp_path, "zmq", [("trainer", "before-save")], Random(1), "commit-first")
    assert "older than the last commit" in problem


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

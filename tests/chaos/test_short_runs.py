"""Short runs of `make chaos` and `make soak`."""

import sys

import pytest

from tests.chaos.audit import count, promises
from tests.chaos.bucket import chaos_in_a_bucket
from tests.chaos.chaos import chaos
from tests.chaos.soak import soak
from tests.support.minio import skip_without_minio


def test_a_few_kills_lose_nothing_and_repeat_nothing_in_files(tmp_path):
    assert chaos(tmp_path, kills=3, seed=3, seconds=200) == []


def test_three_collectors_put_each_part_in_a_bucket_once_through_kills_and_a_freeze(tmp_path):
    skip_without_minio()
    assert chaos_in_a_bucket(tmp_path, kills=3, seed=1, seconds=200) == []


@pytest.mark.parametrize(
    ("journal", "stored", "lost"),
    [
        ("whole a 3, flushed", "", 1),
        ("whole a 3, flushed", "a 0 3 ended", 0),
        ("whole a 3, started, flushed", "", 0),
        ("open a 2, flushed, open a 3, started", "a 0 2 more", 0),
        ("open a 2, flushed, open a 3, terminated", "a 0 2 more, a 1 0 interrupted", 1),
        ("open a 2, flushed, terminated", "a 0 2 more", 1),
        ("open a 2, terminated", "a 0 3 interrupted", 0),
        ("open a 2, loss, terminated", "", 0),
    ],
)
def test_the_audit_asks_for_all_that_was_promised_and_no_more(journal, stored, lost):
    promised = promises(line.split() for line in journal.split(","))
    lines = [[*line.split(), "intact"] for line in stored.split(",") if line]
    assert count(lines, promised)["lost"] == lost


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_short_lived_clients_are_all_stored(tmp_path):
    problems = soak(tmp_path, clients=30, seconds=1)
    assert [problem for problem in problems if "growing" not in problem] == []  # too soon to tell

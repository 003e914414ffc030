"""Short runs of `make chaos` and `make soak`."""

import sys

import pytest

from tests.chaos.chaos import chaos
from tests.chaos.soak import soak


def test_a_few_kills_lose_nothing_and_repeat_nothing_in_files(tmp_path):
    assert chaos(tmp_path, kills=3, seed=3, seconds=200) == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_short_lived_clients_are_all_stored(tmp_path):
    problems = soak(tmp_path, clients=30, seconds=1)
    assert [problem for problem in problems if "growing" not in problem] == []  # too soon to tell

"""The seeds that CI runs, and the proof that they can fail. `make simulate` runs many more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.faults import FAULTS, planted
from tests.simulation.loop import Violation
from tests.simulation.world import World

SEEDS = range(300)
_HARM = {
    "ack-before-sync": "lost",
    "no-directory-sync": "lost",
    "rename-before-commit-record": "twice",
    "unlink-before-checkpoint": "twice",
    "dedupe-state-forgotten": "twice",
    "early-ack-of-duplicate": "lost",
    "high-water-mark-in-the-spool": "lost",
    "high-water-mark-in-a-folder": "lost",
    "folder-forgets-too-soon": "twice",
    "block-settled-by-one-part": "lost",
    "folder-forgets-annotations": "twice",
    "commit-before-save": "lost",
    "spool-forgets-commits": "twice",
    "commit-confirmed-before-sync": "twice",
}


@pytest.mark.parametrize("seed", [*SEEDS, 1301, 1955, 2683, 9049])
def test_the_promises_hold(seed):
    assert any(sent.acknowledged for sent in World(seed).run().sent.values())


def _verdict(seed):
    try:
        World(seed).run()
    except Violation as violation:
        return str(violation).partition(":")[0]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_by_the_harm_that_it_does(fault):
    with planted(fault):
        assert any(_verdict(seed) == _HARM[fault] for seed in SEEDS)


def test_a_seed_replays_to_the_same_trace_in_another_process():
    seed, world = next((n, w) for n in SEEDS if (w := World(n).run()).groups_trained)
    result = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--seed", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split()[-1] == world.digest != World(seed + 1).run().digest

"""The benchmarks of the spine run, and check what arrived. Nothing here is about time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.minio import skip_without_minio


def run(name, *flags):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--tiny", *flags]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_throughput_writes_json_a_table_and_a_chart(tmp_path):
    run("throughput", "--out", tmp_path)
    rates = json.loads((tmp_path / "throughput.json").read_text())["steps_per_second"]
    assert list(rates["small, by step"]) == ["ZMQ learner", "Arrow files", "NATS learner"]
    assert "small, by step" in (tmp_path / "throughput.md").read_text()
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("recording", "Publish to"),
        ("scale", "recovery of"),
        ("reading", "times the CPU"),
        ("groups", "memory"),
        ("dataset", "times our time"),
        ("cameras", "| jpeg |"),
        ("large", "shard, live"),
        ("batched", "RecordVector / bare"),
        ("lerobot", "16 actions"),
    ],
)
def test_it_runs_to_its_last_figure(name, last):
    assert last in run(name).splitlines()[-1]


def test_the_bucket_benchmark_runs_to_its_last_figure():
    skip_without_minio()
    assert "actor > collector > bucket" in run("bucket").splitlines()[-1]

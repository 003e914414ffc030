import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from typer.testing import CliRunner

from collector.app import demo
from collector.cli.main import build
from tests.support.processes import run


def test_the_demo_stores_what_it_sent(tmp_path):
    result = run("demo", "--seconds", "1", "--out", tmp_path, "--json")
    assert result.returncode == 0, result.stderr
    actors = json.loads(result.stdout)["actors"]
    assert len(actors) == 4
    assert all(
        row["sent"] == row["arrow"] == row["csv"] == row["learner"] > 0 for row in actors.values()
    )
    assert (tmp_path / "log.txt").read_text().count("listening on") == 2


def test_two_demos_run_at_once_while_the_default_ports_are_taken(tmp_path):
    def run_demo(name):
        return run("demo", "--seconds", "0.1", "--out", tmp_path / name)

    with ExitStack() as ports, ThreadPoolExecutor() as pool:
        for port in (7776, 7777, 9464):
            with suppress(OSError):  # taken already
                ports.enter_context(socket.create_server(("127.0.0.1", port)))
        for result in pool.map(run_demo, "ab"):
            assert result.returncode == 0, result.stderr


def test_the_demo_fails_when_an_episode_is_missing(tmp_path, monkeypatch):
    read = demo.read
    monkeypatch.setattr(demo, "read", lambda folder: list(read(folder))[1:])
    result = CliRunner().invoke(build(), ["demo", "--seconds", "0.1", "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "DIFFERENT" in result.stdout

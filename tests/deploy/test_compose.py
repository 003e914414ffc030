"""The compose services' own commands, as local processes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import collector
from tests.support.nats import server_program
from tests.support.processes import COMMAND, free_port, run, wait_for

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


class Stack:
    """Only hosts, ports and mount points are changed, to ones of this test."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: str(free_port()) for port in ("4222", "8222", "7776", "9464")}
        self.running = {}

    def local(self, name, text):
        text = re.sub(rf"0\.0\.0\.0|(?<=//)({'|'.join(SERVICES)})(?=:)", "127.0.0.1", text)
        text = re.sub("|".join(self.ports), lambda port: self.ports[port[0]], text)
        for volume in SERVICES[name]["volumes"]:
            source, target = volume.split(":")[:2]
            place = ROOT / source if source.startswith(".") else self.folder / source
            text = text.replace(target, str(place))
        return text

    def up(self, name, *more):
        service = SERVICES[name]
        entrypoint = service.get("entrypoint", ["collector"] if "build" in service else [])
        program, *args = (
            self.local(name, word) for word in entrypoint + service.get("command", [])
        )
        programs = {
            "collector": COMMAND,
            "python": [sys.executable],
            "nats-server": [server_program()],
        }
        env = {
            key: self.local(name, value) for key, value in service.get("environment", {}).items()
        }
        self.running[name] = [
            subprocess.Popen(
                [*programs[program], *args, *more],
                env=os.environ | env,
                cwd=self.folder,
                stdout=subprocess.PIPE,
                text=True,
            )
            for _ in range(service.get("deploy", {}).get("replicas", 1))
        ]

    def stop(self, name):
        """What each replica printed."""
        for process in self.running[name]:
            process.send_signal(signal.SIGTERM)
        printed = [process.communicate(timeout=90)[0] for process in self.running[name]]
        assert {process.returncode for process in self.running[name]} == {0}, name
        return printed

    def status(self):
        done = run("status", "--json", "--http", f"127.0.0.1:{self.ports['9464']}")
        return json.loads(done.stdout)


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    yield stack
    for processes in stack.running.values():
        for process in processes:
            process.kill()
            process.communicate()


def test_what_the_actors_publish_reaches_the_files_and_the_shards(stack, tmp_path):
    for name in SERVICES:
        stack.up(name)
    shards = tmp_path / "shards" / "shards"
    wait_for(lambda: list(shards.rglob("*.parquet")), timeout=120)
    assert len(stack.status()["actors"]) == 2
    published = sum(int(line.split()[1]) for line in stack.stop("actor"))
    stack.stop("collector")
    stored = sorted(episode.id for episode in collector.read(tmp_path / "collector" / "arrow"))
    assert len(set(stored)) == len(stored) == published > 0

    stack.stop("shard")
    stack.up("shard", "--idle-timeout=3")  # for whatever it had not reached
    assert stack.running["shard"][0].wait(90) == 0
    assert sorted(episode.id for episode in collector.read(shards)) == stored


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_the_grace_period_exceeds_the_drain_timeout():
    service = SERVICES["collector"]
    drain = re.search(r"--drain-timeout=(\d+)", " ".join(service["command"]))[1]
    assert int(service["stop_grace_period"].removesuffix("s")) > int(drain)

"""The deployment files, against their validators and against the program that they start."""

import configparser
import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

import collector
from collector.config import Settings
from deploy.image.__main__ import pip_secrets
from tests.support.minio import BUCKET
from tests.support.nats import server_program
from tests.support.processes import COMMAND, free_port, run, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def tool(name):
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")


def compose():
    plugin = ["docker", "compose", "version"]
    if shutil.which("docker") and not subprocess.run(plugin, capture_output=True).returncode:
        return plugin[:2]
    return [tool("docker-compose")]


VALIDATORS = {
    "docker-compose.yml": (lambda file: [*compose(), "--file", file, "config", "-q"], "read_only"),
    "deploy/kubernetes.yaml": (
        lambda file: [tool("kubernetes-validate"), "--strict", file],
        "restartPolicy",
    ),
    "deploy/alerts.yml": (lambda file: [tool("promtool"), "check", "rules", file], "increase"),
    "deploy/collector.service": (
        lambda file: [tool("systemd-analyze"), "verify", file],
        "ExecStart",
    ),
}


@pytest.mark.parametrize("name", VALIDATORS)
def test_a_file_passes_its_validator_and_would_not_with_a_typo(tmp_path, name):
    command, word = VALIDATORS[name]
    text = (ROOT / name).read_text().replace("/opt/collector/bin", sysconfig.get_path("scripts"))
    copy = tmp_path / Path(name).name
    for content, valid in ((text, True), (text.replace(word, f"{word}x"), False)):
        copy.write_text(content)
        done = subprocess.run(command(copy), capture_output=True, text=True, timeout=120)
        assert (done.returncode == 0) == valid, done.stdout + done.stderr


def test_the_unit_waits_for_the_drain():
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "collector.service")
    assert unit.getint("Service", "TimeoutStopSec") > Settings().drain_timeout


def test_only_the_sidecar_must_not_be_root():
    _, workload = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    assert "runAsNonRoot" not in pod["securityContext"]
    assert pod["initContainers"][0]["securityContext"]["runAsNonRoot"] is True


def test_the_image_names_its_stop_signal_so_that_a_reload_is_not_taken_for_a_stop():
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert "STOPSIGNAL SIGTERM" in last_stage.splitlines()


@pytest.fixture
def start(tmp_path, request):
    def start(command, **variables):
        process = subprocess.Popen(command, env=os.environ | variables, cwd=tmp_path)
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        return process

    return start


def publish_through_sidecar(start, written, real):
    """Runs the sidecar with only the sink that has `written` in it. Returns the episode's id."""
    _, workload = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (sidecar,), (actor,) = pod["initContainers"], pod["containers"]
    port, http = free_port(), f"127.0.0.1:{free_port()}"
    args = " ".join(arg for arg in sidecar["args"] if written in arg or "--sink" not in arg)
    args = args.replace(":7776", f":{port}").replace("0.0.0.0:9464", http)
    service = start(COMMAND + args.replace(written, real).replace("/data/", "").split())
    wait_for(lambda: run("status", "--ready", "--http", http).returncode == 0)

    with collector.Client(actor["env"][0]["value"].replace("7776", str(port))) as client:
        sent = client.publish({"reward": [1.0]})
    wait_for(
        lambda: (
            json.loads(run("status", "--json", "--http", http).stdout)["sinks"][0]["delivered"]
            or "s3://" in written
        )  # it waits for more, until the drain
    )
    service.terminate()
    assert service.wait(90) == 0
    assert sidecar["restartPolicy"] == "Always"
    assert pod["terminationGracePeriodSeconds"] > int(re.search(r"drain-timeout=(\d+)", args)[1])
    return sent


def test_the_sidecar_leaves_its_data_in_the_bucket_when_it_is_stopped(minio, start):
    sent = publish_through_sidecar(start, "s3://my-bucket", f"s3://{BUCKET}")
    assert [part.id for part in minio.parts("runs/a")] == [sent]


def test_the_sidecar_stores_in_the_three_node_cluster_with_a_node_down(tmp_path, start):
    clients, routes = ([f"127.0.0.1:{free_port()}" for _ in range(3)] for _ in range(2))
    nodes = []
    for n in range(3):
        text = (DEPLOY / "nats-cluster.conf").read_text()
        text = re.sub(r"nats-(\d):6222", lambda node: routes[int(node[1]) - 1], text)
        text = text.replace("0.0.0.0:4222", clients[n]).replace("0.0.0.0:6222", routes[n])
        text = text.replace(":8222", f":{free_port()}").replace("/var/lib/nats", f"nats-{n}")
        (tmp_path / f"{n}.conf").write_text(text)
        command = [server_program(), "--config", f"{n}.conf"]
        nodes.append(start(command, NATS_NAME=f"nats-{n + 1}", NATS_PASSWORD='"1secret"'))

    stream = f"nats://collector:1secret@{','.join(clients)}"
    sent = publish_through_sidecar(start, "nats://nats:4222", stream)
    nodes[0].kill()
    with collector.subscribe(stream) as feed:
        assert feed.get(timeout=120).id == sent


def test_the_builder_gets_pips_indexes_and_certificate_but_not_its_folders(tmp_path):
    listing = [
        ":env:.index-url='https://mirror.example/simple'",
        "global.index-url='https://overridden.example/simple'",
        "global.extra-index-url='file:///wheels\\nhttps://more.example/simple'",
        "global.cert='/etc/company.pem'",
        "global.find-links='/wheels'",
    ]
    assert pip_secrets("\n".join(listing), tmp_path) == [
        "--secret=id=pip-cert,src=/etc/company.pem",
        f"--secret=id=pip-conf,src={tmp_path / 'pip.conf'}",
    ]
    assert (tmp_path / "pip.conf").read_text().splitlines() == [
        "[global]",
        "index-url = https://mirror.example/simple",
        "extra-index-url = https://more.example/simple",
        "cert = /run/secrets/pip-cert",
    ]

"""Real `nats-server` processes on loopback, and the fixtures `broker` and `cluster`."""

import asyncio
import base64
import json
import os
import shutil
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nats
import pytest

from tests.support.processes import free_port, wait_for

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def server_program():
    """Its absence is a failure, never a skip: a fake would hide what these tests are for."""
    places = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin"
    program = shutil.which(os.environ.get("NATS_SERVER") or "nats-server", path=places)
    if program is None:
        raise FileNotFoundError(
            "nats-server is not at $NATS_SERVER, on PATH or in /usr/sbin: install it, as with "
            "`apt-get install nats-server` or `brew install nats-server`"
        )
    return program


class Broker:
    """A JetStream server, which can be killed and started again on the same store and port.

    `config` is more of the server's own configuration. In a `with`, it starts and is killed.

    `limit` is its `max_file_store`, against which streams reserve their size. `None` leaves the
    default, which is 75% of the disk that is free at each start. `disk` gives a server that very
    limit for a disk of so many bytes with only its store on it, so that no test needs a mount.
    """

    def __init__(self, folder, config="", *, jetstream=True, limit="1TB", disk=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port, self.http_port = free_port(), free_port()
        self.name = f"broker-{self.port}"
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"nats://{self.host}"
        self.store = self.folder / "store"
        self.config, self.jetstream, self.limit, self.disk = config, jetstream, limit, disk
        self.process = None

    def _engine(self):
        limit = self.limit
        if self.disk is not None:
            used = sum(path.stat().st_size for path in self.store.rglob("*") if path.is_file())
            limit = (self.disk - used) * 3 // 4
        more = "" if limit is None else f", max_file_store: {limit}"
        return f"jetstream {{ store_dir: {json.dumps(str(self.store))}{more} }}"

    def start(self, wait=True):
        (self.folder / "nats.conf").write_text(
            f"listen: {self.host}\nhttp: 127.0.0.1:{self.http_port}\n"
            f"server_name: {self.name}\n{self._engine() if self.jetstream else ''}\n{self.config}\n"
        )
        (self.folder / "log").write_text("")
        with open(self.folder / "log", "ab") as log:
            command = [server_program(), "--config", self.folder / "nats.conf"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        if wait:
            wait_for(self._ready)
        return self

    def _ready(self):
        assert self.process.poll() is None, self.log
        return "Server is ready" in self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def monitor(self, route):
        """A page of the server's monitoring port, such as `jsz?streams=true`."""
        with _direct.open(f"http://127.0.0.1:{self.http_port}/{route}", timeout=30) as response:
            return json.load(response)

    def stream(self, name="trajectories"):
        """The stream as this server sees it (`state`, `config`, `consumer_detail`), or `None`."""
        accounts = self.monitor("jsz?consumers=true&config=true").get("account_details", [])
        streams = (stream for account in accounts for stream in account.get("stream_detail", []))
        return next((stream for stream in streams if stream["name"] == name), None)

    def stored(self, name="trajectories"):
        """How many messages the stream holds now."""
        stream = self.stream(name)
        return stream["state"]["messages"] if stream else 0

    def request(self, subject, body=b"", headers=None):
        """One request as another program would make it, from any thread; the JSON reply."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.publish(subject, [data], headers)[0]

    def publish(self, subject, payloads, headers=None):
        """A request for each payload, in turn; the JSON replies."""

        async def ask():
            client = await nats.connect(self.url, allow_reconnect=False)
            try:
                return [await client.request(subject, p, 30, headers=headers) for p in payloads]
            finally:
                await client.close()

        with ThreadPoolExecutor(1) as thread:
            return [json.loads(reply.data) for reply in thread.submit(asyncio.run, ask()).result()]

    def last_message(self, stream, subject):
        answer = self.request(f"$JS.API.STREAM.MSG.GET.{stream}", {"last_by_subj": subject})
        return base64.b64decode(answer["message"]["data"])

    def freeze(self):
        """SIGSTOP: connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """A clean shutdown."""
        self.process.terminate()
        self.process.wait(60)

    def restart(self):
        self.kill()
        return self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Cluster:
    """Three brokers that form one JetStream cluster. `url` names them all."""

    def __init__(self, folder, **options):
        ports = [free_port() for _ in range(3)]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        self.nodes = [
            Broker(
                Path(folder) / f"node-{index}",
                f"cluster {{ name: tests, listen: 127.0.0.1:{port}, routes: [{routes}] }}",
                **options,
            )
            for index, port in enumerate(ports)
        ]
        self.url = "nats://" + ",".join(node.host for node in self.nodes)

    def start(self):
        for node in self.nodes:
            node.start()
        wait_for(lambda: all(n.monitor("jsz")["meta_cluster"].get("leader") for n in self.nodes))
        return self

    def leader(self, stream="trajectories"):
        """The living node that leads the stream, or `None` during an election."""
        for node in self.nodes:
            seen = node.stream(stream) if node.process.poll() is None else None
            if seen and seen.get("cluster", {}).get("leader") == node.name:
                return node
        return None

    def kill(self):
        for node in self.nodes:
            node.kill()


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path / "broker") as running:
        yield running


@pytest.fixture
def cluster(tmp_path):
    nodes = Cluster(tmp_path / "cluster")
    try:
        yield nodes.start()
    finally:
        nodes.kill()

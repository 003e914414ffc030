"""Actors, collectors, brokers and learners as real processes, with some of them failing."""

import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import collector
from collector.limits import KIB, MIB
from collector.transport.nats.positions import parse_position
from tests.support.nats import Broker
from tests.support.processes import Collector, wait_for

# Notes each id before it acks. With "hold", it never acks.
LEARNER = """
import signal, sys, collector
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
url, worker, workers, path, mode = sys.argv[1:]
with collector.subscribe(url, worker=int(worker), workers=int(workers)) as feed:
    for trajectory in feed:
        with open(path, "a") as notes:
            notes.write(trajectory.id + "\\n")
        if mode != "hold":
            feed.ack(trajectory)
"""

# Ends without `close`; or closes in a signal handler that interrupted an executor's `submit`.
LEAVING_ACTOR = """
import concurrent.futures.thread, os, signal, sys, collector
url, ending = sys.argv[1:]
client = collector.Client(url, close_timeout=30)
print(client.publish({"reward": [1.0]}), flush=True)
if ending == "handler":
    signal.signal(signal.SIGUSR1, lambda *_: (client.close(), os._exit(0)))
    with concurrent.futures.thread._global_shutdown_lock:
        print("leaving", flush=True)
        signal.raise_signal(signal.SIGUSR1)
print("leaving", flush=True)
"""


@pytest.fixture
def learner(tmp_path):
    """Starts a learner process. Its `ids()` are those that it has got."""
    started = []

    def start(url, worker=0, workers=1, mode="ack"):
        notes = tmp_path / f"learner-{len(started)}"
        notes.touch()
        arguments = map(str, (url, worker, workers, notes, mode))
        started.append(process := subprocess.Popen([sys.executable, "-c", LEARNER, *arguments]))
        process.ids = lambda: set(notes.read_text().split("\n")[:-1])
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def publish(client, sizes):
    """Sends one step of noise for each size, and gives the noise by id."""
    blobs = (np.random.default_rng(size).bytes(size) for size in sizes)
    return {client.publish({"noise": np.frombuffer(b, np.uint8)[None]}): b for b in blobs}


def receive(feed, count):
    got = list(islice(iter(lambda: feed.get(timeout=90), None), count))
    assert len(got) == count, feed.problem
    return got


def on_disk(folder):
    return {trajectory.id for trajectory in collector.read(folder)} if folder.exists() else set()


def test_every_size_arrives_once_across_a_late_killed_and_frozen_broker(serve, tmp_path):
    broker, files = Broker(tmp_path / "broker"), tmp_path / "arrow"
    # A record is its noise and about 200 bytes, and grows 8 bytes at a time.
    near_limits = [limit + n for limit in (512 * KIB, MIB) for n in range(-480, 24, 8)]
    service = serve(broker.url, f"arrow:{files}?roll-seconds=0.1")
    sent = {}

    def send(sizes):
        sent.update(publish(client, sizes))
        client.flush(timeout=90)

    def files_keep_up():
        wait_for(lambda: on_disk(files) == set(sent))

    with ExitStack() as stack:
        stack.callback(broker.kill)
        feed = stack.enter_context(collector.subscribe(broker.url))
        client = stack.enter_context(collector.Client(service.url))
        send([10, 40 * MIB, *near_limits[::2]])
        files_keep_up()
        assert not feed.connected

        broker.start()
        wait_for(lambda: broker.stored() > 5)
        broker.kill()
        send(near_limits[1::2])
        files_keep_up()

        before = broker.start().stored()
        wait_for(lambda: broker.stored() > before)
        broker.freeze()
        send([11, 40 * MIB + 1])
        files_keep_up()
        wait_for(lambda: not feed.connected)
        broker.thaw()

        got = receive(feed, len(sent))
        assert {t.id: t.steps["noise"].tobytes() for t in got} == sent
        assert service.stop() == 0
        assert feed.get(timeout=0.5) is None
    assert "Traceback" not in service.log


def test_a_drain_ends_against_a_frozen_broker_and_keeps_the_rest(serve, broker):
    service = serve(broker.url, args=["--drain-timeout", "1"])
    wait_for(broker.stream)
    broker.freeze()
    with collector.Client(service.url) as client:
        sent = publish(client, [10, 20 * MIB])
    assert service.stop() == 3
    assert "Traceback" not in service.log
    broker.thaw()
    service.start()
    with collector.subscribe(broker.url) as feed:
        assert {t.id: t.steps["noise"].tobytes() for t in receive(feed, 2)} == sent


def test_a_full_stream_pushes_back_on_actors_until_it_is_freed(serve, broker):
    service = serve(f"{broker.url}?max-bytes=8MiB&reclaim", args=["--spool-limit", "16MiB"])
    with collector.Client(service.url, close_timeout=120) as client:
        sent = publish(client, range(MIB, MIB + 40))
        wait_for(lambda: "is full" in service.get("/status")[1])
        with pytest.raises(collector.FlushTimeout):
            client.flush(timeout=1)
        assert broker.stream()["state"]["first_seq"] == 1
        with collector.subscribe(broker.url) as feed:
            for expected in sent:
                [got] = receive(feed, 1)
                assert got.id == expected
                feed.ack(got)


def test_a_learner_that_pauses_while_the_sink_reclaims_gets_everything(serve, broker):
    service = serve(f"{broker.url}?max-bytes=128MiB&reclaim")
    steps = {"noise": np.frombuffer(np.random.default_rng(0).bytes(200_000), np.uint8)[None]}
    with collector.Client(service.url) as client, collector.subscribe(broker.url) as feed:

        def send(numbers):
            ids = [client.publish(steps, group_id=f"g{number // 8}") for number in numbers]
            client.flush(timeout=90)
            wait_for(lambda: not service.status()["sinks"][0]["backlog"])
            return ids

        sent = send(range(300))  # more than the feed reads ahead, and under half of the stream
        got = receive(feed, 20)
        for trajectory in got:
            feed.ack(trajectory)
        position = ("trajectories-positions", "collector.position.trajectories.default.all")
        wait_for(lambda: 1 in parse_position(broker.last_message(*position), "it")[1])
        sent += send(range(300, 440))
        assert service.status()["sinks"][0]["events"]["reclaimed"]
        got += receive(feed, 420)
    assert [trajectory.id for trajectory in got] == sent


def test_a_stream_that_no_longer_fits_its_broker_is_kept_and_health_says_why(serve, tmp_path):
    with Broker(tmp_path / "broker", disk=18 * MIB) as broker:
        service = serve(f"{broker.url}?max-bytes=12MiB")
        with collector.Client(service.url) as client:
            sent = list(publish(client, range(100 * KIB, 100 * KIB + 90)))
        with collector.subscribe(broker.url) as feed:
            for trajectory in receive(feed, 90)[:10]:
                feed.ack(trajectory)
        assert service.stop() == 0
        broker.stop()
        broker.start()

        service = serve(broker.url)  # on a new spool: it knows nothing of the stream
        with collector.Client(service.url) as client:
            [last] = publish(client, [10])
        wait_for(lambda: "max_file_store" in service.get("/healthz")[1])
        with collector.subscribe(broker.url) as feed:
            got = receive(feed, 80)
            assert [trajectory.id for trajectory in got] == sent[10:]
            for trajectory in got[:70]:
                feed.ack(trajectory)

            broker.stop()
            broker.disk = None
            broker.start()
            assert receive(feed, 1)[0].id == last
        wait_for(lambda: not service.status()["problems"])
        with collector.subscribe(broker.url) as feed:
            assert [trajectory.id for trajectory in receive(feed, 11)] == [*sent[80:], last]


def test_a_feed_on_a_mistyped_stream_names_it(serve, broker):
    serve(broker.url)
    wait_for(broker.stream)
    with collector.subscribe(f"{broker.url}?stream=trajectorys") as feed:
        wait_for(lambda: "connecting" not in (feed.problem or ""))
        assert not feed.connected
        assert "no stream named trajectorys" in feed.problem


@pytest.mark.parametrize("ending", ["exit", "handler"])
def test_an_actor_finds_a_broker_by_name_in_its_last_moments(tmp_path, ending):
    broker = Broker(tmp_path / "broker")
    service = Collector(tmp_path / "collector", f"arrow:{tmp_path / 'arrow'}", url=broker.url)
    command = [sys.executable, "-c", LEAVING_ACTOR, f"nats://localhost:{broker.port}", ending]
    with ExitStack() as stack:
        actor = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        for process in (actor, service, broker):
            stack.callback(process.kill)
        sent = actor.stdout.readline().strip()
        assert actor.stdout.readline() == "leaving\n"
        service.start(wait=False)
        time.sleep(0.2)  # so that it connects only after its main thread has ended, or is stuck
        broker.start()
        assert actor.wait(60) == 0
        assert service.stop() == 0
    assert on_disk(tmp_path / "arrow") == {sent}


def test_a_cluster_loses_its_leader_and_a_worker_and_no_trajectory(serve, cluster, learner):
    services = [serve(f"{cluster.url}?replicas=3") for _ in range(2)]
    steady, doomed = learner(cluster.url, 0, 2), learner(cluster.url, 1, 2, "hold")
    sizes = [MIB if n % 25 == 0 else 1000 for n in range(200)]
    sent = {}
    with collector.Client(services[0].url) as a, collector.Client(services[1].url) as b:
        sent |= publish(a, sizes) | publish(b, sizes)
        wait_for(lambda: steady.ids() and doomed.ids())
        leader = wait_for(cluster.leader)
        sent |= publish(a, sizes) | publish(b, sizes)
        leader.kill()
        doomed.kill()
        sent |= publish(a, sizes) | publish(b, sizes)
    restarted = learner(cluster.url, 1, 2)
    wait_for(lambda: steady.ids() | restarted.ids() == set(sent), timeout=180)
    assert doomed.ids() <= restarted.ids()
    assert not steady.ids() & restarted.ids()
    assert [service.stop() for service in services] == [0, 0]

    # The acks reached the broker: once the workers have left, their name gets only what is new.
    for worker in (steady, restarted):
        worker.terminate()
        assert worker.wait(60) == 0
    with collector.Client(services[0].start().url) as client:
        [last] = publish(client, [1])
    with collector.subscribe(cluster.url) as feed:
        assert feed.get(timeout=90).id == last


def test_a_learner_gathers_2000_and_gets_them_again_if_killed_first(serve, broker, learner):
    service = serve(broker.url)
    with collector.Client(service.url) as client:
        sent = publish(client, [40 * KIB] * 2000)
        doomed = learner(broker.url, mode="hold")
        wait_for(lambda: doomed.ids() == set(sent))
        doomed.kill()
        with collector.subscribe(broker.url) as feed:
            batch = receive(feed, 2000)
            assert [trajectory.id for trajectory in batch] == list(sent)
            for trajectory in batch:
                feed.ack(trajectory)
        [last] = publish(client, [1])
    with collector.subscribe(broker.url) as feed:
        assert feed.get(timeout=60).id == last


def test_ingest_stores_each_once_across_a_broker_and_a_collector_that_die(serve, broker, tmp_path):
    service = serve(f"arrow:{tmp_path / 'arrow'}", url=broker.url, args=["--name", "gpu 1"])
    sent = {}
    with collector.Client(f"{broker.url}?name=gpu%201", close_timeout=120) as client:
        for victim in (broker, service):
            sent |= publish(client, [10])
            client.flush(timeout=90)
            sent |= publish(client, [10, 40 * MIB, MIB])
            victim.kill()
            victim.start()
    assert service.stop() == 0
    stored = [(t.id, t.steps["noise"].tobytes()) for t in collector.read(tmp_path / "arrow")]
    assert Counter(stored) == Counter(sent.items())


def test_an_actor_without_the_token_stores_nothing_and_is_told_why(serve, tmp_path):
    with Broker(tmp_path / "broker", "authorization { token: hunter2 }") as locked:
        url = f"nats://hunter2@{locked.host}"
        service = serve(url, f"arrow:{tmp_path / 'arrow'}", url=url)
        for credentials in ("", "hunter3@"):
            client = collector.Client(f"nats://{credentials}{locked.host}")
            publish(client, [10])
            with pytest.raises(collector.Refused, match="refused the credentials") as caught:
                client.flush(timeout=60)
            assert "hunter" not in str(caught.value)
            with pytest.raises(collector.CollectorError):
                client.close(timeout=0)
        with collector.Client(url) as client:
            sent = publish(client, [10])
        shown = service.get("/status")[1] + service.get("/metrics")[1]
        assert service.stop() == 0
        assert (on_disk(tmp_path / "arrow"), locked.stored()) == (set(sent), 1)
    assert "hunter2" not in shown + service.log

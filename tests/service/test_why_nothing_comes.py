"""What status, health, the metrics and the log say about learners, through a real collector."""

import json
import re

import numpy as np
import pytest

import collector
from collector.cli.dashboard import render
from collector.sinks import nats
from collector.transport.address import Address
from collector.transport.nats import lag
from collector.transport.nats.stream import no_leader
from tests.service.test_metrics import scrape
from tests.support.groups import groups, member
from tests.support.jetstream import noise, noisy_part, store
from tests.support.nats import Broker
from tests.support.outbox import MemoryOutbox, running, until
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import simple

NOISE = {"x": np.random.default_rng(0).integers(0, 256, (1, 2**18), np.uint8)}


def sink_of(served):
    return served.status()["sinks"][0]


def screen(served):
    return " ".join(render(served.status(), 110).plain.split())


def health(served):
    code, body = served.get("/healthz")
    assert code == 200
    return json.loads(body)


def forward(served, trajectories):
    with collector.Client(served.url) as client:
        for trajectory in trajectories:
            client.forward(trajectory)


def test_no_learner_no_data_and_groups_that_wait_are_told_apart(serve):
    served = serve(f"{(url := free_url())}?name=learner")
    forward(served, [*groups("ab", 2), member("c", 0)])
    sink = sink_of(served)
    assert [sink[key] for key in ("state", "unsent", "unacked", "reader")] == [
        "waiting",
        5,
        0,
        None,
    ]
    with collector.subscribe(url, checkpointed=True) as feed:
        with collector.Client(served.url) as judge:
            for episode in groups("a", 2):
                judge.annotate(episode, reward=1)
        feed.ack(next(feed.groups(require="reward", timeout=60)))
        counts = {"waiting_for_members": 1, "waiting_for_scores": 1, "uncommitted": 4}
        wait_for(lambda: sink_of(served)["reader"] == counts)
        assert (
            "parts sent and not acked: 7; parts awaiting a commit: 4; "
            "groups that lack members: 1; groups that lack scores: 1"
        ) in screen(served)
        found = scrape(served)
        assert {key: found[f"collector_learner_{key}", "learner"] for key in counts} == counts
        assert [found[f"collector_sink_{key}", "learner"] for key in ("unsent", "unacked")] == [
            0,
            7,
        ]
        assert health(served)["status"] == "ok"
    wait_for(lambda: sink_of(served)["reader"] is None)
    with collector.subscribe(url) as feed:
        feed.ack([feed.get(60) for _ in range(5)])
        wait_for(lambda: not feed.get(0) and "have sent nothing new" in screen(served))


@pytest.mark.parametrize(
    ("checkpointed", "require", "words"),
    [
        (False, None, "has not acked"),
        (True, None, "has not committed"),
        (False, "reward", r"0 without all members, [1-9]\d* unscored"),
    ],
)
def test_a_learner_that_fills_the_spool_is_a_problem(serve, checkpointed, require, words):
    served = serve(f"{(url := free_url())}?name=learner", args=["--spool-limit", "4MiB"])
    client = collector.Client(served.url)
    with collector.subscribe(url, checkpointed=checkpointed) as feed:
        for _ in range(12):
            client.publish(NOISE)

        def is_stalled():
            episodes = list(feed.episodes(require=require, timeout=0))
            feed.ack(episodes if checkpointed else [])
            return re.search(
                f"learner: the spool is full.*{words}", str(health(served)["problems"])
            )

        wait_for(is_stalled)
        assert (health(served)["status"], sink_of(served)["state"]) == ("degraded", "stalled")
        assert screen(served).count("the spool is full, because its learner") == 1
        wait_for(lambda: "waiting for room in the spool: sink learner has a" in served.log)
        found = scrape(served)
        assert [found[f"collector_sink_{key}", "learner"] for key in ("up", "stalled")] == [1, 1]
    with collector.subscribe(url) as feed, client:
        for _ in range(12):
            feed.ack(feed.get(60))
        wait_for(lambda: health(served)["status"] == "ok")


def test_a_forwarders_backlog_is_shown_under_the_actors_that_recorded_it(serve):
    served = serve(url := free_url())
    forward(served, [simple(n, actor_id=actor) for n, actor in enumerate("abbbcc")])
    for _ in range(2):
        status = served.status()
        rows = {row["actor_id"]: (row["backlog"], row["ranked_as"]) for row in status["actors"]}
        assert rows == {"a": (1, "a"), "b": (3, "a"), "c": (2, "a")}
        total = sum(row["backlog_bytes"] for row in status["actors"])
        assert (status["actor_count"], total) == (3, status["spool"]["pending_bytes"])
        served.kill()
        served.start()
    with collector.subscribe(url) as feed:
        feed.ack([feed.get(60) for _ in range(6)])
        wait_for(lambda: served.status()["actor_count"] == 0)


def test_a_sink_warns_only_of_a_learner_that_stays_away(serve):
    with collector.subscribe(url := free_url()):
        served = serve(f"{url}?name=present", f"{free_url()}?name=absent")
        wait_for(lambda: "absent is waiting: nothing is listening there" in served.log)
        assert "present is waiting" not in served.log


def test_a_warning_of_skips_does_not_hide_that_the_learner_is_away(serve):
    served = serve(f"{free_url()}?name=viewer&best-effort", args=["--spool-limit", "4MiB"])
    with collector.Client(served.url) as client:
        for _ in range(12):
            client.publish(NOISE)
    wait_for(lambda: "viewer is too far behind" in served.log)
    wait_for(lambda: "viewer is waiting: nothing is listening there" in served.log)


def test_each_nats_name_has_its_lag(serve, broker):
    served = serve(f"{broker.url}?name=stream&partitions=4")
    forward(served, [simple(n) for n in range(12)])
    for name, acked in (("done", 12), ("slow", 5), ('x"} 1\n\x1b[2J', 0)):
        with collector.subscribe(broker.url, name=name) as feed:
            feed.ack([feed.get(60) for _ in range(12)][:acked])
    for worker in range(2):
        with collector.subscribe(broker.url, name="pair", worker=worker, workers=2) as feed:
            own = [feed.get(60), *iter(lambda: feed.get(0.5), None)]
            feed.ack([part for part in own if part.id != simple(9).id])

    def lags():
        return [(feed["name"][:4], feed["lag_messages"]) for feed in sink_of(served)["feeds"]]

    wait_for(lambda: lags()[:3] == [("done", 0), ("pair", 3), ("slow", 7)])
    assert [(name[0], count) for name, count in lags()[3:]] == [("~", 12)]
    assert re.search(r"done has acked everything.*slow is [\d.]+s and 7 messages", screen(served))
    found = scrape(served)
    assert found["collector_feed_lag_messages", "slow", "stream"] == 7
    ages = [found["collector_feed_lag_seconds", name, "stream"] for name in ("done", "slow")]
    assert ages[0] == 0 < ages[1] < 600


async def test_only_so_many_names_are_listed_and_a_full_stream_lists_them_too(broker, monkeypatch):
    monkeypatch.setattr(lag, "MAX_NAMES", 2)
    monkeypatch.setattr(nats, "_LAG_SECONDS", 0.3)
    url = f"{broker.url}?max-bytes=1MiB"
    await store(url, [noise(0, 600_000)])
    for name in "cba":
        async with collector.subscribe(url, name=name) as feed:
            assert await feed.get(60)
    sink, outbox = nats.NatsSink(Address.parse(url)), MemoryOutbox([noise(1, 600_000)])
    while not outbox.lag.names:
        with pytest.raises(collector.CollectorError, match="is full"):
            await sink.run(outbox)
        outbox.give_back()
    assert ([each.name for each in outbox.lag.names], outbox.lag.unlisted) == (["a", "b"], 1)


async def test_a_sink_that_may_not_see_the_positions_delivers_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(nats, "_LAG_SECONDS", 0.01)
    rule = 'permissions: {publish: {deny: "$JS.API.STREAM.INFO.trajectories-positions"}}'
    with Broker(tmp_path, f"authorization {{users: [{{user: a, password: b, {rule}}}]}}") as broker:
        sink = nats.NatsSink(Address.parse(broker.url.replace("//", "//a:b@")))
        async with running(sink, outbox := MemoryOutbox()):
            await until(lambda: "Violation" in broker.log)
            outbox.put([noise(0)])
            await until(lambda: outbox.settled)
        assert not outbox.lag.names


async def test_the_lag_is_soon_back_after_a_look_that_got_no_answer(broker, monkeypatch):
    monkeypatch.setattr(nats, "_LAG_SECONDS", 0.01)
    monkeypatch.setattr(nats, "_LAG_DENIED_SECONDS", 3600)
    await store(broker.url, [noise(0)])
    async with collector.subscribe(broker.url) as feed:
        assert await feed.get(60)
    failures = [no_leader("trajectories")]

    async def measure(*arguments):
        if failures:
            raise failures.pop()
        return await lag.measure_lag(*arguments)

    monkeypatch.setattr(nats, "measure_lag", measure)
    async with running(nats.NatsSink(Address.parse(broker.url)), outbox := MemoryOutbox()):
        await until(lambda: outbox.lag.names)


def test_a_dead_worker_puts_no_other_name_behind(serve, broker):
    served = serve(f"{broker.url}?format=2&reclaim&max-bytes=1MiB&partitions=2")
    with (
        collector.subscribe(broker.url, name="judge") as judge,
        collector.subscribe(broker.url, name="train", workers=2) as train,
    ):
        wait_for(lambda: len(sink_of(served)["feeds"]) == 2)
        forward(served, [noisy_part(n, 50_000) for n in range(80)])

        def only_train_is_behind():
            for feed in (judge, train):
                feed.ack(list(feed.episodes(timeout=0.1)))
            return re.search("the feed train to ack.*judge has acked everything", screen(served))

        wait_for(only_train_is_behind)


def test_an_error_that_has_passed_is_shown_with_its_age(serve, broker):
    broker.kill()
    served = serve(broker.url)
    wait_for(lambda: sink_of(served)["last_error"])
    broker.start()
    wait_for(lambda: sink_of(served)["state"] == "ok")
    age = sink_of(served)["last_error_age"]
    assert 0 < age < sink_of(served)["last_error_age"] < 600
    assert re.search(r"its last error, [\dm.]+s ago, was: no broker", screen(served))

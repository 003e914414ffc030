"""`/metrics` of a real collector, through Prometheus's own parser."""

import re
from pathlib import Path

import numpy as np
import yaml
from prometheus_client.parser import text_string_to_metric_families

import collector
from tests.support.peers import RawSender
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import AWKWARD_NAMES

ROOT = Path(__file__).parents[2]
ACTORS = [*AWKWARD_NAMES, 'x"} 1\ncollector_ready{y="', "back\\slash", "# HELP", "a" * 1000]


def scrape(service):
    """Each sample's value, by its name followed by its labels' values."""
    code, text = service.get("/metrics")
    assert code == 200
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    found = {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}
    assert len(found) == len(samples)
    return found


def test_the_counters_equal_what_awkwardly_named_actors_sent(serve):
    awkward = 'a"b\\c\n{}'
    service = serve("null?name=a%22b%5Cc%0A{}", f"{free_url()}?name=absent")
    series = wait_for(lambda: scrape(service).keys())
    sizes = []
    for number, actor_id in enumerate(ACTORS):
        with RawSender(service.url) as sender:
            sender.hello()
            records = [sender.record(seq, steps=number + 1, actor_id=actor_id) for seq in (1, 2)]
            sender.data(0, *records)
            sender.settled(2)
            sizes += map(len, records)
    count = len(sizes)
    wait_for(lambda: scrape(service)["collector_sink_delivered_total", awkward] == count)
    found = scrape(service)
    assert {actor["actor_id"] for actor in service.status()["actors"]} == set(ACTORS)
    assert found.keys() == series  # actors add no series
    assert found["collector_acknowledged_trajectories_total"] == count
    assert found["collector_acknowledged_steps_total"] == 2 * sum(range(len(ACTORS) + 1))
    assert found["collector_acknowledged_bytes_total"] == sum(sizes)
    assert found["collector_ack_seconds_count"] == len(ACTORS)
    assert found["collector_sync_seconds_count"] >= len(ACTORS)
    assert found["collector_spool_bytes"] >= sum(sizes)
    assert [found["collector_sink_backlog", sink] for sink in (awkward, "absent")] == [0, count]
    assert [found["collector_sink_up", sink] for sink in (awkward, "absent")] == [1, 0]
    assert found["collector_sink_oldest_age_seconds", "absent"] > 0


def test_an_episode_in_parts_counts_once(serve):
    service = serve("null")
    with collector.Client(service.url, part_bytes=8192) as client:
        client.publish({"obs": np.zeros((10, 8000), np.uint8)})
    found = scrape(service)
    totals = [
        found[f"collector_acknowledged_{n}_total"] for n in ("trajectories", "parts", "steps")
    ]
    assert totals == [1, 10, 10]


def test_duplicates_and_refusals_are_counted_apart(serve):
    service = serve("null")
    with RawSender(service.url) as sender:
        for _ in range(2):
            sender.hello()
            sender.data(0, sender.record(1))
            sender.settled(1)
        sender.data(1, b"too short")
        sender.settled(2)
        sender.data(2, b"not a record" * 10)
        sender.refusal()
    found = scrape(service)
    assert found["collector_acknowledged_trajectories_total"] == 1
    assert found["collector_duplicates_total"] == 1
    refusals = {key[1]: n for key, n in found.items() if key[0] == "collector_refusals_total" and n}
    assert refusals == {"malformed": 1, "corrupt": 1}


def test_alerts_and_the_manual_name_the_metrics_that_exist(serve, broker):
    served = serve(broker.url)
    with collector.subscribe(broker.url):  # or the lag of feeds has no samples
        wait_for(lambda: served.status()["sinks"][0]["feeds"])
    families = list(text_string_to_metric_families(served.get("/metrics")[1]))
    samples = {sample.name for family in families for sample in family.samples}
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        named = set(re.findall(r"collector_\w+", rule["expr"]))
        assert named, rule["alert"]
        assert named <= samples, rule["alert"]
    ours = {
        family.name + "_total" * (family.type == "counter")
        for family in families
        if family.name.startswith("collector_") and not family.name.endswith("_created")
    }
    assert (
        set(re.findall(r"`(collector_\w+)", (ROOT / "docs" / "operations.md").read_text())) == ours
    )

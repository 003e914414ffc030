"""`/metrics`. Counts are read from the status at each scrape, so the hot path pays for none.

The labels are bounded: sinks come from the settings, reasons and events from the code, and actors
are never a label. A NATS sink lists only so many of the names that read its stream.
"""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REASONS = ("malformed", "corrupt", "too_large", "version", "busy", "no_sink")
_Counter, _Gauge = CounterMetricFamily, GaugeMetricFamily

# Each has its type, its name, its place in the status, and its help.
_PLAIN = (
    (_Counter, "acknowledged_trajectories", "acknowledged.trajectories", "Episodes on disk."),
    (_Counter, "acknowledged_parts", "acknowledged.parts", "Parts on disk."),
    (_Counter, "acknowledged_steps", "acknowledged.steps", "Steps on disk."),
    (_Counter, "acknowledged_bytes", "acknowledged.bytes", "Bytes on disk, as on the wire."),
    (_Counter, "duplicates", "duplicates", "Parts that came again, and were dropped."),
    (_Counter, "spool_damaged_records", "spool.damaged_records", "Parts lost to damage."),
    (_Counter, "reload_failures", "reload.failures", "Reloads that were refused."),
    (_Gauge, "ready", "ready", "1 while actors can publish."),
    (_Gauge, "links", "links", "Connected senders."),
    (_Gauge, "links_held_back", "links_held_back", "Senders that wait for room in the spool."),
    (_Gauge, "spool_bytes", "spool.bytes", "The size of the spool's segments."),
    (_Gauge, "spool_pending_bytes", "spool.pending_bytes", "Unsettled, as the limit counts it."),
    (_Gauge, "spool_limit_bytes", "spool.limit", "The spool's limit."),
    (_Gauge, "spool_writers", "spool.writers", "Writers remembered for dedupe."),
)
_BY_SINK = (
    (_Counter, "sink_delivered", "delivered", "Parts delivered."),
    (_Counter, "sink_retries", "retries", "Failures, each followed by a retry."),
    (_Counter, "sink_skipped", "skipped", "Parts that a best-effort sink skipped."),
    (_Counter, "sink_dead_letters", "dead_letters", "Parts that became dead letters."),
    (_Gauge, "sink_backlog", "backlog", "Parts not yet settled."),
    (_Gauge, "sink_backlog_bytes", "backlog_bytes", "What the backlog counts against the limit."),
    (_Gauge, "sink_unsent", "unsent", "Parts of the backlog that were not sent."),
    (_Gauge, "sink_unacked", "unacked", "Parts of the backlog that were sent."),
    (_Gauge, "sink_oldest_age_seconds", "oldest_age", "The age of the oldest unsettled part."),
    (_Gauge, "sink_up", "up", "1 while the sink is reachable and working."),
    (_Gauge, "sink_stalled", "stalled", "1 while what its learner holds makes actors wait."),
)
# These have their key in a sink's `reader`, or in each of its `feeds`.
_BY_READER = (
    ("learner_waiting_for_members", "waiting_for_members", "Groups that lack members."),
    ("learner_waiting_for_scores", "waiting_for_scores", "Groups that lack annotations."),
    ("learner_uncommitted", "uncommitted", "Parts that are acked and not committed."),
)
_BY_FEED = (
    ("feed_lag_messages", "lag_messages", "From the oldest unacked message to the stream's end."),
    ("feed_lag_seconds", "lag_seconds", "The age of the oldest unacked message."),
)


class Metrics:
    """The two histograms, and a Prometheus collector that reads the rest from `status`."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self._registry = registry = CollectorRegistry()
        self.sync_seconds, self.ack_seconds = (
            Histogram(f"collector_{name}_seconds", text, buckets=_BUCKETS, registry=registry)
            for name, text in (
                ("sync", "One write and sync of the spool."),
                ("ack", "From a frame's arrival to its ack."),
            )
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for kind, name, place, text in _PLAIN:
            section, _, key = place.rpartition(".")
            yield kind(f"collector_{name}", text, (status[section] if section else status)[key])
        refusals = _Counter("collector_refusals", "Messages refused.", labels=["reason"])
        for reason, count in (dict.fromkeys(_REASONS, 0) | status["refusals"]).items():
            refusals.add_metric([reason], count)
        yield refusals
        sinks = [
            sink | {"up": sink["state"] in ("ok", "stalled"), "stalled": sink["state"] == "stalled"}
            for sink in status["sinks"]
        ]
        for kind, name, key, text in _BY_SINK:
            family = kind(f"collector_{name}", text, labels=["sink"])
            for sink in sinks:
                family.add_metric([sink["name"]], sink[key])
            yield family
        events = _Counter("collector_sink_events", "A sink's own counts.", labels=["sink", "event"])
        for sink in sinks:
            for event, count in sink["events"].items():
                events.add_metric([sink["name"], event], count)
        yield events
        yield from _of_readers(sinks)


def _of_readers(sinks: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, key, text in _BY_READER:
        family = _Gauge(f"collector_{name}", text, labels=["sink"])
        for sink in sinks:
            if sink["reader"]:
                family.add_metric([sink["name"]], sink["reader"][key])
        yield family
    for name, key, text in _BY_FEED:
        family = _Gauge(f"collector_{name}", text, labels=["sink", "name"])
        for sink in sinks:
            for feed in sink["feeds"]:
                family.add_metric([sink["name"], feed["name"]], feed[key])
        yield family

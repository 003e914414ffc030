"""Makes the listeners and sinks that the settings name, importing only what they need."""

import os
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from collector.config import Settings
from collector.display import quoted
from collector.errors import UsageError
from collector.host import Host
from collector.ranking import Weights
from collector.service.collector import Policy
from collector.service.lane import SinkPlan
from collector.sinks.base import Sink
from collector.sinks.null import NullSink
from collector.sinks.zmq import ZmqSink
from collector.storage.object_store import BucketUrl, is_url
from collector.transport.address import SCHEMES, Address, redact, split_options
from collector.transport.base import Listener
from collector.transport.options import Options
from collector.transport.zmq import ZmqChannel, ZmqListener

_SINK_FORMS = (
    "arrow:DIR, csv:DIR, arrow:s3://BUCKET/PREFIX, tcp://HOST:PORT, ipc://PATH, nats://HOST:PORT "
    "or null"
)


class LaneOptions(Options):
    """What every sink takes. They are for the lane that runs it, so the sink never sees them."""

    best_effort: bool = False
    name: str = ""


def make_listeners(settings: Settings) -> list[Listener]:
    listeners: list[Listener] = []
    for address in map(Address.parse, settings.listen):
        if address.scheme == "nats":
            from collector.transport.nats import NatsListener

            listeners.append(NatsListener(address, settings.name))
        else:
            options = {"insecure": "true"} if settings.insecure else {}
            listeners.append(ZmqListener(replace(address, options={**address.options, **options})))
    return listeners


def make_policy(settings: Settings, host: Host, sink_root: Path) -> Policy:
    """A file sink's relative path starts at `sink_root`."""
    plans = [_plan(text, settings, host, sink_root) for text in settings.sink]
    for index, plan in enumerate(plans):
        if plan.name in (earlier.name for earlier in plans[:index]):
            raise UsageError(f"the sink {plan.name} is given twice")
    weights = Weights(settings.burden_weight, settings.age_cap * 1000)
    return Policy(
        plans, settings.spool_limit, weights, settings.forget_after, settings.drain_timeout
    )


def _plan(text: str, settings: Settings, host: Host, sink_root: Path) -> SinkPlan:
    base, all_options = split_options(text)
    lane, options = _split_off_lane_options(base, all_options)
    kind, _, place = base.partition(":")
    make: Callable[[], Sink]
    if base == "null":
        LaneOptions.parse("the sink null", all_options)  # it has none of its own
        name, make = base, NullSink
    elif kind == "arrow" and is_url(place):
        from collector.formats.bucket import check_prefix
        from collector.sinks.bucket import BucketSink

        url, spool = BucketUrl.parse(place), Path(os.path.abspath(settings.spool))
        check_prefix(url)
        name, make = f"{kind}:{url}", partial(BucketSink, url, spool, options, host)
    elif kind == "csv" and is_url(place):
        raise UsageError("a csv: sink takes a folder; for a bucket, use arrow:s3://BUCKET/PREFIX")
    elif kind in ("arrow", "csv") and place and "\0" not in place:
        from collector.sinks.files import FileSink

        folder = Path(os.path.abspath(sink_root / os.path.expanduser(place)))
        if folder == Path(os.path.abspath(settings.spool)):
            raise UsageError(f"the sink {base} and the spool need folders of their own")
        if str(folder).encode(errors="ignore").decode() != str(folder):
            raise UsageError(
                f"the path of a sink's folder must be UTF-8, and {str(folder)!a} is not"
            )
        name, make = f"{kind}:{folder}", partial(FileSink, kind, folder, options, host)
    elif kind in SCHEMES:
        address = replace(Address.parse(text), options=options)
        name, make = _network_sink(address, settings, host)
        kind = "nats" if kind == "nats" else "zmq"
    else:
        raise UsageError(f"the sink {quoted(redact(text))} is not {_SINK_FORMS}")
    own_settings = repr((base, sorted(options.items())))
    return SinkPlan(lane.name or name, make, kind, lane.best_effort, own_settings)


def _split_off_lane_options(base: str, given: dict[str, str]) -> tuple[LaneOptions, dict[str, str]]:
    """A typo of a lane's option counts as the lane's, since the sink could not suggest the name."""
    names = LaneOptions.names()
    for_lane = {k: v for k, v in given.items() if get_close_matches(k, names, cutoff=0.75)}
    for_sink = {k: v for k, v in given.items() if k not in for_lane}
    return LaneOptions.parse(f"the sink {quoted(redact(base))}", for_lane), for_sink


def _network_sink(
    address: Address, settings: Settings, host: Host
) -> tuple[str, Callable[[], Sink]]:
    if address.scheme == "nats":
        from collector.sinks.nats import NatsSink

        stream = address.options.get("stream")
        return f"{address}/{stream}" if stream else str(address), partial(NatsSink, address)
    if str(address) in (str(Address.parse(url)) for url in settings.listen):
        raise UsageError(f"the sink {address} is this collector's own address")
    return str(address), partial(ZmqSink, partial(ZmqChannel, address), host.random)

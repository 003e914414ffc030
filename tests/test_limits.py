"""Each limit of docs/guarantees.md, at it and just over it, under a cap on memory."""

import re
import resource
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from random import Random

import msgpack
import numpy as np
import pytest
import zstandard

import collector
from collector import config, limits
from collector.client.session import MAX_OPEN_EPISODES
from collector.errors import BadMessage, InvalidValue, UsageError
from collector.feed.zmq import ZmqInlet
from collector.limits import KIB, MIB
from collector.spool.writers import MAX_WRITERS, Writers
from collector.transport.receiver import MAX_LINKS
from collector.wire import chunks, frame
from collector.wire.codec import decode
from collector.wire.record import PADDING, SIZES, assemble, parse
from tests.chaos.chaos import stored_parts
from tests.support.peers import RawSender
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import assert_same, simple

CAP_BYTES = 256 * MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs /proc")


def memory(field, pid="self"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * KIB


@pytest.fixture
def capped():
    """An allocation beyond the cap raises MemoryError, whether or not it is touched."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + CAP_BYTES, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def test_the_cap_binds(capped):
    with pytest.raises(MemoryError):
        np.empty(limits.MAX_RAW_BYTES, np.uint8)


def record(fields=(("x",),), shape=(1,), stored=b"\0", **header):
    """Made by hand, so that no check of a sender's stands in the way."""
    schema = msgpack.packb([("steps", path, "dense", "uint8") for path in fields])
    head = {"writer": bytes(16), "seq": 1, "id": "id", "actor_id": "actor", "created_ns": 0}
    head |= {"length": shape[0], "schema": schema, "buffers": [(len(stored), *shape)] * len(fields)}
    return assemble(head | header, [stored + PADDING[len(stored) & 7]] * len(fields))


def nested(depth, leaf):
    return {"k": nested(depth - 1, leaf)} if depth else leaf


def filled(size, pack):
    """`pack(text)`, with the text that makes its msgpack `size` bytes."""
    spare = len(msgpack.packb(pack("x" * 70_000))) - 70_000
    return pack("x" * (size - spare))


def record_with_header_of(size):
    header = filled(size, lambda text: parse(record()).header | {"padding": text})
    return assemble(header, [bytes(8)])


def metadata_of(size):
    return filled(size, lambda text: {"k": text})


RECORDS = {
    "raw bytes": (limits.MAX_RAW_BYTES, lambda n: record(shape=(1, n))),
    "steps": (limits.MAX_STEPS, lambda n: record(shape=(n,))),
    "header bytes": (limits.MAX_HEADER_BYTES, record_with_header_of),
    "fields": (limits.MAX_FIELDS, lambda n: record([(f"f{i}",) for i in range(n)])),
    "nesting": (limits.MAX_NESTING, lambda n: record([("k",) * n])),
    "dimensions": (limits.MAX_DIMENSIONS, lambda n: record(shape=(1,) * (n + 1))),
    "field name": (limits.MAX_NAME_CHARS, lambda n: record([("é" * n,)])),
    "policy version": (limits.MAX_INTEGER, lambda n: record(policy_version=n)),
    "metadata bytes": (
        limits.MAX_METADATA_BYTES,
        lambda n: record(metadata=msgpack.packb(metadata_of(n))),
    ),
    "metadata nesting": (
        limits.MAX_METADATA_NESTING,
        lambda n: record(metadata=msgpack.packb(nested(n, 0))),
    ),
} | {
    key: (limits.MAX_NAME_CHARS, lambda n, key=key: record(**{key: "é" * n}))
    for key in ("id", "actor_id", "group_id", "task_id")
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_receiver_takes_a_record_at_the_limit_and_refuses_one_over_it(name, capped):
    limit, make = RECORDS[name]
    parse(make(limit))
    with pytest.raises(BadMessage):
        parse(make(limit + 1))


_ONE = np.zeros(1)
EPISODES = {
    "fields": (limits.MAX_FIELDS, lambda n: {"steps": {f"f{i}": _ONE for i in range(n)}}),
    "nesting": (limits.MAX_NESTING, lambda n: {"steps": nested(n, _ONE)}),
    "dimensions": (limits.MAX_DIMENSIONS, lambda n: {"steps": {"x": np.zeros((1,) * (n + 1))}}),
    "field name": (limits.MAX_NAME_CHARS, lambda n: {"steps": {"é" * n: _ONE}}),
    "group id": (limits.MAX_NAME_CHARS, lambda n: {"group_id": "é" * n}),
    "policy version": (limits.MAX_INTEGER, lambda n: {"policy_version": n}),
    "metadata bytes": (limits.MAX_METADATA_BYTES, lambda n: {"metadata": metadata_of(n)}),
    "metadata nesting": (limits.MAX_METADATA_NESTING, lambda n: {"metadata": nested(n, 0)}),
}


@pytest.fixture
def linked():
    """A client, and a feed that it sends to."""
    with collector.subscribe(url := free_url()) as feed, collector.Client(url) as client:
        yield client, feed


@pytest.mark.parametrize("name", EPISODES)
def test_a_client_sends_an_episode_at_the_limit_and_refuses_one_over_it(name, linked, capped):
    (client, feed), (limit, make) = linked, EPISODES[name]
    with pytest.raises(InvalidValue):
        client.publish(**{"steps": {"x": _ONE}} | make(limit + 1))
    client.publish(**(given := {"steps": {"x": _ONE}} | make(limit)))
    feed.ack(got := feed.get(timeout=60))
    for key, value in given.items():
        assert_same(getattr(got, key), value)


def test_open_episodes(linked, capped):
    episodes = [linked[0].episode() for _ in range(MAX_OPEN_EPISODES)]
    with pytest.raises(UsageError, match="episodes are open"):
        linked[0].episode()
    episodes[0].interrupt()
    linked[0].episode()


def test_frames(capped):
    def data(count):
        return frame.pack_frame(
            {"type": "data", "link": bytes(16), "prev": 0, "sizes": [0] * count}
        )

    def hello(size):
        return frame.pack_frame(filled(size, lambda t: {"type": "hello", "link": bytes(16), "": t}))

    for make, limit in ((data, frame.MAX_ITEMS), (hello, frame.MAX_HEAD_BYTES)):
        frame.parse_frame(make(limit))
        with pytest.raises(BadMessage):
            frame.parse_frame(make(limit + 1))


def test_a_size_that_is_only_declared_allocates_nothing(capped):
    def signed(envelope, rest):
        return envelope.prefix(1, rest) + rest

    for size, code in ((0, "malformed"), (1, "too_large")):
        with pytest.raises(BadMessage) as refusal:
            frame.parse_frame(signed(frame.ENVELOPE, SIZES.pack(0, frame.MAX_FRAME_BYTES + size)))
        assert refusal.value.code == code
    at, over = (
        signed(chunks.ENVELOPE, bytes(16) + SIZES.pack(chunks.MAX_MESSAGE_BYTES + n, 0) + b"x")
        for n in (0, 1)
    )
    assert chunks.Assembler(MIB).add(chunks.parse_chunk(at), 0) is None
    with pytest.raises(BadMessage):
        chunks.parse_chunk(over)


def bomb():
    """A few kilobytes of zstd that inflate to 1 GiB."""
    packer = zstandard.ZstdCompressor(level=1).compressobj(size=1 << 30)
    return b"".join([*(packer.compress(bytes(MIB)) for _ in range(1024)), packer.flush()])


def test_a_small_compressed_message_that_claims_to_be_huge(capped):
    packed = bomb()
    with pytest.raises(BadMessage, match="declares more than"):
        parse(record(shape=(1, 1 << 30), stored=packed))
    with pytest.raises(BadMessage, match="does not inflate to"):
        decode(parse(record(shape=(1, MIB), stored=packed)))


def test_writers(capped):
    writers = Writers({}, 0.0)
    for number in range(MAX_WRITERS):
        writers.hear(number.to_bytes(16), 0.0)
    with pytest.raises(BadMessage, match="writers are open"):
        writers.hear(MAX_WRITERS.to_bytes(16), 0.0)
    writers.hear(bytes(16), 0.0)


async def test_links(capped):
    class Crowd:
        problem, answers = None, ()

        def open(self, on_frame):
            for peer in range(MAX_LINKS + 1):
                on_frame(peer, frame.pack_frame({"type": "hello", "link": bytes(16)}))

        def send(self, peer, answer):
            self.answers += ((peer, frame.parse_frame(answer)[0].get("code")),)

    inlet = ZmqInlet(crowd := Crowd())
    inlet.open(print)
    assert (len(inlet.links), crowd.answers) == (MAX_LINKS, ((MAX_LINKS, "busy"),))
    inlet.links.clear()


def test_settings(tmp_path, capped):
    def load(size=0, **flags):
        (path := tmp_path / "settings.toml").write_text("#" * size)
        return config.load(flags, {}, path)

    load(MIB, sink=["null"] * 64, spool_limit=16 * KIB)
    for over in ({"size": MIB + 1}, {"sink": ["null"] * 65}, {"spool_limit": 16 * KIB - 1}):
        with pytest.raises(UsageError):
            load(**over)


def test_noise_and_bombs_on_the_socket_cost_a_good_actor_nothing(serve, tmp_path):
    server, random, packed = serve(f"arrow:{tmp_path / 'out'}"), Random(0), bomb()
    sent, peak = [simple(number) for number in range(200)], memory("VmHWM", server.process.pid)
    with ExitStack() as stack:
        client = stack.enter_context(collector.Client(server.url))
        noisy, bomber = (stack.enter_context(RawSender(server.url)) for _ in range(2))
        bomber.hello()
        sizes = enumerate((MIB, 1 << 30), 1)
        bomber.data(0, *(record(shape=(1, size), stored=packed, seq=n) for n, size in sizes))
        for trajectory in sent:
            client.forward(trajectory)
            noisy.socket.send(random.choice((b"", b"RLTF\1\0\0\0")) + random.randbytes(300))
            _send_over_plain_tcp(server.url, random.randbytes(random.randrange(1, 2000)))
        wait_for(lambda: sum(server.status()["refusals"].values()) > len(sent))
        wait_for(lambda: server.status()["sinks"][0]["dead_letters"] == 1)
    assert memory("VmHWM", server.process.pid) - peak < CAP_BYTES
    assert (client.stats.acknowledged, server.status()["duplicates"]) == (len(sent), 0)
    assert server.stop() == 0
    assert_same(list(stored_parts(tmp_path / "out")), sent)


def _send_over_plain_tcp(url, data):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        connection.sendall(data)

"""`proto/` against the code, and a client written from that page alone."""

import json
import os
import struct
from dataclasses import replace
from pathlib import Path

import jsonschema
import msgpack
import pytest
import xxhash
import zmq

import collector
from collector.errors import BadMessage
from collector.trajectory import Ragged
from collector.trajectory.dtypes import BY_NAME
from collector.wire.codec import decode, encode
from collector.wire.frame import pack_frame, parse_frame
from collector.wire.record import assemble, parse
from collector.wire.subsets import as_version_1
from tests.support.outbox import block
from tests.support.trajectories import every_kind
from tests.support.videos import lossy_episode

PROTO = Path(__file__).parents[2] / "proto"
VECTORS = json.loads((PROTO / "vectors.json").read_text())


def validate(document, name):
    jsonschema.validate(document, json.loads((PROTO / f"{name}.schema.json").read_text()))


def head_of(message):
    return msgpack.unpackb(message[24 : 24 + struct.unpack_from("<I", message, 16)[0]])


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Ragged):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("vector", VECTORS["records"], ids=lambda vector: vector["name"])
def test_a_record_decodes_to_its_values(vector):
    record = parse(bytes.fromhex(vector["bytes"]))
    trajectory = decode(record)
    assert as_json(record.header) == vector["header"]
    assert msgpack.unpackb(record.header["schema"]) == vector["fields"]
    for name in ("steps", "final", "metadata"):
        assert as_json(getattr(trajectory, name)) == vector[name]
    validate(vector["header"], "record-header")
    validate(vector["fields"], "fields")


@pytest.mark.parametrize("vector", VECTORS["blocks"], ids=lambda vector: vector["name"])
def test_a_block_decodes_to_its_parts_and_stands_for_their_plain_records(vector):
    record = parse(data := bytes.fromhex(vector["bytes"]))
    assert as_json(head_of(data)) == vector["header"]
    assert msgpack.unpackb(record.header["schema"]) == vector["fields"]
    assert record.count == len(vector["parts"])
    for place, part in enumerate(vector["parts"]):
        for name in ("steps", "final", "metadata"):
            assert as_json(getattr(decode(record, place), name)) == part[name]
        if not record.is_mark:  # the order of a header's keys is free
            got, want = (
                parse(as_version_1(record, place)),
                parse(bytes.fromhex(part["as_version_1"])),
            )
            assert got.header == want.header
            assert got.data[got.body_start :] == want.data[want.body_start :]
    validate(vector["header"], "block-header")


def test_the_schema_of_blocks_admits_what_we_write_and_no_more():
    labels = [{"task_id": "t" * 200 * (n % 2) or None, "policy_version": n} for n in range(9)]
    header = as_json(head_of(block([replace(every_kind(), **each) for each in labels]).data))
    assert "indexes" in header["task_id"]
    validate(header, "block-header")
    for mistake in (
        {"seq": [0, 1]},
        {"id": ["a", None]},
        {"last": {"values": [1], "indexes": [0]}},
    ):
        with pytest.raises(jsonschema.ValidationError):
            validate(header | mistake, "block-header")


@pytest.mark.parametrize("vector", VECTORS["refused_records"], ids=lambda vector: vector["name"])
def test_a_bad_record_is_refused_with_its_code(vector):
    with pytest.raises(BadMessage) as refusal:
        parse(bytes.fromhex(vector["bytes"]))
    assert refusal.value.code == vector["code"]


@pytest.mark.parametrize("vector", VECTORS["exchange"] + VECTORS["other_frames"])
def test_a_frame_parses_to_its_head_and_packs_to_its_bytes(vector):
    head, body = parse_frame(bytes.fromhex(vector["bytes"]))
    assert as_json(head) == vector["head"]
    assert pack_frame(head, [body]).hex() == vector["bytes"]
    validate(vector["head"], "frame-head")


def test_the_schemas_admit_all_that_we_write_and_no_more():
    header = parse(encode(every_kind())).header
    validate(as_json(header), "record-header")
    validate(msgpack.unpackb(header["schema"]), "fields")
    validate([["steps", ["x"], "dense", name] for name in BY_NAME], "fields")
    with pytest.raises(jsonschema.ValidationError):
        validate(as_json(header | {"seq": 0}), "record-header")
    with pytest.raises(jsonschema.ValidationError):
        validate([["steps", ["x"], "dense", "object"]], "fields")


def test_a_lossy_field_is_as_its_page_says_and_only_in_a_block():
    episode = lossy_episode(range(5))
    record, packets = parse(encode(episode)), episode.steps["obs"]["front"].packets()
    fields = msgpack.unpackb(record.header["schema"])
    assert (record.version, fields[0]) == (2, ["steps", ["obs", "front"], "h264:16,128,3", None])
    validate(fields, "fields")
    validate(as_json(head_of(record.data)), "block-header")
    numbers = struct.pack("<15q", 0, 0, 0, 1, 0, 2, 0, 3, 4, 4, *map(len, packets))
    assert record.data[record.body_start :].startswith(numbers + b"".join(packets))
    plain = parse(encode(every_kind())).header | {"schema": record.header["schema"]}
    with pytest.raises(BadMessage, match="version 1 lacks"):
        parse(assemble(plain, []))


def test_a_collector_holds_the_exchange_of_the_vectors(serve):
    served = serve("null")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 60_000
        socket.connect(served.url)
        for turn in VECTORS["exchange"]:
            if turn["from"] == "sender":
                socket.send(bytes.fromhex(turn["bytes"]))
            else:
                assert as_json(parse_frame(socket.recv())[0]) == turn["head"]


def test_a_client_that_uses_none_of_our_code_is_understood(serve):
    def padded(data):
        return data + bytes(-len(data) % 8)

    def message(magic, head, body=b"", version=1):
        head = msgpack.packb(head)
        checked = struct.pack("<II", len(head), len(body)) + padded(head)
        checksum = xxhash.xxh3_64_intdigest(checked + (body if magic == b"RLTR" else b""))
        return magic + struct.pack("<HHQ", version, 0, checksum) + checked + body

    def reply():
        return head_of(socket.recv())

    header = {"writer": os.urandom(16), "seq": 1, "id": "e", "actor_id": "c", "created_ns": 0}
    header |= {"length": 3, "buffers": [[6, 3]], "a_later_key": True}
    header["schema"] = msgpack.packb([["steps", ["x"], "dense", "int16"]])
    record, link = message(b"RLTR", header, padded(struct.pack("<3h", 1, -2, 3))), os.urandom(16)
    header |= {"count": 2, "seq": 2, "id": ["f", "g"], "length": [1, 2], "buffers": [[None]]}
    two = message(b"RLTR", header, padded(struct.pack("<3h", 4, 5, 6)), version=2)
    served = serve("arrow:out")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 60_000
        socket.connect(served.url)
        socket.send(message(b"RLTF", {"type": "hello", "link": link}))
        assert 2 in reply()["versions"]
        head = {"type": "data", "link": link, "prev": 0, "sizes": [len(record)]}
        socket.send(message(b"RLTF", head, record))
        assert reply()["settled"] == [[1, 1]]
        socket.send(message(b"RLTF", head | {"prev": 1, "sizes": [len(two)], "counts": [2]}, two))
        assert reply()["settled"] == [[1, 3]]
    assert served.stop() == 0
    stored = [t.steps["x"].tolist() for t in collector.read(served.folder / "out")]
    assert stored == [[1, -2, 3], [4], [5, 6]]

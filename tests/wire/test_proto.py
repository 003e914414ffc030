"""`proto/` against the code, and a client written from that page alone."""

import json
import os
import struct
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
from collector.wire.record import parse
from tests.support.trajectories import every_kind

PROTO = Path(__file__).parents[2] / "proto"
VECTORS = json.loads((PROTO / "vectors.json").read_text())


def validate(document, name):
    jsonschema.validate(document, json.loads((PROTO / f"{name}.schema.json").read_text()))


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

    def message(magic, head, body=b""):
        head = msgpack.packb(head)
        checked = struct.pack("<II", len(head), len(body)) + padded(head)
        checksum = xxhash.xxh3_64_intdigest(checked + (body if magic == b"RLTR" else b""))
        return magic + struct.pack("<HHQ", 1, 0, checksum) + checked + body

    def reply():
        frame = socket.recv()
        return msgpack.unpackb(frame[24 : 24 + struct.unpack_from("<I", frame, 16)[0]])

    header = {"writer": os.urandom(16), "seq": 1, "id": "e", "actor_id": "c", "created_ns": 0}
    header |= {"length": 3, "buffers": [[6, 3]], "a_later_key": True}
    header["schema"] = msgpack.packb([["steps", ["x"], "dense", "int16"]])
    record, link = message(b"RLTR", header, padded(struct.pack("<3h", 1, -2, 3))), os.urandom(16)
    served = serve("arrow:out")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 60_000
        socket.connect(served.url)
        socket.send(message(b"RLTF", {"type": "hello", "link": link}))
        assert reply()["credit"] > 0
        head = {"type": "data", "link": link, "prev": 0, "sizes": [len(record)]}
        socket.send(message(b"RLTF", head, record))
        assert reply()["settled"] == [[1, 1]]
    assert served.stop() == 0
    assert [t.steps["x"].tolist() for t in collector.read(served.folder / "out")] == [[1, -2, 3]]

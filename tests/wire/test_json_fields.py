"""What version 1 lacks: JSON fields, and the names of tuples."""

import msgpack
import pytest

from collector.errors import BadMessage
from collector.trajectory import Ragged, Trajectory
from collector.wire.codec import Columns, decode, encode
from collector.wire.record import assemble, parse

HEADER = {"writer": bytes(16), "seq": 1, "id": "e", "actor_id": "a", "created_ns": 0, "length": 1}


def record_of(text, section="steps"):
    columns = Columns()
    columns.add(section, {("x",): Ragged.of_strings("json", [text])})
    return parse(columns.pack(dict(HEADER)))


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"{",
        b"1 2",
        b'"\xff"',
        b"[" * 100_000 + b"]" * 100_000,
        b'{"$bytes":"?"}',
        b'{"$tuple":1}',
        b'{"$dict":[[[],1]]}',
        b'{"$array":"object","shape":[1],"values":[1]}',
        b'{"$array":"uint8","shape":[1000000,1000000],"values":[1]}',
        b'{"$array":"uint8","shape":[1],"values":[256]}',
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_json_that_does_not_decode_is_the_senders_mistake(text):
    with pytest.raises(BadMessage, match="field 'x'"):
        decode(record_of(text))


def test_in_final_json_is_a_list():
    assert decode(record_of(b'["a"]', "final")).final == {"x": ["a"]}
    with pytest.raises(BadMessage, match="must be a list"):
        decode(record_of(b'{"":1}', "final"))


@pytest.mark.parametrize(
    ("schema", "full", "cause"),
    [
        ([["steps", ["x"], "json", None]], None, "version 1 lacks"),
        ([["steps", ["y"], "text", None]], [["steps", ["x"], "json", None]], "does not stand for"),
        ([], [["steps", ["x", -1], "names:a b", None]], "invalid field"),
        ([], [["steps", ["x"], "names:a", None]], "invalid field"),
        ([], [["steps", ["x", -1], "dict", None]], "invalid field"),
    ],
)
def test_a_plain_records_two_schemas_must_agree(schema, full, cause):
    header = HEADER | {"schema": msgpack.packb(schema), "buffers": []}
    if full:
        header["full_schema"] = msgpack.packb(full)
    with pytest.raises(BadMessage, match=cause):
        parse(assemble(header, []))


def test_a_record_that_version_1_can_express_has_one_schema():
    episode = Trajectory(id="e", actor_id="a", steps={}, final={"x": [1], "pair": (1, "a")})
    assert "full_schema" not in parse(encode(episode)).header

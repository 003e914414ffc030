"""Changed words against `proto/changed-words.md`, and a decoder written from that page alone."""

import hashlib
import json
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from collector import Trajectory
from collector.errors import BadMessage
from collector.limits import MAX_RAW_BYTES, MIB
from collector.wire.codec import decode, encode
from collector.wire.compression import inflate, pack_piece, packer_for
from collector.wire.record import PackedBuffer, assemble, assemble_block, parse
from collector.wire.subsets import as_version_1, subset
from tests.support.outbox import block
from tests.support.screens import forms, noise, screens
from tests.support.trajectories import assert_same

VECTORS = json.loads((Path(__file__).parents[2] / "proto" / "changed-words.json").read_text())


class Broken(Exception):
    """Has the number of the rule."""


def require(rule, holds):
    if not holds:
        raise Broken(rule)


def by_the_page(piece, size):
    assert piece[:4] == b"RLCW"
    require(1, len(piece) >= 8)
    step_bytes = int.from_bytes(piece[4:8], "little")
    require(2, 4096 <= step_bytes < size and size % step_bytes == 0)
    steps, width = size // step_bytes, (step_bytes + 7) // 8
    reader = zstandard.ZstdDecompressor(max_window_size=8 * MIB).decompressobj()
    try:
        data = reader.decompress(piece[8:])
    except zstandard.ZstdError:
        raise Broken(3) from None
    require(3, reader.eof and not reader.unused_data)
    require(4, len(data) <= size)
    count, rest = divmod(len(data) - 8 * width, 12)
    require(5, count >= 0 and rest == 0)
    step = bytearray(data[: 8 * width])
    done, position = [step[:step_bytes]], -1
    for n, gap in enumerate(struct.unpack_from(f"<{count}I", data, 8 * (width + count))):
        position += gap + 1
        require(6, position < (steps - 1) * width)
        while position >= len(done) * width:
            done.append(step[:step_bytes])
        start = 8 * (position % width)
        step[start : start + 8] = data[8 * (width + n) : 8 * (width + n + 1)]
    return b"".join(done + [step[:step_bytes]] * (steps - len(done)))


def episode(obs, id="i"):
    return Trajectory(id=id, actor_id="a", steps={"obs": obs, "t": np.arange(len(obs))})


def with_piece(piece, size):
    """A block whose only part has this piece."""
    header = block([episode(screens(4))]).header | {"length": 1}
    buffers = [PackedBuffer([piece], [size], [len(piece)]), PackedBuffer([bytes(8)], [])]
    return parse(assemble_block(header, buffers))


@pytest.mark.parametrize("vector", VECTORS["pieces"], ids=lambda vector: vector["name"])
def test_a_piece_decodes_to_its_bytes(vector):
    piece, raw = bytes.fromhex(vector["bytes"]), bytearray(vector["size"])
    for offset, value in vector["nonzero"]:
        raw[offset] = value
    assert hashlib.sha256(raw).hexdigest() == vector["sha256"]
    assert by_the_page(piece, len(raw)) == inflate(piece, len(raw)).tobytes() == raw


@pytest.mark.parametrize("vector", VECTORS["refused"], ids=lambda vector: vector["name"])
def test_a_bad_piece_is_refused(vector):
    piece, size = bytes.fromhex(vector["bytes"]), vector["size"]
    with pytest.raises(Broken, match=str(vector["rule"])):
        by_the_page(piece, size)
    for take_apart in (decode, as_version_1):
        with pytest.raises(BadMessage, match="changed word") as refusal:
            take_apart(with_piece(piece, size), 0)
        assert refusal.value.code == "malformed"


@settings(max_examples=30)
@given(st.integers(16, 40), st.integers(4096, 4112) | st.just(300_001), st.integers(0, 100))
def test_what_we_write_is_what_the_page_says(steps, step_bytes, seed):
    raw = screens(steps, (step_bytes,), seed=seed).tobytes()
    piece = pack_piece(raw, step_bytes)
    assert len(piece) < 2 * step_bytes
    assert by_the_page(piece, len(raw)) == inflate(piece, len(raw)).tobytes() == raw


def test_each_piece_gets_the_form_that_pays():
    fading = np.arange(32, dtype=np.uint8).repeat(96 * 64 * 3).reshape(32, 96, 64, 3)
    between_samples = screens(32)
    between_samples[[3, 5, 7, 12, 14]] = noise(5)
    kinds = [screens(32), fading, noise(32), between_samples, screens(2)]
    given = [episode(obs, str(n)) for n, obs in enumerate(kinds)]
    record = block(given)
    assert [forms(record, n)[0] for n in range(5)] == ["changes", "zstd", "plain", "plain", "plain"]
    for n, part in enumerate(given):
        assert_same(decode(record, n), part)
        assert_same(decode(subset(record, [range(n, n + 1)])), part)
    back = decode(record).steps["obs"]
    assert back.flags.writeable
    assert back.flags.aligned


def test_one_sample_decides_for_a_buffer_of_many_pieces():
    step_bytes = screens(1).nbytes
    assert packer_for(noise(64).tobytes(), step_bytes, 16) is None
    assert packer_for(bytes(MIB), 64, 4096) is None  # too small to be worth a call each
    assert len(packer_for(bytes(MIB), 64, 256)(bytes(4096))) < 100
    pack = packer_for(screens(64).tobytes(), step_bytes, 16)
    assert pack(screens(4).tobytes()).startswith(b"RLCW")
    for raw in (b"", screens(1).tobytes(), noise(4).tobytes()):
        assert pack(raw) is raw


def test_only_a_block_has_changed_words():
    part = episode(screens(32) // 128)
    record = block([part])
    assert (record.version, forms(record)) == (2, ["changes", "plain"])
    assert block([episode(noise(32))]).version == 1
    for data in (as_version_1(record, 0), encode(part)):
        assert (parse(data).version, forms(parse(data))) == (1, ["zstd", "plain"])
        assert_same(decode(parse(data)), part)
    (shape, piece), (_, steps) = record.block.pieces(0)
    header = parse(encode(part)).header | {"buffers": [(len(piece), *shape), (len(steps), 32)]}
    with pytest.raises(BadMessage, match="bytes of zstd"):
        decode(parse(assemble(header, [piece, bytes(-len(piece) % 8), steps])))


def test_plain_bytes_may_begin_like_changed_words():
    record = with_piece(b"RLCW1234", 8)
    for part in (decode(record), decode(parse(as_version_1(record, 0)))):
        assert part.steps["obs"].tobytes() == b"RLCW1234"


def test_nothing_is_allocated_for_what_a_piece_claims():
    prefix = b"RLCW" + struct.pack("<I", 4096)
    packer = zstandard.ZstdCompressor(level=1).compressobj(size=64 * MIB)
    bomb = b"".join([*(packer.compress(bytes(MIB)) for _ in range(64)), packer.flush()])
    wide_window = bytes.fromhex("28b52ffd0088010000")  # of 128 MiB, and then an empty block
    cases = [(bomb, 8192, "more than"), (wide_window, 8192, "invalid zstd")]
    cases += [(bomb[:14], MAX_RAW_BYTES, "do not end")]
    for frame, size, reason in cases:
        tracemalloc.start()
        with pytest.raises(BadMessage, match=reason):
            inflate(prefix + frame, size)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MIB


def test_the_form_for_version_1_is_made_without_pyarrow():
    code = """if True:
        import sys
        from collector.wire.record import parse
        from collector.wire.subsets import as_version_1
        sys.stdout.buffer.write(as_version_1(parse(sys.stdin.buffer.read()), 0))
        assert "pyarrow" not in sys.modules
    """
    part = episode(screens(8))
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=block([part]).data, stdout=subprocess.PIPE, check=True)
    assert_same(decode(parse(done.stdout)), part)

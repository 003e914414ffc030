"""Each target gives any bytes to parsers of ours. Only a `CollectorError` may come out.

A checksum would stop every mutation at the door, so a target signs what it is given: the code
behind the checksum is what gets tested. `examples()` are sound inputs to start from.
"""

import json
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import msgpack
import zstandard
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

from collector.errors import CollectorError
from collector.formats import checksums
from collector.formats.csv import file as csv
from collector.formats.folder import listing as folder
from collector.formats.npy import FolderFormat
from collector.formats.rows import FileRow
from collector.formats.shards import jsonl, manifest
from collector.formats.spreadsheet import Sheet, read_table_text
from collector.spool import checkpoint, segment
from collector.spool.recovery import recover
from collector.trajectory.ranges import Ranges
from collector.transport.nats import commits, positions
from collector.wire import chunks, compression, frame, record
from collector.wire.codec import decode, encode
from collector.wire.link import Outgoing, ReceivingEnd, SendingEnd, refusal
from collector.wire.news import FeedCommit, ReaderCounts, SinkNews
from collector.wire.part_set import PartSet, pack_runs, parse_runs
from collector.wire.subsets import as_version_1, subset
from tests.simulation.disk import Disk, Mount
from tests.support.blocks import vector_block
from tests.support.folders import parse_file
from tests.support.outbox import block
from tests.support.trajectories import assert_same, every_kind, ragged, simple

_CUT = b"\xfe|\xfe"  # between the pieces of one input
_RUNS = [(bytes(16), 1, 2), (b"w" * 16, 5, 5)]


def _pieces(data, count):
    return [*data.split(_CUT, count - 1), *[b""] * count][:count]


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="fuzz-")


def _file(name, data):
    path = Path(_scratch().name, name)
    path.unlink(missing_ok=True)  # ext4 flushes a file that is truncated and written again
    path.write_bytes(data)
    return path


def _trajectories():
    nested = simple(1, 2, group_id="g", group_size=2, metadata={"a": [1, None, {"b": 2.5}]})
    nested.steps |= {"words": ragged(["é", None]), "pair": (nested.steps["action"], {})}
    return [simple(0, 2), nested, every_kind()]


class Wire:
    """A frame or a record: its msgpack head, and its body."""

    @staticmethod
    def run(data):
        head, body = _pieces(data, 2)
        signed = record.SIZES.pack(len(head), len(body)) + head + record.PADDING[len(head) & 7]
        as_frame = frame.ENVELOPE.prefix(1, signed) + signed + body
        records = [record.ENVELOPE.prefix(n, signed, body) + signed + body for n in (1, 2)]
        for message in (data, as_frame):
            with suppress(CollectorError):
                Wire._use(frame.parse_frame(message)[0])
        for message in (data, *records):
            with suppress(CollectorError):
                Wire._take_apart(record.parse(message))

    @staticmethod
    def _take_apart(parsed):
        """Whatever passes as a block gives sound subsets, and parts that are the same every way."""
        assert parsed.endings <= parsed.count
        for place in {0, parsed.count // 2, parsed.count - 1}:
            try:
                alone = subset(parsed, [range(place, place + 1)])
            except CollectorError as error:
                raise AssertionError("a sound block has a subset that is not") from error
            with suppress(CollectorError):
                part = decode(parsed, place)
                assert len(part) == parsed.value("length", place)
                assert_same(decode(alone), part)
                assert_same(decode(record.parse(as_version_1(parsed, place))), part)
                FileRow.of_record(parsed, place)

    @staticmethod
    def _use(head):
        if head["type"] in ("hello", "data") and (news := head.get("news")):
            assert SinkNews(*news[:5]).commit >= 0
        if head["type"] == "ack":
            assert min(ReaderCounts(*(head.get("reader") or ())[:3])) >= 0
            if row := head.get("commit"):
                commit = FeedCommit(*row[:2])
                parts = PartSet(runs := parse_runs(commit.runs))
                assert len(commit.id) == 8
                assert all(parts.has(writer, last) for writer, _, last in runs)
            end = SendingEnd(head["link"])
            end.data([Outgoing(token, range(size), b"x") for size, token in enumerate("abc", 1)])
            outcome = end.on_ack(head)
            shares = [*outcome.accepted, *outcome.refused, *end.unsettled()]
            assert "".join(sorted(share[0] * len(share[1]) for share in shares)) == "abbccc"

    @staticmethod
    def examples():
        news = SinkNews(bytes(16), 7, has_more=True, full=False, stored=bytes(8))
        sending, receiving = SendingEnd(bytes(16), "sink", lambda: news), ReceivingEnd(bytes(16))
        receiving.terms |= {
            "commit": FeedCommit(7, pack_runs(_RUNS)),
            "reader": ReaderCounts(1, 2, 3),
        }
        receiving.settle(1, 2)
        receiving.refuse(3, 3, "malformed", "why")
        receiving.refuse(4, 6, "malformed", "why")
        messages = [sending.probe(), sending.bye(bytes(16))]
        messages += [sending.data([Outgoing(1, range(2), b"record")]), vector_block().data]
        messages += [block([each, replace(each, id="other")]).data for each in _trajectories()]
        messages += [*receiving.acks(), refusal("busy", "why"), *map(encode, _trajectories())]
        compressible = simple(0, 6000)
        compressible.steps = {"obs": compressible.steps["obs"] * 0 + 1}
        for message in [*messages, encode(compressible)]:
            size = record.SIZES.unpack_from(message, record.ENVELOPE.size)[0]
            rest = message[record.PREFIX_BYTES :]
            yield rest[:size] + _CUT + rest[size + 7 & ~7 :]


class Changes:
    """Changed words: the size of a step, a count of steps, and what follows the first step."""

    @staticmethod
    def run(data):
        step_bytes = int.from_bytes(data[:2], "little")
        size = step_bytes * (sum(data[2:3]) % 8)
        prefix = b"RLCW" + step_bytes.to_bytes(4, "little")
        packed = zstandard.compress(bytes(step_bytes + 7 & ~7) + data[3:])
        for piece in (prefix + packed, prefix + data[3:], b"RLCW" + data):
            with suppress(CollectorError):
                if len(piece) < size:
                    raw = compression.inflate(piece, size).tobytes()
                    assert len(raw) == size
                    old = compression.without_changed_words(piece, size)
                    assert old == raw or compression.inflate_zstd(old, size).tobytes() == raw

    @staticmethod
    def examples():
        changes = b"one word" * 3 + b"".join(n.to_bytes(4, "little") for n in (0, 510, 700))
        yield from (b"\x00\x10\x04" + changes, b"\x03\x10\x07" + changes)
        yield b"\x00\x10\x04" + zstandard.compress(bytes(4096) + changes)


class Spool:
    """A checkpoint's document and two segments. Recovery ends, and a second changes nothing."""

    @staticmethod
    def run(data):
        document, *segments = _pieces(data, 3)
        fs, root = Mount(Disk(Random(0))), Path("/")
        files = {segment.file_name(n): Spool._sign(n, s) for n, s in enumerate(segments, 1)}
        prefix = b"RLCHECK\0\1\0\0\0" + xxh3_64_intdigest(document, 1).to_bytes(8, "little")
        for name, content in (files | {checkpoint.NAME: prefix + document}).items():
            fs.open(root / name, "create").write(0, [content])
        with suppress(CollectorError):
            first, second = ([e.serial for e in recover(fs, root).entries] for _ in range(2))
            assert first == second == sorted(set(first))

    @staticmethod
    def _sign(number, data):
        """Gives each entry whose check is all zeros the right one."""
        signed = bytearray(data)
        for match in re.finditer(rb"(RLSE.{28})\0{8}", data, re.DOTALL):
            signed[match.end(1) : match.end()] = segment._check(match[1], number, match.start())
        return bytes(signed)

    @staticmethod
    def examples():
        def entry(serial):
            data = encode(simple(serial, 1), seq=serial) if serial else b""
            return segment.entry(0, 0, len(data), serial, 0.0, 0)[:-8] + bytes(8) + data

        writers, lanes = {bytes(16): (2, 0.5, False)}, {"sink": ({bytes(16): 2}, None)}
        lanes["learner"] = {bytes(16): 1}, None, "zmq", {}, (bytes(16), 7, pack_runs(_RUNS))
        saved = {"through": 2, "writers": writers, "lanes": lanes, "extents": [(1, 400, 1)]}
        logs = [segment.header() + b"".join(map(entry, s)) for s in ((1, 2, 0), (2, 0, 3, 4))]
        yield _CUT.join([msgpack.packb(saved), *logs])


class Chunks:
    """Three bytes a chunk: its message, offset and length. What comes out is what was cut."""

    MESSAGES = tuple(Random(size).randbytes(size) for size in (0, 1, 40, 200, 255))

    @staticmethod
    def run(data):
        assembler, budget, seen = chunks.Assembler(128), 128, []
        for which, offset, length in zip(data[::3], data[1::3], data[2::3], strict=False):
            message = Chunks.MESSAGES[which % 5]
            with suppress(CollectorError):
                chunk = chunks.parse_chunk(
                    chunks.cut(bytes([which % 10]) * 16, message, offset, length)
                )
                seen.append(chunk)
                if whole := assembler.add(chunk, len(seen) - 1):
                    while whole.shed:
                        whole.restore(seen[whole.pieces[whole.shed - 1][0]])
                    assert bytes(whole.join()) == message
            assert assembler.held <= budget or len(assembler._holding) == 1
        signed = chunks.ENVELOPE.prefix(1, data) + data
        for payload in (data, signed):
            with suppress(CollectorError):
                assembler.add(chunks.parse_chunk(payload), 0)

    @staticmethod
    def examples():
        yield bytes([3, 0, 100, 4, 0, 150, 3, 50, 150, 4, 150, 105, 0, 0, 0])
        yield chunks.cut(bytes(16), b"message", 0, 4)[chunks.ENVELOPE.size :]


class Manifests:
    """A manifest, a cache's description, a folder's commit record, and a feed's two on NATS."""

    @staticmethod
    def run(data):
        for content in (data, data + jsonl.checksum_ending(xxh3_64_hexdigest(data))):
            with suppress(CollectorError):
                manifest.read(_file(manifest.NAME, content))
        tail = f' "checksum": "{xxh3_128_hexdigest(data)}"\n}}\n'.encode()
        with suppress(CollectorError):
            FolderFormat("cache", 1).read(_file("cache.json", data + tail).parent)
        prefix = b"RLCM\1\0\0\0" + xxh3_64_intdigest(data, 1).to_bytes(8, "little")
        with suppress(CollectorError):
            assert (
                folder.read_commit(_file(folder.RECORD, prefix + data).parent).renames is not None
            )
        with suppress(CollectorError):
            signed = commits._ENVELOPE.prefix(1, data) + data
            assert commits.pack_commit(commits.parse_commit(signed, "fuzzed")) == signed
        for version in (1, 2):
            with suppress(CollectorError):
                positions.parse_position(positions._ENVELOPE.prefix(version, data) + data, "fuzzed")

    @staticmethod
    def examples():
        head = {"schema_version": 1, "group_index_path": "a", "record_index_path": "b"}
        yield b"".join([*manifest.pack(head, [{"path": "shards/shard_000000.jsonl"}])][:-1])
        yield json.dumps({"version": 1, "files": {}}).encode()[:-1] + b",\n"
        yield folder.Commit("arrow", 1, ["0000000001-1of1-00000000.arrow"], {b"w": 1}).pack()[16:]
        yield commits.pack_commit(commits.StoredCommit(1, 7, _RUNS))[16:]
        yield positions.pack_position(1, Ranges([(1, 4), (9, 9)]), 1000, {6: 0b101})[16:]


class Csv:
    """A CSV sink's file (its header, rows and types), and a table that a user brings."""

    @staticmethod
    def run(data):
        header, rows, footer = _pieces(data, 3)
        table = checksums.ChecksumTable()
        table.add([header])
        table.add([rows])
        cell = csv._file_info_cell(table.pack(footer + len(footer).to_bytes(4, "little"), 1))
        for content in (data, header + rows + cell):
            with suppress(CollectorError):
                parse_file("fuzzed.csv", content)
        with suppress(CollectorError):
            path = _file("table.csv", data)
            for row in Sheet(path, read_table_text(path), required=["reward"]):
                row.number("reward")

    @staticmethod
    def examples():
        for trajectory in _trajectories():
            row, format_ = FileRow.of_record(record.parse(encode(trajectory))), csv.CsvFormat()
            plan = format_.partition(row)
            yield _CUT.join([*map(bytes, format_.encoder(plan).encode([row])), plan.json.encode()])
        table = 'sep=;\r\nname;Reward\r\n"a;""b";1,5\r\nc;-2e3\r\n'
        yield from (table.encode("utf-8-sig"), table.encode("utf-16"), b"reward,done\n1.0,true\n")


TARGETS = {
    target.__name__.lower(): target for target in (Wire, Changes, Spool, Chunks, Manifests, Csv)
}

"""Whatever any release stored opens in this one, and what a later one stores is refused by name."""

import shutil
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import collector
from collector.errors import BadMessage, NewerFormat
from collector.formats.folder.writer import FolderWriter
from collector.formats.npy import open_array
from collector.spool.dead import DeadLetters
from collector.spool.recovery import recover
from collector.stages.importing.log import ImportLog, key_of
from collector.stages.state import StageDatabase
from collector.stages.tensorize import check as tensors
from collector.storage.filesystem import LOCAL
from collector.transport.nats.positions import parse_position
from collector.wire.chunks import Assembler, parse_chunk
from collector.wire.codec import decode
from collector.wire.frame import parse_frame
from collector.wire.record import parse
from tests.chaos.chaos import stored_parts
from tests.compatibility.samples import EPISODES, FRAMES, SPANS, WRITER, compressible, episode
from tests.compatibility.write import RELEASES
from tests.support.damage import find_damage
from tests.support.folders import flip_bit
from tests.support.jetstream import spans_of
from tests.support.trajectories import assert_same

SHARDS = ("shards-parquet", "shards-jsonl")
STORED = ("arrow", "csv", *SHARDS, "spool", "frames", "tensors", "ledger.imported")


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir() if path.is_dir()))
def old(request, tmp_path):
    return shutil.copytree(RELEASES / request.param, tmp_path / "old")


def message(old, name):
    return (old / "wire" / name).read_bytes()


def letters(old):
    store = DeadLetters(LOCAL, old / "spool")
    return list(map(store.read, store.paths()))


def test_this_release_has_fixtures():
    assert (RELEASES / collector.__version__).is_dir(), "run python -m tests.compatibility.write"


@pytest.mark.parametrize("name", STORED)
def test_verify_passes_it_and_finds_a_flipped_bit_in_each_of_its_files(old, name):
    root = old / name
    assert find_damage(root) == []
    for path in filter(lambda path: path.is_file(), [root, *root.rglob("*")]):
        size = path.stat().st_size
        for offset in (0, size // 2, size - 1) if size else ():
            flip_bit(path, offset)
            assert find_damage(root), (path, offset)
            flip_bit(path, offset)


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_a_folder_is_read_and_added_to(old, kind):
    with FolderWriter(old / kind, kind) as writer:
        writer.add(episode(4))
    assert_same(list(collector.read(old / kind)), [*EPISODES, episode(4)])


@pytest.mark.parametrize("name", SHARDS)
def test_shards_are_read_and_added_to(old, name):
    assert_same(collector.ShardReader(old / name).load_group("group-1"), EPISODES[2:])
    more = [*EPISODES, episode(4), episode(5)]
    collector.shard(more, old / name, shard_size=2, format=name.removeprefix("shards-"))
    assert_same(list(collector.read(old / name)), more)


def test_a_spool_delivers_what_it_owes_and_nothing_else(old, serve, tmp_path):
    shutil.copytree(old / "spool", tmp_path / "collector-0" / "spool")
    assert serve(*(f"arrow:{old / n}-new?name={n}" for n in ("out", "arrow"))).stop() == 0
    assert_same(list(stored_parts(old / "out-new")), EPISODES)
    assert list(stored_parts(old / "arrow-new")) == []


def test_a_dead_letter(old):
    (letter,) = letters(old)
    assert (letter.sink, letter.reason, letter.time) == ("out", "why", 1.8e9)
    assert_same(decode(letter.record), EPISODES[0])


def test_a_frame_cache(old):
    cache = collector.FrameCache(old / "frames")
    assert len(cache) == 12
    assert [cache[n]["mask"].tolist() for n in (3, 5)] == [[False], [True]]
    assert_same(cache[5]["rgb"], np.full((1, 3, 4, 4), 2, np.uint8))


def test_tensors(old):
    assert tensors.inspect(old / "tensors")["objects"].keys() == {"obs.enemies"}
    data, mask = (open_array(old / "tensors" / f"{name}.npy") for name in ("data", "mask"))
    want = np.concatenate([each.steps["obs"]["enemies"].values for each in EPISODES])
    assert data[mask].tolist() == want.tolist()


def test_an_import_ledger(old):
    ledger = ImportLog(old / "ledger.imported")
    ledger.close()
    assert ledger.keys == {key_of(each.id) for each in EPISODES}


def test_wire_messages(old):
    record = parse(message(old, "record"))
    assert (record.writer, record.seq) == (WRITER, 1)
    assert_same(decode(record), EPISODES[0])
    assert_same(decode(parse(message(old, "record-zstd"))), compressible())
    for kind, head in FRAMES.items():
        assert parse_frame(message(old, kind))[0] == {"type": kind} | head
    assembler = Assembler(1 << 20)
    _, whole = (assembler.add(parse_chunk(message(old, f"chunk-{n}")), n) for n in (0, 1))
    assert whole.join() == record.data
    identity, spans, _ = parse_position(message(old, "position"), "position")
    assert (identity, spans_of(spans)) == (42, SPANS)


def _read(name):
    return lambda old: list(collector.read(old / name))


_READERS = [
    ("spool.segment.VERSION", lambda old: recover(LOCAL, old / "spool")),
    ("spool.checkpoint.VERSION", lambda old: recover(LOCAL, old / "spool")),
    ("spool.dead.VERSION", letters),
    ("formats.checksums.LATEST_VERSION", _read("arrow")),
    ("formats.checksums.LATEST_VERSION", _read("csv")),
    ("formats.arrow.table.LATEST_VERSION", _read("arrow")),
    ("formats.folder.listing.VERSION", _read("arrow")),
    ("formats.shards.manifest.SCHEMA_VERSION", _read("shards-parquet")),
    ("formats.shards.parquet.SCHEMA_VERSION", _read("shards-parquet")),
    ("formats.shards.jsonl.LATEST_VERSION", _read("shards-jsonl")),
    ("stages.state.VERSION", lambda old: StageDatabase(old / "shards-parquet").__enter__()),
    ("stages.frames.cache.FORMAT", lambda old: collector.FrameCache(old / "frames")),
    ("stages.tensorize.check.FORMAT", lambda old: tensors.inspect(old / "tensors")),
    ("stages.importing.log.VERSION", lambda old: ImportLog(old / "ledger.imported")),
    ("transport.nats.positions.VERSION", lambda old: parse_position(message(old, "position"), "")),
    ("wire.record.VERSION", lambda old: parse(message(old, "record"))),
    ("wire.frame.VERSION", lambda old: parse_frame(message(old, "hello"))),
    ("wire.chunks.VERSION", lambda old: parse_chunk(message(old, "chunk-0"))),
]


@pytest.mark.parametrize(("constant", "read"), _READERS, ids=[name for name, _ in _READERS])
def test_a_reader_refuses_a_version_after_its_own_by_name(old, constant, read, monkeypatch):
    """To a reader that knows only version 0, every fixture is from a later release."""
    *path, attribute = constant.split(".")
    module = import_module(".".join(["collector", *path]))
    known = getattr(module, attribute)
    monkeypatch.setattr(module, attribute, 0 if type(known) is int else replace(known, version=0))
    with pytest.raises(BadMessage if path[0] == "wire" else NewerFormat, match=r"version [1-9]"):
        read(old)

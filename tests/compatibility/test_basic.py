"""The fixtures that every release has open in this one, and hold what `samples.py` says."""

import shutil

import numpy as np
import pytest

import collector
from collector.formats.folder.writer import FolderWriter
from collector.formats.npy import open_array
from collector.spool.dead import DeadLetters
from collector.stages.tensorize import check as tensors
from collector.storage.filesystem import LOCAL
from collector.transport.nats.positions import parse_position
from collector.wire.chunks import Assembler, parse_chunk
from collector.wire.codec import decode
from collector.wire.frame import parse_frame
from collector.wire.record import parse
from tests.chaos.chaos import stored_parts
from tests.compatibility.samples import EPISODES, FRAMES, SPANS, WRITER, compressible, episode
from tests.support.commands import output
from tests.support.folders import write
from tests.support.jetstream import spans_of
from tests.support.trajectories import assert_same

SHARDS = ("shards-parquet", "shards-jsonl")


def message(old, name):
    return (old / "wire" / name).read_bytes()


def letters(old):
    store = DeadLetters(LOCAL, old / "spool")
    return list(map(store.read, store.paths()))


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


def test_an_import_publishes_only_what_its_ledger_lacks(old, serve):
    server = serve("arrow:out")
    write(old / "arrow", [episode(4)])
    output(
        "import", "folder", old / "arrow", "--to", server.url, "--ledger", old / "ledger.imported"
    )
    assert server.stop() == 0
    assert_same(list(stored_parts(server.folder / "out")), [episode(4)])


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

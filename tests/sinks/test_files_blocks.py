"""A file sink stores a block's parts just as it stores each of them alone."""

import sys
import tracemalloc
import weakref
from dataclasses import replace
from itertools import chain
from random import Random

import msgpack
import numpy as np
import pyarrow as pa
import pytest
from xxhash import xxh3_64_hexdigest

from collector.dataset.check import verify
from collector.formats.folder.writer import BATCH_BYTES, FolderWriter
from collector.limits import KIB, MIB
from collector.sinks import files
from collector.trajectory import Ragged, Trajectory
from collector.trajectory.dtypes import BY_NAME
from collector.wire.record import PackedBuffer, assemble_block, parse
from collector.wire.subsets import as_version_1, subset
from tests.sinks.test_files import InlineWorker, make, store, stored_ids
from tests.support.folders import KINDS, committed_files
from tests.support.outbox import WRITER, MemoryOutbox, block, records
from tests.support.trajectories import simple

PATHS = [("a", "x"), ("b",), ("t", 1), ("a", "y"), ("id",), ("t", 0)]  # not in the tree's order
DOCUMENTS = [
    None,
    {},
    {"seed": 1, "note": '100% "é" %d {}\n'},
    {"first": [1.5, None], "env_index": "theirs", "%s": {"env_index": 0}},
    {"seed": float("nan"), "env_index": 7},
]


def random_fields(random):
    """For each field, its entry in a schema and its number of dimensions."""
    fields = []
    for section in ("steps", "final"):
        chosen = [path for path in PATHS if random.random() < 0.6]
        for path in chosen:
            if path == ("t", 1) and ("t", 0) not in chosen:
                continue
            form = ["dense", random.choice(list(BY_NAME))]
            if random.random() < 0.15:
                form = [random.choice(["dict", "tuple"]), None]
            fields.append(([section, path, *form], random.randrange(3)))
    return fields


def random_block(random, fields, first):
    count = random.choice([1, 2, 7, 60])

    def per_part(*choices):
        values = [random.choice(choices) for _ in range(count)]
        return values if random.random() < 0.6 else values[0]

    documents = [None if each is None else msgpack.packb(each) for each in DOCUMENTS]
    seqs = sorted(random.sample(range(first, first + 100), count))
    header = {
        "writer": WRITER,
        "actor_id": "actor",
        "count": count,
        "seq": seqs,
        "id": [f"e{seq}" for seq in seqs],
        "schema": msgpack.packb([entry for entry, _ in fields]),
        "created_ns": per_part(1, 2**62),
        "length": per_part(0, 1, 5),
        "part": per_part(None, 0, 3),
        "first_step": per_part(None, 40),
        **{key: per_part(None, True, False) for key in ("last", "interrupted")},
        "final": per_part(True, False),
        "policy_version": per_part(None, -1, 8),
        "group_id": per_part(None, "g", "é"),
        "metadata": per_part(*documents),
        "own_metadata": per_part(*documents),
        "env_index": per_part(None, 0, 4095),
    }
    buffers = []
    for (section, _, _, dtype), rank in fields:
        if dtype:
            shape = [per_part(0, 1, 2, 3, 3) for _ in range(rank)]
            sizes = np.full(count, BY_NAME[dtype].itemsize)
            for factor in (header["length" if section == "steps" else "final"], *shape):
                sizes *= factor
            buffers.append(PackedBuffer([random.randbytes(sizes.sum())], shape))
    return parse(assemble_block(header, buffers))


def one_by_one(record):
    return [parse(as_version_1(record, place)) for place in range(record.count)]


def batches_in(folder):
    readers = [pa.ipc.open_file(path) for path in committed_files(folder)]
    return [list(map(each.get_batch, range(each.num_record_batches))) for each in readers]


def contents(folder):
    """Each file's schema, and a digest of its rows' bytes, in which the bits of a NaN count."""
    found = []
    for batches in batches_in(folder):
        (whole,) = pa.Table.from_batches(batches).combine_chunks().to_batches()
        whole.validate(full=True)
        found.append((whole.schema, whole.schema.metadata, xxh3_64_hexdigest(whole.serialize())))
    return found


@pytest.mark.parametrize("seed", range(40))
async def test_blocks_give_the_same_files_as_their_parts(tmp_path, monkeypatch, seed):
    random = Random(seed)
    monkeypatch.setattr("collector.formats.folder.writer.BATCH_BYTES", random.choice([16384, MIB]))
    schemas = [random_fields(random) for _ in range(2)]
    blocks = [random_block(random, random.choice(schemas), 100 * n + 1) for n in range(6)]
    mixed = [one_by_one(each) if random.random() < 0.2 else [each] for each in blocks]
    with FolderWriter(tmp_path / "blocks") as writer:
        for record in chain(*mixed):
            places = range(record.count)
            while places:
                effort = random.choice([20_000, 32 * MIB])
                places = places[writer._partitions.add(record, places, effort).parts :]
    await store(tmp_path / "parts", chain(*map(one_by_one, blocks)))
    assert contents(tmp_path / "blocks") == contents(tmp_path / "parts")
    assert verify(tmp_path / "blocks") == []


async def test_a_dense_block_shares_a_batch_with_parts_whose_fields_are_ragged(tmp_path):
    def part(number, obs, reward):
        return Trajectory(id=f"e{number}", actor_id="a", steps={"obs": obs, "reward": reward})

    dense = [part(n, np.full((n, n + 1), n), np.arange(n, dtype=float)) for n in range(4)]
    ragged = part(9, Ragged.of(np.ones((2, 3), int)), Ragged.of(np.ones(2)))
    given = [block(dense[:2]), *records([ragged], first=3), block(dense[2:], first=4)]
    await store(tmp_path / "blocks", given)
    await store(tmp_path / "parts", chain(*map(one_by_one, given)))
    assert contents(tmp_path / "blocks") == contents(tmp_path / "parts")
    assert list(map(len, batches_in(tmp_path / "blocks"))) == [1]


def vector_block(count, step_bytes=4, first=1, **header):
    """Parts of one step, of which every 64th has `final`."""
    fields = [[section, ["obs"], "dense", "uint8"] for section in ("steps", "final")]
    finals = [n % 64 == 5 for n in range(count)]
    header |= {"writer": WRITER, "actor_id": "sim", "count": count, "seq": first, "created_ns": 1}
    header |= {"id": [f"e{first + n}" for n in range(count)], "env_index": list(range(count))}
    header |= {"length": 1, "final": finals, "schema": msgpack.packb(fields)}
    noise = np.random.default_rng(first).bytes
    buffers = [PackedBuffer([noise(n * step_bytes)], [step_bytes]) for n in (count, sum(finals))]
    return parse(assemble_block(header, buffers))


@pytest.mark.parametrize("parts_in_a_block", [8, 2048])
async def test_batches_are_of_about_one_size_whatever_the_blocks_are(tmp_path, parts_in_a_block):
    firsts = range(1, 2049, parts_in_a_block)
    await store(tmp_path, [vector_block(parts_in_a_block, 4 * KIB, first) for first in firsts])
    sizes = [[batch.nbytes for batch in file] for file in batches_in(tmp_path)]
    assert len(sizes[0]) > 6
    assert all(BATCH_BYTES / 2 < size < BATCH_BYTES for file in sizes for size in file[:-1])


async def test_python_does_no_work_for_each_part_of_a_dense_block(tmp_path):
    async def lines_run(count):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += 1
            return trace if "/collector/" in frame.f_code.co_filename else None

        given = vector_block(count, metadata=msgpack.packb({"env_id": "Reach"}))
        before = sys.gettrace()
        sys.settrace(lambda frame, *_: None if "/tests/" in frame.f_code.co_filename else trace)
        try:
            await store(tmp_path / str(count), [given])
        finally:
            sys.settrace(before)
        return lines

    await lines_run(99)  # fills the caches
    assert await lines_run(1000) < await lines_run(100) + 450


async def test_metadata_that_repeats_takes_bounded_memory_and_many_calls(tmp_path, monkeypatch):
    given = vector_block(600, metadata=msgpack.packb({"spaces": "x" * (200 * KIB)}))
    rows_after_calls = []

    def run(self, function, *arguments, run=InlineWorker.run):
        result = run(self, function, *arguments)
        rows_after_calls.append(sink._partitions.rows)
        return result

    monkeypatch.setattr(InlineWorker, "run", run)
    sink, outbox = make(tmp_path, compression="lz4"), MemoryOutbox([given], closed=True)
    tracemalloc.start()
    try:
        await sink.run(outbox)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
        sink.close()
    assert max(np.diff(rows_after_calls)) < 200
    assert stored_ids(tmp_path) == given.values("id")


def test_rows_that_wait_for_their_batch_do_not_keep_their_block(tmp_path):
    data = np.frombuffer(vector_block(100).data, np.uint8)
    is_alive = weakref.ref(data)
    with FolderWriter(tmp_path) as writer:
        writer._partitions.add(parse(data.data), range(100), 32 * MIB)
        del data
        assert is_alive() is None


@pytest.mark.parametrize("kind", KINDS)
async def test_a_long_block_is_settled_commit_by_commit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(files, "_CALL_EFFORT", 50_000)
    sent = [simple(n, 100 if kind == "arrow" else 10) for n in range(40)]
    settled_counts = []

    class Checking(MemoryOutbox):
        def delivered_parts(self, shares):
            super().delivered_parts(shares)
            assert {sent[seq - 1].id for _, seq in self.settled} <= set(stored_ids(tmp_path))
            settled_counts.append(len(self.settled))

    given = [block(sent[:38]), *records(sent[38:], first=39)]
    sink = make(tmp_path, kind, roll_bytes=30_000)
    await sink.run(Checking(given, closed=True))
    sink.close()
    assert len(set(settled_counts) - {0}) > 2
    assert stored_ids(tmp_path) == [part.id for part in sent]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("in_one_commit", [False, True])
async def test_a_block_that_the_folder_has_in_part_is_stored_once(tmp_path, kind, in_one_commit):
    whole = block([simple(n) for n in range(8)])
    some = subset(whole, [range(1, 3), range(5, 6)])
    for given in [[some, whole]] if in_one_commit else [[some], [whole], [whole]]:
        assert not (await store(tmp_path, given, kind)).taken
    assert stored_ids(tmp_path) == [f"actor-{n}" for n in (1, 2, 5, 0, 3, 4, 6, 7)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("effort", [1, 32 * MIB])
async def test_a_bad_part_of_a_block_is_rejected_alone(tmp_path, monkeypatch, kind, effort):
    monkeypatch.setattr(files, "_CALL_EFFORT", effort)
    columns = [Ragged.of_strings("text", [word]) for word in (b"a", b"\xff", b"c", b"\xff")]
    sent = [Trajectory(id=f"e{n}", actor_id="a", steps={"say": c}) for n, c in enumerate(columns)]
    outbox = await store(tmp_path, [block(sent)], kind)
    assert list(outbox.rejected) == [(WRITER, 2), (WRITER, 4)]
    assert outbox.settled == [(WRITER, 1), (WRITER, 3)]
    assert stored_ids(tmp_path) == ["e0", "e2"]


async def test_a_dense_part_that_is_too_large_as_a_row_is_rejected_alone(tmp_path):
    def hollow(steps):
        fields = {f"f{n}": np.zeros((steps, 0)) for n in range(50)}
        return Trajectory(id=f"e{steps}", actor_id="a", steps=fields)

    outbox = await store(tmp_path, [block([hollow(1), hollow(1 << 24), hollow(2)])])
    assert "takes over" in outbox.rejected[WRITER, 2]
    assert stored_ids(tmp_path) == ["e1", "e2"]


async def test_a_block_of_small_images_is_compressed(tmp_path):
    image = Trajectory(id="e", actor_id="a", steps={"obs": np.zeros((4, 32, 32), np.uint8)})
    await store(tmp_path, [block([replace(image, id=f"e{n}") for n in range(100)])])
    (path,) = committed_files(tmp_path)
    assert path.stat().st_size < 100 * 4 * KIB / 10

"""Flipped bits in a spool: what they cost, and that `verify` finds each one."""

import os
import shutil

import pytest

import collector
from collector.spool import checkpoint, segment
from collector.spool.dead import DeadLetters, Letter
from collector.spool.entry import Entry
from collector.spool.log import LogWriter
from collector.spool.recovery import recover
from collector.storage.filesystem import LOCAL
from collector.wire.codec import encode
from collector.wire.record import parse
from tests.chaos.chaos import stored_parts
from tests.support.damage import find_damage
from tests.support.folders import flip_bit
from tests.support.outbox import block
from tests.support.processes import free_url, run, wait_for
from tests.support.trajectories import assert_same, simple

SENT = [simple(number) for number in range(7)]


@pytest.fixture
def stopped(serve):
    """A collector that has acknowledged `SENT`, delivered none of it, and been killed."""
    server = serve(f"{free_url()}?name=out")
    with collector.Client(server.url) as client:
        for trajectory in SENT:
            client.forward(trajectory)
            client.flush()  # so that each is a record of its own
    wait_for(lambda: checkpoint.read_checkpoint(LOCAL, server.spool).through == len(SENT))
    server.kill()
    server.sinks = [f"arrow:{server.folder / 'out'}?name=out"]
    return server


def delivers(server, wanted, problem):
    assert run("verify", server.spool).returncode == 1
    assert any(problem in line for line in server.start().status()["problems"])
    assert server.stop() == 0
    assert_same(list(stored_parts(server.folder / "out")), wanted)


def test_a_flipped_byte_in_a_segment_costs_that_record_alone_and_is_reported(stopped):
    (path,) = stopped.spool.glob("*.segment")
    flip_bit(path, path.read_bytes().index(SENT[3].steps["obs"].tobytes()))
    delivers(stopped, SENT[:3] + SENT[4:], "damage in the spool cost 1 part")
    assert list((stopped.spool / "quarantine").iterdir())


def test_a_flipped_byte_in_a_block_costs_that_block_and_its_parts_are_counted(tmp_path):
    records = [block(SENT[:2]), block(SENT[2:5], first=3), block(SENT[5:], first=6)]
    log = LogWriter(LOCAL, tmp_path)
    log.append(1, [(Entry(record.seq, record, 0.0, 0), record) for record in records])
    log.close()
    (path,) = tmp_path.glob("*.segment")
    flip_bit(path, path.read_bytes().index(SENT[3].steps["obs"].tobytes()))
    state = recover(LOCAL, tmp_path)
    assert [(entry.serial, list(entry.seqs)) for entry in state.entries] == [
        (1, [1, 2]),
        (6, [6, 7]),
    ]
    assert state.damaged_records == 3


def test_a_damaged_checkpoint_loses_nothing_and_is_reported(stopped):
    flip_bit(stopped.spool / checkpoint.NAME, 30)
    delivers(stopped, SENT, "checkpoint was damaged")


def test_a_segment_that_is_cut_short_does_not_pass_for_an_unfinished_write(stopped):
    (path,) = stopped.spool.glob("*.segment")
    os.truncate(path, path.read_bytes().index(SENT[3].steps["obs"].tobytes()))
    delivers(stopped, SENT[:3], "damage in the spool cost 4 parts")


def test_a_segment_that_is_gone_is_reported(stopped):
    (path,) = stopped.spool.glob("*.segment")
    path.unlink()
    delivers(stopped, [], "damage in the spool cost 7 parts")


def test_verify_misses_a_checkpoint(spool):
    (spool / checkpoint.NAME).unlink()
    assert "checkpoint is missing" in find_damage(spool)[0]


def test_a_record_that_is_damaged_while_it_waits_is_never_delivered(stopped):
    stopped.sinks = [f"{(url := free_url())}?name=out"]
    stopped.start()
    (path,) = stopped.spool.glob("*.segment")
    flip_bit(path, path.read_bytes().index(SENT[3].steps["obs"].tobytes()))
    with collector.subscribe(url) as feed:
        assert_same([feed.get(timeout=60) for _ in range(6)], SENT[:3] + SENT[4:])
    assert stopped.status()["spool"]["damaged_records"] == 1


@pytest.fixture
def spool(tmp_path):
    """Three records in two batches, a checkpoint and a dead letter."""
    records = [parse(encode(simple(n, 1), seq=n)) for n in (1, 2, 3)]
    log = LogWriter(LOCAL, tmp_path)
    for batch in (records[:2], records[2:]):
        log.append(1, [(Entry(record.seq, record, 0.0, 0), record) for record in batch])
    log.close()
    checkpoint.CheckpointWriter(LOCAL, tmp_path).write(checkpoint.Checkpoint())
    DeadLetters(LOCAL, tmp_path).add(Letter("sink", "why", 0.0, records[0]), 1 << 20)
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.segment", checkpoint.NAME, "dead/*"])
def test_verify_finds_a_flipped_bit_in_every_byte_of_a_spool(spool, pattern):
    (path,) = spool.glob(pattern)
    for offset in range(path.stat().st_size):
        flip_bit(path, offset, offset % 8)
        assert any(path.name in line for line in find_damage(spool)), offset
        flip_bit(path, offset, offset % 8)
    assert find_damage(spool) == []


def test_wherever_a_bit_flips_recovery_loses_one_record_at_most_and_counts_it(spool, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # for speed: no power is cut here
    monkeypatch.setattr("os.fdatasync", lambda descriptor: None, raising=False)
    path = spool / segment.file_name(1)
    sound = path.read_bytes()
    for offset in range(len(sound)):
        path.write_bytes(sound)
        flip_bit(path, offset, offset % 8)
        state = recover(LOCAL, spool)
        assert state.damaged_records <= 1, offset
        assert len(state.entries) + state.damaged_records == 3, offset


def test_dead_letters_are_still_kept_after_their_folder_was_deleted(tmp_path):
    letters, letter = DeadLetters(LOCAL, tmp_path), Letter("out", "why", 0.0, block(SENT[:1]))
    letters.add(letter, 1 << 20)
    shutil.rmtree(tmp_path / "dead")
    letters.add(letter, 1 << 20)
    assert len(letters.paths()) == 1


def test_health_tells_of_a_checkpoint_that_cannot_be_written(serve):
    server = serve("null")
    in_the_way = server.spool / f".{checkpoint.NAME}.tmp"
    in_the_way.mkdir()
    with collector.Client(server.url) as client:
        client.forward(SENT[0])
    wait_for(lambda: "cannot write the spool's checkpoint" in str(server.status()["problems"]), 30)
    in_the_way.rmdir()
    wait_for(lambda: not server.status()["problems"])


def test_a_letter_that_goes_while_letters_are_listed_is_passed_over(stopped):
    (folder := stopped.spool / "dead").mkdir()
    (folder / "a.letter").symlink_to("gone")  # it is listed, and then cannot be opened
    done = run("dead-letters", "list", stopped.spool)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "count: 0")

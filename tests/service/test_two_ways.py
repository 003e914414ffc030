"""One writer's records on more than one way: relays, takeovers, copies and moved folders."""

import shutil

import collector
from collector.formats.folder.listing import Commit, read_commit
from collector.spool import checkpoint
from collector.storage.envelope import FileEnvelope
from collector.storage.filesystem import LOCAL
from tests.chaos.chaos import stored_parts
from tests.support.peers import RawSender
from tests.support.processes import Collector, free_url, wait_for
from tests.support.trajectories import simple

QUICK = ["--drain-timeout", "0.2"]


def send(client, numbers):
    for number in numbers:
        client.forward(simple(number))
    client.flush(60)


def rows(folder):
    """With repeats, which `read` would hide."""
    return sorted(int(part.id.removeprefix("actor-")) for part in stored_parts(folder))


def send_raw(url, writer, numbers):
    with RawSender(url) as sender:
        sender.writer = writer
        sender.hello()
        sender.data(0, *map(sender.record, numbers))
        sender.settled(len(numbers))


def test_a_hub_takes_an_actors_earlier_records_after_its_later_ones(serve, tmp_path):
    hub = Collector(tmp_path / "hub", "arrow:out")
    first = serve(hub.url, args=QUICK)
    try:
        with collector.Client(first.url) as client:
            send(client, range(5))
            assert first.stop() == 3
            hub.start()
            second = serve(hub.url, url=first.url)
            send(client, range(5, 10))
            assert second.stop() == 0
        first.args = []
        assert first.start().stop() == 0
        assert hub.status()["duplicates"] == 0
        assert hub.stop() == 0
    finally:
        hub.kill()
    assert rows(hub.folder / "out") == list(range(10))


def test_a_folder_that_was_taken_over_gets_what_the_killed_collector_still_owes(serve, tmp_path):
    sink = f"arrow:{tmp_path / 'out'}?roll-seconds=3600"
    first = serve(sink)
    with collector.Client(first.url) as client:
        send(client, range(5))
        first.kill()
        second = serve(sink, url=first.url)
        send(client, range(5, 10))
        assert second.stop() == 0
    assert first.start().stop() == 0
    assert rows(tmp_path / "out") == list(range(10))


def test_a_spool_that_is_restored_from_a_copy_repeats_nothing_in_the_folder(serve, tmp_path):
    served = serve("arrow:out?roll-seconds=3600")
    with collector.Client(served.url) as client:
        send(client, range(5))
    served.kill()
    shutil.copytree(served.spool, tmp_path / "copy")
    served.sinks = ["arrow:out?roll-seconds=0.05"]
    with collector.Client(served.start().url) as client:
        for number in range(5, 8):  # commits of another writer, with checkpoints between them
            send(client, [number])
            wait_for(lambda: not served.status()["spool"]["pending"])
            wait_for(lambda: not any(read_lanes(served)))
    assert served.stop() == 0
    shutil.rmtree(served.spool)
    shutil.copytree(tmp_path / "copy", served.spool)
    assert served.start().stop() == 0
    assert rows(served.folder / "out") == list(range(8))


def read_lanes(served):
    lanes = checkpoint.read_checkpoint(LOCAL, served.spool).lanes
    return [lane.first_pending for lane in lanes.values()]


def test_both_arms_of_a_diamond_add_up_to_each_record_once(serve):
    served, writer = serve("arrow:out"), b"w" * 16
    send_raw(served.url, writer, [4, 5, 8])
    served.kill()
    send_raw(served.start().url, writer, [1, 2, 5, 6, 8])
    assert served.stop() == 0
    send_raw(served.start().url, writer, [2, 3, 4, 7])
    assert served.status()["duplicates"] == 2
    assert served.stop() == 0
    assert rows(served.folder / "out") == list(range(1, 9))


def test_the_highest_numbers_of_release_0_1_0_vouch_only_for_themselves(serve, tmp_path):
    served, writer = serve("arrow:out"), b"w" * 16
    assert served.stop() == 0
    out = served.folder / "out"
    (out / "_commit").write_bytes(Commit("arrow", read_commit(out).number, [], {writer: 3}).pack())
    saved = {"through": 1, "writers": {writer: [5, 0.0, False]}, "lanes": {}, "extents": []}
    (served.spool / checkpoint.NAME).write_bytes(FileEnvelope(b"RLCHECK\0").pack(1, saved))
    send_raw(served.start().url, writer, [1, 2, 3, 4, 5, 6])
    assert served.stop() == 0
    assert rows(out) == [1, 2, 4, 6]


def test_a_record_that_damage_has_cost_is_taken_when_it_comes_again(serve):
    served, writer = serve(f"{free_url()}?name=out"), b"w" * 16
    send_raw(served.url, writer, [1, 2])
    wait_for(lambda: checkpoint.read_checkpoint(LOCAL, served.spool).through == 2)
    served.kill()
    next(served.spool.glob("*.segment")).unlink()
    served.sinks = ["arrow:out?name=out"]
    send_raw(served.start().url, writer, [1, 2])
    assert served.stop() == 0
    assert rows(served.folder / "out") == [1, 2]


def test_a_moved_folder_does_not_inherit_the_backlog_of_an_absent_learner(serve):
    learner = free_url()
    served = serve("arrow:old?roll-seconds=0.05", learner, args=QUICK)
    with collector.Client(served.url) as client:
        send(client, range(20))
    wait_for(lambda: served.status()["sinks"][0]["delivered"] == 20)
    assert served.stop() == 3
    (served.folder / "old").rename(served.folder / "new")
    served.sinks, served.args = ["arrow:new"], []
    with collector.Client(served.start().url) as client:
        send(client, range(20, 30))
    assert {sink["name"]: sink["backlog"] for sink in served.status()["sinks"]}.get(learner) == 20
    assert served.stop() == 0
    assert rows(served.folder / "new") == list(range(30))
    assert "is not in the settings; its backlog of 20 parts" in served.log

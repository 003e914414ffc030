"""The link protocol against a real collector, from a sender that makes mistakes."""

import json

import pytest

import collector
from collector.wire import codec
from collector.wire.frame import pack_frame
from collector.wire.link import MAX_REFUSALS
from collector.wire.record import assemble, parse
from tests.support.peers import RawSender
from tests.support.processes import free_url, run, wait_for


def changed(record, **keys):
    parsed = parse(record)
    return assemble(parsed.header | keys, [record[parsed.body_start :]])


def stored(served):
    assert served.stop() == 0
    return [t.id for t in collector.read(served.folder / "out")]


def test_a_record_is_not_accepted_while_its_predecessor_is_missing(serve):
    served = serve("arrow:out")
    with RawSender(served.url) as sender:
        sender.hello()
        sender.data(0, sender.record(1))
        sender.settled(1)
        sender.data(2, sender.record(3))
        assert sender.until(lambda ack: ack["reset"])["settled"] == [[1, 1]]
        sender.hello()
        sender.data(0, sender.record(2), sender.record(3))
        sender.settled(2)
    assert stored(served) == ["actor-1", "actor-2", "actor-3"]


def test_duplicates_are_acknowledged_and_dropped_across_a_kill_and_a_reclaim(serve):
    served = serve("arrow:out")
    with RawSender(served.url) as sender:
        for end in (served.kill, served.stop, None):
            sender.hello()
            sender.data(0, sender.record(1), sender.record(2))
            sender.settled(2)
            if end:
                end()
                served.start()
        assert served.status()["duplicates"] == 2
    assert stored(served) == ["actor-1", "actor-2"]


def test_bad_records_are_refused_with_a_reason_and_their_neighbours_are_kept(serve):
    served = serve("arrow:out")
    with RawSender(served.url) as sender:
        good = sender.record(2)
        huge = parse(good).header["buffers"]
        huge[0] += [1 << 30]
        sender.hello()
        bad = [b"junk", changed(good, buffers=huge), changed(good, actor_id="")]
        sender.data(0, sender.record(1), *bad, sender.record(3))
        refused = sender.settled(5)["refused"]
    codes = ["malformed", "too_large", "malformed"]
    assert [row[:2] for row in refused] == [list(pair) for pair in enumerate(codes, 2)]
    assert "actor_id" in refused[-1][2]
    assert served.status()["refusals"] == {"malformed": 2, "too_large": 1}
    assert stored(served) == ["actor-1", "actor-3"]


@pytest.mark.parametrize(("place", "code"), [(-20, "corrupt"), (0, "corrupt"), (5, "version")])
def test_a_damaged_record_settles_nothing_so_that_its_resend_is_no_duplicate(serve, place, code):
    served = serve("arrow:out")
    with RawSender(served.url) as sender:
        flipped = bytearray(sender.record(1))
        flipped[place] ^= 1
        sender.hello()
        sender.data(0, flipped, sender.record(2))
        assert sender.refusal()["code"] == code
        assert sender.until(lambda ack: ack["reset"])["settled"] == []
        sender.hello()
        sender.data(0, sender.record(1), sender.record(2))
        sender.settled(2)
    assert stored(served) == ["actor-1", "actor-2"]


def test_unusable_frames_are_answered(serve):
    with RawSender(serve("null").url) as sender:
        hello = pack_frame({"type": "hello", "link": bytes(16)})
        for frame, code in [
            (b"", "malformed"),
            (hello[:4] + b"\2" + hello[5:], "version"),
            (hello[:-1] + b"\1", "corrupt"),
            (pack_frame({"type": "hello", "link": "short"}), "malformed"),
            (pack_frame({"type": "data", "link": bytes(16), "prev": 0, "sizes": [9]}), "malformed"),
        ]:
            sender.socket.send(frame)
            assert sender.refusal()["code"] == code


def test_a_link_is_reset_before_its_refusals_outgrow_an_ack(serve):
    with RawSender(serve("null").url) as sender:
        sender.hello()
        sender.data(0, *[b"junk"] * 100)
        ack = sender.until(lambda ack: ack["reset"])
    assert (len(ack["refused"]), ack["settled"]) == (MAX_REFUSALS, [[1, MAX_REFUSALS]])


def test_flush_raises_a_refusal_once(serve, monkeypatch):
    served = serve("arrow:out")
    with collector.Client(served.url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(codec, "plain_schema_keys", lambda packed: {"schema": b"\xc1"})
            name = client.publish({"x": [1]})
            with pytest.raises(collector.Refused, match=f"{name}.*schema.*malformed"):
                client.flush(60)
        kept = client.publish({"x": [2]})
    assert (client.stats.refused, client.stats.acknowledged) == (1, 1)
    assert stored(served) == [kept]


def test_an_undecodable_record_becomes_a_dead_letter_of_each_sink_that_decodes(serve):
    learner = free_url()
    served = serve("arrow:out", learner, "null")
    with RawSender(served.url) as sender, collector.subscribe(learner) as feed:
        poisoned = sender.record(1)
        buffers = parse(poisoned).header["buffers"]
        buffers[0][-1] *= 2  # now its plain bytes pass for a zstd frame
        sender.hello()
        sender.data(0, changed(poisoned, buffers=buffers), sender.record(2))
        feed.ack(good := feed.get(60))
        assert (good.id, feed.stats.refused) == ("actor-2", 1)
        wait_for(lambda: [s["dead_letters"] for s in served.status()["sinks"]] == [1, 1, 0])
    listed = json.loads(run("dead-letters", "list", served.spool, "--json").stdout)["dead_letters"]
    assert [(row["id"], "zstd" in row["reason"]) for row in listed] == [("actor-1", True)] * 2

    replay = ["dead-letters", "replay", served.spool, "--url", served.url]
    lost = run(*replay, "--to", "nowhere")
    assert (lost.returncode, "no sink named 'nowhere'" in lost.stderr) == (1, True)
    assert run(*replay, "--sink", learner, "--to", "null").returncode == 0
    wait_for(lambda: served.status()["sinks"][2]["delivered"] == 3)
    assert [s["dead_letters"] for s in served.status()["sinks"]] == [1, 1, 0]
    assert len(list((served.spool / "dead").glob("*.letter"))) == 1
    assert stored(served) == ["actor-2"]


def test_health_tells_of_dead_letters_until_they_are_gone(serve):
    def health():
        return json.loads(served.get("/healthz")[1])

    served = serve("arrow:out?roll-seconds=0.05")
    with RawSender(served.url) as sender:
        poisoned = sender.record(1)
        buffers = parse(poisoned).header["buffers"]
        buffers[0][-1] *= 2
        sender.hello()
        sender.data(0, changed(poisoned, buffers=buffers))
        wait_for(lambda: health()["status"] == "degraded", 20)
    assert served.stop() == 0
    served.start()
    assert "dead-letters list" in wait_for(lambda: health()["problems"])[0]
    next((served.spool / "dead").glob("*.letter")).unlink()
    wait_for(lambda: health()["status"] == "ok")

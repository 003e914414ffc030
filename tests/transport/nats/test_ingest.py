import asyncio
import os
from contextlib import AsyncExitStack

import nats
import pytest

from collector.limits import KIB, MIB
from collector.transport.address import Address
from collector.transport.nats import NatsChannel, NatsListener, channel, listener
from tests.support.nats import Broker
from tests.support.outbox import until


class Ends(AsyncExitStack):
    """Listeners and channels that note what reaches them, and close with the test."""

    def listen(self, url, name="default"):
        end = NatsListener(Address.parse(url), name)
        end.got = []
        end.open(lambda peer, frame: end.got.append((peer, bytes(frame))))
        self.push_async_callback(end.close)
        return end

    def connect(self, url):
        end = NatsChannel(Address.parse(url))
        end.got, end.states = [], []
        end.open(lambda frame: end.got.append(bytes(frame)), end.states.append)
        self.push_async_callback(end.close)
        return end

    async def connected(self, url):
        end = self.connect(url)
        await until(lambda: end.states[-1] is None)
        return end


@pytest.fixture
async def ends():
    async with Ends() as stack:
        yield stack


@pytest.mark.parametrize("payload", [KIB, MIB])
async def test_frames_of_any_size_go_both_ways_in_order(tmp_path, payload):
    frames = [os.urandom(size) for size in (0, 1, payload - 168, payload - 167, payload, 3 * MIB)]
    with Broker(tmp_path, f"max_payload: {payload}", jetstream=False) as plain:
        async with Ends() as ends:
            receiver = ends.listen(plain.url)
            sender = await ends.connected(plain.url)
            for frame in frames:
                sender.send(frame)
            await until(lambda: len(receiver.got) == len(frames))
            for peer, frame in receiver.got:
                receiver.send(peer, frame)
            await until(lambda: len(sender.got) == len(frames))
    assert sender.got == frames


async def test_a_crowd_of_large_frames_gets_through_without_being_cut_off(tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "_CROWDED_BYTES", 4 * MIB)
    monkeypatch.setattr(listener, "MAX_MESSAGE_BYTES", 20 * MIB)
    monkeypatch.setattr(listener, "_SHARED_WINDOW", 2 * MIB)
    frame = os.urandom(20 * MIB)
    with Broker(tmp_path, "max_pending: 8MB") as strict:
        async with Ends() as ends:
            receiver = ends.listen(strict.url)
            for sender in [await ends.connected(strict.url) for _ in range(4)]:
                sender.send(frame)
            await until(lambda: len(receiver.got) == 4)
            assert strict.monitor("varz")["slow_consumers"] == 0
    assert all(got == frame for _, got in receiver.got)


async def test_the_state_tells_no_broker_from_no_collector(tmp_path, ends):
    late = Broker(tmp_path)
    sender = ends.connect(f"{late.url}?name=gpu.1")
    await until(lambda: "no broker" in sender.states[-1])
    with late:
        other = ends.listen(late.url, "gpu.*")
        await until(lambda: other.problem is None)
        await until(lambda: "no collector named 'gpu.1'" in sender.states[-1])
        receiver = ends.listen(late.url, "gpu.1")
        await until(lambda: sender.states[-1] is None)
        await receiver.close()
        await until(lambda: "no collector named" in (sender.states[-1] or ""))
    await until(lambda: "no broker" in (other.problem or ""))


async def test_both_ends_come_back_after_the_broker(broker, ends):
    receiver = ends.listen(broker.url)
    sender = await ends.connected(broker.url)
    broker.restart()
    await until(lambda: sender.states.count(None) == 2)
    sender.send(b"again")
    await until(lambda: receiver.got)


async def test_collectors_that_share_a_name_never_share_a_sender(broker, ends):
    pair = [ends.listen(broker.url) for _ in range(2)]
    await until(lambda: all(receiver.problem is None for receiver in pair))
    sender = await ends.connected(broker.url)
    for _ in range(20):
        sender.send(bytes(MIB))
    await until(lambda: sum(len(receiver.got) for receiver in pair) == 20)
    idle, busy = sorted(pair, key=lambda receiver: len(receiver.got))
    assert not idle.got
    await busy.close()
    await until(lambda: sender.states.count(None) == 2)
    sender.send(b"moved")
    await until(lambda: idle.got)


async def test_a_collector_that_stops_answering_is_reported(broker, ends, monkeypatch):
    monkeypatch.setattr(channel, "BEAT_SECONDS", 0.02)
    receiver = ends.listen(broker.url)
    sender = ends.connect(broker.url)
    await until(lambda: None in sender.states)
    monkeypatch.setattr(receiver, "_queue", lambda *_: None)
    await until(lambda: "does not answer" in (sender.states[-1] or ""))


async def test_closing_lets_queued_frames_leave(broker, ends):
    receiver = ends.listen(broker.url)
    sender, other = await ends.connected(broker.url), await ends.connected(broker.url)
    other.send(b"hello")
    await until(lambda: receiver.got)
    sender.send(b"goodbye")
    await sender.close()
    await until(lambda: len(receiver.got) == 2)
    receiver.send(receiver.got[0][0], b"last ack")
    await receiver.close()
    await until(lambda: other.got == [b"last ack"])


async def test_closing_ends_against_a_frozen_broker(broker):
    async with Ends() as ends:
        receiver = ends.listen(broker.url)
        sender = await ends.connected(broker.url)
        broker.freeze()
        sender.send(bytes(30 * MIB))
        await asyncio.gather(sender.close(), receiver.close())
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_a_strangers_message_disturbs_nobody(broker, ends):
    stranger = await nats.connect(broker.url)
    await stranger.subscribe(">")  # so the broker never says "no responders"
    receiver = ends.listen(broker.url)
    await until(lambda: receiver.problem is None)
    sender = await ends.connected(broker.url)
    inbox = (await stranger.request("collector.ingest.default", timeout=30)).reply
    for reply in ("", "x", "x.y", "x.none"):
        await stranger.publish(inbox, b"junk", reply)
    await stranger.request(inbox, timeout=30)
    await stranger.close()
    sender.send(b"sound")
    await until(lambda: receiver.got)
    assert [frame for _, frame in receiver.got] == [b"sound"]
    assert sender.states.count(None) == 1

import asyncio
import gc
import subprocess
import sys

import pytest

from collector.errors import Unavailable, UsageError
from collector.limits import KIB
from collector.transport.address import Address
from collector.transport.nats.connection import Broker
from collector.transport.nats.options import BrokerOptions
from tests.support.outbox import until


async def test_a_reset_with_data_still_queued_leaves_no_task_and_no_traceback(broker, caplog):
    async def work(connection):
        await connection.subscribe("somewhere", print)
        broker.freeze()
        for _ in range(40):  # more than the socket takes
            await connection.publish("nowhere", bytes(512 * KIB))
            await asyncio.sleep(0)
        broker.kill()
        await asyncio.Event().wait()

    with pytest.raises(Unavailable, match="no broker"):
        await Broker(Address.parse(broker.url), BrokerOptions()).run(work)
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()}, 10)
    gc.collect()
    assert not caplog.records


async def test_each_address_of_a_name_is_tried(broker, monkeypatch):
    async def work(connection):
        reached.append(str(connection.address))

    found = [(0, 0, 0, "", (ip, 0)) for ip in ("::1", "127.0.0.1")]
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: found)
    reached, url = [], f"nats://localhost:{broker.port}"
    await Broker(Address.parse(url), BrokerOptions()).run(work)
    assert reached == [url]


def test_a_host_that_cannot_be_a_name_is_refused():
    with pytest.raises(UsageError, match="not a host name"):
        Broker(Address.parse("nats://a..b"), BrokerOptions())


@pytest.mark.parametrize("task", ["_reading_task", "_flusher_task"])
async def test_a_connection_whose_nats_py_task_has_died_is_lost(broker, task):
    async def work(connection):
        await connection.flush()
        getattr(connection._client, task).cancel()
        await asyncio.sleep(30)

    with pytest.raises(Unavailable, match="no broker"):
        await Broker(Address.parse(broker.url), BrokerOptions()).run(work)


async def test_a_cancellation_that_nobody_asked_for_is_reported_and_the_work_goes_on(broker):
    async def work(connection):
        connections.append(connection)
        if len(connections) == 1:
            future = asyncio.Future()
            future.cancel()
            await future

    connections, problems = [], []
    keep = Broker(Address.parse(broker.url), BrokerOptions()).keep(work, problems.append)
    await asyncio.wait([asyncio.create_task(keep)], timeout=60)
    assert len(connections) == 2
    assert problems == [f"no broker at {broker.url}: an operation was cancelled unexpectedly"]


CONNECT_WITH_THE_IMPORT_LOCK_HELD = """
import _imp, asyncio, sys, threading
from collector.transport.address import Address
from collector.transport.nats import NatsChannel, NatsListener

async def send():
    arrived = asyncio.Event()
    listener.open(lambda *_: arrived.set())
    channel.open(print, lambda problem: problem or channel.send(b"last"))
    await arrived.wait()
    await channel.close()
    await listener.close()
    done.set()

address, done = Address.parse(sys.argv[1]), threading.Event()
channel, listener = NatsChannel(address), NatsListener(address, "default")
loop = asyncio.new_event_loop()
_imp.acquire_lock()
threading.Thread(target=loop.run_until_complete, args=[send()], daemon=True).start()
done.wait(60)
_imp.release_lock()
sys.exit(not done.is_set())
"""


def test_a_channel_connects_and_closes_while_the_main_thread_holds_the_import_lock(broker):
    command = [sys.executable, "-c", CONNECT_WITH_THE_IMPORT_LOCK_HELD, broker.url]
    subprocess.run(command, check=True, timeout=110)

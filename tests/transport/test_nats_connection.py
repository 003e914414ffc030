import asyncio
import gc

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

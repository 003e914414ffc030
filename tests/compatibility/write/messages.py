"""A frame of each type that has gained keys, with all of them; and a receipt from NATS ingest."""

import asyncio
import struct

import nats

from collector.wire.frame import pack_frame
from tests.compatibility.described import describe
from tests.compatibility.samples import FRAMES, WRITER
from tests.support.nats import Broker
from tests.support.processes import Collector

_NEWS = [b"source of 16 ...", 7, True, False, b"storedid"]
_HEADS = {
    "hello": {"announces": True, "news": _NEWS},
    "data": {"counts": [3], "next": 1 << 20, "news": _NEWS},
    "ack": {
        "announces": True,
        "versions": [1, 2],
        "block_bytes": 1 << 20,
        "refused_blocks": [[3, 5, "too_large", "why"]],
        "commit": [8, WRITER + struct.pack("<qq", 2, 4)],
        "reader": [1, 2, 3],
    },
}


async def _ask_for_a_collector(url):
    async with await nats.connect(url) as connection:
        return (await connection.request("collector.ingest.fixtures", b"", 60)).data


def _receipt(scratch):
    with Broker(scratch / "broker") as broker:
        server = Collector(scratch, "null", url=f"{broker.url}?name=fixtures")
        try:
            server.start()
            return asyncio.run(_ask_for_a_collector(broker.url))
        finally:
            server.kill()


def write(out, scratch):
    heads = {kind: {"type": kind} | FRAMES[kind] | more for kind, more in _HEADS.items()}
    for kind, head in heads.items():
        (out / kind).write_bytes(pack_frame(head, [b"record"] if kind == "data" else []))
    (out / "receipt").write_bytes(receipt := _receipt(scratch))
    window = int.from_bytes(receipt[4:8], "little")  # as proto/nats.md has it
    return {"frames": {kind: describe(head) for kind, head in heads.items()}, "window": window}

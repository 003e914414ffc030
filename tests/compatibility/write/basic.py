"""The fixtures that every release has, at the top of its folder. They hold `samples.py`."""

import collector
from collector.spool.dead import DeadLetters, Letter
from collector.storage.filesystem import LOCAL
from collector.transport.nats.positions import pack_position, ranges_of
from collector.wire.chunks import cut
from collector.wire.codec import encode
from collector.wire.frame import pack_frame
from collector.wire.record import parse
from tests.compatibility.samples import EPISODES, FRAMES, LINK, SPANS, WRITER, compressible
from tests.compatibility.write.running import OWES_RECORDS, hide_source, keep_spool, run_in, serving
from tests.support.processes import free_url


def _messages(out):
    record = encode(EPISODES[0], WRITER, 1)
    messages = {"record": record, "record-zstd": encode(compressible(), WRITER, 2)}
    for kind, head in FRAMES.items():
        messages[kind] = pack_frame({"type": kind} | head, [b"record"] if kind == "data" else [])
    messages |= {"chunk-0": cut(LINK, record, 0, 100), "chunk-1": cut(LINK, record, 100, 1 << 20)}
    messages["position"] = pack_position(42, ranges_of(SPANS), 1 << 20)
    out.mkdir()
    for name, data in messages.items():
        (out / name).write_bytes(data)


def _collect(out, scratch):
    """Two folders that have everything, and a spool that still owes it to the sink `out`."""
    files = [f"{kind}:{out / kind}?name={kind}" for kind in ("arrow", "csv")]
    with serving(scratch, *files, f"{free_url()}?name=out") as server:
        with collector.Client(server.url) as client:
            for episode in EPISODES:
                client.forward(episode)
        assert server.stop() == OWES_RECORDS, server.log
    letter = Letter("out", "why", 1.8e9, parse(encode(EPISODES[0], WRITER, 1)))
    DeadLetters(LOCAL, server.spool).add(letter, 1 << 20)
    keep_spool(server, out / "spool")


def write(out, scratch):
    _collect(out, scratch)
    _messages(out / "wire")
    with serving(scratch / "importing", "null") as server:
        run_in(out, f"import folder arrow --to {server.url} --ledger ledger.imported")
    run_in(
        out,
        "shard arrow --out shards-parquet --shard-size 2",
        "shard arrow --out shards-jsonl --shard-size 2 --format jsonl",
        "frames arrow --field obs.pixels --out frames --offsets=-1 --size 4x4",
        "tensorize arrow --out tensors --object obs.enemies --size obs.enemies=2",
    )
    hide_source(out / "shards-parquet")
    hide_source(out / "shards-jsonl")

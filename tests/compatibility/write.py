"""Writes this release's fixtures, once: `python -m tests.compatibility.write`."""

import shutil
import sys
import tempfile
from pathlib import Path

import collector
from collector.spool.checkpoint import read_checkpoint
from collector.spool.dead import DeadLetters, Letter
from collector.stages.importing.log import ImportLog, key_of
from collector.storage.filesystem import LOCAL
from collector.transport.nats.positions import pack_position, ranges_of
from collector.wire.chunks import cut
from collector.wire.codec import encode
from collector.wire.frame import pack_frame
from collector.wire.record import parse
from tests.compatibility.samples import EPISODES, FRAMES, LINK, SPANS, WRITER, compressible
from tests.support.processes import Collector, free_url, run, wait_for

RELEASES = Path(__file__).parent / "releases"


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
    files = [f"{kind}:{out / kind}?roll-seconds=0.2&name={kind}" for kind in ("arrow", "csv")]
    server = Collector(scratch, *files, f"{free_url()}?name=out", args=["--drain-timeout", "3"])
    try:
        with collector.Client(server.start().url) as client:
            for episode in EPISODES:
                client.forward(episode)
        wait_for(lambda: read_checkpoint(LOCAL, server.spool).through == len(EPISODES))
        assert server.stop() == 3, server.log
    finally:
        server.kill()
    letter = Letter("out", "why", 1.8e9, parse(encode(EPISODES[0], WRITER, 1)))
    DeadLetters(LOCAL, server.spool).add(letter, 1 << 20)
    shutil.copytree(server.spool, out / "spool", ignore=shutil.ignore_patterns(".reserve"))


def write(out, scratch):
    _collect(out, scratch)
    _messages(out / "wire")
    for command in (
        "shard arrow --out shards-parquet --shard-size 2",
        "shard arrow --out shards-jsonl --shard-size 2 --format jsonl",
        "frames arrow --field obs.pixels --out frames --offsets=-1 --size 4x4",
        "tensorize arrow --out tensors --object obs.enemies --size obs.enemies=2",
    ):
        result = run(*command.split(), cwd=out)
        assert result.returncode == 0, result.stderr
    ledger = ImportLog(out / "ledger.imported")
    ledger.add(key_of(episode.id) for episode in EPISODES)
    ledger.close()


if __name__ == "__main__":
    if (release := RELEASES / collector.__version__).exists():
        sys.exit(f"{release} exists, and a release's fixtures never change")
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "out"), Path(folder))
        shutil.copytree(Path(folder, "out"), release)

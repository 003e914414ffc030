"""One run with every kind of value, in each format that a collector or a stage gives it."""

from copy import deepcopy
from unittest import mock

import collector
from collector.limits import KIB
from collector.spool.dead import DeadLetters, Letter
from collector.spool.segment import scan
from collector.storage.filesystem import LOCAL
from tests.compatibility.write.actors import LOSSY, record_every_kind
from tests.compatibility.write.running import OWES_RECORDS, hide_source, keep_spool, run_in, serving
from tests.support.processes import free_url


def _keep_records(out):
    """A file for each record that the clients sent. The one with video is a dead letter too."""
    segment = (out / "spool/000000000001.segment").read_bytes()
    (out / "records").mkdir()
    for number, found in enumerate(scan(1, segment).found):
        (out / f"records/{number:02}").write_bytes(found.record.data)
        if found.record.value("task_id", 0) == "cameras":
            letter = Letter("older", "it takes no video", 1.8e9, found.record)
            DeadLetters(LOCAL, out / "spool").add(letter, 1 << 20)


def _shard(out):
    """With limits so low that an episode of 64 KiB is stored as a large record."""
    with mock.patch.multiple(
        "collector.trajectory.large", LARGE_BYTES=32 * KIB, PART_BYTES=32 * KIB
    ):
        for kind in ("parquet", "jsonl"):
            collector.shard(out / "arrow", out / f"shards-{kind}", format=kind, index_format=kind)
            hide_source(out / f"shards-{kind}")


def _as_csv_keeps(episodes):
    kept = deepcopy(episodes)
    for name in LOSSY:
        del kept["cameras"]["steps"][repr(name)]
    for name in ("changed-words", "zstd", "hevc"):
        kept[name]["steps"] = {}
    return kept


def write(out, scratch):
    arrow, csv = f"arrow:{out}/arrow?name=arrow", f"csv:{out}/csv?name=csv&max-field-values=1024"
    with serving(scratch, arrow, csv, f"{free_url()}?name=out") as server:
        episodes, rollout = record_every_kind(server.url)
        assert server.stop() == OWES_RECORDS, server.log
    keep_spool(server, out / "spool")
    _keep_records(out)
    _shard(out)
    with serving(scratch / "importing", "null") as server:
        run_in(out, f"import folder arrow --to {server.url} --ledger ledger.imported")
    run_in(
        out,
        "frames arrow --field front --field top --out frames --offsets=-1 --size 16x32",
        "export parquet arrow --out export --exclude screen",
    )
    cameras = [episodes["cameras"]["steps"][repr(name)] for name in ("front", "top")]
    return {
        "episodes": episodes,
        "csv": _as_csv_keeps(episodes),
        "rollout": rollout,
        "dead_letter": "cameras",
        "large_record": "changed-words",
        "frames": {"cameras": ["front", "top"], "last_sample": [each[-2] for each in cameras]},
    }

# mypy: allow-untyped-calls
"""The S3 sink, beside bare puts and the bare disk moving the same bytes.

Every case gets a new MinIO on loopback, and where it has one a new collector. The cases take turns,
and the table has the median of the rounds. The bytes do not compress. The bare cases move them in
pieces as large as the sink's objects, one at a time, as the sink does.
"""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from obstore.store import S3Store

from benchmarks.nats import DISK, act, disk, measure
from benchmarks.pipeline import commit
from collector.limits import KIB, MIB
from collector.sinks.bucket import BucketOptions
from tests.support.minio import BUCKET, HOW_TO_GET, Minio, minio_program
from tests.support.processes import Collector, wait_for

BARE = "bare puts"
_OBJECT_BYTES = BucketOptions().roll_bytes


def joined(blobs: list[bytes]) -> list[bytes]:
    count = _OBJECT_BYTES // len(blobs[0])
    return [b"".join(blobs[at : at + count]) for at in range(0, len(blobs), count)]


def bare(folder: Path, blobs: list[bytes]) -> float:
    with Minio(folder):
        store, objects = S3Store(BUCKET, client_options={"allow_http": True}), joined(blobs)
        start = time.perf_counter()
        for number, data in enumerate(objects):
            store.put(f"a/{number}", data, mode="create")
        return time.perf_counter() - start


@contextmanager
def serving(folder: Path, bucket: str, count: int) -> Iterator[Collector]:
    """Afterwards, the bucket must have `count` trajectories, and the one that `act` adds."""
    with Minio(folder / "minio") as minio:
        service = Collector(folder, args=["--config", point_at(folder, bucket)])
        try:
            yield service.start()
        finally:
            service.kill()
        assert minio.dataset("a").count_rows() == count + 1


def point_at(folder: Path, bucket: str) -> Path:
    path = folder / "settings.toml"
    path.write_text(f'sink = ["arrow:s3://{bucket}/a"]\ndrain_timeout = 600\n')
    return path


def from_spool(folder: Path, blobs: list[bytes]) -> float:
    """The spool fills while the sink names a missing bucket. The time runs from the reload."""
    with serving(folder, "missing", len(blobs)) as service:
        act(service.url, blobs)
        point_at(folder, BUCKET)
        start = time.monotonic()
        service.process.send_signal(signal.SIGHUP)
        wait_for(lambda: BUCKET in service.status()["sinks"][0]["name"])
        return commit(service) - start


def from_actor(folder: Path, blobs: list[bytes]) -> float:
    with serving(folder, BUCKET, len(blobs)) as service:
        start = act(service.url, blobs)
        commit(service)
        return time.perf_counter() - start


CASES: dict[str, Callable[[Path, list[bytes]], float]] = {
    DISK: lambda folder, blobs: disk(folder, joined(blobs)),
    BARE: bare,
    "spool > bucket": from_spool,
    "actor > collector > bucket": from_actor,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not minio_program():
        sys.exit(HOW_TO_GET)
    workloads = [(MIB, 4)] if arguments.tiny else [(MIB, 1024), (20 * KIB, 25_000)]
    for size, count in workloads:
        measure(CASES, (DISK, BARE), size, count, 1 if arguments.tiny else arguments.rounds)


if __name__ == "__main__":
    main()

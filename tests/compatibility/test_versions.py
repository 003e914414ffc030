"""Each version that the source writes has a fixture, and a later version is refused by name."""

import json
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import collector
from collector.dataset import index_cache
from collector.errors import BadMessage, NewerFormat
from collector.formats.bucket import check_version
from collector.host import Host
from collector.sinks.staging import StagingFolder
from collector.spool.dead import DeadLetters
from collector.spool.recovery import recover
from collector.stages.importing.log import ImportLog
from collector.stages.parquet import rows as export_rows
from collector.stages.state import StageDatabase
from collector.stages.tensorize import check as tensors
from collector.storage.filesystem import LOCAL
from collector.storage.object_store import BucketUrl
from collector.transport.nats.commits import parse_commit
from collector.transport.nats.positions import parse_position
from collector.wire.chunks import parse_chunk
from collector.wire.frame import parse_frame
from collector.wire.record import parse
from tests.compatibility.fixtures import RELEASES, files_in
from tests.compatibility.samples import episode
from tests.support.buckets import URL
from tests.support.folders import write
from tests.support.processes import free_url

_PACKAGE = Path(collector.__file__).parent
_DEFINITION = re.compile(r"^((?:LATEST_|SCHEMA_)?VERSION(?= = )|FORMAT(?= = FolderFormat))", re.M)


def _read(name):
    return lambda top: list(collector.read(top / name))


def _parse(parser, name, *args):
    return lambda top: parser((top / name).read_bytes(), *args)


def _recover(top):
    recover(LOCAL, top / "recording/spool")


def _letters(top):
    letters = DeadLetters(LOCAL, top / "recording/spool")
    list(map(letters.read, letters.paths()))


def _records(top):
    for path in files_in(top / "recording/records"):
        parse(path.read_bytes())


def _bucket(top):
    def read(name, *_):
        return (top / "bucket/objects" / name).read_bytes()

    check_version(SimpleNamespace(url=URL, read=read))


def _staging(top):
    StagingFolder(top / "bucket/spool", BucketUrl.parse(URL), Host()).check()


def _resume(top):
    state = json.loads((top / "training/zmq/saved.json").read_bytes())
    collector.subscribe(free_url(), checkpointed=True, resume=state).close()


# Each version's constant, and a way to read a fixture that has that version.
_READERS = [
    ("spool.segment.VERSION", _recover),
    ("spool.checkpoint.VERSION", _recover),
    ("spool.dead.VERSION", _letters),
    ("sinks.staging.VERSION", _staging),
    ("feed.state.VERSION", _resume),
    ("formats.bucket.VERSION", _bucket),
    ("formats.checksums.LATEST_VERSION", _read("recording/arrow")),
    ("formats.checksums.LATEST_VERSION", _read("recording/csv")),
    ("formats.arrow.table.LATEST_VERSION", _read("recording/arrow")),
    ("formats.folder.listing.VERSION", _read("recording/arrow")),
    ("formats.folder.journal.VERSION", _read("compacting/arrow")),
    ("formats.shards.manifest.SCHEMA_VERSION", _read("recording/shards-parquet")),
    ("formats.shards.parquet.SCHEMA_VERSION", _read("recording/shards-parquet")),
    ("formats.shards.jsonl.LATEST_VERSION", _read("recording/shards-jsonl")),
    ("stages.state.VERSION", lambda top: StageDatabase(top / "stages/shards").__enter__()),
    ("stages.frames.cache.FORMAT", lambda top: collector.FrameCache(top / "recording/frames")),
    ("stages.tensorize.check.FORMAT", lambda top: tensors.inspect(top / "tensors")),
    ("stages.importing.log.VERSION", lambda top: ImportLog(top / "recording/ledger.imported")),
    ("transport.nats.positions.VERSION", _parse(parse_position, "training/nats/position", "")),
    ("transport.nats.commits.VERSION", _parse(parse_commit, "training/nats/commit", "")),
    ("wire.record.VERSION", _records),
    ("wire.frame.VERSION", _parse(parse_frame, "messages/hello")),
    ("wire.chunks.VERSION", _parse(parse_chunk, "wire/chunk-0")),
]
_NOT_IN_READERS = {
    "formats.rows.LATEST_VERSION",  # it is there under the modules that import it
    "formats.shards.SCHEMA_VERSION",  # likewise
    "formats.annotations.VERSION",  # the version of files in which annotations first appear
    "dataset.index_cache.VERSION",  # an index of another version is simply made again
    "stages.parquet.rows.VERSION",  # nothing of ours reads it, so it has a test of its own
}


def test_every_version_in_the_source_is_listed_here():
    defined = set()
    for path in _PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(_PACKAGE).with_suffix("").parts)
        names = _DEFINITION.findall(path.read_text())
        defined |= {f"{module.removesuffix('.__init__')}.{name}" for name in names}
    unlisted = defined - {constant for constant, _ in _READERS}
    assert unlisted == _NOT_IN_READERS, "a new format needs a fixture, and a line in _READERS"


@pytest.mark.parametrize("stored", [collector.__version__], indirect=True)
@pytest.mark.parametrize(("constant", "read"), _READERS, ids=[name for name, _ in _READERS])
def test_a_reader_one_version_behind_refuses_this_releases_fixture(
    stored, constant, read, monkeypatch
):
    """If nothing is raised, a version has risen and no fixture has it: make a new release's."""
    *path, attribute = constant.split(".")
    module = import_module(".".join(["collector", *path]))
    known = getattr(module, attribute)
    version = known if type(known) is int else known.version
    behind = version - 1 if type(known) is int else replace(known, version=version - 1)
    monkeypatch.setattr(module, attribute, behind)
    with pytest.raises(
        BadMessage if path[0] == "wire" else NewerFormat, match=f"version {version}"
    ):
        read(stored)


def test_this_releases_parquet_export_has_the_version_that_is_written():
    export = pq.read_table(RELEASES / collector.__version__ / "recording/export")
    assert json.loads(export.schema.metadata[b"collector.export"])["version"] == export_rows.VERSION


def test_an_index_of_another_version_is_made_again(tmp_path, monkeypatch):
    folder = write(tmp_path, [episode(0)])
    file = index_cache.path_of(key := str(folder.resolve()))
    with monkeypatch.context() as later:
        later.setattr(index_cache, "VERSION", index_cache.VERSION + 1)
        index_cache.save(key, {"what": "only a later release understands"})
        index_cache.path_of(key).rename(file)
    assert collector.Dataset(folder).index["id"].to_pylist() == ["episode-0"]
    assert b"later release" not in file.read_bytes()

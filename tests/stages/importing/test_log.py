from contextlib import closing

import pytest

from collector.errors import CollectorError, NewerFormat
from collector.stages.importing import log as ledger
from collector.stages.importing.log import ImportLog, key_of
from collector.trajectory.annotations import Annotation
from tests.support.processes import run

pytestmark = pytest.mark.usefixtures("private_folders")

A, B, C = map(key_of, "abc")


@pytest.fixture
def path(tmp_path):
    made = tmp_path / "one.imported"
    with closing(ImportLog(made)) as book:
        book.add([A, B])
    return made


def test_verify_finds_every_flipped_bit(path):
    data = path.read_bytes()
    assert run("verify", path).returncode == 0
    for bit in range(8 * len(data)):
        path.unlink()  # ext4 syncs a file that is overwritten
        path.write_bytes((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)))
        assert ledger.verify(path)
    assert run("verify", path).returncode == 1


def test_a_torn_entry_is_forgotten_and_later_ones_are_kept(path):
    path.write_bytes(path.read_bytes()[:-5])
    with closing(ImportLog(path)) as book:
        book.add([C])
    with closing(ImportLog(path)) as book:
        assert book.keys == {A, C}


def test_inspect_tells_annotations_from_episodes(path):
    notes = [Annotation(1, b"j" * 16, seq, "a", {"reward": 1}) for seq in range(3)]
    with closing(ImportLog(path)) as book:
        book.add(map(ledger.key_of_annotation, notes))
    assert ledger.inspect(path) == {"format": "import ledger", "episodes": 2, "annotations": 3}


def test_one_import_holds_it_at_a_time(path):
    with closing(ImportLog(path)), pytest.raises(CollectorError, match="another import"):
        ImportLog(path)


def test_a_newer_version_is_refused_by_name(path, monkeypatch):
    monkeypatch.setattr(ledger, "VERSION", 0)
    with pytest.raises(NewerFormat, match="format version 1"):
        ImportLog(path)

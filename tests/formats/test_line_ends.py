"""Our own text files, after Git or an editor on Windows has changed their line ends."""

import shutil
from pathlib import Path

import pytest

import collector
from tests.support.folders import committed_files, write
from tests.support.processes import run
from tests.support.trajectories import assert_same, simple

RELEASE = Path(__file__).parents[1] / "compatibility" / "releases" / "0.1.0"
CAUSE = "its line ends were changed to CRLF"


def to_crlf(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def test_the_csv_sinks_file_names_the_cause_and_the_remedy_works(tmp_path):
    (path,) = committed_files(write(tmp_path / "data", [simple()], "csv"))
    to_crlf(path)
    for source in (path, path.parent):
        with pytest.raises(collector.DamagedData, match=f"^{path}: {CAUSE}"):
            list(collector.read(source))
    for command in ("inspect", "verify"):
        done = run(command, path.parent)
        assert (done.returncode, f"{path}: {CAUSE}" in done.stdout + done.stderr) == (1, True)
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    assert_same(list(collector.read(path.parent)), [simple()])


@pytest.mark.parametrize(
    ("folder", "file", "alone"),
    [
        ("shards-jsonl", "manifest.json", False),
        ("shards-jsonl", "shards/shard_000000.jsonl", True),
        ("tensors", "tensors.json", False),
    ],
)
def test_the_stages_text_files_name_it_too(tmp_path, folder, file, alone):
    copy = Path(shutil.copytree(RELEASE / folder, tmp_path / folder))
    to_crlf(copy / file)
    done = run("verify", copy / file if alone else copy)
    assert done.returncode == 1
    assert f"{copy / file}: {CAUSE}" in done.stdout + done.stderr

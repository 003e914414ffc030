"""Damage is found, named and never read as data; `inspect` and `verify` as commands."""

import json

import pyarrow as pa
import pytest

import collector
from collector.dataset.check import verify
from collector.errors import DamagedData, NewerFormat
from collector.formats.folder import listing as folder
from collector.formats.rows import FileRow
from collector.trajectory import Trajectory, split
from tests.support.folders import KINDS, committed_files, flip_bit, parse_file, write
from tests.support.processes import run
from tests.support.trajectories import every_kind, simple


@pytest.mark.parametrize("kind", KINDS)
def test_every_flipped_bit_and_every_cut_of_a_file_is_found(tmp_path, kind):
    (path,) = committed_files(write(tmp_path, [simple(steps=2)], kind))
    sound = path.read_bytes()
    for offset in range(len(sound)):
        # Every bit near the end, where the checksums and the sizes that lead to them are.
        bits = range(8) if offset > len(sound) - 200 else [offset % 8]
        flips = [bytes([sound[offset] ^ 1 << bit]) + sound[offset + 1 :] for bit in bits]
        for rest in (*flips, b""):
            with pytest.raises(DamagedData, match=f"{path.name} is damaged"):
                parse_file(path.name, sound[:offset] + rest)


def test_every_flipped_bit_of_the_commit_record_is_found(tmp_path):
    record = write(tmp_path, [simple()]) / "_commit"
    for offset in range(record.stat().st_size):
        flip_bit(record, offset, offset % 8)
        assert verify(tmp_path) == [f"{record} is damaged: it does not match its checksum"]
        flip_bit(record, offset, offset % 8)
    assert verify(tmp_path) == []


@pytest.mark.parametrize("kind", KINDS)
def test_read_gives_what_is_sound_and_then_names_the_damaged_file(tmp_path, kind):
    write(write(tmp_path, [simple(0)], kind), [simple(1, steps=2000)], kind)
    second = committed_files(tmp_path)[1]
    flip_bit(second, second.stat().st_size // 2)
    reader = collector.read(tmp_path)
    assert next(reader).id == "actor-0"
    with pytest.raises(DamagedData, match=second.name):
        next(reader)


def test_missing_files_are_found(tmp_path):
    for number in range(5):
        write(tmp_path, [simple(number), every_kind(str(number))])
    files = committed_files(tmp_path)
    for path in (*files[:4], files[5], *files[8:]):
        path.unlink()
    assert [line.removeprefix(f"{tmp_path} is missing ") for line in verify(tmp_path)] == [
        "the files of commits 1 to 2",
        "1 of the 2 files of commit 3",
        "the files of commit 5",
    ]
    (tmp_path / "_commit").unlink()
    assert f"{tmp_path}/_commit is missing" in verify(tmp_path)


@pytest.mark.parametrize(
    ("newer", "kind"), [("file", "arrow"), ("file", "csv"), ("folder", "arrow")]
)
def test_a_newer_version_is_refused_by_name(tmp_path, monkeypatch, newer, kind):
    with monkeypatch.context() as later:
        if newer == "file":
            later.setattr(FileRow.of(simple()).file_schema, "version", 9)
        else:
            later.setattr(folder, "VERSION", 9)
        write(tmp_path, [simple()], kind)
    with pytest.raises(NewerFormat, match=f"{tmp_path}.* has format version 9"):
        list(collector.read(tmp_path))


def test_another_programs_files_are_not_taken_for_ours(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    with pa.ipc.new_file(tmp_path / "other.arrow", pa.schema({"a": pa.int8()})):
        pass
    for kind in KINDS:
        with pytest.raises(DamagedData, match="another program"):
            list(collector.read(tmp_path / f"other.{kind}"))


def test_verify_exits_1_on_damage_and_2_on_a_wrong_path(tmp_path):
    (path,) = committed_files(write(tmp_path / "data", [simple()], "csv"))
    assert run("verify", path.parent).returncode == 0
    flip_bit(path, 300)
    result = run("verify", path.parent, "--json")
    assert result.returncode == 1
    (line,) = json.loads(result.stdout)["damage"]
    assert line.startswith(f"{path} is damaged")
    result = run("verify", tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"did you mean {path.parent}?" in result.stderr


def test_inspect_counts_episodes_and_keeps_names_off_the_terminal(tmp_path):
    loud = Trajectory(id="x", actor_id="\x1b[2J", steps={"\x1b[2J": simple().steps["reward"]})
    unfinished = next(split(simple(2, steps=40), 256))
    write(tmp_path, [simple(0), *split(simple(1, steps=40), 256), unfinished, loud])
    report = json.loads(run("inspect", tmp_path, "--json").stdout)
    counts = [report[key] for key in ("episodes", "steps", "parts", "unfinished", "interrupted")]
    assert counts == [3, 50, 7, 1, 0]
    assert report["actors"]["actor"] == {"episodes": 2, "steps": 45}
    assert report["fields"]["obs"] == report["final"]["obs"] == "float32[3]"
    assert report["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.arrow"))
    text = run("inspect", tmp_path).stdout
    assert "actor: 2 episodes, 45 steps" in text
    assert "\x1b" not in text

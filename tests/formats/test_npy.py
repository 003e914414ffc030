import os
import threading
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from collector.errors import DamagedData, NewerFormat, UsageError
from collector.formats.npy import ArrayWriter, FolderFormat, open_array

FORMAT = FolderFormat("things", 1, ("a.npy",))


def build(folder, values=(1, 2, 3), form=FORMAT):
    with form.locked(folder) as replacement:
        replacement.draft.mkdir()
        writer = ArrayWriter(replacement.draft / "a.npy", np.int16)
        writer.append(np.array(values, np.int16))
        writer.finish()
        description = form.describe(replacement.draft, ["a.npy"], {"key": "é"})
        replacement.install()
        return description


def test_rows_written_in_any_order_and_by_a_second_writer_load_in_numpy(tmp_path):
    path, rows = tmp_path / "a.npy", np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    writer = ArrayWriter(path, np.float32, (2, 3))
    writer.write(2, rows[2:].transpose(0, 2, 1))
    with closing(ArrayWriter(path, np.float32, (2, 3), resume=True)) as other:
        other.write(0, rows[:2].transpose(0, 2, 1))
    writer.finish(5)
    loaded = np.load(path, mmap_mode="r")
    assert np.array_equal(loaded[:4], rows.transpose(0, 2, 1))
    assert not loaded[4].any()


@pytest.mark.parametrize("dtype", [bool, "U3", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("shape", [(0, 2), (2, 0), (3,)])
def test_every_type_and_empty_shape_can_be_mapped(tmp_path, dtype, shape):
    rows = np.ones(shape, dtype)
    writer = ArrayWriter(tmp_path / "a.npy", dtype, shape[1:])
    writer.append(rows)
    writer.finish()
    loaded = open_array(tmp_path / "a.npy")
    assert (loaded.shape, loaded.tobytes()) == (shape, rows.tobytes())


def test_an_unfinished_array_does_not_open(tmp_path):
    with closing(ArrayWriter(tmp_path / "a.npy", np.int64)) as writer:
        writer.append(np.arange(3))
    with pytest.raises(DamagedData, match=r"a\.npy"):
        open_array(tmp_path / "a.npy")


def test_a_rebuild_leaves_an_open_map_as_it_was(tmp_path):
    build(tmp_path)
    before = open_array(tmp_path / "a.npy")
    build(tmp_path, [9])
    assert (before.tolist(), open_array(tmp_path / "a.npy").tolist()) == ([1, 2, 3], [9])


@pytest.mark.parametrize("name", ["a.npy", "things.json"])
def test_every_flipped_bit_is_found(tmp_path, name):
    description = build(tmp_path)
    assert (FORMAT.verify(tmp_path), FORMAT.intact(tmp_path)) == ([], description)
    sound = (tmp_path / name).read_bytes()
    with open(tmp_path / name, "r+b", buffering=0) as file:
        for place, byte in enumerate(sound):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), place)
                [problem] = FORMAT.verify(tmp_path)
                assert name in problem
            os.pwrite(file.fileno(), bytes([byte]), place)


@pytest.mark.parametrize(
    "harm",
    [os.unlink, lambda p: os.truncate(p, 130), lambda p: p.write_bytes(p.read_bytes()[::-1])],
)
def test_a_folder_changed_since_its_build_is_not_reused(tmp_path, harm):
    build(tmp_path)
    harm(tmp_path / "a.npy")
    assert FORMAT.intact(tmp_path) is None


def test_unfinished_foreign_and_newer_folders_are_told_apart(tmp_path):
    with pytest.raises(UsageError, match="not a folder of things"):
        FORMAT.read(tmp_path)
    build(tmp_path, form=FolderFormat("things", 2))
    with pytest.raises(NewerFormat, match="version 2"):
        FORMAT.intact(tmp_path)
    (tmp_path / "things.json").unlink()
    assert FORMAT.recognises(tmp_path)
    assert FORMAT.intact(tmp_path) is None
    assert "has not finished" in FORMAT.verify(tmp_path)[0]


def test_a_second_builder_waits_for_the_first(tmp_path):
    second = threading.Thread(target=build, args=[tmp_path])
    with FORMAT.locked(tmp_path):
        second.start()
        second.join(0.2)
        assert not (tmp_path / "a.npy").exists()
    second.join()
    assert FORMAT.verify(tmp_path) == []

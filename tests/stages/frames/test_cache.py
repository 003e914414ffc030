import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from collector import FrameCache
from collector.errors import CollectorError, NewerFormat, UsageError
from collector.stages.frames import check
from collector.stages.frames.cache import FILES
from tests.support.processes import run
from tests.support.videos import number_in


@pytest.fixture
def cache(build):
    rows = [("a.mp4", n, n, "" if n % 2 else "jump", "" if n % 3 else 0.5) for n in range(10)]
    return build(rows[::-1], "video,time,n,move,score")


def test_a_sample(cache):
    sample = cache[np.int64(-3)]
    assert {
        key: (value.dtype, value.shape) for key, value in sample.items() if key != "labels"
    } == {
        "rgb": (np.uint8, (4, 3, 16, 128)),
        "mask": (bool, (4,)),
        "frame_index": (np.int64, (4,)),
    }
    assert sample["labels"]["n"] == 2
    sample["rgb"][:] = sample["frame_index"][:] = 0
    assert [number_in(rgb) for rgb in cache[7]["rgb"]] == cache[7]["frame_index"].tolist()
    with pytest.raises(IndexError):
        cache[10]


def test_each_distinct_frame_is_stored_once(cache):
    stored = [number_in(rgb) for rgb in np.load(cache.path / "frames.npy", mmap_mode="r")]
    assert stored == sorted({n for sample in cache for n in sample["frame_index"]} - {-1})


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loader_with_workers_batches_it(cache, start):
    loader = torch.utils.data.DataLoader(cache, 4, num_workers=1, multiprocessing_context=start)
    batches = list(loader)
    assert torch.cat([b["labels"]["n"] for b in batches]).tolist() == list(range(9, -1, -1))
    assert np.array_equal(torch.cat([b["rgb"] for b in batches]), [s["rgb"] for s in cache])


def test_a_rebuild_changes_nothing_under_a_reader(cache, build):
    build([("a.mp4", 3)])
    assert number_in(cache[0]["rgb"][-1]) == 142
    with pytest.raises(CollectorError, match="rebuilt while in use"):
        copy.copy(cache)


def test_reading_needs_no_extra_and_building_names_it(cache, videos):
    program = f"""
import sys
sys.modules.update(av=None, torch=None, PIL=None)
import collector
from collector.cli.main import main
from collector.stages.frames.contact_sheet import draw_contact_sheet
draw_contact_sheet({str(cache.path)!r}, "sheet.png")
print(collector.FrameCache({str(cache.path)!r})[0]["frame_index"])
sys.argv = "collector frames --samples samples.csv --videos videos --out other".split()
main()
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=videos.parent, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "[114 130 138 142]\n")
    assert "rl-collector[video]" in result.stderr


@pytest.mark.parametrize("name", [*FILES, "frames.json"])
def test_verify_finds_a_flipped_bit(cache, name):
    assert check.verify(cache.path) == []
    data = bytearray((cache.path / name).read_bytes())
    data[len(data) * 3 // 4] ^= 1
    (cache.path / name).write_bytes(data)
    (line,) = check.verify(cache.path)
    assert name in line


def test_a_later_format_and_another_folder_are_refused(cache, videos):
    description = cache.path / "frames.json"
    description.write_text(description.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(NewerFormat):
        FrameCache(cache.path)
    with pytest.raises(UsageError, match=r"no frames\.json"):
        FrameCache(videos)


def test_inspect_shows_the_audit_and_draws_a_contact_sheet(cache, tmp_path):
    result = run("inspect", cache.path, "--contact-sheet", tmp_path / "sheet.png")
    assert "kept: 10" in result.stdout, result.stderr
    sheet = np.asarray(Image.open(tmp_path / "sheet.png")).transpose(2, 0, 1)
    tiles = [sheet[:, 34:50, left : left + 128] for left in range(6, 540, 134)]
    assert np.array_equal(tiles, cache[0]["rgb"])

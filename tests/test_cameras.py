"""Lossy fields through a real collector, files and stages. Each frame shows its own number."""

import io
import json
import os
import random
import subprocess
import sys
from contextlib import closing

import av
import numpy as np
import pyarrow.dataset
import pytest
import torch

import collector
from collector.errors import BadMessage
from collector.stages.view import view
from collector.stages.view.recording import Recording
from collector.trajectory import split
from collector.wire.codec import decode, encode
from collector.wire.record import assemble, parse
from tests.support.folders import write
from tests.support.processes import run, wait_for
from tests.support.recordings import pixels, rows
from tests.support.videos import lossy_episode, number_in, numbered, shown


@pytest.fixture
def without_pyav(tmp_path):
    """The environment of a process that cannot import it."""
    (folder := tmp_path / "hidden").mkdir()
    (folder / "av.py").write_text("raise ModuleNotFoundError('no av', name='av')")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


@pytest.fixture
def folder(tmp_path):
    """Two episodes whose parts are cut between keyframes, and are interleaved."""
    first, second = (split(lossy_episode(range(n, n + 30), id=str(n)), 900) for n in (0, 100))
    parts = sorted([*first, *second], key=lambda part: part.first_step)
    assert len(parts) > 4
    return write(tmp_path / "data", parts)


def front_of(episode):
    return episode.steps["obs"]["front"]


def test_frames_come_back_at_their_steps_across_parts_flushes_and_ten_kills(serve, without_pyav):
    served = serve("arrow:out?roll-seconds=0.02", env=without_pyav)
    lossy, chance, count = {"front": "h264", "wrist": "jpeg"}, random.Random(0), 0
    with collector.Client(served.url, lossy=lossy, part_bytes=14 * numbered(0).nbytes) as client:
        episodes = [client.episode() for _ in range(3)]

        def record(steps, may_flush):
            nonlocal count
            for _ in range(steps):
                episode = episodes[which := chance.randrange(3)]
                episode.step(front=numbered(count), wrist=numbered(count + 7), n=count)
                count += 1
                if chance.random() < 0.02:
                    episode.end()
                    episodes[which] = client.episode()
                elif may_flush and chance.random() < 0.03:
                    client.flush(60)

        for _ in range(10):
            record(chance.randrange(50, 150), may_flush=True)
            served.kill()
            record(30, may_flush=False)
            served.start()
    assert served.stop() == 0
    found = []
    for episode in collector.read(served.folder / "out"):
        numbers, front = episode.steps["n"].tolist(), episode.steps["front"]
        assert front.codec == "h264"
        assert shown(front) == shown(front[t] for t in range(len(front))) == numbers
        assert shown(episode.steps["wrist"]) == [number + 7 for number in numbers]
        found += numbers
    assert sorted(found) == list(range(count))


ACTOR = """
import os, sys, collector
from tests.support.videos import numbered
client = collector.Client(sys.argv[1], lossy={"front": "h264"})
episode = client.episode()
for t in range(25):
    episode.step(front=numbered(t))
    if t in (5, 18):
        client.flush()
os.kill(os.getpid(), 9)
"""


def test_a_killed_actors_flushed_steps_are_a_video_and_csv_counts_what_it_leaves_out(serve):
    served = serve("arrow:out", "csv:table?roll-seconds=0.02")
    assert subprocess.run([sys.executable, "-c", ACTOR, served.url]).returncode == -9
    wait_for(lambda: "fields_left_out" in json.dumps(served.status()))
    assert served.stop() == 0
    (episode,) = collector.read(served.folder / "out", unfinished=True)
    assert shown(episode.steps["front"]) == list(range(19))
    (table,) = collector.read(served.folder / "table", unfinished=True)
    assert (len(table), table.steps) == (19, {})
    report = json.loads(run("inspect", served.folder / "table", "--json").stdout)
    assert report["left_out"] == ["front"]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_shards_keep_the_packets_and_need_no_codec(folder, tmp_path, without_pyav, format):
    env, out = os.environ | without_pyav, tmp_path / "shards"
    assert run("shard", folder, "--out", out, "--format", format, env=env).returncode == 0
    for path in (folder, out):
        assert run("verify", path, env=env).returncode == 0
        report = json.loads(run("inspect", path, "--json", env=env).stdout)
        assert report["lossy"] == {"obs.front": "h264"}
    stored = {episode.id: front_of(episode) for episode in collector.read(out)}
    assert shown(stored["100"]) == list(range(100, 130))
    assert stored["0"].packets() == front_of(lossy_episode(range(30))).packets()


def test_a_reader_without_pyav_is_told_so_only_when_it_asks_for_an_image(folder, without_pyav):
    script = f"import collector\ne = next(iter(collector.read({str(folder)!r})))\n"
    script += "print(e.steps['obs']['front'][3:9].shape)\ne.steps['obs']['front'][3]"
    options = {"env": os.environ | without_pyav, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stdout == "(6, 16, 128, 3)\n"
    assert done.stderr.endswith("run pip install 'rl-collector[video]'\n")


def test_other_tools_open_a_row_of_an_arrow_file(tmp_path):
    folder = write(tmp_path / "data", [lossy_episode(range(9))])
    (row,) = pyarrow.dataset.dataset(folder, format="arrow").to_table().to_pylist()
    with av.open(io.BytesIO(b"".join(row["obs.front"]))) as file:
        assert shown(f.to_ndarray(format="rgb24") for f in file.decode(video=0)) == row["t"]
    assert row["obs.front:table"][8:12] == [4, 4, 4, 5]


def test_a_record_whose_table_is_wrong_is_refused_when_it_is_decoded():
    record = parse(encode(lossy_episode(range(3))))
    body = bytearray(record.data[record.body_start :])
    body[8] = 3  # the first step's packet
    with pytest.raises(BadMessage, match=r"field 'obs.front'.*do not fit"):
        decode(parse(assemble(record.header, [body], record.version)))


def test_the_torch_datasets_give_tensors_of_images(folder):
    def batches(dataset):
        return list(torch.utils.data.DataLoader(dataset, 64, collate_fn=collector.torch.collate))

    (batch,) = batches(collector.torch.EpisodeDataset(folder))
    assert [shown(row.numpy()) for row in batch["obs"]["front"]] == batch["t"].tolist()
    (batch,) = batches(collector.torch.TransitionDataset(folder, next_fields=()))
    assert shown(batch["obs"]["front"].numpy()) == batch["t"].tolist()
    (batch,) = batches(collector.torch.WindowDataset(folder, 5))
    assert [shown(row.numpy()) for row in batch["obs"]["front"]] == batch["t"].tolist()


def test_a_dataset_gives_episodes_and_windows_that_are_still_encoded(folder):
    data = collector.Dataset(folder)
    assert shown(front_of(data.get("100"))) == list(range(100, 130))
    window = front_of(data.window("100", 7, 18))
    assert (window.codec, shown(window)) == ("h264", list(range(107, 125)))


@pytest.mark.parametrize("workers", [0, 2])
def test_step_dataset_gives_each_steps_images_also_beside_exact_ones(folder, tmp_path, workers):
    exact = lossy_episode(range(200, 230), id="exact")
    exact.steps["obs"]["front"] = np.asarray(front_of(exact))
    stored = [write(tmp_path / "exact", [exact]), folder]
    steps = collector.torch.StepDataset(stored[:: 1 if workers else -1], {"obs.front": [-5, -1, 0]})
    assert len(steps) == 90
    for batch in torch.utils.data.DataLoader(steps, 32, shuffle=True, num_workers=workers):
        for images, t in zip(batch["obs"]["front"].numpy(), batch["t"].tolist(), strict=True):
            assert shown(images) == [t + n if t % 100 + n >= 0 else 0 for n in (-5, -1, 0)]


def test_a_slower_camera_is_masked_where_it_has_no_image(tmp_path, caplog):
    want = [None, None, 2, None, 4, None]
    with collector.serve(tmp_path), collector.Client(lossy={"front": "h264"}, part_bytes=7000) as c:
        c.publish({"front": [number and numbered(number) for number in want]})
    (episode,) = collector.read(tmp_path)
    assert (episode.steps["front"].codec, shown(episode.steps["front"])) == ("h264", want)
    whole = collector.torch.collate([episode])
    steps = collector.torch.StepDataset(tmp_path)[list(range(6))]
    assert "slower" not in caplog.text
    for images, masks in [
        (whole["front"][0], whole.masks["front"][0]),
        (steps["front"], steps.masks["front"]),
    ]:
        assert (
            shown(i.numpy() if m.any() else None for i, m in zip(images, masks, strict=True))
            == want
        )


def test_frames_takes_a_lossy_field(folder, tmp_path):
    out = tmp_path / "cache"
    done = run(
        "frames",
        folder,
        "--field",
        "obs.front",
        "--offsets=0",
        "--allow-current-frame",
        "--size=16x128",
        "--out",
        out,
    )
    assert done.returncode == 0, done.stderr
    samples = list(collector.FrameCache(out))
    assert [number_in(s["rgb"][0]) for s in samples] == [s["labels"]["t"] for s in samples]
    assert len(samples) == 60


def test_view_shows_each_image_at_its_step(tmp_path):
    episode = lossy_episode(range(6))
    with closing(Recording("test", save=(file := tmp_path / "v.rrd"))) as recording:
        view([episode], recording)
    found = rows(file)["/steps/actor/obs/front"]
    assert shown(map(pixels, found)) == [row["step"] for row in found] == list(np.arange(6))


def test_inspect_names_every_codec_of_a_field(tmp_path):
    episodes = [lossy_episode(range(3), codec, id=codec) for codec in ("jpeg", "h264")]
    collector.shard(episodes, tmp_path / "shards")
    for path in (write(tmp_path / "data", episodes), tmp_path / "shards"):
        report = json.loads(run("inspect", path, "--json").stdout)
        assert report["lossy"] == {"obs.front": "h264 or jpeg"}

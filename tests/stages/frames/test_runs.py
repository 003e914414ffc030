"""Workers, reuse, resuming and the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from collector import FrameCache
from collector.errors import CollectorError, UsageError
from collector.stages.frames import check
from collector.stages.frames.cache import FILES
from collector.video.reading import Video
from tests.support.processes import COMMAND, run, wait_for
from tests.support.videos import number_in, write_table, write_video

ROWS = [(video, n / 2) for n in range(20) for video in ("b.mp4", "gone.mp4", "a.mp4")]


def content(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each picture taken from a video. `stop_at` interrupts the run there."""

    class Pictures(list):
        stop_at = None

    seen, pictures = Pictures(), Video.pictures

    def spy(self, frames, size):
        for number, picture in zip(frames, pictures(self, frames, size), strict=True):
            if len(seen) == seen.stop_at:
                seen.stop_at = None
                raise KeyboardInterrupt
            seen.append(number)
            yield picture

    monkeypatch.setattr(Video, "pictures", spy)
    return seen


def test_any_number_of_workers_gives_the_same_cache(build, videos):
    write_video(videos / "b.mp4", 80, rate=8)
    (videos / "bad.mp4").write_bytes(b"nothing")
    rows = [("bad.mp4", 1), *ROWS]
    one, three = build(rows), build(rows, out="three", run={"workers": 3})
    assert content(one.path) == content(three.path)
    assert one.audit == three.audit
    assert [number_in(three[i]["rgb"][-1]) for i in (-2, -1)] == [75, 150]


def test_a_worker_may_refuse_a_video(build, videos):
    (videos / "b.mp4").write_text("#EXTM3U\n")
    with pytest.raises(UsageError, match="playlist"):
        build(ROWS, run={"workers": 2})


def test_progress_ends_at_the_total(build):
    seen = []
    build(ROWS, run={"progress": lambda done, total: seen.append((done, total))})
    assert seen == sorted(seen)
    assert len(set(seen)) > 10
    assert seen[-1] == (40, 40)


def test_only_a_change_of_content_or_settings_rebuilds(build, videos, decoded):
    def reused(rows=ROWS, **settings):
        decoded.clear()
        report = build(rows, **settings).report
        assert report["reused"] == (not decoded)
        return report["reused"]

    assert not reused()
    (videos / "a.mp4").touch()
    assert reused(run={"workers": 2})
    before = (videos / "a.mp4").stat()
    write_video(videos / "a.mp4", 170)
    os.utime(videos / "a.mp4", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not reused()
    shutil.copy(videos / "a.mp4", videos / "gone.mp4")
    assert not reused()
    assert not reused(offsets=(-1,))
    assert not reused(ROWS[1:], offsets=(-1,))
    assert reused(ROWS[1:], offsets=(-1,))
    with open(videos.parent / "cache/frames.npy", "r+b") as file:
        file.write(b"?")
    assert not reused(ROWS[1:], offsets=(-1,))


@pytest.mark.parametrize("power_cut", [False, True])
def test_an_interrupted_build_goes_on_where_it_stopped(build, tmp_path, decoded, power_cut):
    whole = build(ROWS, out="whole")
    total = len(decoded)
    decoded.clear()
    decoded.stop_at = total - 10
    with pytest.raises(KeyboardInterrupt):
        build(ROWS)
    with pytest.raises(CollectorError, match="has not finished"):
        FrameCache(tmp_path / "cache")
    if power_cut:
        for piece in (tmp_path / "cache/.building").glob("*.npy"):
            os.truncate(piece, piece.stat().st_size - 20_000)
    decoded.clear()
    assert content(build(ROWS).path) == content(whole.path)
    assert len(decoded) == (18 if power_cut else 11)


def test_a_failed_build_leaves_the_earlier_cache(build):
    cache = build(ROWS)
    with pytest.raises(CollectorError):
        build(ROWS, strict=True)
    assert check.verify(cache.path) == []
    assert len(FrameCache(cache.path)) == 40


def test_another_programs_files_are_not_replaced(build, tmp_path):
    (tmp_path / "labels.npy").write_text("mine")
    with pytest.raises(UsageError, match=r"labels\.npy would be replaced"):
        build(ROWS, out=".")


def test_workers_die_with_a_killed_run_and_the_next_one_finishes(build, videos, tmp_path):
    for n in range(8):
        shutil.copy(videos / "a.mp4", videos / f"{n}.mp4")
    table = write_table(tmp_path / "t.csv", [(f"{n}.mp4", t) for n in range(8) for t in range(10)])
    out = tmp_path / "killed"
    arguments = ["frames", "--samples", table, "--videos", videos, "--out", out, "--workers", "2"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=-2) as process:
        wait_for(lambda: process.poll() is not None or list(out.glob(".building/*.sums")))
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)  # returns when the last worker lets go of the pipe
    assert run(*arguments).returncode == 0
    assert content(out) == content(build(table, size=(192, 336)).path)
    assert not (out / ".building").exists()


def test_ctrl_c_while_a_worker_starts_shows_no_traceback(videos, tmp_path):
    # Python runs this as each process starts, and one worker signals as a terminal would.
    (tmp_path / "sitecustomize.py").write_text(
        "import contextlib, os, signal, sys\n"
        "if '--multiprocessing-fork' in sys.argv:\n"
        "    with contextlib.suppress(FileExistsError):\n"
        "        os.mkdir('sent')\n"
        "        os.killpg(0, signal.SIGINT)\n"
    )
    table = write_table(tmp_path / "t.csv", ROWS)
    arguments = ["--samples", table, "--videos", videos, "--out", "cache", "--workers", "2"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run("frames", *arguments, cwd=tmp_path, env=environment, start_new_session=True)
    assert (result.returncode, "Traceback" in result.stderr) == (130, False), result.stderr


def test_the_command_prints_the_audit_and_warns_of_skips(videos, tmp_path):
    table = write_table(tmp_path / "t.csv", ROWS)
    arguments = ["--samples", table, "--videos", videos, "--out", tmp_path / "cache", "--json"]
    result = run("frames", *arguments, "--offsets=-2,-1", "--frame-in-cell", "0,2", "--size", "8x9")
    assert result.returncode == 0
    assert result.stderr == "collector: warning: skipped 20 of 60 samples: missing video\n"
    cache = FrameCache(tmp_path / "cache")
    assert json.loads(result.stdout) == {"reused": False, **cache.audit}
    assert cache[0]["rgb"].shape == (4, 3, 8, 9)


def test_the_printed_audit_has_a_line_for_each_video_and_label(videos, tmp_path):
    write_video(videos / "c.mkv", 40)  # whose stamps are whole milliseconds
    rows = [*(("c.mkv", 2, max(n, 1)) for n in range(15)), ("gone.mp4", 1, 0)]
    table = write_table(tmp_path / "t.csv", rows, "video,time,n")
    result = run("frames", "--samples", table, "--videos", videos, "--out", tmp_path / "cache")
    lines, singles = result.stdout.splitlines(), ", ".join(f"{n} (1)" for n in range(2, 13))
    assert lines[lines.index("videos:") - 2 :][:7] == [
        "frame_range: 2 to 30",
        "cell_range: 8 to 8",
        "videos:",
        "  c.mkv: kept 15 of 15; 40 frames, 128 wide, 16 high, 16 fps, 2.5 s",
        "  gone.mp4: kept 0 of 1; missing video",
        "labels:",
        f"  n: 1 (2), {singles}, and 2 more, which --json lists",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--offsets=-1,0", "--allow-current-frame"),
        ("--offsets=1 --allow-current-frame", "after the sample"),
        ("--offsets=-1.5", "--offsets takes whole numbers"),
        ("--frame-in-cell=4", "quarters from 0 to 3"),
        ("--cell-seconds=nan", "--cell-seconds"),
        ("--size=0x4", "--size"),
        ("--size=big", "--size"),
        ("--where=train", "COLUMN=VALUE"),
        ("--balance-by=move", "needs --max-samples"),
        ("--field=obs", "--field does not go with --samples"),
        ("--start-column=a --episode-column=b", "not both"),
        ("--start-column=a --start-column=b", "once for each --video-column"),
        ("--videos=nowhere", "nowhere is not a folder"),
        ("data", "give either SOURCE"),
    ],
)
def test_bad_usage_is_one_line(tmp_path, monkeypatch, capsys, flags, message):
    from collector.cli.main import main

    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "t.csv", ROWS)
    command = f"collector frames --samples t.csv --videos . --out cache {flags}"
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "cache").exists()


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.frames", "--tiny"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert "collector frames" in output

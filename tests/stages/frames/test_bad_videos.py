import os
import re

import av
import pytest

from collector.errors import CollectorError, UsageError
from tests.support.videos import number_in, write_video

GOOD = ("a.mp4", 5)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (("gone.mp4", 1), "missing video"),
        (("", 1), "missing video"),
        (("pipe.mp4", 1), "missing video"),
        (("nul\0.mp4", 1), "missing video"),
        (("x" * 5000, 1), "missing video"),
        (("empty.mp4", 1), "unreadable video"),
        (("notes.mp4", 1), "unreadable video"),
        (("b.mp4", ""), "empty time"),
        (("b.mp4", "nan"), "empty time"),
        (("b.mp4", "n/a"), "time not a number"),
        (("b.mp4", -0.001), "negative time"),
        (("b.mp4", 10.001), "time past the end"),
        (("b.mp4", 1e300), "time past the end"),
        (("b.mp4", "inf"), "time past the end"),
    ],
)
def test_a_bad_sample_is_counted_or_with_strict_fails(build, videos, row, reason):
    os.mkfifo(videos / "pipe.mp4")
    (videos / "empty.mp4").touch()
    (videos / "notes.mp4").write_text("not a video\n" * 100)
    cache = build([row, GOOD, row])
    assert (len(cache), cache.audit["missing"]) == (1, {reason: 2})
    assert number_in(cache[0]["rgb"][-1]) == 78
    with pytest.raises(CollectorError, match=f"^{reason}: "):
        build([GOOD, row], strict=True)
    with pytest.raises(CollectorError, match=f"no sample was kept: {reason}: 1"):
        build([row])


@pytest.mark.parametrize("share", [0.6, 0.99])
@pytest.mark.parametrize("name", ["fast-start.mp4", "index-last.mp4", "c.mkv", "c.avi", "c.ts"])
def test_a_truncated_video_is_skipped_whole(build, videos, name, share):
    muxer = {"movflags": "faststart"} if name == "fast-start.mp4" else None
    content = write_video(videos / name, 160, muxer=muxer).read_bytes()
    (videos / name).write_bytes(content[: int(len(content) * share) | 1])
    audit = build([(name, 1), GOOD]).audit
    assert audit["missing"] == {"truncated video": 1}
    assert audit["videos"][name]["problem"].startswith("truncated video: it has")


@pytest.mark.parametrize("keyframe", [True, False])
def test_a_damaged_frame_makes_its_video_unreadable(build, videos, keyframe):
    with av.open(str(videos / "b.mp4")) as container:
        packets = [(p.pos, p.size) for p in container.demux(video=0)]
    start, size = packets[48 if keyframe else 49]
    with open(videos / "b.mp4", "r+b") as file:
        file.seek(start + size // 2)
        file.write(bytes(size - size // 2))
    cache = build([("b.mp4", 1), ("b.mp4", 4), GOOD])
    assert cache.audit["missing"] == {"unreadable video": 2}
    assert cache.audit["stored_frames"] == 4


@pytest.mark.parametrize("name", ["../outside.mp4", "link.mp4", "..\\outside.mp4", "{}", "../none"])
def test_a_video_outside_the_folder_is_refused(build, videos, name):
    outside = (videos / "b.mp4").rename(videos.parent / "outside.mp4")
    (videos / "link.mp4").symlink_to(outside)
    with pytest.raises(UsageError, match=r"row 3: video .* is outside --videos"):
        build([GOOD, (name.format(outside), 5)])


def test_other_names_for_one_file_share_its_frames(build, videos):
    (videos / "sub").mkdir()
    (videos / "sub" / "cafe\N{COMBINING ACUTE ACCENT}: %d.mp4").symlink_to(videos / "a.mp4")
    names = ["a.mp4", "./sub/../a.mp4", videos / "a.mp4", "sub\\café: %d.mp4"]
    audit = build([(name, 5) for name in names], strict=True).audit
    assert (audit["kept"], audit["stored_frames"], list(audit["videos"])) == (4, 4, ["a.mp4"])


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\na.mp4\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.mp4\n",
    ],
)
def test_a_playlist_is_refused(build, videos, monkeypatch, text):
    (videos / "list.mp4").write_text(text)
    with pytest.raises(UsageError, match=re.escape("list.mp4 is a playlist")):
        build([GOOD, ("list.mp4", 5)])
    monkeypatch.setattr("collector.video.files._PLAYLISTS", ())
    assert build([GOOD, ("list.mp4", 5)]).audit["missing"] == {"unreadable video": 1}

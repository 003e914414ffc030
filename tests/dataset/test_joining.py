"""Parts join by their steps, in every reader and importer, and `verify` says what it took."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector import Client, Dataset, Trajectory
from collector.dataset.check import inspect
from collector.dataset.read import read_parts
from collector.stages.episode_reader import read_episodes
from collector.stages.importing.episodes import ToFolder, import_episodes, read_folder
from collector.stages.source import Source
from collector.trajectory import join
from tests.support.folders import KINDS, committed_files, cut, flip_bit, read_files, write
from tests.support.processes import run, wait_for
from tests.support.trajectories import assert_same, simple

WHOLE = cut(0, 10, last=True)
TAIL = cut(4, 10, part=1, last=True)


def summary(episodes):
    return [(e.id, e.steps["t"].tolist(), e.interrupted, bool(e.final)) for e in episodes]


def steps(parts):
    return sorted(step for part in parts for step in part.steps["t"].tolist())


CASES = {
    "a tail, then the whole": [TAIL, WHOLE],
    "the whole, then a tail": [WHOLE, TAIL],
    "a head, then the whole": [cut(0, 4), WHOLE],
    "one number for other steps": [cut(0, 4), cut(0, 7), cut(7, 10, part=1, last=True), TAIL],
    "overlaps in each part": [cut(2, 8, part=1), cut(6, 10, part=5, last=True), cut(0, 3)],
    "an ending with no steps": [cut(10, 10, part=1, last=True), cut(0, 4), cut(4, 10, part=1)],
    "an interrupted fragment first": [cut(0, 4, last=True, interrupted=True), cut(0, 4), TAIL],
    "a fragment with its gap closed": [
        replace(TAIL, part=0, first_step=0, interrupted=True),
        WHOLE,
    ],
    "parts with only numbers": [replace(TAIL, first_step=0), cut(0, 4), WHOLE],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parts", CASES.values(), ids=CASES)
def test_every_reader_gives_each_step_once(tmp_path, parts, kind):
    for part in parts:
        write(tmp_path, [part], kind)
    for episodes in (
        collector.read(tmp_path),
        Dataset(tmp_path),
        read_episodes(Source(tmp_path)),
    ):
        assert_same(list(episodes), [WHOLE])
    assert_same(join(parts), WHOLE)
    report = inspect(tmp_path)
    assert [report[key] for key in ("episodes", "steps", "interrupted")] == [1, 10, 0]


@st.composite
def cuttings(draw):
    """Some of the parts of one episode, which was cut in several ways, in any order."""
    parts = []
    for _ in range(draw(st.integers(1, 3))):
        edges = [0, *sorted(draw(st.lists(st.integers(1, 10), max_size=3))), 10]
        final = len(edges) - 2
        parts += [cut(*edges[n : n + 2], part=n, last=n == final) for n in range(final + 1)]
    return draw(st.lists(st.sampled_from(parts), min_size=1, max_size=8))


@settings(max_examples=60)
@given(cuttings())
def test_any_cutting_gives_the_steps_that_are_there(tmp_path_factory, parts):
    folder = write(tmp_path_factory.mktemp("cut"), parts)
    there, ended = sorted(set(steps(parts))), any(part.last for part in parts)
    want = [("e", there, len(there) < 10, True)] if ended else []
    assert summary(collector.read(folder)) == summary(read_episodes(Source(folder))) == want
    assert steps(read_parts(folder)) == steps(collector.read(folder, unfinished=True)) == there


def test_parts_whose_numbers_follow_one_another_may_still_have_a_gap(tmp_path):
    write(tmp_path, [cut(0, 2), TAIL])
    want = [("e", [0, 1, *range(4, 10)], True, True)]
    assert summary(collector.read(tmp_path)) == summary(read_episodes(Source(tmp_path))) == want
    assert inspect(tmp_path)["interrupted"] == 1


def test_an_episode_without_its_start_says_where_it_begins(tmp_path):
    (fragment,) = collector.read(write(tmp_path, [TAIL]))
    assert (fragment.part, fragment.first_step, fragment.interrupted) == (0, 4, True)


def test_steps_past_a_complete_episode_are_kept_under_another_id(tmp_path):
    write(tmp_path, [cut(0, 4, last=True), WHOLE, WHOLE, TAIL])
    want = [("e", [0, 1, 2, 3], False, True), ("e#0", [*range(4, 10)], True, True)]
    assert summary(collector.read(tmp_path)) == summary(read_episodes(Source(tmp_path))) == want


def test_an_interrupted_episode_keeps_its_turn_and_comes_before_later_damage(tmp_path):
    write(tmp_path, [simple(0), simple(1, interrupted=True), simple(2)])
    flip_bit(committed_files(write(tmp_path, [simple(3)]))[1], 20)
    write(tmp_path, [simple(4)])
    reader = collector.read(tmp_path)
    assert [next(reader).id for _ in range(3)] == ["actor-0", "actor-1", "actor-2"]
    with pytest.raises(collector.DamagedData):
        next(reader)


@pytest.mark.parametrize("parts", [[TAIL], [cut(0, 2), cut(7, 10, part=2, last=True)]])
def test_a_fragment_that_was_imported_first_does_not_shut_out_the_whole(tmp_path, parts):
    def imported(source):
        with closing(ToFolder(tmp_path / "out")) as folder:
            return import_episodes(read_folder(source), folder)

    fragment, whole = write(tmp_path / "fragment", parts), write(tmp_path / "whole", [WHOLE])
    assert (imported(fragment).interrupted, imported(fragment).already_imported) == (1, 1)
    assert_same(list(collector.read(tmp_path / "out")), list(collector.read(fragment)))
    assert imported(whole).episodes == 1
    assert_same(list(collector.read(tmp_path / "out")), [WHOLE])
    assert imported(whole).already_imported == imported(fragment).already_imported == 1
    assert steps(read_files(committed_files(tmp_path / "out"))) == list(range(10))


def test_the_whole_is_imported_over_a_fragment_whose_steps_were_renumbered(tmp_path):
    write(tmp_path, [replace(TAIL, part=0, first_step=0, interrupted=True)])
    with closing(ToFolder(tmp_path)) as folder:
        assert import_episodes([WHOLE, WHOLE], folder).episodes == 1
    assert_same(list(collector.read(tmp_path)), [WHOLE])


def test_a_fragment_in_the_ledger_does_not_shut_out_the_whole(tmp_path, serve):
    service = serve(f"arrow:{tmp_path / 'out'}")
    for name, part, count in [("fragment", TAIL, 1), ("whole", WHOLE, 1), ("whole", WHOLE, 0)]:
        source, ledger = write(tmp_path / name, [part]), tmp_path / "own.imported"
        done = run("import", "folder", source, "--to", service.url, "--ledger", ledger, "--json")
        assert json.loads(done.stdout)["episodes"] == count
    assert service.stop() == 0
    assert_same(list(collector.read(tmp_path / "out")), [WHOLE])


def test_a_sink_that_was_added_in_mid_episode_can_be_filled_from_the_old_one(tmp_path, serve):
    old, new = tmp_path / "old", tmp_path / "new"
    service = serve(f"arrow:{old}?name=old&roll-seconds=0.05")
    with Client(service.url) as client:
        episode = client.episode()
        for step in range(10):
            episode.step(t=step)
            if step == 3:
                client.flush()
                wait_for(lambda: committed_files(old))
                assert service.stop() == 0
                service.sinks.append(f"arrow:{new}?name=new")
                service.start()
        episode.end(t=10)
    wait_for(lambda: list(collector.read(old)))
    assert run("import", "folder", old, "--to", service.url, "--ledger", tmp_path / "l").stdout
    assert service.stop() == 0
    assert summary(collector.read(new)) == [(episode.id, list(range(10)), False, True)]
    assert json.loads(run("verify", new, "--json").stdout)["overlaps"]["count"] == 1


def test_verify_reports_repeats_overlaps_and_gaps_and_calls_none_of_them_damage(tmp_path):
    holed = [replace(part, id="holed\x1b") for part in (cut(0, 2), TAIL)]
    still_open = replace(cut(0, 4), id="open")
    write(tmp_path, [*map(simple, range(12)), TAIL, *holed, still_open])
    write(tmp_path, [*map(simple, range(12)), WHOLE])
    text, done = run("verify", tmp_path), run("verify", tmp_path, "--json")
    report = json.loads(done.stdout)
    assert (text.returncode, done.returncode, report["ok"], report["damage"]) == (0, 0, True, [])
    assert "repeats: 12" in text.stdout
    assert (report["repeats"]["count"], len(report["repeats"]["examples"])) == (12, 10)
    name = committed_files(tmp_path)[-1].name
    overlap = {"id": "e", "first_step": 0, "length": 10, "file": name}
    assert report["overlaps"] == {"count": 1, "examples": [overlap]}
    gap = {"id": "holed\x1b", "first_step": 2, "length": 2}
    assert report["gaps"] == {"count": 1, "examples": [gap]}
    assert "steps 2 to 3" in text.stdout
    assert "\x1b" not in text.stdout


def test_verify_has_nothing_to_say_of_open_episodes_or_of_one_files_share(tmp_path):
    write(write(tmp_path, [cut(0, 4)]), [cut(4, 6, part=1)])
    for path in (tmp_path, committed_files(tmp_path)[1]):
        assert run("verify", path).stdout == f"{path} is sound\n"


def test_a_frame_cache_has_one_sample_for_each_step(tmp_path):
    def pictured(part):
        return replace(part, steps={"image": np.tile(part.steps["t"], (4, 4, 3, 1)).T.astype("u1")})

    source = write(tmp_path / "in", map(pictured, [cut(0, 2), TAIL, WHOLE]))
    options = ["--field", "image", "--size", "4x4", "--offsets", "-1", "--channels", "first"]
    done = run("frames", source, "--out", tmp_path / "out", *options)
    assert done.returncode == 0, done.stderr
    cache = collector.FrameCache(tmp_path / "out")
    seen = {cache.origin(n)["step"]: int(sample["rgb"].max()) for n, sample in enumerate(cache)}
    assert (len(cache), seen) == (10, {step: max(step - 1, 0) for step in range(10)})


def test_an_open_episode_with_no_steps_is_unfinished(tmp_path):
    write(tmp_path, [Trajectory(id="e", actor_id="a", steps={}, last=False)] * 2)
    assert [(len(t), t.last) for t in collector.read(tmp_path, unfinished=True)] == [(0, False)]

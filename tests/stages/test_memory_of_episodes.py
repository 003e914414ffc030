"""What a stage remembers of the episodes and files that it has taken, and for how long."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import collector
from collector import Client
from collector.stages.compact.run import compact
from collector.stages.episode_reader import EpisodeReader, read_episodes
from collector.stages.received import gather
from collector.stages.source import Source
from collector.wire.codec import encode
from tests.support.folders import committed_files, cut, write
from tests.support.processes import free_url
from tests.support.trajectories import assert_same, simple

WHOLE, TAIL = cut(0, 10, last=True), cut(4, 10, part=1, last=True)


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.fixture
def remembers_five(monkeypatch):
    monkeypatch.setattr("collector.stages.episode_reader.REMEMBERED_EPISODES", 5, raising=False)


def taken(db, folder, **options):
    """What one run hands over. It ends once it has read all that is there."""
    with EpisodeReader(Source(folder, **options), db) as reader:
        episodes = list(reader.batch())
        while not (reader.ended or reader.caught_up):
            episodes += reader.batch()
        reader.commit()
    return episodes


def rows(db):
    tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    return sum(db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for (name,) in tables)


@pytest.mark.usefixtures("remembers_five")
def test_a_live_stages_state_stops_growing_and_past_its_bound_it_repeats(db):
    episodes, sizes = EpisodeReader(Source(free_url()), db).episodes, []
    for turn in range(3):
        episodes.add(replace(cut(0, 4), id=f"open-{turn}"), now=0)
        assert all(episodes.add(simple(6 * turn + n), now=0) for n in range(6))
        assert len(list(episodes.overdue(since=1))) == 1
        sizes.append(rows(db))
    assert sizes == [5] * 3
    assert episodes.add(simple(17), now=0) is None
    assert episodes.add(simple(0), now=0).id == "actor-0"


@pytest.mark.usefixtures("remembers_five")
def test_a_follower_takes_nothing_again_from_a_compacted_folder(tmp_path, db):
    for number in range(9):
        write(tmp_path, [simple(number)])
    assert len(taken(db, tmp_path, follow=True)) == 9
    assert compact(write(tmp_path, [simple(9)]))["files"] == 1
    assert [episode.id for episode in taken(db, tmp_path, follow=True)] == ["actor-9"]


@pytest.mark.usefixtures("remembers_five")
def test_a_file_is_not_read_again_past_the_bound_when_it_moves_or_its_neighbour_goes(tmp_path, db):
    folder = write(tmp_path / "a", [WHOLE, *map(simple, range(9))])
    assert len(taken(db, folder, follow=True)) == 10
    committed_files(folder)[0].unlink()
    assert taken(db, folder, follow=True) == []
    assert taken(db, shutil.move(folder, tmp_path / "b"), follow=True) == []


@pytest.mark.usefixtures("remembers_five")
def test_what_came_from_a_source_with_an_end_is_never_forgotten(tmp_path, db):
    assert len(taken(db, write(tmp_path / "a", map(simple, range(9))))) == 9
    assert len(taken(db, write(tmp_path / "b", map(simple, range(18))), follow=True)) == 9
    assert taken(db, write(tmp_path / "c", map(simple, range(9)))) == []


def test_state_of_version_1_goes_on(tmp_path, db):
    (file,) = committed_files(write(tmp_path, [simple(0)]))
    db.executescript("""
        CREATE TABLE taken (id TEXT PRIMARY KEY) WITHOUT ROWID;
        CREATE TABLE parts (id TEXT, part INT, last INT, record BLOB, UNIQUE (id, part));
        CREATE TABLE unfinished (id TEXT PRIMARY KEY, touched REAL);
        CREATE TABLE finished (file TEXT PRIMARY KEY) WITHOUT ROWID;
        INSERT INTO taken VALUES ('actor-1');
        INSERT INTO parts VALUES ('late', 0, 0, NULL);
        INSERT INTO unfinished VALUES ('e', 0);
    """)
    db.execute("INSERT INTO parts VALUES ('e', 0, 0, ?)", [encode(cut(0, 4))])
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns)]
    db.execute("INSERT INTO finished VALUES (?)", [ascii(stamps)])
    write(tmp_path, [simple(1), TAIL, *(replace(p, id="late") for p in (cut(0, 4), TAIL))])
    whole, late = taken(db, tmp_path)
    assert_same(whole, WHOLE)
    assert (late.id, late.first_step, len(late)) == ("late#1", 4, 6)
    assert taken(db, tmp_path) == []


@pytest.mark.parametrize(
    ("fragment", "late"),
    [
        ([TAIL], [0, 1, 2, 3]),
        ([cut(0, 2), TAIL], [2, 3]),
        ([replace(TAIL, part=0, first_step=0, interrupted=True)], list(range(10))),
    ],
)
def test_steps_that_a_sharded_fragment_lacked_are_set_aside_once(tmp_path, fragment, late):
    for source in (fragment, [WHOLE], [WHOLE, *fragment]):
        report = collector.shard(source, tmp_path)
    assert (report["num_records"], report["records_set_aside"]["late"]) == (1, 1)
    assert [(t.id, t.steps["t"].tolist()) for t in collector.read(tmp_path / "side")] == [
        ("e#0", late)
    ]


def test_an_episode_that_comes_back_fuller_after_a_kill_is_stored(tmp_path, monkeypatch):
    folder, spill = write(tmp_path / "in", [cut(0, 4)]), tmp_path / "spill"
    source = Source(folder, follow=True, max_episodes=1, episode_timeout=1e-9)
    with monkeypatch.context() as patch:
        patch.setattr(EpisodeReader, "commit", lambda self: self.count and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gather(source, spill)
    write(folder, [TAIL])
    assert_same(list(collector.read(gather(replace(source, episode_timeout=60), spill))), [WHOLE])


def test_a_live_stage_joins_parts_that_share_a_number(serve):
    url = free_url()
    with Client(serve(url).url) as client:
        for part in (cut(0, 2), cut(0, 4), TAIL):
            client.forward(part)
    assert_same(list(read_episodes(Source(url, max_episodes=1))), [WHOLE])

"""`max_lag` judges what is read as a whole."""

from dataclasses import replace

import pytest

from collector.feed import fresh_parts
from tests.support.inlet import Hand, ids, members, parts_of
from tests.support.trajectories import simple


@pytest.fixture
def hand():
    hand = Hand(max_lag=1)
    with hand.feed:
        hand.feed.policy_version = 5
        yield hand


def versioned(things, *versions):
    return [replace(it, policy_version=v) for it, v in zip(things, versions, strict=True)]


def got(hand):
    return [(part.id, part.part) for part in iter(lambda: hand.feed.get(0), None)]


def test_a_group_or_an_episode_is_stale_only_if_its_newest_step_is(hand, caplog):
    hand.send(*versioned(members("old"), 1, 2, 3), *versioned(members("mixed"), 0, 4, 0))
    hand.send(*versioned(parts_of(simple(0)), 0, 0, 5), *versioned(parts_of(simple(1)), 0, 0, 3))
    hand.send(simple(2, policy_version=0, _last_version=4), simple(3))
    assert [g.id for g in hand.ready()] == ["mixed", "actor-0", "actor-2", "actor-3"]
    assert (hand.feed.stats.stale, hand.acked()) == (2, 6)
    assert caplog.text.count("max_lag=1") == 1
    assert "skipped group 'old'" in caplog.text


def test_the_lag_of_a_call_replaces_the_feeds(hand):
    hand.send(simple(0, policy_version=1), simple(1, policy_version=2))
    assert ids(hand.ready("episodes", max_lag=3)) == ["actor-1"]


def test_get_gives_all_of_a_group_or_none(hand):
    old, late, early = members("old"), members("late"), members("early")
    hand.send(*versioned(old, 0, 1, 2), *versioned(late, 0, 0, 5), *versioned(early, 5, 0, 0))
    assert got(hand) == [(id, 0) for id in ids(late + early)]
    assert (hand.feed.stats.stale, hand.acked()) == (3, 3)


def test_get_gives_all_of_an_episode_or_none(hand):
    for number, versions in enumerate([(0, 0, 0), (0, 0, 5), (5, 0, 0)]):
        hand.send(*versioned(parts_of(simple(number)), *versions))
    hand.send(*versioned(parts_of(simple(3))[1:], 0, 0))  # its start was acked before a restart
    want = [(f"actor-{n}", part) for n in (1, 2, 3) for part in range(3)]
    assert got(hand) == [each for each in want if each != ("actor-3", 0)]
    assert hand.feed.stats.stale == 3


@pytest.mark.parametrize("limit", ["HOLD_SECONDS", "MAX_HELD_BYTES"])
def test_what_get_holds_back_too_long_is_given_after_all(hand, limit, monkeypatch):
    monkeypatch.setattr(fresh_parts, limit, 0.05)
    group = versioned(members("g"), 0, 0, 0)
    hand.send(group[0])
    assert hand.feed.get(60).id == group[0].id
    hand.send(*group[1:])
    assert got(hand) == [(id, 0) for id in ids(group[1:])]


@pytest.mark.parametrize("way", ["get", "episodes"])
def test_the_version_is_guessed_only_from_what_was_made_earlier(hand, way):
    hand.feed.policy_version = None
    made = [simple(n, policy_version=n, created_ns=100 + n) for n in range(8)]
    laggard = simple(9, policy_version=2, created_ns=106)
    hand.send(*made[::-1], laggard)
    found = [id for id, _ in got(hand)] if way == "get" else ids(hand.ready(way))
    assert found == ids(made[::-1])
    assert hand.feed.stats.stale == 1

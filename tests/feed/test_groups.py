"""`episodes` and `groups`, on records that the test hands to the feed."""

import errno
import time
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import collector
from collector.feed import payloads, unit_inbox
from tests.support.inlet import Hand, ids, members, parts_of
from tests.support.outbox import block, mark
from tests.support.processes import wait_for
from tests.support.trajectories import assert_same, simple


@pytest.fixture
def hand():
    hand = Hand()
    with hand.feed:
        yield hand


@pytest.mark.parametrize("memory_bytes", [2**28, 1], ids=["in memory", "spilled"])
@pytest.mark.parametrize("seed", range(5))
def test_groups_come_whole_and_once_in_any_order_and_with_repeats(
    hand, seed, memory_bytes, monkeypatch
):
    monkeypatch.setattr(payloads, "MAX_MEMORY_BYTES", memory_bytes)
    random, groups = Random(seed), {f"g{n}": members(f"g{n}") for n in range(8)}
    episodes = {episode.id: episode for group in groups.values() for episode in group}
    parts = [part for e in episodes.values() for part in random.choice([parts_of(e), [e]])]
    sent = [*map(hand.record, parts), *(hand.note(id, reward=len(id)) for id in episodes)]
    sent += random.sample(sent, 10) + list(map(hand.record, random.sample(parts, 10)))
    random.shuffle(sent)
    hand.inlet.send(*sent)
    got = hand.ready(require="reward")
    assert sorted(group.id for group in got) == sorted(groups)
    for group in got:
        assert (sorted(ids(group)), group.size, group.short) == (ids(groups[group.id]), 3, False)
        for episode in group:
            assert_same(episode, replace(episodes[episode.id], annotations={"reward": 4}))
    assert hand.acked() <= 20  # only repeats
    hand.feed.ack(got)
    assert hand.acked() == len(sent)
    stats = hand.feed.stats
    assert (stats.received, stats.acked, stats.duplicates) == (8, 8, 20)


@pytest.mark.parametrize("memory_bytes", [2**28, 1], ids=["in memory", "spilled"])
def test_a_block_with_members_of_several_groups(hand, memory_bytes, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_MEMORY_BYTES", memory_bytes)
    a, b = members("a"), members("b")
    hand.inlet.send(block([a[0], b[0]]), block([a[1], b[1], a[2]], first=3), mark(6))
    (group,) = hand.ready()
    for got, want in zip(group, a, strict=True):
        assert_same(got, want)
    hand.feed.ack(group)
    assert hand.acked() == 4


def test_a_straggler_holds_up_no_other_group_and_the_feed_says_what_waits(hand):
    slow, unscored, quick = members("slow"), members("unscored"), members("quick")
    hand.send(*slow[:2], parts_of(slow[2])[0], *unscored, *quick)
    hand.score(*slow, *unscored[:2], *quick)
    assert [group.id for group in hand.ready(require="reward")] == ["quick"]
    assert hand.feed.connected
    assert hand.feed.problem == (
        "1 episode waits for more parts; 1 group waits for more members; "
        "1 group waits for the annotation 'reward'"
    )
    assert (hand.feed.stats.waiting_for_members, hand.feed.stats.waiting_for_scores) == (1, 1)
    hand.send(*parts_of(slow[2])[1:])
    hand.score(unscored[2])
    assert [group.id for group in hand.ready(require="reward")] == ["slow", "unscored"]
    assert hand.feed.problem is None


def test_every_required_key_must_come_and_the_latest_value_wins(hand):
    hand.send(episode := simple())
    hand.inlet.send(hand.note(episode.id, 9, reward=2), hand.note(episode.id, 5, reward=1))
    assert not hand.ready("episodes", require=["reward", "safe"])
    hand.score(episode, safe=None)
    (got,) = hand.ready("episodes", require=["reward", "safe"])
    assert got.annotations == {"reward": 2, "safe": None}
    with pytest.raises(collector.UsageError, match=r"require=\['reward', 'safe'\], which cannot"):
        hand.feed.episodes()


def test_short_and_unscored_groups_are_skipped_counted_and_logged(hand, caplog):
    short, unscored = members("short"), members("unscored")
    hand.send(*short[:2], *unscored)
    hand.score(*short[:2], *unscored[:2], simple(actor_id="nobody"))
    options = {"require": "reward", "group_timeout": 0.05}
    for name in ("incomplete", "unscored", "unused"):
        hand.wait_for_stat(name, 1, **options)
    assert hand.acked() == 10
    for words in ("skipped group 'short'", "skipped group 'unscored'", "group_id="):
        assert words in caplog.text


def test_the_warning_of_an_unscored_group_names_the_missing_keys_and_the_cure(hand, caplog):
    hand.send(*(group := members("g")))
    hand.score(*group, correct=1)
    hand.wait_for_stat("unscored", 1, require=["correct", "style"], group_timeout=0.05)
    assert "the annotation 'style' did not come" in caplog.text
    assert "raise group_timeout" in caplog.text


@pytest.mark.parametrize("kind", ["incomplete", "unscored", "stale"])
def test_every_skip_is_logged_for_an_audit_and_a_warning_comes_again_with_the_count(
    hand, kind, caplog, monkeypatch
):
    caplog.set_level("DEBUG", "collector.feed.skips")
    hand.feed.policy_version = 5
    options = {"max_lag": 1, "group_timeout": 0.05, "require": ["reward"] * (kind == "unscored")}
    for count, name in enumerate("abc", 1):
        if name == "c":
            later = SimpleNamespace(monotonic=lambda: time.monotonic() + 60)
            monkeypatch.setattr("collector.feed.skips.time", later)
        hand.send(*members(name, policy_version=0)[kind == "incomplete" :])
        hand.wait_for_stat(kind, count, **options)
    logged = [(each.levelname, each.getMessage()) for each in caplog.records]
    audit = [text for level, text in logged if level == "DEBUG"]
    assert audit == [f"skipped group '{name}': {kind}" for name in "abc"]
    first, again = [text for level, text in logged if level == "WARNING"]
    assert first.startswith("skipped group 'a': ")
    assert again.startswith("skipped group 'c' (3 like it so far): ")


def test_keep_short_gives_the_members_that_are_ready(hand):
    short, unscored, hopeless = members("short"), members("unscored"), members("hopeless")
    hand.send(*short[:2], *unscored, *hopeless)
    hand.score(*short[:2], *unscored[1:])
    options = {"require": "reward", "group_timeout": 0.05, "keep_short": True}
    groups = hand.feed.groups(timeout=60, **options)
    got = sorted([next(groups), next(groups)], key=lambda group: group.id)
    assert [(ids(g), g.short) for g in got] == [(ids(short[:2]), True), (ids(unscored[1:]), True)]
    hand.wait_for_stat("unscored", 1, **options)
    hand.feed.ack(got)
    assert hand.acked() == 12


def test_a_group_with_no_size_closes_by_time_and_an_episode_with_no_group_stands_alone(hand):
    sizeless = members("sizeless", group_size=None)
    hand.send(*sizeless, alone := simple())
    groups = hand.feed.groups(group_timeout=0.05, timeout=60)
    assert [(g.id, len(g), g.short) for g in (next(groups), next(groups))] == [
        (alone.id, 1, False),
        ("sizeless", 3, False),
    ]


def test_the_id_of_a_whole_group_can_be_used_again(hand):
    first = members("prompt")
    second = [replace(episode, id=f"again-{episode.id}") for episode in first]
    hand.send(*first, *second)
    assert list(map(ids, hand.ready())) == [ids(first), ids(second)]


def test_a_member_with_another_size_is_counted_and_leaves_its_group_alone(hand, caplog):
    group = members("g")
    hand.send(group[0], simple(9, group_id="g", group_size=2), *group[1:])
    assert list(map(ids, hand.ready())) == [ids(group)]
    assert hand.feed.stats.unused == hand.acked() == 1
    assert "group_size differs" in caplog.text


@pytest.mark.parametrize("state", [{"is_behind": True}, {"problem": "away"}], ids=str)
def test_nothing_times_out_while_its_members_may_be_in_a_backlog(hand, state, monkeypatch):
    vars(hand.inlet).update(state)
    inbox, sweeps = hand.feed._inboxes["groups"], []
    sweep = inbox._sweep
    monkeypatch.setattr(inbox, "_sweep", lambda: sweeps.append(sweep()))
    hand.send(*(group := members("g"))[:2])
    wait_for(lambda: not hand.ready(group_timeout=0.01) and len(sweeps) > 5)
    hand.send(group[2])
    assert list(map(ids, hand.ready(group_timeout=0.01))) == [ids(group)]


def test_an_episode_whose_actor_died_is_given_as_it_stands_and_so_is_its_rest(hand, monkeypatch):
    monkeypatch.setattr(unit_inbox, "EPISODE_SECONDS", 0.05)
    first, *rest = parts_of(simple())
    hand.send(first)
    episodes = hand.feed.episodes(group_timeout=0.1, timeout=60)
    assert ((got := next(episodes)).id, len(got), got.last) == ("actor-0", 2, False)
    hand.send(*rest)
    assert ((got := next(episodes)).id, len(got), got.interrupted) == ("actor-0#1", 3, True)
    hand.feed.ack(["actor-0", "actor-0#1"])
    assert hand.acked() == 3


@pytest.mark.parametrize(
    "how",
    [
        lambda group: group,
        lambda group: group.id,
        list,
        ids,
        lambda group: [(episode.id, episode.part) for episode in group],
        lambda group: (group.clear(), group)[1],
    ],
    ids=["itself", "its id", "episodes", "their ids", "their parts", "emptied"],
)
def test_a_group_is_acked_in_any_form(hand, how):
    hand.send(*members("g"))
    (group,) = hand.ready()
    hand.feed.ack(how(group))
    assert (hand.acked(), hand.feed.stats.acked) == (3, 1)


def test_a_group_is_never_acked_in_part(hand):
    hand.send(*members("g"))
    (group,) = hand.ready()
    hand.feed.ack(group[:2])
    hand.score(group[0])  # while it is held
    assert hand.acked() == 0
    hand.feed.ack(group[2])
    assert hand.acked() == 4
    hand.score(group[0])
    assert (hand.acked(), hand.feed.stats.unused) == (5, 1)


def test_get_acks_all_parts_of_an_id_and_warns_of_an_unknown_one(hand, caplog):
    hand.send(*parts_of(simple()), simple(1))
    assert all(hand.feed.get(60) for _ in range(4))
    hand.feed.ack("actor-0")
    assert (hand.acked(), hand.feed.stats.acked) == (3, 3)
    hand.feed.ack("actor-7")
    assert "ack('actor-7') did nothing" in caplog.text


@pytest.mark.parametrize("bad", [None, 3, {"id": "actor-0"}, ["actor-0", 0], np.zeros(2), b"id"])
def test_ack_of_anything_else_is_an_error_and_acks_nothing(hand, bad):
    hand.send(simple())
    assert hand.feed.get(60)
    with pytest.raises(collector.UsageError, match="ack takes what the feed gave"):
        hand.feed.ack(bad)
    assert hand.acked() == 0


@pytest.mark.parametrize(
    "options",
    [{"require": 3}, {"require": [""]}, {"max_lag": -1}, {"group_timeout": 0}, {"timeout": "a"}],
    ids=str,
)
def test_a_bad_option_is_named_and_decides_nothing(hand, options):
    with pytest.raises(collector.UsageError, match=next(iter(options))):
        hand.feed.groups(**options)
    assert hand.feed.get(0) is None


def test_parts_that_cannot_be_joined_are_refused_with_their_group(hand):
    good, other = members("g", 2)
    first, *rest = parts_of(good)
    hand.send(replace(first, steps={"obs": np.zeros((2, 3, 3))}), *rest, other, simple())
    assert [group.id for group in hand.ready()] == ["actor-0"]
    assert (hand.feed.stats.refused, hand.inlet.counts()["refused"]) == (1, 4)
    assert "disagree on the type of field 'obs'" in hand.inlet.reasons[0]


def test_a_group_that_comes_again_after_its_refusal_is_refused_again_and_not_acked(hand):
    first, *rest = parts_of(simple())
    records = [hand.record(part) for part in (replace(first, steps={"obs": np.zeros(2)}), *rest)]
    for _ in range(2):  # as when the collector is killed before it has made the dead letters
        hand.inlet.send(*records)
        assert hand.ready() == []
    assert hand.inlet.counts() == {"refused": 2 * len(records)}


def test_past_the_limit_the_oldest_group_is_given_up(hand, monkeypatch, caplog):
    monkeypatch.setattr(unit_inbox, "MAX_WAITING_PARTS", 4)
    groups = [members(f"g{n}") for n in range(3)]
    hand.send(*groups[0][:2], *groups[1][:2], *groups[2], groups[1][2])
    assert [group.id for group in hand.ready()] == ["g2", "g1"]
    assert hand.feed.stats.incomplete == 1
    assert "over 4 parts wait" in caplog.text


def test_a_full_disk_gives_up_the_oldest_and_does_not_stall(hand, monkeypatch, caplog):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(payloads, "TemporaryFile", full)
    monkeypatch.setattr(payloads, "MAX_MEMORY_BYTES", 8000)
    hand.send(*members("old")[:2], *members("new"))
    assert [group.id for group in hand.ready()] == ["new"]
    assert "No space left" in caplog.text


def test_a_learner_that_never_acks_is_forgotten_with_a_warning(hand, monkeypatch, caplog):
    monkeypatch.setattr(unit_inbox, "MAX_HELD_PARTS", 6)
    got = []
    for n in range(4):
        hand.send(*members(f"g{n}"))
        got += hand.ready()
    hand.feed.ack(got)
    assert hand.acked() == 6
    assert "forgets the oldest groups" in caplog.text
    hand.send(*members("g0"))  # as after a reconnect
    assert [group.id for group in hand.ready()] == ["g0"]


def test_gathering_stops_while_enough_waits_for_the_learner(hand):
    hand.feed.groups()
    hand.send(*map(simple, range(50)))
    assert hand.inlet.counts()["sent"] == 48


def test_closing_before_the_first_read_settles_nothing():
    hand = Hand()
    hand.score(simple())
    hand.feed.close()
    assert set(hand.inlet.states.values()) == {"sent"}


@pytest.mark.parametrize("way", ["episodes", "groups"])
def test_a_loop_that_requires_a_score_ends_without_an_error_on_a_closed_feed(hand, way):
    assert hand.ready(way, require="reward") == []
    hand.feed.close()
    assert list(getattr(hand.feed, way)(require="reward")) == []

"""`rollouts` on records that the test hands to the feed, in any form and order."""

import tracemalloc
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import pytest

import collector
from collector.errors import BadMessage
from collector.feed import rollout_inbox
from collector.wire.codec import encode
from collector.wire.record import BLOCK_VERSION, assemble, parse
from collector.wire.subsets import as_version_1, subset
from tests.support.inlet import open_feed
from tests.support.outbox import block
from tests.support.processes import wait_for
from tests.support.rollouts import HandWriter, assert_rollout, made_up
from tests.support.trajectories import simple


@pytest.fixture
def inlet():
    inlet = open_feed()
    with inlet.feed:
        yield inlet


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ready(inlet):
    """All the rollouts that what was sent makes."""
    found, rollouts = [], inlet.feed.rollouts
    while True:
        found += rollouts(0)
        if not inlet.counts()["sent"]:
            return found + list(rollouts(0))


def in_any_form(record, random):
    """Cut anywhere, with some parts as version 1 and some twice."""
    if record.is_mark:
        return [record] * random.choice([1, 1, 2])
    cuts = sorted({0, record.count, *random.choices(range(record.count), k=2)})
    runs = [range(first, stop) for first, stop in pairwise(cuts)]
    runs += [range(random.randrange(record.count), record.count)] * random.choice([0, 0, 1])
    forms = []
    for run in runs:
        if random.random() < 0.25:
            forms += [parse(as_version_1(record, place)) for place in run]
        else:
            forms.append(subset(record, [run]))
    return forms


def interleaved(rng, random):
    """Three rollouts each of two vectors of one client, and of another actor."""
    first, second = HandWriter("first"), HandWriter("second")
    played = []
    for _ in range(3):
        steps = random.randint(1, 12)
        vectors = [
            (
                writer,
                made_up(
                    rng,
                    steps,
                    random.randint(1, 6),
                    width=random.choice([1, 3, 200]),
                    version=len(played) + place,
                    idle=random.choice([0, 0.4]),
                    ending=random.choice([0, 0.3, 1]),
                    missing=random.choice([0, 0, 0.5, 1]),
                ),
            )
            for place, writer in enumerate((first, first, second))
        ]
        cut = random.randint(0, steps)
        for stretch in ((0, cut), (cut, steps)):
            for writer, each in vectors:
                writer.add_block(each, *stretch)
        played += [writer.end(each) for writer, each in vectors]
    return played


@pytest.mark.parametrize("seed", range(40))
def test_rollouts_are_whole_however_their_parts_arrive(inlet, seed):
    random = Random(seed)
    played = interleaved(np.random.default_rng(seed), random)
    records = [form for each in played for r in each.records for form in in_any_form(r, random)]
    random.shuffle(records)
    inlet.send(*records)
    got = sorted(ready(inlet), key=lambda rollout: rollout.policy_version)
    assert inlet.counts() == {"taken": len(inlet.states)}
    for rollout, each in zip(got, played, strict=True):
        assert_rollout(rollout, each)
        inlet.feed.ack(rollout)
    inlet.send(*records)
    assert ready(inlet) == []
    assert inlet.counts() == {"acked": len(inlet.states)}
    stats = inlet.feed.stats
    assert (stats.received, stats.acked, stats.unused, stats.incomplete) == (9, 9, 0, 0)
    assert stats.duplicates == len(inlet.states) - sum(each.parts + 1 for each in played)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rollout_inbox, "_SWEEP_SECONDS", 0.005)
    return lambda name: monkeypatch.setattr(rollout_inbox, name, 0.02)


@pytest.mark.parametrize("seed", range(15))
def test_what_is_left_of_half_acked_rollouts_tears_none_and_is_settled(inlet, impatient, seed):
    random = Random(seed)
    played = interleaved(np.random.default_rng(seed), random)
    whole = random.sample(played, 4)
    records = []
    for each in played:
        plain = [subset(r, [range(at, at + 1)]) for r in each.records for at in range(r.count)]
        is_whole = any(each is other for other in whole)
        records += plain if is_whole else random.sample(plain, random.randrange(len(plain)))
    random.shuffle(records)
    inlet.send(*records)
    got = {rollout.policy_version: rollout for rollout in ready(inlet)}
    assert len(got) == 4
    assert inlet.counts() == {"taken": len(records)}
    impatient("MARK_SECONDS"), impatient("PART_SECONDS")
    held = sum(each.parts + 1 for each in whole)
    wait_for(lambda: inlet.counts()["taken"] == held)
    for each in whole:
        assert_rollout(got[each.policy_version], each)
        inlet.feed.ack(got[each.policy_version])
    assert inlet.counts() == {"acked": len(records)}
    marks = sum(record.is_mark for record in records) - 4
    assert (inlet.feed.stats.incomplete, inlet.feed.stats.unused) == (
        marks,
        len(records) - held - marks,
    )


def test_time_does_not_count_while_nothing_can_come(inlet, impatient, rng):
    impatient("MARK_SECONDS"), impatient("PART_SECONDS")
    early, late = (HandWriter().play(made_up(rng)) for _ in range(2))
    inbox, sweeps = inlet.feed._rollouts, set()

    def sweep_often():
        sweeps.clear()
        wait_for(lambda: sweeps.add(inbox._sweeper) or len(sweeps) > 10)

    inlet.problem = "no collector is connected"
    inlet.send(*late.blocks)
    assert ready(inlet) == []
    sweep_often()
    inlet.send(*early.records, late.mark)
    assert inlet.counts()["sent"] == 1
    inlet.problem = None  # but the learner is busy, so that the mark has to wait
    sweep_often()
    for rollout, each in zip(ready(inlet), (early, late), strict=True):
        assert_rollout(rollout, each)


def test_one_rollout_is_gathered_ahead_and_the_rest_get_no_credit(inlet, rng):
    writer = HandWriter()
    played = [writer.play(made_up(rng)) for _ in range(3)]
    inlet.send(*[record for each in played for record in each.records])
    assert inlet.counts().keys() == {"sent"}
    next(inlet.feed.rollouts(60))
    assert inlet.counts()["sent"] == played[2].parts + 1


def test_parts_in_no_rollout_are_acked_counted_and_the_first_logged(inlet, rng, caplog):
    writer = HandWriter()
    kept, early, late = writer.play(made_up(rng)), made_up(rng), made_up(rng)
    writer.add_block(early, 0, 6), writer.add_block(late, 0, 6)
    closing = writer.mark([(early.seqs[0], late.seqs[-1])])
    ordinary = [parse(encode(simple())), block([simple(1), simple(2)])]
    inlet.send(*ordinary, *kept.blocks, *early.blocks, closing, *late.blocks, kept.mark, *ordinary)
    (rollout,) = ready(inlet)
    assert_rollout(rollout, kept)
    assert inlet.counts()["taken"] == kept.parts + 1
    stats = inlet.feed.stats
    assert (stats.unused, stats.duplicates) == (3 + early.parts + late.parts, 3)
    assert caplog.text.count("unused: they were not recorded for a rollout") == 1


@pytest.mark.parametrize(
    ("limit", "most"), [("MAX_WAITING_PARTS", 200), ("MAX_WAITING_BYTES", 100_000)]
)
def test_an_actor_that_ends_no_rollout_is_bounded_and_costs_no_other(
    inlet, rng, monkeypatch, limit, most
):
    monkeypatch.setattr(rollout_inbox, limit, most)
    slow, endless, flood = HandWriter("slow").play(made_up(rng), [3]), HandWriter(), made_up(rng)
    for _ in range(200):
        endless.add_block(flood, 0, 6)
    inlet.send(slow.blocks[0], *flood.blocks, *slow.records[1:], endless.end(flood).mark)
    (rollout,) = ready(inlet)
    assert_rollout(rollout, slow)
    assert inlet.counts()["taken"] == slow.parts + 1
    assert (inlet.feed.stats.unused, inlet.feed.stats.incomplete) == (flood.parts, 1)


def test_a_learner_that_does_not_ack_is_bounded(inlet, rng, monkeypatch, caplog):
    writer, each = HandWriter(), made_up(rng)
    played = [writer.play(replace(each, blocks=[])) for _ in range(5)]
    size = played[0].parts + 1
    monkeypatch.setattr(rollout_inbox, "MAX_HELD_PARTS", 2 * size)
    inlet.send(*[record for each in played for record in each.records])
    for rollout in ready(inlet):
        inlet.feed.ack(rollout)
    assert inlet.counts() == {"taken": 3 * size, "acked": 2 * size}
    assert (inlet.feed.stats.received, inlet.feed.stats.acked) == (5, 2)
    assert caplog.text.count("forgets the oldest rollouts") == 1


def test_a_small_record_that_waits_does_not_keep_its_frame(inlet, rng):
    played = HandWriter().play(made_up(rng))
    frame = bytearray(played.blocks[0].data) + bytes(100_000)
    inlet.send(parse(memoryview(frame)[:-100_000]))
    assert ready(inlet) == []
    frame.clear()  # which no view of it would allow
    inlet.send(played.mark)
    assert_rollout(*ready(inlet), played)


def test_max_lag_skips_whole_rollouts_by_their_newest_step(rng):
    inlet, writer = open_feed(max_lag=1), HandWriter()
    played = [writer.play(made_up(rng, version=version)) for version in (3, 4, 2, 5)]
    with inlet.feed as feed:
        feed.policy_version = 5
        inlet.send(*[record for each in played for record in each.records])
        assert [rollout.policy_version for rollout in ready(inlet)] == [4, 5]
        assert inlet.counts()["acked"] == played[0].parts + played[2].parts + 2
        assert (feed.stats.stale, feed.stats.unused) == (2, 0)


def test_with_no_ending_plain_records_give_final_the_step_fields_with_no_rows(inlet, rng):
    played = HandWriter().play(made_up(rng, ending=0))
    (parts,) = played.blocks
    inlet.send(*[parse(as_version_1(parts, place)) for place in range(parts.count)], played.mark)
    assert ready(inlet)[0].final["obs"]["eyes"][0].shape == (0, 3)


def test_a_feed_is_read_in_one_way(inlet, rng):
    inlet.send(*HandWriter().play(made_up(rng)).records)
    (rollout,) = ready(inlet)
    with pytest.raises(collector.UsageError, match=r"read by rollouts\(\), so get\(\) cannot"):
        inlet.feed.get(0)
    with pytest.raises(collector.UsageError, match="ack the rollout itself"):
        inlet.feed.ack(simple())
    inlet.feed.ack(replace(rollout, steps={})), inlet.feed.ack(rollout)
    assert inlet.feed.stats.acked == 1
    with open_feed().feed as feed:
        feed.get(0)
        with pytest.raises(collector.UsageError, match=r"read by get\(\), so rollouts\(\) cannot"):
            feed.rollouts()


def masks(done, active):
    return {"steps": {"done": done, "active": active}}


def flipped(mask, where):
    mask = mask.copy()
    mask[tuple(np.argwhere(where)[0])] ^= True
    return mask


WRONG_MARKS = {
    "run 3 to 2, which is out of order": lambda p: {"runs": [(3, 2)]},
    "run 0 to 2, which": lambda p: {"runs": [(0, 2)]},
    "run 2 to 3, which": lambda p: {"runs": [(1, 2), (2, 3)]},
    "run 1 to 4611686018427387904, which": lambda p: {"runs": [(1, 1 << 62)]},
    "names 1099511627776 parts": lambda p: {"runs": [(1, 1 << 40)], "seq": 1 << 41},
    "steps in its parts": lambda p: {"runs": [(2, p.parts)]},
    "environment 0 has": lambda p: masks(p.done, flipped(p.active, p.active)),
    "of environment 3, and the mark has 3": lambda p: {
        **masks(p.done[:, :3], p.active[:, :3]),
        "following": {},
    },
    "do not end where": lambda p: masks(flipped(p.done, p.done), p.active),
    "not end where": lambda p: masks(flipped(p.done, ~p.active), p.active),
    "lacks done and active": lambda p: {"steps": {"done": p.done}},
    "of one shape": lambda p: masks(p.done[:, :2], p.active),
    "as bool": lambda p: masks(p.done.astype(int), p.active),
    "next 'obs' has no row for each of 4": lambda p: {"following": {"obs": np.zeros(5)}},
    "67109888 steps in all": lambda p: masks(*[np.zeros((1 << 10, (1 << 16) + 1), bool)] * 2),
}


@pytest.mark.parametrize("reason", WRONG_MARKS)
def test_a_wrong_mark_is_refused_with_the_reason_and_the_next_rollout_comes(
    inlet, rng, reason, caplog
):
    writer, wrong = HandWriter(), made_up(rng)
    writer.add_block(wrong, 0, 6)
    writer.end(wrong, **WRONG_MARKS[reason](wrong))
    right = writer.play(made_up(rng))
    inlet.send(*wrong.records, *right.records)
    assert_rollout(*ready(inlet), right)
    assert inlet.counts()["refused"] == inlet.feed.stats.refused == 1
    assert reason in inlet.reasons[0]
    assert f"refused a rollout of actor 'actor': {inlet.reasons[0]}" in caplog.text


def test_a_few_steps_cannot_ask_for_huge_arrays(inlet, rng):
    writer, wide = HandWriter(), made_up(rng, 1, 1, width=1 << 16, ending=0)
    writer.add_block(wide, 0, 1)
    active = np.zeros((1024, 1024), bool)
    active[0, 0] = True
    writer.end(wide, **masks(np.zeros_like(active), active), following={})
    tracemalloc.start()
    try:
        inlet.send(*wide.records)
        assert ready(inlet) == []
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    inlet.counts()
    assert inlet.reasons == ["its arrays take 128.0 GiB; the limit is 4.0 GiB"]


def test_parts_that_differ_in_shape_are_refused(inlet, rng):
    writer, played = HandWriter(), made_up(rng)
    writer.add_block(played, 0, 3)
    played.steps["reward"] = played.steps["reward"][..., None]
    writer.add_block(played, 3, 6)
    inlet.send(*writer.end(played).records)
    assert ready(inlet) == []
    assert inlet.counts() == {"refused": 1, "acked": played.parts}
    assert inlet.reasons == ["field 'reward' differs between its parts"]


def test_a_second_mark_cannot_settle_the_parts_of_a_rollout_that_is_held(inlet, rng):
    writer = HandWriter()
    played = writer.play(made_up(rng))
    first, closing = played.mark, writer.mark([(1, played.mark.seq)])
    inlet.send(*played.records, writer.end(played).mark, closing, first, *played.blocks)
    assert_rollout(*ready(inlet), played)
    assert inlet.counts() == {"taken": 2 * (played.parts + 1), "acked": 2}


def damaged(record, random):
    """With a few bytes of its body, or one value of its header, changed."""
    header, body = dict(record.header), bytearray(record.data[record.body_start :])
    values = [None, True, False, 0, 1, 2, 5, 1 << 24, 1 << 62]
    key = random.choice(["rollout", "schema", "buffers", "env_index", "last", "final", "seq", None])
    if key is None:
        body[random.randrange(len(body))] = random.randrange(256)
    elif type(header.get(key)) is bytes:
        header[key] = bytearray(header[key])
        header[key][random.randrange(len(header[key]))] ^= 1 << random.randrange(8)
    elif key == "buffers":
        entries = header[key] = [list(entry) for entry in header[key]]
        entry = random.choice(entries)
        entry.insert(random.randint(1, len(entry)), random.choice([0, 1, 1, [1] * record.count]))
    elif key != "rollout":
        header[key] = record.values(key).copy()
        header[key][random.randrange(record.count)] = random.choice(values)
    with suppress(BadMessage):
        return [parse(assemble(header, [body], BLOCK_VERSION))]
    return []


@pytest.mark.parametrize("seed", range(30))
def test_garbage_crashes_nothing_and_is_settled_in_the_end(inlet, impatient, seed, caplog):
    random = Random(seed)
    records = [r for each in interleaved(np.random.default_rng(seed), random) for r in each.records]
    records = [d for r in records for d in (damaged(r, random) if random.random() < 0.4 else [r])]
    inlet.send(*records)
    for rollout in ready(inlet):
        assert rollout.done.shape == rollout.active.shape
        inlet.feed.ack(rollout)
    impatient("MARK_SECONDS"), impatient("PART_SECONDS")
    wait_for(lambda: inlet.counts().keys() <= {"acked", "refused"})
    tally = inlet.feed._rollouts._tally
    assert (tally.tickets, tally.waiting_parts, tally.waiting_bytes) == (0, 0, 0)
    assert "Traceback" not in caplog.text

from hypothesis import given
from hypothesis import strategies as st

from collector.trajectory.ranges import Ranges, limit_runs
from collector.wire.frame import MAX_ITEMS, parse_frame
from collector.wire.link import ReceivingEnd, SendingEnd


def ends(credit=1000, slots=1000, announces=False):
    sender, receiver = SendingEnd(bytes(16)), ReceivingEnd(bytes(16), None, announces)
    receiver.grant(credit, slots)
    hear(sender, *receiver.acks())
    return sender, receiver


def hear(sender, ack):
    return sender.on_ack(parse_frame(ack)[0])


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5))))
def test_ranges_behave_like_a_set(runs):
    ranges, plain = Ranges(), set()
    for first, more in runs:
        added = set(range(first, first + more + 1))
        assert [n for run in ranges.add(first, first + more) for n in run] == sorted(added - plain)
        plain |= added
        assert [n for a, b in ranges.runs(99) for n in range(a, b + 1)] == sorted(plain)
        assert {n for n in range(50) if n in ranges} == plain
        assert ranges.through == min(set(range(1, 50)) - plain) - 1


def test_any_credit_admits_one_record_and_no_second():
    sender, _ = ends(credit=1)
    assert sender.room() == (1000, 1)
    sender.data("a", [bytes(500)])
    assert sender.room() == (0, 0)


def test_a_record_that_does_not_fit_is_announced_and_sent_once_it_does():
    sender, receiver = ends(credit=100, announces=True)
    head = parse_frame(sender.data("ab", [bytes(60), bytes(50)]))[0]
    assert (head["sizes"], head["next"], sender.room()) == ([60], 50, (0, 0))
    assert parse_frame(sender.probe())[0]["next"] == 50
    receiver.grant(109, 0)
    hear(sender, *receiver.acks())
    assert (sender.resume(), list(sender.unsettled.values())) == (None, ["a", "b"])
    receiver.grant(110, 0)
    hear(sender, *receiver.acks())
    head = parse_frame(sender.resume())[0]
    assert (head["prev"], head["sizes"], "next" in head) == (1, [50], False)


def test_scattered_acks_are_told_once_and_probes_make_up_for_lost_ones():
    count = 3 * MAX_ITEMS
    sender, receiver = ends(count, count)
    for start in range(0, count, MAX_ITEMS):
        sender.data(range(start + 1, start + 1 + MAX_ITEMS), [b"x"] * MAX_ITEMS)
    receiver.received, told = count, 0
    for number in range(2, count + 1, 2):
        receiver.settle(number, number)
        if number % 16 == 0:
            told += sum(len(parse_frame(lost)[0]["settled"]) for lost in receiver.acks())
    assert told < count
    for _ in range(2):
        assert receiver.follows(parse_frame(sender.probe())[0])
        hear(sender, *receiver.acks())
    assert list(sender.unsettled) == list(range(1, count, 2))


def test_the_sets_with_the_most_runs_lose_their_lowest():
    few, many = Ranges([(1, 1), (5, 6)]), Ranges((n, n) for n in range(1, 200, 2))
    limit_runs([few, many], 30)
    assert (few.runs(), many.runs()) == ([(1, 1), (5, 6)], [(n, n) for n in range(151, 200, 2)])


def test_a_lost_ack_cannot_turn_a_refusal_into_an_acceptance():
    sender, receiver = ends()
    sender.data("abc", [b"1", b"2", b"3"])
    receiver.refuse(2, "malformed", "why")
    (lost,) = receiver.acks()
    receiver.settle(1, 3)
    outcome = hear(sender, *receiver.acks())
    assert (outcome.accepted, outcome.refused) == (["a", "c"], [("b", "why (malformed)")])
    late = hear(sender, lost)
    assert (late.accepted, late.refused) == ([], [])


def test_an_ack_cannot_settle_what_was_never_sent():
    sender, receiver = ends()
    receiver.settle(1, 1 << 60)
    hear(sender, *receiver.acks())
    sender.data("a", [b"1"])
    assert list(sender.unsettled.values()) == ["a"]


def test_a_repeated_frame_is_ignored_and_a_probe_reveals_a_lost_one():
    sender, receiver = ends()
    first = parse_frame(sender.data("a", [b"1"]))[0]
    assert receiver.follows(first)
    receiver.received = 1
    assert not receiver.follows(first)
    assert not receiver.reset
    sender.data("b", [b"2"])
    assert not receiver.follows(parse_frame(sender.probe())[0])
    assert receiver.reset

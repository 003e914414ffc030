from hypothesis import given
from hypothesis import strategies as st

from collector.trajectory.ranges import Ranges, limit_runs
from collector.wire.frame import MAX_ITEMS, parse_frame
from collector.wire.link import Outgoing, ReceivingEnd, SendingEnd


def ends(credit=1000, slots=1000, announces=False):
    sender, receiver = SendingEnd(bytes(16)), ReceivingEnd(bytes(16), None, announces)
    receiver.grant(credit, slots)
    hear(sender, *receiver.acks())
    return sender, receiver


def send(sender, tokens, records, parts=1):
    pairs = zip(tokens, records, strict=True)
    return sender.data([Outgoing(token, range(parts), data) for token, data in pairs])


def tokens(shares):
    return [share[0] for share in shares]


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


@given(st.sets(st.integers(1, 30)), st.integers(1, 30), st.integers(0, 12))
def test_ranges_tell_what_they_lack_and_give_up_what_is_discarded(numbers, first, more):
    ranges, span = Ranges((n, n) for n in numbers), range(first, first + more + 1)
    lacking = [n for n in span if n not in numbers]
    assert [n for run in ranges.missing(span[0], span[-1]) for n in run] == lacking
    assert [span[place] for run in ranges.places_missing(span) for place in run] == lacking
    ranges.discard(span[0], span[-1])
    assert ranges.runs() == Ranges((n, n) for n in numbers - set(span)).runs()


def test_a_block_takes_a_number_for_each_part_and_is_settled_by_part():
    sender, receiver = ends(slots=7)
    head = parse_frame(send(sender, "ab", [b"1", b"2"], parts=5))[0]
    assert (head["counts"], sender.room()) == ([5, 5], (0, 0))
    receiver.settle(4, 7)
    receiver.refuse(9, 10, "malformed", "why")
    outcome = hear(sender, *receiver.acks())
    assert outcome.accepted == [("a", range(3, 5)), ("b", range(2))]
    assert outcome.refused == [("b", range(3, 5), "why (malformed)")]
    assert sender.unsettled() == [("a", range(3)), ("b", range(2, 3))]
    assert parse_frame(sender.probe())[0]["prev"] == 10
    receiver.settle(1, 10)
    assert hear(sender, *receiver.acks()).accepted == [("a", range(3)), ("b", range(2, 3))]
    assert not sender.has_unsettled


def test_any_credit_admits_one_record_and_no_second():
    sender, _ = ends(credit=1)
    assert sender.room() == (1000, 1)
    send(sender, "a", [bytes(500)])
    assert sender.room() == (0, 0)


def test_a_record_that_does_not_fit_is_announced_and_sent_once_it_does():
    sender, receiver = ends(credit=100, announces=True)
    head = parse_frame(send(sender, "ab", [bytes(60), bytes(50)]))[0]
    assert (head["sizes"], head["next"], sender.room()) == ([60], 50, (0, 0))
    assert parse_frame(sender.probe())[0]["next"] == 50
    receiver.grant(109, 0)
    hear(sender, *receiver.acks())
    assert (sender.resume(), tokens(sender.unsettled())) == (None, ["a", "b"])
    receiver.grant(110, 0)
    hear(sender, *receiver.acks())
    head = parse_frame(sender.resume())[0]
    assert (head["prev"], head["sizes"], "next" in head) == (1, [50], False)


def test_scattered_acks_are_told_once_and_probes_make_up_for_lost_ones():
    count = 3 * MAX_ITEMS
    sender, receiver = ends(count, count)
    for start in range(0, count, MAX_ITEMS):
        send(sender, range(start + 1, start + 1 + MAX_ITEMS), [b"x"] * MAX_ITEMS)
    receiver.received, told = count, 0
    for number in range(2, count + 1, 2):
        receiver.settle(number, number)
        if number % 16 == 0:
            told += sum(len(parse_frame(lost)[0]["settled"]) for lost in receiver.acks())
    assert told < count
    for _ in range(2):
        assert receiver.follows(parse_frame(sender.probe())[0])
        hear(sender, *receiver.acks())
    assert tokens(sender.unsettled()) == list(range(1, count, 2))


def test_the_sets_with_the_most_runs_lose_their_lowest():
    few, many = Ranges([(1, 1), (5, 6)]), Ranges((n, n) for n in range(1, 200, 2))
    limit_runs([few, many], 30)
    assert (few.runs(), many.runs()) == ([(1, 1), (5, 6)], [(n, n) for n in range(151, 200, 2)])


def test_a_lost_ack_cannot_turn_a_refusal_into_an_acceptance():
    sender, receiver = ends()
    send(sender, "abc", [b"1", b"2", b"3"])
    receiver.refuse(2, 2, "malformed", "why")
    (lost,) = receiver.acks()
    receiver.settle(1, 3)
    outcome = hear(sender, *receiver.acks())
    assert tokens(outcome.accepted) == ["a", "c"]
    assert outcome.refused == [("b", range(1), "why (malformed)")]
    late = hear(sender, lost)
    assert (late.accepted, late.refused) == ([], [])


def test_an_ack_cannot_settle_what_was_never_sent():
    sender, receiver = ends()
    receiver.settle(1, 1 << 60)
    hear(sender, *receiver.acks())
    send(sender, "a", [b"1"])
    assert tokens(sender.unsettled()) == ["a"]


def test_a_repeated_frame_is_ignored_and_a_probe_reveals_a_lost_one():
    sender, receiver = ends()
    first = parse_frame(send(sender, "a", [b"1"]))[0]
    assert receiver.follows(first)
    receiver.received = 1
    assert not receiver.follows(first)
    assert not receiver.reset
    send(sender, "b", [b"2"])
    assert not receiver.follows(parse_frame(sender.probe())[0])
    assert receiver.reset

import random
from collections import deque
from dataclasses import dataclass
from functools import partial
from operator import is_

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.ranking import UNIT_BYTES, FairQueue, Weights


@dataclass
class Item:
    actor_id: str
    arrived: float = 0.0
    size: int = 100
    number: int = 0
    count: int = 1


class Fifo(deque):
    push = deque.append

    def pop(self, now):
        return self.popleft()


def filled(*items, weights=None):
    queue = FairQueue(weights or Weights())
    for item in items:
        queue.push(item)
    return queue


def served(queue, count, now=0.0):
    return "".join(queue.pop(now).actor_id for _ in range(count))


def quiet_p99(queue, seed):
    """Deliveries that a quiet actor waits, behind a flooder and a sink that takes 2 a second."""
    rng, waits = random.Random(seed), []
    for delivery in range(6000):
        now = delivery / 2
        for _ in range(5):
            queue.push(Item("flooder", now))
        for actor in range(8):
            if rng.random() < 0.03:
                queue.push(Item(f"quiet-{actor}", now, number=delivery))
        item = queue.pop(now)
        if item.actor_id != "flooder":
            waits.append(delivery - item.number)
    assert len(waits) > 200
    return np.percentile(waits, 99)


@pytest.mark.parametrize("seed", range(3))
def test_quiet_actors_wait_at_most_ten_deliveries_where_fifo_starves_them(seed):
    assert quiet_p99(FairQueue(Weights()), seed) <= 10
    assert quiet_p99(Fifo(), seed) > 1000


def test_equals_take_turns():
    assert served(filled(*(Item(a) for a in "aaabbbccc")), 9) == "abcabcabc"


def test_the_oldest_goes_first_among_equal_burdens():
    assert served(filled(Item("a", 5), Item("b", 1), Item("c", 3)), 3, now=6) == "bca"


def test_a_large_trajectory_weighs_by_its_bytes():
    large = [Item("L", size=10 * UNIT_BYTES) for _ in range(50)]
    order = served(filled(*large, *(Item("s") for _ in range(500))), 220)
    assert 19 <= order.count("L") <= 21


def test_age_offsets_burden_only_up_to_its_cap():
    old = [Item("o", arrived=-1e6) for _ in range(100)]
    order = served(filled(*old, Item("n")), 40)
    assert 30 <= order.index("n") <= 34  # 300,000 ms at 10,000 a unit, and a little decay


def test_a_timestamp_from_the_future_counts_as_now():
    assert served(filled(*(Item(a, 1e9 * (a == "f")) for a in "fffnnn")), 6) == "fnfnfn"


def test_burden_outlives_an_empty_queue_and_decays_by_deliveries_not_time():
    queue = filled(*(Item("a") for _ in range(8)))
    served(queue, 8)
    queue.push(Item("b"))
    queue.pop(1e6)
    before = queue.burden("a")
    assert before > 7
    for _ in range(128):
        queue.push(Item("b"))
        queue.pop(1e6)
    assert queue.burden("a") == pytest.approx(before / 2, rel=0.06)


def test_the_weight_is_a_setting():
    items = [Item("a", t) for t in range(3)] + [Item("b", 3)]
    assert served(filled(*items, weights=Weights(0)), 4, now=4) == "aaab"
    assert served(filled(*items), 4, now=4) == "abaa"


def test_actors_that_have_gone_are_forgotten():
    queue = FairQueue(Weights())
    for number in range(20_000):
        queue.push(Item(str(number)))
        queue.pop(0)
    assert len(queue._actors) < 4000


def test_a_pick_ranks_a_constant_number_of_actors(monkeypatch):
    queue = filled(*(Item(str(n % 2000)) for n in range(20_000)))
    calls, ranked = [], queue._ranked
    monkeypatch.setattr(queue, "_ranked", lambda *args: calls.append(1) or ranked(*args))
    served(queue, 10_000)
    assert len(calls) < 3 * 10_000


steps = st.tuples(
    st.sampled_from(["push", "push", "pop", "restore", "drop"]),
    st.sampled_from("abc"),
    st.floats(-1e6, 1e6),
    st.integers(1, 1 << 24),
)


@given(st.lists(steps, max_size=80))
def test_each_actors_order_holds_whatever_happens(script):
    queue, out = FairQueue(Weights()), []
    waiting = {actor: deque() for actor in "abc"}
    for number, (action, actor, time, size) in enumerate(script):
        if action == "push":
            waiting[actor].append(Item(actor, time, size, number))
            queue.push(waiting[actor][-1])
        elif action == "pop" and queue:
            out.append(queue.pop(time))
            assert out[-1] is waiting[out[-1].actor_id].popleft()
        elif action == "restore":
            queue.restore(out)
            while out:
                item = out.pop()
                waiting[item.actor_id].appendleft(item)
        elif action == "drop" and waiting[actor]:
            queue.drop_while(actor, partial(is_, waiting[actor].popleft()))
    while queue:
        item = queue.pop(0)
        assert item is waiting[item.actor_id].popleft()
    assert not any(waiting.values())

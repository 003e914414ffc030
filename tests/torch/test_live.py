import threading
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import collector
from collector.errors import DamagedData
from collector.torch import LiveDataset, collate
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import assert_same, every_kind

BIG = 2**53 + 1


def publish(server, count):
    with collector.Client(server.url, actor_id="a") as client:
        steps = ({"obs": {"tokens": [np.full(n + 1, BIG), np.zeros(0, int)]}} for n in range(count))
        return list(map(client.publish, steps))


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_only_what_the_loop_acked_is_gone(serve, workers, start):
    url = free_url()
    ids = publish(serve(url), 8)
    with LiveDataset(url) as live:
        loader = DataLoader(
            live, collate_fn=collate, num_workers=workers, multiprocessing_context=start
        )
        batches = iter(loader)
        used, fetched = islice(batches, 2)
        wait_for(lambda: live.feed.stats.received >= 2 + 2 * workers)  # the workers are ahead
        live.ack(used)
    del batches
    count = ids.index(used.ids[0]) + 1
    assert used["obs"]["tokens"].tolist() == [[[BIG] * count, [0] * count]]
    assert used.masks["obs"]["tokens"].sum(-1).tolist() == [[count, 0]]
    with LiveDataset(url, timeout=60) as live:
        again = [trajectory.id for trajectory in islice(live, 7)]
    assert again == [other for other in ids if other not in used.ids]
    assert fetched.ids[0] in again


def test_a_worker_gets_every_kind_of_value_exactly(serve):
    url = free_url()
    with collector.Client(serve(url).url) as client:
        client.forward(every_kind())
    with LiveDataset(url, timeout=60) as live:
        (got,) = next(iter(DataLoader(live, collate_fn=list, num_workers=1)))
    assert_same(got, every_kind())


def test_a_feeds_error_reaches_the_loop_through_a_worker(monkeypatch):
    def fail(self, timeout):
        raise DamagedData("the feed broke")

    with LiveDataset(free_url()) as live:
        monkeypatch.setattr(type(live.feed), "get", fail)
        with pytest.raises(collector.CollectorError, match="the feed broke"):
            next(iter(DataLoader(live, collate_fn=list, num_workers=1)))


def test_a_nats_feed_resumes_after_what_the_loop_acked(serve, broker):
    ids = publish(serve(broker.url), 6)
    with LiveDataset(broker.url, name="learner") as live:
        batches = iter(DataLoader(live, batch_size=2, collate_fn=collate, num_workers=1))
        used, _ = islice(batches, 2)
        live.ack(used)
    del batches
    with LiveDataset(broker.url, name="learner", timeout=60) as live:
        again = [trajectory.id for trajectory in islice(live, 4)]
    assert sorted(used.ids + again) == sorted(ids)


def test_ranks_divide_a_nats_feed(serve, broker, monkeypatch):
    with collector.Client(serve(broker.url).url) as client:
        ids = [client.publish({"x": np.ones(1)}, group_id=f"g{n}") for n in range(40)]
    with ExitStack() as stack:
        seen = {}
        for rank in range(2):
            monkeypatch.setattr("collector.torch.live.current_rank", lambda rank=rank: (rank, 2))
            seen[stack.enter_context(LiveDataset(broker.url, timeout=0.05))] = []

        def all_came():
            for live, own in seen.items():
                own.extend(trajectory.id for trajectory in live)
            return sum(map(len, seen.values())) >= len(ids)

        wait_for(all_came)
    first, second = seen.values()
    assert (sorted(first + second), bool(first), bool(second)) == (sorted(ids), True, True)


def test_workers_share_a_feed_and_a_pass_ends_when_it_is_idle(serve):
    url = free_url()
    ids, seen = publish(serve(url), 9), []
    with LiveDataset(url, timeout=0.3) as live:
        loader = DataLoader(live, batch_size=2, collate_fn=collate, num_workers=2)

        def all_came():
            for batch in loader:
                seen.extend(batch.ids)
                live.ack(batch)
            return len(seen) >= len(ids)

        wait_for(all_came)
        assert (sorted(seen), live.feed.stats.acked) == (sorted(ids), 9)


@pytest.mark.parametrize("workers", [0, 1])
def test_closing_ends_a_waiting_pass(workers):
    live = LiveDataset(free_url())
    batches = iter(DataLoader(live, collate_fn=collate, num_workers=workers))
    threading.Timer(0.1, live.close).start()
    assert list(batches) == []


def test_a_batch_acks_its_own_cut_of_an_episode_and_not_one_that_was_fetched_ahead(serve):
    url = free_url()
    with collector.Client(serve(url).url) as client:
        for length in (2, 3):
            client.forward(collector.Trajectory(id="e", actor_id="a", steps={"x": np.ones(length)}))
    with LiveDataset(url, timeout=30) as live:
        used, ahead = islice(live, 2)
        live.ack(collate([used]))
    with LiveDataset(url, timeout=30) as live:
        assert len(next(iter(live))) == len(ahead) == 3


def test_a_state_leaves_out_what_the_workers_fetched_ahead(serve):
    url = free_url()
    ids = publish(serve(url), 8)
    with LiveDataset(url, checkpointed=True) as live:
        batches = iter(DataLoader(live, collate_fn=collate, num_workers=1))
        live.ack(next(batches))
        assert live.commit(live.state_dict(), timeout=60)
        live.ack(next(batches))
        wait_for(lambda: live.feed.stats.received >= 4)
        state = live.state_dict()
        live.ack(next(batches))
    del batches
    with LiveDataset(url, checkpointed=True, resume=state, timeout=60) as live:
        assert [trajectory.id for trajectory in islice(live, 6)] == ids[2:]


def test_the_trainers_version_decides_what_is_stale(serve):
    url = free_url()
    with collector.Client(serve(url).url) as client:
        for version in (7, 9):
            client.publish({"reward": np.ones(1)}, policy_version=version)
    with LiveDataset(url, max_lag=1, timeout=60) as live:
        live.policy_version = 10
        assert next(iter(live)).policy_version == 9
        assert (live.policy_version, live.feed.stats.stale) == (10, 1)

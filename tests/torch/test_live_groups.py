import json
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import collector
from collector.errors import UsageError
from collector.torch import LiveGroupDataset
from tests.support.processes import free_url, wait_for

SIZE = 3


def publish(server, names, version=None):
    """The members of a group come far apart, and their scores after them all."""
    with collector.Client(server.url) as client:
        labels = {"group_size": SIZE, "policy_version": version}
        members = [
            (client.publish({"x": [1] * (n + 1)}, group_id=name, **labels), name)
            for n in range(SIZE)
            for name in names
        ]
        for id, name in members:
            client.annotate(id, group_id=name, reward=name)


def tell(folder, story, url):
    """What each of three real ranks saw, and their log."""
    command = [sys.executable, "-m", "tests.torch.live_ranks", folder, story, url]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    paths = sorted(folder.glob("?.json"))
    assert len(paths) == 3, done.stderr
    return [json.loads(path.read_text()) for path in paths], done.stderr


@pytest.mark.parametrize("transport", ["zmq", "nats"])
def test_ranks_get_equal_batches_and_resume_with_what_they_did_not_ack(
    transport, serve, tmp_path, request
):
    url = free_url() if transport == "zmq" else f"{request.getfixturevalue('broker').url}?format=2"
    publish(serve(url), [f"g{n}" for n in range(20)])
    ranks, _ = tell(tmp_path, "resume", url)
    for seen in ranks:
        assert list(Counter(seen["committed"]).values()) == [SIZE, SIZE]
        assert seen["rewards"] == seen["committed"]
        assert [len(group) for group in seen["again"]] == [SIZE] * 3
        assert (seen["state"], seen["passes"]) == (ranks[0]["state"], ranks[0]["passes"])
    trained = [name for seen in ranks for name in seen["committed"]]
    trained += ranks[0]["acked"] + ranks[2]["acked"]
    trained += [name for seen in ranks for group in seen["again"] for name in group]
    assert list(Counter(trained).values()) == [SIZE] * 19  # one is too few for a batch


def test_all_ranks_raise_or_end_together(serve, tmp_path):
    publish(serve(url := free_url()), "abc")
    ranks, log = tell(tmp_path, "mistakes", url)
    gone = "CollectorError: another rank has closed the dataset, died or hung"
    expected = {
        "bad option": ["UsageError", "groups_per_rank must be a whole number"],
        "collate": ["ZeroDivisionError"],
        "ack": ["ack takes a Batch"],
        "calls differ": ["UsageError", "rank 0 is in state_dict() and rank 1 is in the loop"],
        "still usable": ["returned"],
        "old state": ["UsageError", "older than the last commit"],
        "feed closed": ["returned"],
    }
    for seen in ranks:
        assert all(text in seen[name] for name in expected for text in expected[name]), seen
    assert ranks[0]["collate"].startswith("CollectorError: rank 2: ")
    for name, others in {"rank 0 left": (1, 2), "rank 2 left": (0, 1), "killed": (0, 1)}.items():
        assert all(ranks[rank][name].startswith(gone) for rank in others), name
    assert log.count("LiveDataset does not divide a ZMQ feed") == 1


def test_groups_too_few_for_a_batch_are_in_no_state_and_start_the_next_pass(serve):
    publish(server := serve(url := free_url()), "a")
    options = {"groups_per_rank": 2, "require": "reward", "checkpointed": True}
    with LiveGroupDataset(url, timeout=0.05, **options) as live:
        wait_for(lambda: list(live) or live.feed.stats.received)
        assert live.state_dict()["sources"] == {}
        publish(server, "b")
        (batch,) = wait_for(lambda: list(DataLoader(live, batch_size=None)))
        assert batch.group_ids == ["a"] * SIZE + ["b"] * SIZE
        assert batch.group_index.tolist() == [0] * SIZE + [1] * SIZE
        live.ack(batch)
        assert live.feed.stats.acked == 2


def test_stale_groups_are_skipped_by_the_datasets_version(serve):
    server = serve(url := free_url())
    publish(server, "a", version=1)
    publish(server, "b", version=5)
    with LiveGroupDataset(url, max_lag=1, collate_fn=list) as live:
        live.policy_version = 6
        (groups,) = islice(live, 1)
        live.ack(groups)
        assert (groups[0].id, live.feed.stats.stale, live.feed.stats.acked) == ("b", 1, 1)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loaders_workers_are_refused(start):
    with LiveGroupDataset(free_url()) as live, pytest.raises(UsageError, match="num_workers=0"):
        list(DataLoader(live, batch_size=None, num_workers=1, multiprocessing_context=start))


def test_a_dataset_from_before_the_process_group_is_refused(monkeypatch):
    with LiveGroupDataset(free_url()) as live:
        monkeypatch.setattr("collector.torch.ranks.current_rank", lambda: (1, 2))
        with pytest.raises(UsageError, match="after init_process_group"):
            list(live)


def test_closing_ends_a_waiting_pass():
    live = LiveGroupDataset(free_url())
    threading.Timer(0.1, live.close).start()
    assert list(live) == []
    with pytest.raises(UsageError, match="closed"):
        live.ack([])


@pytest.mark.parametrize("option", ["timeout", "group_timeout", "require", "max_lag"])
def test_a_bad_option_is_refused_at_once_and_frees_the_address(option):
    url = free_url()
    with pytest.raises(UsageError, match=option):
        LiveGroupDataset(url, **{option: [1]})
    LiveGroupDataset(url).close()

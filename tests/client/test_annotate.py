"""What `annotate` sends, and what it refuses."""

import numpy as np
import pytest

import collector
from collector import InvalidValue
from collector.errors import BadMessage
from collector.trajectory.annotations import merged
from collector.wire.codec import decode_annotations
from collector.wire.record import BLOCK_VERSION, assemble, parse
from tests.support.processes import wait_for
from tests.support.trajectories import simple


def sent(wire, count):
    """The records that have reached the feed, which nobody has read."""
    wait_for(lambda: sum(record.count for record, _ in wire.feed._unread) == count)
    return [record for record, _ in wire.feed._unread]


def test_an_annotation_names_its_episode_and_group(wire):
    client = wire.client()
    client.annotate(simple(group_id="g"), reward=np.float32(0.5), episode=["why"])
    client.annotate("by-id", group_id=7, reward=1)
    client.annotate(episode := client.episode(group_id="h"), reward=2)
    records = sent(wire, 3)
    assert [g for record in records for g in record.values("group_id")] == ["g", "7", "h"]
    assert [(a.id, a.values) for record in records for a in decode_annotations(record)] == [
        ("actor-0", {"reward": 0.5, "episode": ["why"]}),
        ("by-id", {"reward": 1}),
        (episode.id, {"reward": 2}),
    ]


def test_the_later_value_wins_though_the_clock_went_back(wire, monkeypatch):
    client = wire.client()
    client.annotate("e", reward=1, why="first")
    monkeypatch.setattr("time.time_ns", lambda: 5)
    client.annotate("e", reward=2)
    found = [each for record in sent(wire, 2) for each in decode_annotations(record)]
    assert merged(found[::-1]) == {"reward": 2, "why": "first"}


def test_each_call_is_dated_after_the_one_before_though_the_clock_stands_still(wire, monkeypatch):
    client = wire.client()
    monkeypatch.setattr("time.time_ns", lambda: 5)
    for reward in range(3):
        client.annotate("e", reward=reward)
    found = [each for record in sent(wire, 3) for each in decode_annotations(record)]
    assert [each.created_ns for each in found] == [5, 6, 7]


def test_get_settles_annotations_unseen(wire):
    client = wire.client()
    client.annotate("e", reward=1)
    id = client.publish({})  # which has no fields either
    client.forward(simple(annotations={"reward": 1}))
    assert [wire.part().id, wire.part().id] == [id, "actor-0"]
    client.flush(60)
    assert client.stats.acknowledged == 4
    assert wire.feed.get(0) is None


@pytest.mark.parametrize(
    ("episode", "values", "cause"),
    [
        ("e", {}, "needs a value"),
        (None, {"reward": 1}, "the episode's id"),
        ([simple()], {"reward": 1}, "the episode's id"),
        ("e", {"reward": object()}, r"annotation\['reward'\] is of type object"),
        ("e", {"why": "x" * (1 << 20)}, "annotation takes"),
    ],
)
def test_a_bad_annotation_is_refused_in_the_call(wire, episode, values, cause):
    client = wire.client()
    with pytest.raises(InvalidValue, match=cause):
        client.annotate(episode, **values)
    assert client.stats.sent == 0


def test_a_group_or_a_vector_is_not_taken_for_an_episode(wire):
    client = wire.client()
    client.publish({"x": [1]}, group_id="g", group_size=1)
    group = next(wire.feed.groups(timeout=60))
    for many in (group, client.vector(2)):
        with pytest.raises(InvalidValue, match="annotate takes one episode, or the episode's id"):
            client.annotate(many, reward=1)
    assert client.stats.sent == 1


@pytest.mark.parametrize("change", [{"annotation": 1}, {"rollout": b""}, {"buffers": [[None]]}])
def test_the_wire_refuses_an_annotation_that_is_something_else_too(wire, change):
    wire.client().annotate("e", reward=1)
    with pytest.raises(BadMessage, match="invalid 'annotation'"):
        parse(assemble(sent(wire, 1)[0].header | change, [], BLOCK_VERSION))


async def test_a_flush_can_leave_other_coroutines_episodes_whole(serve):
    served = serve("arrow:out")
    async with collector.AsyncClient(served.url) as client:
        other = client.episode()
        await other.step(x=1)
        await client.annotate(other, seen=True)
        await client.flush(60, open_episodes=False)
        assert client.stats.acknowledged == client.stats.sent == 1

"""An episode that outlasts a policy, or the time that its steps may wait."""

from contextlib import suppress
from dataclasses import replace

import pytest

import collector
from collector import InvalidValue, UsageError
from collector.trajectory import join
from tests.support.folders import KINDS, write
from tests.support.processes import wait_for


def versions(trajectory):
    return trajectory.policy_version, trajectory.last_policy_version


def test_a_part_has_the_versions_of_its_first_and_last_steps(wire):
    client = wire.client()
    episode = client.episode(policy_version=1)
    for versions_of_part in ([2, 3, 4], [4], [5, 6]):
        for version in versions_of_part:
            episode.policy_version = version
            episode.step(x=version)
        episode.policy_version = 99  # under which no step is taken
        with suppress(collector.FlushTimeout):  # nothing acknowledges yet
            client.flush(0)
    assert episode.policy_version == 99
    episode.end(score=1)
    parts = wire.parts()
    assert list(map(versions, parts)) == [(2, 4), (4, 4), (5, 6), (6, 6)]
    assert versions(join(parts)) == (2, 6)


async def test_an_async_episode_takes_a_version_too(wire):
    async with collector.AsyncClient(wire.url, close_timeout=0) as client:
        episode = client.episode()
        await episode.step(x=1)
        episode.policy_version = 8
        await episode.step(x=2)
        with pytest.warns(UserWarning, match="'reward' of an episode is not recorded"):
            episode.reward = 1
        await episode.end()
        assert versions(wire.episode()) == (None, 8)
        await client.flush(60)


def test_both_versions_survive_every_format_and_forwarding(wire, tmp_path):
    client = wire.client()
    for change in (0, 1):
        with client.episode(policy_version=7) as episode:
            episode.step(last_policy_version=0.5)
            episode.policy_version += change
            episode.step(last_policy_version=1.5)
    given = [wire.episode(), wire.episode()]
    for kind in KINDS:
        write(tmp_path / kind, given, kind)
    for kind in ("parquet", "jsonl"):
        collector.shard(given, tmp_path / kind, format=kind)
    for kind in (*KINDS, "parquet", "jsonl"):
        stored = sorted(collector.read(tmp_path / kind), key=versions)
        assert list(map(versions, stored)) == [(7, 7), (7, 8)]
        assert stored[1].steps["last_policy_version"].tolist() == [0.5, 1.5]
    client.forward(replace(stored[1], id="again"))
    assert versions(wire.episode()) == (7, 8)


def test_a_wrong_version_is_refused_and_an_unknown_attribute_warns(wire):
    episode = wire.client().episode(policy_version=1)
    with pytest.raises(InvalidValue, match="policy_version"):
        episode.policy_version = "2"
    with pytest.warns(UserWarning, match="'group_id' of an episode is not recorded") as warned:
        episode.group_id = "g"
    assert (episode.policy_version, episode.group_id) == (1, "g")
    assert warned[0].filename == __file__


def test_with_a_flush_interval_an_open_episode_is_stored_and_can_be_read(serve):
    served = serve("arrow:out?roll-seconds=0.05")

    def stored():
        return sorted(len(e) for e in collector.read(served.folder / "out", unfinished=True))

    with collector.Client(served.url, flush_interval=0.05) as client:
        episode, envs = client.episode(), client.vector(1)
        for steps in (1, 2):
            episode.step(x=1)
            envs.step({"x": [1]}, done=[False])
            wait_for(lambda: stored() == [steps, steps])  # noqa: B023
        assert client.stats.sent == 4


@pytest.mark.parametrize("wrong", [0, -1, "5", float("nan")])
def test_a_flush_interval_is_a_positive_number(wrong):
    with pytest.raises(UsageError, match="flush_interval"):
        collector.Client(flush_interval=wrong)

"""`rollouts` from a JetStream stream, whose partitions share each rollout's parts."""

import pytest

import collector
from tests.support.rollouts import assert_rollout, record_some


@pytest.mark.parametrize("options", ["", "?format=2"], ids=["plain", "blocks"])
def test_rollouts_come_whole_and_again_until_they_are_acked(serve, broker, options):
    served = serve(broker.url + options)
    played = record_some(served.url, 4, steps=16, envs=32, missing=0.3)
    assert served.stop() == 0
    for versions, acked in (([0, 1, 2, 3], [1, 2]), ([0, 3], [0, 3]), ([], [])):
        with collector.subscribe(broker.url) as feed:
            rollouts = [next(feed.rollouts(60)) for _ in versions]
            assert sorted(rollout.policy_version for rollout in rollouts) == versions
            assert list(feed.rollouts(0.5)) == []
            for rollout in rollouts:
                assert_rollout(rollout, played[rollout.policy_version])
                if rollout.policy_version in acked:
                    feed.ack(rollout)
            assert feed.stats.incomplete == 0


def test_several_workers_are_refused(broker):
    with collector.subscribe(broker.url, workers=2) as feed:
        with pytest.raises(collector.UsageError, match=r"rollouts\(\) needs workers=1, not 2"):
            feed.rollouts()
        assert feed.get(0) is None

"""A trainer goes on from a release's state, with that release's spool or stream."""

import json
import shutil

import pytest

import collector
from tests.support.nats import Broker
from tests.support.processes import free_url


@pytest.fixture(params=["zmq", "nats"])
def restarted(request, stored, serve, tmp_path):
    """The transport's fixtures, a collector, and the URL of its feed."""
    folder = stored / "training" / request.param
    if request.param == "zmq":
        shutil.copytree(folder / "spool", tmp_path / "collector-0/spool")
        yield folder, serve(f"{(url := free_url())}?name=learner"), url
    else:
        shutil.copytree(folder / "store", tmp_path / "broker/store")
        with Broker(tmp_path / "broker") as broker:
            yield folder, serve(broker.url), broker.url


def resume(url, folder, name):
    state = name and json.loads((folder / f"{name}.json").read_bytes())
    return collector.subscribe(url, name="trainer", checkpointed=True, resume=state)


@pytest.mark.parametrize(
    ("state", "left"),
    [(None, "after_commit"), ("committed", "after_commit"), ("saved", "after_save")],
)
def test_a_feed_gives_only_what_is_not_covered(restarted, expected, state, left):
    folder, server, url = restarted
    with collector.Client(server.url, expected["training"]["actor_id"]) as client:
        end = client.publish({"t": [0]})  # an actor's parts come in order, so this comes last
    with resume(url, folder, state) as feed:
        got = []
        while (part := feed.get(60)).id != end:
            got.append(part.steps["t"][0])
    assert got == expected["training"][left]


def test_a_state_from_before_the_last_commit_is_refused(restarted):
    folder, _, url = restarted
    with resume(url, folder, "older") as feed, pytest.raises(collector.UsageError, match="older"):
        feed.get(60)

"""A trainer that has committed some parts of one block, and has saved a later state as well."""

import json
import shutil

import numpy as np

import collector
from tests.compatibility.write.actors import ACTOR
from tests.compatibility.write.running import OWES_RECORDS, keep_spool, serving
from tests.support.nats import Broker
from tests.support.processes import free_url


def _train(out, server, url):
    """Episodes go by their one `t`. Of the three states, the last is never committed."""
    with collector.Client(server.url, ACTOR) as client:
        client.publish({"t": [8]})  # a record that is settled whole, before the block
        client.flush()
        with client.vector(8) as envs:
            envs.step({"t": np.arange(8)}, done=np.ones(8, bool))
    out.mkdir()
    with collector.subscribe(url, name="trainer", checkpointed=True) as feed:
        parts = {part.steps["t"][0]: part for part in (feed.get(60) for _ in range(9))}
        for name, acked in {"older": [8, 0], "committed": [1, 4], "saved": [6]}.items():
            feed.ack([parts[number] for number in acked])
            (out / f"{name}.json").write_text(json.dumps(state := feed.state_dict()))
            assert name == "saved" or feed.commit(state, 60)


def _over_zmq(out, scratch):
    with serving(scratch, f"{(url := free_url())}?name=learner") as server:
        _train(out, server, url)
        assert server.stop() == OWES_RECORDS, server.log
    keep_spool(server, out / "spool")


def _over_nats(out, scratch):
    with Broker(scratch / "broker") as broker:
        with serving(scratch, f"{broker.url}?format=2&partitions=1&max-bytes=1MiB") as server:
            _train(out, server, broker.url)
        for name, token in {"position": "all", "commit": "commit-0-of-1"}.items():
            subject = f"collector.position.trajectories.trainer.{token}"
            (out / name).write_bytes(broker.last_message("trajectories-positions", subject))
        broker.stop()
    shutil.copytree(broker.store, out / "store")


def write(out, scratch):
    _over_zmq(out / "zmq", scratch / "zmq")
    _over_nats(out / "nats", scratch / "nats")
    return {"actor_id": ACTOR, "after_commit": [2, 3, 5, 6, 7], "after_save": [2, 3, 5, 7]}

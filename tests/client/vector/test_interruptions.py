"""Ctrl-C, and a handler that uses the client, at every instruction of each call of a vector."""

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from collector import Client, UsageError
from tests.client.test_interruptions import PATIENCE, steps_of
from tests.support.instructions import ctrl_c, run_with_handler

NOT_DONE = np.zeros(2, bool)


class VectorActor:
    """Two environments, after `before` steps. It notes the steps whose call has returned."""

    def __init__(self, client, name, before):
        self.client, self.name, self.returned = client, name, 0
        self.vector = client.vector(2, task_id=name)
        for _ in range(before):
            self.step()

    def step(self, done=NOT_DONE):
        self.vector.step({"t": np.full(2, self.returned)}, done=done, final={"t": np.arange(2)})
        self.returned += 1

    def end(self):
        self.step(np.array([True, False]))

    def step_with_a_new_version(self):
        self.vector.policy_version = 1
        self.step()

    def end_rollout(self):
        self.vector.end_rollout(t=np.arange(2))

    def close_vector(self):
        self.vector.close()

    def flush(self):
        self.client.flush(PATIENCE)

    def close(self):
        self.client.close(PATIENCE)


CALLS = {
    "first step": (0, VectorActor.step),
    "step that fills a batch": (2, VectorActor.step),
    "step that ends an episode": (1, VectorActor.end),
    "step with a new version": (1, VectorActor.step_with_a_new_version),
    "end_rollout": (1, VectorActor.end_rollout),
    "close the vector": (1, VectorActor.close_vector),
    "flush": (1, VectorActor.flush),
    "close": (1, VectorActor.close),
}


def check(receiver, actors):
    episodes = defaultdict(list)
    for part in receiver.parts:
        episodes[part.task_id, part.metadata["env_index"]].append(part)
    for actor in actors:
        first, second = (episodes[actor.name, env] for env in range(2))
        for parts in filter(None, (first, second)):
            assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
        assert steps_of(first) == steps_of(second)  # a call is recorded whole, or not at all
        assert steps_of(first) - actor.returned in (0, 1)
        stats = actor.client.stats
        assert (stats.held_bytes, stats.acknowledged) == (0, stats.sent)


def sweep(receiver, name, handler):
    """A round for each instruction, in which `handler` is given the actor."""
    before, call = CALLS[name]
    new_client = partial(Client, receiver.url, part_bytes=1100)  # a batch holds three steps
    client, actors, reached = new_client(), [], True
    while reached:
        actors.append(actor := VectorActor(client, str(len(actors)), before))
        with suppress(KeyboardInterrupt, UsageError):
            reached = run_with_handler(
                partial(call, actor),
                len(actors) - 1,
                partial(handler, actor),
                skip_local=handler is not ctrl_c,
            )
        if VectorActor.close in (call, handler):
            actor.close()
            client = new_client()
        else:
            actor.close_vector()
            if call is VectorActor.flush:  # each round must find as little to wait for
                actor.flush()
    client.close(PATIENCE)
    assert len(actors) > 10
    check(receiver, actors)


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_loses_and_repeats_nothing(receiver, name):
    sweep(receiver, name, ctrl_c)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("close", [VectorActor.close, VectorActor.close_vector])
def test_a_handler_may_close(receiver, name, close):
    sweep(receiver, name, close)


@pytest.mark.parametrize("name", CALLS)
def test_a_handler_may_flush(receiver, name):
    def flush(actor):
        returned = actor.returned
        actor.flush()
        recent = receiver.parts[-10:]
        assert sum(len(part) for part in recent if part.task_id == actor.name) >= 2 * returned

    sweep(receiver, name, flush)


def test_another_thread_may_flush_and_close_under_a_vector_that_never_pauses(receiver):
    def act():
        with suppress(UsageError):
            while True:
                actor.step()

    interval, actor = sys.getswitchinterval(), VectorActor(Client(receiver.url), "busy", 1)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        acting = pool.submit(act)
        try:
            for _ in range(20):
                actor.flush()
        finally:
            actor.close()
            sys.setswitchinterval(interval)
    acting.result()
    check(receiver, [actor])

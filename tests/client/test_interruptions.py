"""Ctrl-C, and a signal handler that uses the client, at every instruction of each call in turn."""

import asyncio
import itertools
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from collector import AsyncClient, Client, FlushTimeout, UsageError
from tests.support.instructions import ctrl_c, run_with_handler
from tests.support.processes import free_url

PATIENCE = 30
ROW_BYTES = 16


def flat(t):
    return {"t": t, "obs": np.full(2, t, np.float32)}


def nested(t):
    return {"t": t, "obs": {"image": np.full(2, t, np.float32)}}


def large(t):
    return {"t": t, "obs": np.full(4096, t, np.float32)}


def screen(t):
    """Of which only the changes are kept."""
    obs = np.zeros(4096, np.float32)
    obs[[0, t % 2000 * 2]] = t
    return {"t": t, "obs": obs}


def wider(t):
    return flat(t) | ({"extra": 0.5} if t == 2 else {})


class Actor:
    """One episode, after `before` steps. It notes the steps whose call has returned."""

    def __init__(self, client, fields, before):
        self.client, self.fields, self.returned = client, fields, 0
        with client.episode() as other:  # so that `fields` are new, and each round goes alike
            other.step(t=0)
        self.episode = client.episode()
        self.ended = self.published = False
        for _ in range(before):
            self.step()

    def step(self):
        self.episode.step(**self.fields(self.returned))
        self.returned += 1

    def end(self):
        self.episode.end(t=self.returned)
        self.ended = True

    def publish(self):
        self.client.publish({"t": np.arange(12)}, task_id=self.episode.id)  # in two parts
        self.published = True

    def begin(self):
        self.client.episode()

    def flush(self):
        self.client.flush(PATIENCE)

    def close(self):
        self.client.close(PATIENCE)


CALLS = {
    "first step": (flat, 0, Actor.step),
    "step on a new lease": (flat, 1, Actor.step),
    "step on a lease": (flat, 2, Actor.step),
    "step that fills a part": (flat, 4, Actor.step),
    "nested step": (nested, 2, Actor.step),
    "step with a new field": (wider, 2, Actor.step),
    "large step": (large, 2, Actor.step),
    "first changes": (screen, 1, Actor.step),
    "changes on a lease": (screen, 3, Actor.step),
    "changes that fill a part": (screen, 6, Actor.step),
    "begin": (flat, 2, Actor.begin),
    "end": (flat, 2, Actor.end),
    "publish": (flat, 2, Actor.publish),
    "flush": (flat, 2, Actor.flush),
    "close": (flat, 2, Actor.close),
}


def steps_of(parts):
    """Of one episode, whose parts must follow on from one another."""
    assert [part.part for part in parts] == list(range(len(parts)))
    steps = []
    for part in parts:
        assert part.first_step == len(steps)
        steps += part.steps["t"].tolist() if len(part) else []
    assert steps == list(range(len(steps)))
    return len(steps)


def check(actor, stepped, published):
    for parts in filter(None, (stepped, published)):
        assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    for part in stepped if actor.fields is screen else ():
        for t in range(len(part)):
            assert (part.steps["obs"][t] == screen(part.first_step + t)["obs"]).all()
    assert steps_of(stepped) - actor.returned in (0, 1)  # the interrupted call may have counted
    assert steps_of(published) in ((12,) if actor.published else (0, 12))
    if actor.ended:
        assert stepped[-1].final == {"t": actor.returned}
    stats = actor.client.stats
    assert (stats.held_bytes, stats.acknowledged) == (0, stats.sent)


def sweep(receiver, name, handler, calls=CALLS):
    """A round for each instruction, in which `handler` is given the actor."""
    fields, before, call = calls[name]
    options = {"part_bytes": {large: 1 << 20, screen: 100_000}.get(fields, 4 * ROW_BYTES)}
    client, actors, reached = Client(receiver.url, **options), [], True
    while reached:
        actors.append(actor := Actor(client, fields, before))
        with suppress(KeyboardInterrupt, UsageError):
            reached = run_with_handler(
                partial(call, actor),
                len(actors) - 1,
                partial(handler, actor),
                skip_local=handler is not ctrl_c,
            )
        if Actor.close in (call, handler):
            actor.close()
            client = Client(receiver.url, **options)
        else:
            if fields is screen:  # the next step builds on what the interrupted one left
                actor.returned = len(actor.episode)
                actor.step()
            actor.episode.interrupt()
            if call is Actor.flush:  # each round must find as little to wait for
                actor.flush()
    client.close(PATIENCE)
    assert len(actors) > 10
    stepped, published = defaultdict(list), defaultdict(list)
    for part in receiver.parts:
        (published[part.task_id] if part.task_id else stepped[part.id]).append(part)
    for actor in actors:
        check(actor, stepped[actor.episode.id], published[actor.episode.id])


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_loses_and_repeats_nothing(receiver, name):
    sweep(receiver, name, ctrl_c)


@pytest.mark.parametrize("name", CALLS)
def test_a_handler_may_close(receiver, name):
    sweep(receiver, name, Actor.close)


@pytest.mark.parametrize("name", CALLS)
def test_a_handler_may_flush(receiver, name):
    def flush(actor):
        returned = actor.returned
        actor.flush()
        recent = receiver.parts[-10:]
        assert sum(len(part) for part in recent if part.id == actor.episode.id) >= returned

    sweep(receiver, name, flush)


@pytest.mark.parametrize("name", ["step on a lease", "step on a new lease", "end", "flush"])
def test_a_handler_may_interrupt_the_episode_that_is_being_changed(receiver, name):
    sweep(receiver, name, lambda actor: actor.episode.interrupt())


def test_a_step_may_come_in_while_another_thread_flushes(receiver):
    sweep(receiver, "flush", Actor.step, {"flush": (screen, 3, Actor.flush)})


def test_with_no_collector_a_flush_in_a_handler_fails_on_time():
    def handler():
        with pytest.raises(FlushTimeout, match="nothing is listening"):
            client.flush(0.001)

    client = Client(free_url())
    client.publish({})
    for instruction in itertools.count():
        if not run_with_handler(lambda: client.publish({}), instruction, handler, skip_local=True):
            break
    with pytest.raises(FlushTimeout, match=f"has {instruction + 2} unacknowledged"):
        client.close(0)


def test_after_ctrl_c_later_parts_leave_with_no_flush(wire):
    client, reached, instructions = wire.client(), True, itertools.count()
    while reached:
        time.sleep(0.003)  # for the I/O thread to fall asleep
        with suppress(KeyboardInterrupt):
            reached = run_with_handler(partial(client.publish, {}), next(instructions), ctrl_c)
        last = client.publish({})
        while wire.part().id != last:
            pass


def test_another_thread_may_flush_and_close_under_actors_that_never_pause(receiver):
    def act(actor):
        with suppress(UsageError):
            while True:
                actor.episode.step(t=actor.returned, text="x" * (actor.returned % 3))
                actor.returned += 1

    def act_by_shortcut(actor):
        with suppress(UsageError):
            while True:
                actor.step()

    interval, client = sys.getswitchinterval(), Client(receiver.url)
    actors = [Actor(client, flat, 0) for _ in range(2)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        acting = [pool.submit(act, actors[0]), pool.submit(act_by_shortcut, actors[1])]
        try:
            for _ in range(20):
                client.flush(PATIENCE)
        finally:
            client.close(PATIENCE)
            sys.setswitchinterval(interval)
    for actor, future in zip(actors, acting, strict=True):
        future.result()
        check(actor, [part for part in receiver.parts if part.id == actor.episode.id], [])


def test_another_thread_may_cut_parts_under_an_actor_that_keeps_only_changes(receiver):
    interval, actor = sys.getswitchinterval(), Actor(receiver.client, screen, 0)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        acting = pool.submit(lambda: [actor.step() for _ in range(3000)])
        try:
            while not acting.done():
                actor.flush()
        finally:
            sys.setswitchinterval(interval)
    acting.result()
    actor.end()
    actor.close()
    check(actor, [part for part in receiver.parts if part.id == actor.episode.id], [])


async def test_a_close_that_is_cancelled_leaves_the_data_for_the_next(wire):
    client = AsyncClient(wire.url)
    await client.episode().step(t=0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.close(), 0.01)  # nobody has acknowledged it
    closing = asyncio.create_task(client.close())
    assert (await asyncio.to_thread(wire.episode)).interrupted
    await closing
    assert client.stats.acknowledged == 1

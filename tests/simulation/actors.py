"""Actors and a judge on the real client session, and the record of what they were promised."""

import asyncio
from collections import deque
from dataclasses import dataclass

import numpy as np

from collector.client.budget import Budget
from collector.client.courier import PART_OVERHEAD_BYTES, Courier
from collector.client.episode import Episode
from collector.client.session import ClientOptions, Session
from collector.client.vector.labels import LabelValues
from collector.client.vector.recorder import Vector
from collector.trajectory import Ragged
from collector.trajectory.annotations import Annotation
from collector.wire.codec import decode_annotation, decode_annotations
from collector.wire.frame import pack_frame, parse_frame
from collector.wire.metadata import pack_metadata
from collector.wire.record import parse
from tests.simulation.loop import Process, Violation
from tests.simulation.network import FakeChannel

LARGEST_RECORD_BYTES = 8192
_PLACE = ("id", "part", "first_step", "length", "last")
_ENVS = 3


def name_of(part):
    """Its key in `world.sent`. No two annotations have the same reward."""
    return part.id, part.values["reward"] if isinstance(part, Annotation) else part.part


def name_in(record, place=0):
    if record.is_annotation:
        return name_of(decode_annotation(record, place))
    return record.value("id", place), record.value("part", place)


@dataclass
class Sent:
    """One part, known by `(id, part)`."""

    writer: bytes
    seq: int
    place: tuple[int, int]  # its first step, and its length
    obs: np.ndarray  # of the whole episode
    poisoned: bool
    last: bool
    time: float
    acknowledged: str | None = None  # by the collector at this address
    is_annotation = False

    def matches(self, part):
        first, length = self.place
        if (part.first_step, len(part)) != self.place:
            return False
        want = self.obs[first : first + length]
        return not length or (part.steps["obs"].dtype, part.steps["obs"].tobytes()) == (
            want.dtype,
            want.tobytes(),
        )


@dataclass
class SentAnnotation:
    """One annotation, known by `(id, reward)`."""

    writer: bytes
    seq: int
    id: str
    values: dict
    time: float
    acknowledged: str | None = None
    is_annotation, poisoned = True, False

    def matches(self, annotation):
        return (annotation.id, annotation.values) == (self.id, self.values)


class _OldChannel(FakeChannel):
    """Makes its sender one of release 0.1.0, which announces nothing and makes no blocks."""

    def open(self, on_frame, on_state):
        def hear(frame):
            head = parse_frame(frame)[0]
            on_frame(pack_frame(head) if head.pop("versions", None) else frame)

        super().open(hear, on_state)

    def send(self, frame):
        head, body = parse_frame(frame)
        super().send(pack_frame(head, [body]) if head.pop("announces", False) else frame)


class _WatchedCourier(Courier):
    def __init__(self, actor, channel, budget):
        world = actor.world
        super().__init__(
            channel, budget, world.loop, world.random, destination="collector", compress=True
        )
        self._actor, self._world = actor, world
        self._by_seq = {}

    def submit(self, parts, calls, open_bytes=0):
        assert super().submit(parts, calls, open_bytes)
        self._actor.episodes[parts[0][0]["id"]] = self._actor.episode
        return True

    def _hold(self, encoded):
        super()._hold(encoded)
        record, world = parse(encoded.data), self._world
        world.blocks += record.count > 1
        for each in decode_annotations(record) if record.is_annotation else ():
            sent = SentAnnotation(self.writer, each.seq, each.id, each.values, world.loop.now)
            world.sent[name_of(each)] = self._by_seq[each.seq] = sent
            world.scores[each.id].append(sent)
        for index, seq in enumerate(record.seqs if record.has_episodes else ()):
            id, number, *place, last = (record.value(key, index) for key in _PLACE)
            episode = self._actor.episode_of(id, record.value("env_index", index))
            sent = Sent(self.writer, seq, tuple(place), *episode, last, world.loop.now)
            world.sent[id, number] = self._by_seq[seq] = sent
            world.parts += 1
            if last:
                world.note_ending(id, record.value("group_id", index))

    def on_outcome(self, outcome):
        if outcome.refused:
            raise Violation(f"a sound record was refused: {outcome.refused[0][2]}")
        address = self._actor.channel.peer_address
        for record, parts in outcome.accepted:
            for sent in filter(None, (self._by_seq.get(record.seq + place) for place in parts)):
                sent.acknowledged = address
        super().on_outcome(outcome)
        if outcome.accepted:
            self._world.node_at(address).on_ack()


class Actor:
    may_be_old = True

    def __init__(self, world, actor_id, pause):
        random = world.random
        self.world, self.actor_id, self.pause = world, actor_id, pause
        self.process = Process(world.loop)
        self.episode = None  # the one being recorded: its steps, and whether it is poisoned
        self.episodes = {}  # the same, of all that have been sent, by id
        self._vector = None
        self._uses_vector = random.random() < 0.3
        self._unsent = [deque() for _ in range(_ENVS)]  # each environment's episodes with no id yet
        self._steps_left = [[] for _ in range(_ENVS)]
        self._room = None
        self._budget = Budget(random.choice((2048, 16_384, 1 << 20)))
        kind = random.choices((FakeChannel, _OldChannel), (4, self.may_be_old))[0]
        self.channel = kind(world.network, self.process, random.choice(world.entrances).address)
        self._courier = _WatchedCourier(self, self.channel, self._budget)
        options = ClientOptions("collector", actor_id, "block", True, random.choice((256, 6000)))
        self._session = Session(options, self._budget, self._courier, self._hold)
        self.task = self.process.spawn(self._run())

    def _hold(self, room):
        self._room = room

    async def _run(self):
        world = self.world
        self._courier.open()
        while not world.calm:
            await asyncio.sleep(self.pause * world.random.expovariate(1))
            for _ in range(world.random.choice((1, 1, 4))):
                self._work()
                await self._wait_for_room()
        self._session.stop_recording()
        flushed, check = self._session.flush()
        await _done(flushed)
        check(None)
        await self._session.shut_down()

    def _work(self):
        if self.world.parts < self.world.allowance:
            in_vector = self._uses_vector and self.world.random.random() < 0.7
            (self._step_vector if in_vector else self._record)()

    def episode_of(self, id, env):
        if id not in self.episodes:
            self.episodes[id] = self._unsent[env].popleft(), False
        return self.episodes[id]

    def _step_vector(self):
        random, left = self.world.random, self._steps_left
        self._vector = self._vector or Vector(self._session, _ENVS, LabelValues(*[None] * 5))
        for env in range(_ENVS):
            if not left[env]:
                obs = np.frombuffer(random.randbytes(4 * random.choice((1, 3, 6))), np.uint8)
                self._unsent[env].append(obs.reshape(-1, 4))
                left[env] = list(obs.reshape(-1, 4))
        obs = np.stack([steps.pop(0) for steps in left])
        done = np.array([not steps for steps in left])
        self._vector.step({"obs": obs}, done=done, final={"obs": obs})
        if random.random() < 0.3:
            self._vector.end_rollout()

    def _record(self):
        random, session = self.world.random, self._session
        width, length = random.choice((4, 4, 4, 64)), random.choice((1, 3, 6, 80))
        dtype = random.choices((np.uint8, np.int8), (9, 1))[0]  # another schema, so another file
        length = length if session.part_bytes > 1000 else min(length, 512 // width)
        obs = np.frombuffer(random.randbytes(length * width), dtype).reshape(length, width)
        self.episode = obs, random.random() < self.world.poison
        labels = self.world.next_labels()
        if self.episode[1]:  # it passes for a record, and fails only when it is decoded
            words = Ragged.of_strings("text", [b"\xff"] * length)
            session.publish({"obs": obs, "words": words}, None, labels)
        elif length > 6 or random.random() < 0.7:
            session.publish({"obs": obs}, None, labels)
        else:
            with Episode(session, labels) as episode:
                for row in obs:
                    episode.step(obs=row)

    async def _wait_for_room(self):
        budget = self._budget
        if budget.stats.held_bytes > budget.limit + 2 * LARGEST_RECORD_BYTES + PART_OVERHEAD_BYTES:
            raise Violation(f"an actor holds {budget.stats.held_bytes} of {budget.limit} bytes")
        room, self._room = self._room, None
        if room:
            await _done(room)


class Judge(Actor):
    """Scores the episodes that have ended, in any order. Some get two scores, and a few none."""

    may_be_old = False

    def __init__(self, world, actor_id, pause):
        super().__init__(world, actor_id, pause)
        # It starts with those that a judge before it may not have got through.
        scored = {id for id, own in world.scores.items() if any(s.acknowledged for s in own)}
        world.to_judge = [id for id in world.group_of if id not in scored]

    def _work(self):
        world, random = self.world, self.world.random
        for _ in range(min(len(world.to_judge), 3)):
            id = world.to_judge.pop(random.randrange(len(world.to_judge)))
            for _ in range(random.choices((0, 1, 2), (1, 25, 4))[0]):
                header = {"id": id, "metadata": pack_metadata({"reward": random.random()})}
                group_id = world.group_of[id]
                self._session.annotate(header | ({"group_id": group_id} if group_id else {}))


async def _done(future):
    event = asyncio.Event()
    future.add_done_callback(lambda _: event.set())
    await event.wait()

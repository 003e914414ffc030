"""Made-up rollouts, recorded by a vector or by hand, and what a learner should get of them."""

import os
import struct
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

import collector
from collector.trajectory import Ragged, flatten, nest
from collector.trajectory.ranges import runs_of
from collector.wire import compression
from collector.wire.codec import Columns
from collector.wire.record import PackedBuffer, assemble_block, parse
from collector.wire.schema import pack_schema


@dataclass
class Played:
    steps: dict
    done: np.ndarray
    active: np.ndarray
    given: np.ndarray  # [T], whether that step had final values
    final_obs: np.ndarray  # [T, N, ...]
    next: dict
    policy_version: int
    actor_id: str
    blocks: list = field(default_factory=list)
    mark: object = None

    @property
    def records(self):
        return [*self.blocks, self.mark]

    @property
    def parts(self):
        return sum(record.count for record in self.blocks)

    @property
    def seqs(self):
        return [seq for record in self.blocks for seq in record.seqs]


def made_up(rng, steps=6, envs=4, *, width=3, version=0, idle=0.2, ending=0.25, missing=0.0):
    shape = steps, envs
    active = rng.random(shape) >= idle
    active[0, 0] = True
    obs = rng.integers(1, 4, (*shape, width), np.int16)  # few values, so that long rows compress
    reward = rng.random(shape, np.float32) + 1
    return Played(
        {"obs": {"eyes": (obs, obs[..., 0] > 1), "none": {}}, "reward": reward, "info": ()},
        done=active & (rng.random(shape) < ending),
        active=active,
        given=rng.random(steps) >= missing,
        final_obs=rng.random((*shape, 2)),
        next={"obs": (rng.random((envs, 2)),)},
        policy_version=version,
        actor_id="actor",
    )


def record(*pairs):
    """Each vector records its rollout, a step at a time and in turn."""
    for t in range(len(pairs[0][1].done)):
        for envs, played in pairs:
            envs.policy_version = played.policy_version
            envs.step(
                nest({path: _row(leaf, t) for path, leaf in flatten(played.steps).items()}),
                done=played.done[t],
                active=played.active[t],
                final={"obs": played.final_obs[t]} if played.given[t] else None,
            )
    for envs, played in pairs:
        envs.end_rollout(**played.next)


def record_some(url, count, envs=4, **options):
    rng = np.random.default_rng(0)
    played = [made_up(rng, envs=envs, version=version, **options) for version in range(count)]
    with collector.Client(url, "actor") as client, client.vector(envs) as vector:
        for each in played:
            record((vector, each))
    return played


class HandWriter:
    """Numbers parts as one client does."""

    def __init__(self, actor_id="actor", writer=None):
        self.actor_id, self.writer, self.seq = actor_id, writer or os.urandom(16), 0

    def play(self, played, cuts=()):
        """A block for each stretch between the cuts, and the mark."""
        for first, stop in pairwise([0, *cuts, len(played.done)]):
            self.add_block(played, first, stop)
        return self.end(played)

    def add_block(self, played, first, stop):
        parts = []  # each one's environment, and its steps
        for env in range(played.done.shape[1]):
            times = first + np.flatnonzero(played.active[first:stop, env])
            for own in np.split(times, np.flatnonzero(played.done[times, env]) + 1):
                parts += [(env, own)] if len(own) else []
        if not parts:
            return
        last = [bool(played.done[own[-1], env]) for env, own in parts]
        final = [
            is_last and bool(played.given[p[1][-1]]) for is_last, p in zip(last, parts, strict=True)
        ]
        leaves = flatten(played.steps)
        columns = Columns()
        columns.add("steps", {path: _row(leaf, 0) for path, leaf in leaves.items()})
        arrays = [leaf for leaf in leaves.values() if isinstance(leaf, np.ndarray)]
        buffers = [_buffer([leaf[own, env] for env, own in parts]) for leaf in arrays]
        if any(final):
            columns.add("final", {("obs",): played.final_obs[0, :1]})
            ends = zip(parts, final, strict=True)
            buffers.append(_buffer([played.final_obs[own[-1:], e][:has] for (e, own), has in ends]))
        header = self._header(len(parts), columns) | {
            "length": [len(own) for _, own in parts],
            "for_rollout": True,
            "env_index": [env for env, _ in parts],
            "last": last,
            "final": final,
        }
        played.blocks.append(parse(assemble_block(header, buffers)))

    def end(self, played, **changes):
        played.actor_id = self.actor_id
        played.mark = self.mark(
            **{
                "runs": [(run.start, run.stop - 1) for run in runs_of(played.seqs)],
                "steps": {"done": played.done, "active": played.active},
                "following": played.next,
                "policy_version": played.policy_version,
            }
            | changes
        )
        return played

    def mark(self, runs, steps=None, following=None, **header):
        """Without `steps`, it says that the runs are in no rollout."""
        steps = steps or dict.fromkeys(("done", "active"), np.zeros((0, 1), bool))
        columns = Columns()
        columns.add("steps", flatten(steps))
        columns.add("final", {path: leaf[None] for path, leaf in flatten(following or {}).items()})
        header = self._header(1, columns) | header
        header["length"] = len(next(iter(steps.values())))
        header["rollout"] = b"".join(struct.pack("<qq", *run) for run in runs)
        buffers = [_buffer([np.frombuffer(data, np.uint8)]) for _, data in columns.buffers]
        shapes = [shape[1:] for shape, _ in columns.buffers]
        buffers = [each._replace(sizes=shape) for each, shape in zip(buffers, shapes, strict=True)]
        return parse(assemble_block(header, buffers))

    def _header(self, count, columns):
        first, self.seq = self.seq + 1, self.seq + count
        return {
            "writer": self.writer,
            "actor_id": self.actor_id,
            "count": count,
            "seq": first,
            "id": [f"{self.writer.hex()}-{seq}" for seq in range(first, first + count)],
            "created_ns": 1,
            "schema": pack_schema(tuple(columns.fields)),
        }


def _row(leaf, t):
    return leaf[t] if isinstance(leaf, np.ndarray) else leaf


def _buffer(pieces):
    raw = [piece.tobytes() for piece in pieces]
    packed = [compression.shrink(each) if len(each) > 200 else each for each in raw]
    stored = None if packed == raw else list(map(len, packed))
    return PackedBuffer(packed, pieces[0].shape[1:], stored)


def assert_rollout(got, played):
    assert (got.actor_id, got.policy_version) == (played.actor_id, played.policy_version)
    wanted = flatten(played.steps)
    for path, leaf in wanted.items():
        if isinstance(leaf, np.ndarray):
            wanted[path] = leaf.copy()
            wanted[path][~played.active] = 0
    _assert_leaves(flatten(got.steps), wanted)
    _assert_leaves(flatten(got.next), flatten(played.next))
    _assert_leaves({0: got.done, 1: got.active}, {0: played.done, 1: played.active})
    rows, given = played.final_obs[played.done], played.given[played.done.nonzero()[0]]
    if not len(rows):
        assert all(len(leaf) == 0 for leaf in flatten(got.final).values())
    elif given.all():
        _assert_leaves(got.final, {"obs": rows})
    elif given.any():
        assert type(got.final["obs"]) is Ragged
        assert got.final == {
            "obs": [r if has else None for r, has in zip(rows, given, strict=True)]
        }
    else:
        assert got.final == {}


def _assert_leaves(got, wanted):
    assert list(got) == list(wanted)
    for path, leaf in wanted.items():
        assert type(got[path]) is type(leaf)
        if isinstance(leaf, np.ndarray):
            np.testing.assert_array_equal(got[path], leaf, strict=True)
            assert got[path].flags.writeable

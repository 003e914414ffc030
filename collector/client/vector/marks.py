"""Rollout marks: which parts make up a rollout, and where their steps lie in its [T, N]."""

from array import array
from typing import Any

import numpy as np

from collector.client.whole import Leaves
from collector.limits import MAX_ROLLOUT_STEPS
from collector.trajectory import Array
from collector.wire.codec import Columns
from collector.wire.record import PackedBuffer, assemble_block
from collector.wire.schema import pack_schema

# A recorder cannot know that no `end_rollout` will come, so this bounds what it notes for one.
_MOST_ROWS = 1 << 18


def longest_rollout(num_envs: int) -> int:
    return min(_MOST_ROWS, MAX_ROLLOUT_STEPS // num_envs)


class OpenRollout:
    """What a vector has sent since its last mark."""

    def __init__(self, num_envs: int) -> None:
        self.rows = 0
        self.runs = array("q")  # the first and last `seq` of each
        self._num_envs = num_envs
        self._bits = bytearray()  # of `done` and then of `active`, for each row
        self._policy_version: int | None = None

    def add_rows(self, done: Array, active: Array, policy_version: int | None) -> None:
        if not self.rows:
            self._policy_version = policy_version
        self.rows += len(done)
        self._bits += np.packbits(np.stack([done, active], axis=1), axis=2).tobytes()

    def add_parts(self, first_seq: int, count: int) -> None:
        if self.runs and self.runs[-1] == first_seq - 1:
            self.runs[-1] += count
        else:
            self.runs.extend((first_seq, first_seq + count - 1))

    def pack(self, header: dict[str, Any], following: Leaves | None, *, compress: bool) -> bytes:
        """The mark. With None for the keywords of `end_rollout`, its parts are in no rollout."""
        rows = 0 if following is None else self.rows
        bits = np.frombuffer(self._bits, np.uint8).reshape(-1, 2, (self._num_envs + 7) // 8)
        masks = np.unpackbits(bits[:rows], axis=2, count=self._num_envs).view(bool)
        columns = Columns()
        columns.add("steps", {("done",): masks[:, 0], ("active",): masks[:, 1]})
        columns.add("final", following or {})
        if compress:
            columns.compress()
        header = header | {
            "count": 1,
            "length": rows,
            "rollout": np.array(self.runs, "<i8").tobytes(),
            "schema": pack_schema(tuple(columns.fields)),
        }
        if rows and self._policy_version is not None:
            header["policy_version"] = self._policy_version
        buffers = [PackedBuffer([data], shape[1:], [len(data)]) for shape, data in columns.buffers]
        return assemble_block(header, buffers)

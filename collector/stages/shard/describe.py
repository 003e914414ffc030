"""The index rows of one group."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from collector.formats.shards.dataset import group_key
from collector.formats.shards.index import IndexRow, as_text
from collector.formats.shards.lines import strict
from collector.trajectory import Ragged, Trajectory

_SHARED = ("scene_id", "instruction", "state_blob_ref")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def reward_of(record: Trajectory) -> float | None:
    """None if it has none, or one that cannot be ranked: NaN or an infinity."""
    if isinstance(stated := record.metadata.get("reward"), int | float):
        return _finite(float(stated))
    steps = record.steps.get("reward")
    if isinstance(steps, Ragged) and steps.kind == "array" and steps.present.any():
        steps = steps.values
    if not isinstance(steps, np.ndarray) or steps.dtype.kind == "c":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return _finite(float(steps.astype(np.float64).sum()))


def _first(values: Iterable[Any]) -> Any:
    return strict(next((value for value in values if value is not None), None))


def record_rows(group: Sequence[Trajectory], shard_path: str, first_row: int) -> list[IndexRow]:
    rewards = list(map(reward_of, group))
    ranked = sorted(reward for reward in rewards if reward is not None)
    rows = []
    for row, (record, reward) in enumerate(zip(group, rewards, strict=True), first_row):
        get = record.metadata.get
        success = strict(get("success"))
        regret = rank = None
        if reward is not None:
            regret, rank = _finite(ranked[-1] - reward), len(ranked) - bisect_right(ranked, reward)
        rows.append(
            {
                "record_id": record.id,
                "group_id": group_key(record),
                "shard_path": shard_path,
                "row_index": row,
                "task_id": record.task_id or strict(get("task_id")),
                "state_hash": strict(get("state_hash")),
                "candidate_type": strict(get("candidate_type")),
                "reward": reward,
                "success": bool(success) if isinstance(success, int | float) else None,
                "regret": regret,
                "rank_within_group": rank,
                "failure_type": strict(get("failure_type")),
                "num_steps": len(record),
            }
        )
    return rows


def group_row(
    group: Sequence[Trajectory], rows: Sequence[IndexRow], byte_offset: int | None
) -> IndexRow:
    """From the group's `record_rows`. Where members differ, the first that has a value decides."""
    types = Counter(as_text(row["candidate_type"]) for row in rows)
    size = None if group[0].group_id is None else _first(record.group_size for record in group)
    return {
        "group_id": rows[0]["group_id"],
        "shard_path": rows[0]["shard_path"],
        "record_ids": [row["record_id"] for row in rows],
        "num_records": len(rows),
        "task_id": _first(row["task_id"] for row in rows),
        "state_hash": _first(row["state_hash"] for row in rows),
        "max_reward": max((r["reward"] for r in rows if r["reward"] is not None), default=None),
        "success_count": sum(row["success"] is True for row in rows),
        "candidate_type_counts": {name: n for name, n in types.items() if name is not None},
        **{name: _first(record.metadata.get(name) for record in group) for name in _SHARED},
        "group_size": size,
        "short": size is not None and len(rows) < size,
        "row_index": rows[0]["row_index"],
        "byte_offset": byte_offset,
    }

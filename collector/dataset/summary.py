"""What `inspect` says of episodes' returns, lengths, tasks and policies, from `Dataset.index`."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa


def summarise(index: pa.Table) -> dict[str, Any]:
    """The figures of an index, less those for which no episode has a value."""
    tasks = counts_by(index, "task_id", with_returns=True)
    report = {
        "returns": _spread(index["reward"]),
        "lengths": _spread(index["length"]),
        "tasks": dict(sorted(tasks.items(), key=lambda each: -each[1]["episodes"])),
        "policy_versions": counts_by(index, "policy_version", with_returns=True),
    }
    return {key: value for key, value in report.items() if value}


def _spread(column: pa.ChunkedArray) -> dict[str, float]:
    if not len(values := column.drop_null().to_numpy()):
        return {}
    with np.errstate(over="ignore", invalid="ignore"):
        middle = {"median": float(np.median(values)), "mean": float(values.mean())}
    return {
        "episodes": len(values),
        "min": values.min().item(),
        **middle,
        "max": values.max().item(),
    }


def counts_by(index: pa.Table, label: str, *, with_returns: bool = False) -> dict[Any, Any]:
    """The episodes and steps for each of a label's values, in their order."""
    totals = [([], "count_all"), ("length", "sum"), ("reward", "mean")]
    groups = index.group_by(label, use_threads=False).aggregate(totals).sort_by(label)
    return {
        row[label]: {"episodes": row["count_all"], "steps": row["length_sum"]}
        | ({"mean_return": row["reward_mean"]} if with_returns else {})
        for row in groups.to_pylist()
        if row[label] is not None
    }


def lossy_report(found: Iterable[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """From pairs of a field and a codec. Actors may use different codecs for one field."""
    by_field = groupby(sorted(set(found)), itemgetter(0))
    lossy = {name: " or ".join(codec for _, codec in pairs) for name, pairs in by_field}
    return {"lossy": lossy} if lossy else {}

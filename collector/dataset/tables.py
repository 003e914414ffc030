"""The columns of `Dataset.index`, and making a table from rows."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import pyarrow as pa

TEXT = pa.large_string()
INDEX = pa.schema(
    {
        "id": TEXT,
        "actor_id": TEXT,
        "task_id": TEXT,
        "group_id": TEXT,
        "policy_version": pa.int64(),
        "length": pa.int64(),
        "reward": pa.float64(),
        "interrupted": pa.bool_(),
        "created_ns": pa.int64(),
    }
)
LABELS = INDEX.append(pa.field("group_size", pa.int64()))  # what every source has of each episode

OTHER_KEYS = (  # for whoever names a column that the index lacks
    "Of annotations and metadata, only a number named reward enters it. To choose by another key, "
    "give Dataset.filter a bool for each episode, as docs/datasets.md shows"
)

_ROWS_AT_ONCE = 16_384


def table_of(rows: Iterable[tuple[Any, ...]], schema: pa.Schema) -> pa.Table:
    """Only a few rows are Python objects at any time."""
    remaining, batches = iter(rows), []
    while chunk := list(islice(remaining, _ROWS_AT_ONCE)):
        batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema).combine_chunks()

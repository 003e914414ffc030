"""Writing an export, so that its folder appears whole or not at all.

Other tools take whatever Parquet files they find, and know nothing of a manifest. So the files are
written in a hidden folder beside the output, without their suffix, and one rename publishes them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from collector.dataset.dataset import Dataset, selection_of
from collector.dataset.windows import EpisodeWindows
from collector.display import Progress
from collector.errors import UsageError
from collector.limits import MIB
from collector.stages.parquet.columns import ColumnFinder, leaves_of
from collector.stages.parquet.rows import LABELS, RowMaker
from collector.storage.atomic import new_folder, sync_file
from collector.trajectory import Trajectory
from collector.trajectory.name_choice import NameChoice

_FILE_BYTES = 500 * MIB
_FILE_COLUMN_CHUNKS = 50_000  # the writer holds a description of each until the file is closed


class ParquetReport(NamedTuple):
    episodes: int
    steps: int
    files: int
    bytes: int
    mixed: list[str]  # the columns that are JSON because their episodes disagree on their type


def export_parquet(
    data: Dataset,
    out: Path,
    exclude: Sequence[str] = (),
    progress: Progress = lambda done, total: None,
) -> ParquetReport:
    """`progress` counts each step twice, as it is read once for its types and once to write it."""
    if not len(data):
        raise UsageError("there are no episodes to export")
    excluded = NameChoice("--exclude", exclude)
    done, total = 0, 2 * data.num_steps

    def reporting(windows: Iterable[Trajectory]) -> Iterator[Trajectory]:
        nonlocal done
        for window in windows:
            yield window
            progress(done := done + len(window), total)

    with new_folder(out) as draft:
        windows, finder = EpisodeWindows(selection_of(data)), ColumnFinder()
        for window in reporting(windows):
            for leaves in leaves_of(window, excluded):
                finder.add(leaves)
        columns = finder.columns()
        rows = RowMaker(columns, excluded, data.index)
        excluded.refuse_unused()
        sizes = _write_files(draft, rows.schema, rows.row_groups(reporting(windows)))
    mixed = [column.name for column in columns.values() if column.is_mixed]
    return ParquetReport(len(data), data.num_steps, len(sizes), sum(sizes), mixed)


def _write_files(folder: Path, schema: pa.Schema, row_groups: Iterator[pa.Table]) -> list[int]:
    """Returns their sizes."""
    paths: list[Path] = []
    for first in row_groups:
        paths.append(path := folder / f"steps-{len(paths):05}")
        more = islice(row_groups, _FILE_COLUMN_CHUNKS // len(schema))
        with pq.ParquetWriter(
            path, schema, compression="zstd", use_dictionary=LABELS.names, write_page_checksum=True
        ) as writer:
            for table in chain([first], more):
                writer.write_table(table)
                if path.stat().st_size >= _FILE_BYTES:
                    break
        sync_file(path)
    sizes = [path.stat().st_size for path in paths]
    for path in paths:
        path.rename(f"{path}-of-{len(paths):05}.parquet")
    return sizes

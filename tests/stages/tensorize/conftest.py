import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from collector.stages.source import Source
from collector.stages.tensorize.build import build
from collector.stages.tensorize.layout import TensorSettings


@pytest.fixture
def objects(tmp_path):
    """`objects(jet={"pt": [[1.0], []]})` writes Parquet files, and returns their folder."""

    def write(folder="in", **files):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, columns in files.items():
            pq.write_table(pa.table(columns), tmp_path / folder / f"{name}.parquet")
        return tmp_path / folder

    return write


@pytest.fixture
def stage(tmp_path):
    """Runs the stage in this process, into `tmp_path / out`."""

    def run(source, out="out", workers=2, **settings):
        return build(Source.of(source), tmp_path / out, TensorSettings(**settings), workers)

    return run

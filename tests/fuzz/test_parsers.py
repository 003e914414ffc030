"""The fuzz targets under seeded Hypothesis: sound examples with a few edits, and plain noise."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector.errors import DamagedData
from collector.formats.csv.columns import CsvColumns
from collector.spool import segment
from collector.wire.codec import encode
from tests.fuzz.targets import TARGETS
from tests.support.trajectories import simple

_TOKENS = [b"\xc0", b"\xff", b"\xcf" + b"\xff" * 8, b"\xdd\xff\xff\xff\xff", b"\x91" * 2000]
_TOKENS += [b"[" * 2000, b"null", b"-1", b"9" * 20, b'"', b",", b"\n", b"\0"]
_EDITS = st.tuples(
    st.integers(0, 1 << 16), st.integers(0, 4), st.binary(max_size=4) | st.sampled_from(_TOKENS)
)


def _edited(example, edits):
    data = bytearray(example)
    for place, removed, added in edits:
        start = place % (len(data) + 1)
        data[start : start + (removed or len(added))] = added
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_own_errors_come_out(name):
    target = TARGETS[name]
    examples = st.sampled_from(list(target.examples()))

    @settings(max_examples=300)
    @given(st.builds(_edited, examples, st.lists(_EDITS, max_size=3)) | st.binary(max_size=200))
    def check(data):
        target.run(data)

    check()


def test_an_entry_that_runs_past_its_segment_is_torn_even_if_a_whole_record_follows():
    record = encode(simple())
    entry = segment.entry(1, segment.HEADER_BYTES, len(record) + 1, 1, 0.0, 0)
    scan = segment.scan(1, segment.header() + entry + record)
    assert (scan.found, scan.end) == ([], segment.HEADER_BYTES)


@pytest.mark.parametrize("shape", [[10**18], [-1, 10**18], [4097], [2.5], ["2"]])
def test_a_csv_file_cannot_ask_for_more_columns_than_a_sink_writes(shape):
    plan = {"fields": [["steps", ["obs"], "float32", len(shape)]], "forms": [shape]}
    with pytest.raises(DamagedData, match="impossible shapes"):
        CsvColumns.parse(json.dumps(plan).encode())

"""A label that is added to the list is checked on the wire and kept by every format."""

from dataclasses import fields

import pytest

import collector
from collector.errors import BadMessage
from collector.trajectory import Trajectory
from collector.trajectory.labels import ATTRIBUTES, LABELS
from collector.wire.codec import decode, encode
from collector.wire.record import parse
from tests.support.folders import KINDS, write
from tests.support.trajectories import simple

each_label = pytest.mark.parametrize("label", LABELS, ids=lambda label: label.name)


def test_the_lists_name_every_single_value_of_a_trajectory():
    assert {field.name for field in fields(Trajectory)} == {
        *ATTRIBUTES,
        "steps",
        "final",
        "metadata",
        "annotations",
        "_last_version",
    }


@each_label
def test_a_label_survives_the_wire_and_every_format(tmp_path, label):
    value = "=007" if label.type is str else label.least
    given = simple(**{label.name: value})
    copies = [decode(parse(encode(given)))]
    for kind in KINDS:
        copies += collector.read(write(tmp_path / kind, [given], kind))
    for kind in ("parquet", "jsonl"):
        collector.shard([given], tmp_path / kind, format=kind)
        copies += collector.read(tmp_path / kind)
    assert [getattr(copy, label.name) for copy in copies] == [value] * 5


@each_label
def test_the_wire_refuses_a_wrong_value_by_the_labels_name(label):
    wrong = ["", 1] if label.type is str else ["1", True, 1 << 63] + [0] * (label.least > 0)
    for value in wrong:
        with pytest.raises(BadMessage, match=f"invalid {label.name}"):
            parse(encode(simple(**{label.name: value})))

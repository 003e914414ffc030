"""Records wait for their shard in memory, and reach the database only when they must."""

from unittest import mock

import pytest

from collector import ShardWriter, read, shard
from collector.stages.shard import state
from tests.support.groups import groups
from tests.support.trajectories import assert_same


@pytest.mark.parametrize(("room", "encoded"), [(1 << 20, 0), (5000, 9), (0, 12)])
def test_a_record_is_encoded_only_if_memory_has_no_room(tmp_path, monkeypatch, room, encoded):
    monkeypatch.setattr(state, "_MEMORY_BYTES", room)
    monkeypatch.setattr(state, "_OBJECT_BYTES", 3000)
    monkeypatch.setattr(state, "encode", encode := mock.Mock(wraps=state.encode))
    shard(groups("abc"), tmp_path, shard_size=4)
    assert encode.call_count == encoded
    assert_same(list(read(tmp_path)), groups("abc"))


def test_a_flush_stores_the_records_in_memory_as_they_were_written(tmp_path):
    given = groups("a")
    with pytest.raises(KeyboardInterrupt), ShardWriter(tmp_path) as writer:  # noqa: PT012
        writer.write(given[0])
        given[0].steps["obs"][:] = 0
        writer.flush()
        raise KeyboardInterrupt
    shard(given[1:], tmp_path)
    assert_same(list(read(tmp_path)), groups("a"))

import os

from collector.storage import digests
from collector.storage.digests import fingerprint


def test_a_fingerprint_skips_an_untouched_file_and_sees_through_a_restored_time(
    tmp_path, monkeypatch
):
    path = tmp_path / "input"
    path.write_bytes(b"one")
    first, status = fingerprint(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(digests, "digest_file")
        assert fingerprint(path, first) == first
    path.write_bytes(b"two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(path, first)["digest"] != first["digest"]

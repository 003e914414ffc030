"""The fixtures are as their releases wrote them, and `verify` knows every byte of them."""

from hashlib import sha256

import pytest

import collector
from tests.compatibility.fixtures import NAMES, RELEASES, files_in
from tests.support.damage import find_damage
from tests.support.folders import flip_bit

# Add a line for a new release. Never change one: restore the files from git instead.
DIGESTS = {
    "0.1.0": "adfc87e9a51c5c8fa19cf918e5acc34ba7d60f790e3227ccccee62d19237005a",
    "0.2.0": "0db78375f77c772dee3d9b9a4de878015289d54854ae63007fa404b93dbc8d85",
}
_OUTPUTS = ("arrow", "csv", "shards-parquet", "shards-jsonl", "spool", "frames", "ledger.imported")
_LATER = (
    *(f"recording/{name}" for name in _OUTPUTS),
    *("stages/shards", "stages/frames", "training/zmq/spool"),
)


def test_this_release_has_fixtures():
    assert collector.__version__ in NAMES, "run python -m tests.compatibility.write"


@pytest.mark.parametrize("release", sorted({*NAMES, *DIGESTS}))
def test_no_fixture_is_changed_added_or_missing(release):
    """It also fails in a checkout that has converted line ends, or whose git ignored a file."""
    digest = sha256()
    for path in files_in(RELEASES / release):
        digest.update(path.relative_to(RELEASES).as_posix().encode())
        digest.update(sha256(path.read_bytes()).digest())
    assert digest.hexdigest() == DIGESTS.get(release)


def assert_verify_finds_only_flipped_bits(root):
    assert find_damage(root) == []
    for path in [root] if root.is_file() else files_in(root):
        size = path.stat().st_size
        for offset in (0, size // 2, size - 1) if size else ():
            flip_bit(path, offset)
            assert find_damage(root), (path, offset)
            flip_bit(path, offset)


@pytest.mark.parametrize("name", [*_OUTPUTS, "tensors"])
def test_verify_passes_a_basic_fixture_and_finds_a_flipped_bit_in_each_file(old, name):
    assert_verify_finds_only_flipped_bits(old / name)


@pytest.mark.parametrize("name", _LATER)
def test_verify_passes_a_later_fixture_and_finds_a_flipped_bit_in_each_file(stored, name):
    assert_verify_finds_only_flipped_bits(stored / name)

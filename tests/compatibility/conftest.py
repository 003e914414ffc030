import json
import shutil

import pytest

from tests.compatibility.fixtures import EXPECTED, NAMES, RELEASES

pytest.register_assert_rewrite("tests.compatibility.described")


@pytest.fixture(params=NAMES)
def old(request, tmp_path):
    """A copy of each release's fixtures."""
    return shutil.copytree(RELEASES / request.param, tmp_path / "old")


@pytest.fixture(params=[name for name in NAMES if name != "0.1.0"])
def stored(request, tmp_path):
    """The same, but for the first release, which has only those of `write/basic.py`."""
    return shutil.copytree(RELEASES / request.param, tmp_path / "stored")


@pytest.fixture
def expected(stored):
    """What the writers gave that release to store."""
    return json.loads((stored / EXPECTED).read_bytes())

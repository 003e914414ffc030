"""Where each release's fixtures are. The tests get copies, from `conftest.py`."""

from pathlib import Path

RELEASES = Path(__file__).with_name("releases")
NAMES = sorted(path.name for path in RELEASES.iterdir() if path.is_dir())
EXPECTED = "expected.json"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())

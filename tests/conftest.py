import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.minio import gateway, minio  # noqa: F401
from tests.support.nats import broker, cluster  # noqa: F401
from tests.support.processes import Collector
from tests.support.trajectories import cartpole, made_up_cartpole

os.environ["CI"] = "true"  # Rerun sends analytics otherwise

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants of whichever of our modules are imported, which would make
# a test's examples depend on the tests that ran before it.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Indexes stay out of the user's home."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public test files, which are not part of the repository."""
    folder = os.environ.get("COLLECTOR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("COLLECTOR_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture(params=["made-up", "real"])
def cartpole_episodes(request):
    """57 (steps, final) pairs. A test runs once on made-up ones, and once on the real ones."""
    if request.param == "made-up":
        return made_up_cartpole()
    return cartpole(request.getfixturevalue("real_data"))


@pytest.fixture
def private_folders(tmp_path, monkeypatch):
    """For imports and exports, which keep files under the user's home."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def serve(tmp_path):
    """`serve(*sinks, args=[...])` starts a real collector, which ends with the test."""
    made = []

    def start(*sinks, **options):
        made.append(Collector(tmp_path / f"collector-{len(made)}", *sinks, **options))
        return made[-1].start()

    yield start
    for collector in made:
        collector.kill()

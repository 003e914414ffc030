"""Real MinIO processes on loopback, and the fixtures `minio` and `gateway`.

A client that finds no keys, endpoint or region asks its cloud's metadata address for them. So
nothing here reaches a store without `Minio.variables` in its environment.
"""

import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow.dataset as ds
import pytest
from pyarrow.fs import FileSelector, S3FileSystem

from collector.formats.folder.reader import StoredFile
from tests.support.gateway import Gateway
from tests.support.processes import free_port, wait_for

BUCKET, KEY, SECRET = "runs", "key-id-of-the-tests", "secret-of-the-tests"
HOW_TO_GET = "MinIO is not installed: run `make minio`, or name it with MINIO_SERVER"
_OURS = Path(__file__).parents[2] / ".tools/minio/bin/minio"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def minio_program():
    """None if there is none. One that MINIO_SERVER names must exist, so that CI never skips."""
    if named := os.environ.get("MINIO_SERVER"):
        assert shutil.which(named), f"MINIO_SERVER names {named}, which is not a program"
        return shutil.which(named)
    return shutil.which(_OURS) or shutil.which("minio")


def skip_without_minio():
    if not minio_program():
        pytest.skip(HOW_TO_GET)


class Minio:
    """A server with the bucket `BUCKET`, which can be killed and started again on the same port.

    In a `with`, it starts and is killed, and meanwhile this process's `AWS_*` variables name it.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "store" / BUCKET).mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.process = None

    @property
    def variables(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.endpoint,  # obstore does not know the one above
            "NO_PROXY": "127.0.0.1",
        }

    @contextmanager
    def in_environment(self):
        """In place of any `AWS_*` variables of whoever runs the tests."""
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with mock.patch.dict(os.environ, others | self.variables, clear=True):
            yield

    def start(self, wait=True):
        assert minio_program(), HOW_TO_GET
        command = [minio_program(), "server", "--address", f"127.0.0.1:{self.port}"]
        command += ["--certs-dir", self.folder / "certs", self.folder / "store"]
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": self.folder}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.defpath}
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=settings)
        if wait:
            wait_for(self._ready)
        return self

    def _ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            _direct.open(f"{self.endpoint}/minio/health/cluster", timeout=30).close()
        except OSError:
            return False
        return True

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        self._environment = self.in_environment()
        self._environment.__enter__()
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        self._environment.__exit__(None, None, None)

    # What is in the bucket, as pyarrow's own S3 client finds it.

    @property
    def files(self):
        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        keys = {"access_key": KEY, "secret_key": SECRET}
        return S3FileSystem(endpoint_override=self.endpoint, region="us-east-1", **keys)

    def names(self, prefix):
        """Of all the objects under a prefix, without it, in order."""
        top = f"{BUCKET}/{prefix}"
        found = self.files.get_file_info(FileSelector(top, recursive=True, allow_not_found=True))
        return sorted(info.path.removeprefix(f"{top}/") for info in found if info.is_file)

    def get(self, name):
        with self.files.open_input_file(f"{BUCKET}/{name}") as file:
            return file.read()

    def dataset(self, prefix):
        return ds.dataset(f"{BUCKET}/{prefix}", filesystem=self.files, format="arrow")

    def parts(self, prefix):
        """Checked against their checksums, with any repeats; each collector's in their order."""
        names = [name for name in self.names(prefix) if not name.startswith("_")]
        rows = []
        for name in names:
            file = StoredFile.in_memory(name, self.get(f"{prefix}/{name}"))
            arrivals = [head.arrival for _, heads in file.scan() for head in heads]
            commit = name.partition("-")[0]
            rows += [(commit, *pair) for pair in zip(arrivals, file, strict=True)]
        return [part for *_, part in sorted(rows, key=lambda row: row[:2])]


@pytest.fixture
def minio(tmp_path):
    skip_without_minio()
    with Minio(tmp_path / "minio") as server:
        yield server


@pytest.fixture
def gateway(minio):
    """Stores that are made after this go through it."""
    with Gateway(minio) as server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint  # `minio` undoes this
        yield server

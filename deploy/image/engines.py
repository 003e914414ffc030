"""Two ways to build and run the image: a Docker engine or, without one, buildah and bubblewrap."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

_BUILDAH = ("buildah", "--storage-driver", "vfs")  # the driver that needs nothing of the kernel
_LOCAL_BASE = "localhost/rl-collector-base"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Container(Protocol):
    def execute(self, *command: str) -> str:
        """Run a command beside the collector, and return its output."""

    def health_check(self) -> Sequence[str]:
        """The image's own command for that."""

    def terminate(self) -> int:
        """Send SIGTERM, and return the exit status."""

    def data(self) -> Path:
        """The volume, as a folder of this machine."""


class Engine(Protocol):
    def build(self, tag: str, options: Sequence[str], base: str | None, scratch: Path) -> None: ...

    def run(
        self, tag: str, port: int, http_port: int, scratch: Path
    ) -> AbstractContextManager[Container]:
        """Start the image on a read-only root, reachable at these ports of loopback."""


def choose() -> Engine:
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        return Docker()
    if os.geteuid() or not all(map(shutil.which, ("buildah", "bwrap", "debootstrap"))):
        raise SystemExit(
            "this needs a Docker engine, or root with buildah, bubblewrap and debootstrap"
        )
    return Buildah()


class Docker:
    def build(self, tag: str, options: Sequence[str], base: str | None, scratch: Path) -> None:
        chosen = ["--build-arg", f"BASE={base}"] if base else []
        subprocess.run(["docker", "build", "--tag", tag, *chosen, *options], check=True)

    @contextmanager
    def run(self, tag: str, port: int, http_port: int, scratch: Path) -> Iterator[Container]:
        ports = (f"--publish=127.0.0.1:{port}:7776", f"--publish=127.0.0.1:{http_port}:9464")
        name = output("docker", "run", "--detach", "--read-only", "--cap-drop=ALL", *ports, tag)
        try:
            yield _DockerContainer(name, scratch)
        finally:
            subprocess.run(["docker", "logs", name], check=False)
            output("docker", "rm", "--force", "--volumes", name)


@dataclass
class _DockerContainer:
    name: str
    scratch: Path

    def execute(self, *command: str) -> str:
        return output("docker", "exec", self.name, *command)

    def health_check(self) -> Sequence[str]:
        test = output("docker", "inspect", "--format={{json .Config.Healthcheck.Test}}", self.name)
        return list(json.loads(test)[1:])

    def terminate(self) -> int:
        output("docker", "kill", "--signal=TERM", self.name)
        return int(output("docker", "wait", self.name))

    def data(self) -> Path:
        output("docker", "cp", f"{self.name}:/data", self.scratch / "data")
        return self.scratch / "data"


class Buildah:
    """Needs no image registry: by default the base is Debian, from this machine's apt mirror."""

    def build(self, tag: str, options: Sequence[str], base: str | None, scratch: Path) -> None:
        command = [*_BUILDAH, "bud", "--isolation=chroot", "--format=docker", "--tag", tag]
        base = base or _debian(scratch / "debian")
        subprocess.run([*command, "--build-arg", f"BASE={base}", *options], check=True)

    @contextmanager
    def run(self, tag: str, port: int, http_port: int, scratch: Path) -> Iterator[Container]:
        config = json.loads(output(*_BUILDAH, "inspect", "--type=image", tag))["Docker"]["config"]
        environment = dict(item.split("=", 1) for item in config["Env"])
        # It shares this machine's network, so it must not listen as the image says.
        config["Cmd"] = [arg.replace("0.0.0.0:7776", f"127.0.0.1:{port}") for arg in config["Cmd"]]
        environment["COLLECTOR_HTTP"] = f"127.0.0.1:{http_port}"
        with _mounted(tag) as root:
            output("cp", "--archive", root / "data", scratch)  # as Docker fills a new volume
            sandbox = _Sandbox(root, scratch / "data", config, environment)
            try:
                yield sandbox
            finally:
                sandbox.process.kill()
                sandbox.process.wait()


class _Sandbox:
    def __init__(
        self, root: Path, volume: Path, config: Mapping[str, Any], environment: dict[str, str]
    ) -> None:
        self._volume, self._config, self._environment = volume, config, environment
        user, group = config["User"].split(":")
        self._as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        self._as_user += ["--pdeathsig=KILL"]  # a change of user clears bubblewrap's own
        command = [str(shutil.which("bwrap")), "--unshare-pid", "--as-pid-1"]
        command += ["--ro-bind", str(root), "/", "--bind", str(volume), "/data"]
        command += ["--dev", "/dev", "--proc", "/proc", "--chdir", config["WorkingDir"]]
        reader, writer = os.pipe()
        command += ["--info-fd", str(writer), *self._as_user, *config["Entrypoint"], *config["Cmd"]]
        self.process = subprocess.Popen(command, env=environment, pass_fds=[writer])
        os.close(writer)
        with open(reader) as info:
            self._pid: int = json.load(info)["child-pid"]

    def execute(self, *command: str) -> str:
        enter = ("nsenter", f"--target={self._pid}", "--mount", "--pid", "--root", "--wd")
        variables = (f"{name}={value}" for name, value in self._environment.items())
        return output(*enter, "env", "--ignore-environment", *variables, *self._as_user, *command)

    def health_check(self) -> Sequence[str]:
        return list(self._config["Healthcheck"]["Test"][1:])

    def terminate(self) -> int:
        os.kill(self._pid, signal.SIGTERM)
        return self.process.wait(60)

    def data(self) -> Path:
        return self._volume


@contextmanager
def _mounted(image: str) -> Iterator[Path]:
    name = output(*_BUILDAH, "from", "--pull-never", image)
    try:
        yield Path(output(*_BUILDAH, "mount", name))
    finally:
        output(*_BUILDAH, "rm", name)


def _debian(folder: Path) -> str:
    """A minimal Debian with Python, made once and then kept in buildah's store."""
    if _LOCAL_BASE in output(*_BUILDAH, "images", "--format={{.Name}}").split():
        return _LOCAL_BASE
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)")
    mirror = output(*query, "Label: Debian", "Codename: bookworm").split()[:1]  # or its default
    packages = "--include=python3,python3-venv,ca-certificates"
    subprocess.run(
        ["debootstrap", "--variant=minbase", packages, "bookworm", folder, *mirror], check=True
    )
    for package in folder.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    name = output(*_BUILDAH, "from", "scratch")
    output(*_BUILDAH, "add", name, folder, "/")
    output(*_BUILDAH, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", name)
    output(*_BUILDAH, "commit", "--rm", "--format=docker", name, _LOCAL_BASE)
    return _LOCAL_BASE

"""Build the image, run it, publish to it, stop it with SIGTERM, and read back what it stored."""

import argparse
import ast
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import collector
from deploy.image.engines import Container, choose, output

ROOT = Path(__file__).parents[2]
EPISODES = 200
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "cert")
_OPTIONAL = {"torch": "torch", "av": "video", "rerun": "rerun"}  # module: extra


def pip_secrets(listing: str, folder: Path) -> list[str]:
    """Options that lend the builder this machine's way to packages, from `pip config list`."""
    given = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {
        name: ast.literal_eval(given[key])
        for section in ("global", "install", ":env:")  # the last wins, as in pip
        for name in _PIP_SETTINGS
        if (key := f"{section}.{name}") in given
    }
    options = []
    if "cert" in settings:
        options.append(f"--secret=id=pip-cert,src={settings['cert']}")
        settings["cert"] = "/run/secrets/pip-cert"
    lines = ["[global]"]
    for name, value in settings.items():
        # The builder cannot see an index that is a folder of this machine.
        if words := [word for word in value.split() if not word.startswith("file:")]:
            lines.append(f"{name} = {' '.join(words)}")
    (folder / "pip.conf").write_text("\n".join(lines) + "\n")
    return [*options, f"--secret=id=pip-conf,src={folder / 'pip.conf'}"]


def _expect(holds: bool, claim: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def _becomes_healthy(container: Container) -> bool:
    for _ in range(30):
        time.sleep(1)
        try:
            container.execute(*container.health_check())
        except subprocess.CalledProcessError:
            continue
        return True
    return False


def _check_setup(container: Container, extras: list[str]) -> None:
    _expect(_becomes_healthy(container), "the image's health check passes")
    status = container.execute("cat", "/proc/1/status")
    _expect(status.startswith("Name:\tcollector\n"), "the collector is PID 1")
    _expect("Uid:\t10001\t10001\t10001" in status, "it runs as user 10001")
    mounts = [line.split() for line in container.execute("cat", "/proc/1/mounts").splitlines()]
    flags = {point: options.split(",") for _, point, _, options, *_ in mounts}
    _expect("ro" in flags["/"], "the root file system is read-only")
    for module, extra in _OPTIONAL.items():
        wanted = bool({extra, "all"} & set(extras))
        probe = f"import importlib.util; print(bool(importlib.util.find_spec({module!r})))"
        found = container.execute("python", "-c", probe) == "True"
        _expect(found == wanted, f"{module} is {'installed' if wanted else 'left out'}")


def _check_storage(container: Container, port: int) -> None:
    observations = np.random.default_rng(0).standard_normal((EPISODES, 100, 17), np.float32)
    with collector.Client(f"tcp://127.0.0.1:{port}", actor_id="image-check") as client:
        sent = [(client.publish({"obs": obs}), obs.tobytes()) for obs in observations]
    _expect(container.terminate() == 0, "SIGTERM ends it with status 0")
    stored = [(t.id, t.steps["obs"].tobytes()) for t in collector.read(container.data() / "arrow")]
    _expect(sorted(stored) == sorted(sent), f"all {EPISODES} episodes are stored once, bit for bit")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deploy.image", description=__doc__)
    parser.add_argument("--tag", default="rl-collector")
    parser.add_argument("--extras", default="", help="such as rerun,video")
    parser.add_argument("--base", help="an image with Python 3.11 or newer")
    args = parser.parse_args()

    engine = choose()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        options = pip_secrets(output(sys.executable, "-m", "pip", "config", "list"), scratch)
        options += ["--build-arg", f"EXTRAS={args.extras}"]
        options += ["--file", str(ROOT / "deploy" / "Dockerfile"), str(ROOT)]
        engine.build(args.tag, options, args.base, scratch)
        port, http_port = _free_ports()
        with engine.run(args.tag, port, http_port, scratch) as container:
            _check_setup(container, args.extras.split(","))
            _check_storage(container, port)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"FAILED: {error.cmd[0]} exited with status {error.returncode}")

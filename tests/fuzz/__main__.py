"""Coverage-guided fuzzing with atheris. The corpus and any failing input stay in .tools/fuzz."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_ATHERIS, _WORK = _ROOT / ".tools/atheris", _ROOT / ".tools/fuzz"
_NAMES = ("wire", "changes", "spool", "chunks", "manifests", "csv")
# An input fails if it takes this long, or the process this much memory.
_BOUNDS = ("-timeout=20", "-rss_limit_mb=2048", "-max_len=16384")


def fuzz(name, seconds):
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={_WORK}/{name}-", *_BOUNDS]
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.engine", name, _WORK / name, *flags],
        cwd=_ROOT,
        env=os.environ | {"PYTHONPATH": f"{_ROOT}{os.pathsep}{_ATHERIS}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    done = re.search(r"Done (\d+) runs in (\d+) second", result.stdout)
    if result.returncode or not done:
        print(*result.stdout.splitlines()[-40:], f"{name}: FAILED", sep="\n", flush=True)
        return False
    print(f"{name}: {done[1]} inputs in {done[2]} s, clean", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", choices=_NAMES, action="append", help="by default, all")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    options = parser.parse_args()
    if not (_ATHERIS / "atheris").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", _ATHERIS]
        subprocess.run([*pip, "atheris"], check=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda name: fuzz(name, options.seconds), options.target or _NAMES))
    sys.exit(0 if all(results) else 1)


main()

"""Each peer's own Python environment, made under `.tools/` on first use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
_LEROBOT = ("lerobot[dataset]==0.6.1", "torch==2.9.1", "torchvision==0.24.1")


def python_with(name: str, *requirements: str, base: str = sys.executable) -> Path:
    """`base` is the Python that makes the environment."""
    folder = TOOLS / name
    python, stamp, wanted = folder / "bin" / "python", folder / "installed", " ".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return python


def run_with_lerobot(script: Path, folder: Path) -> str:
    """Run a script on a scratch folder, with real LeRobot and offline, and return what it prints.

    `LEROBOT_ENV` names an environment that has LeRobot. Without it, one is made, of about 7 GB.
    """
    if given := os.environ.get("LEROBOT_ENV"):
        if not (python := Path(given, "bin", "python")).exists():
            raise SystemExit(f"LEROBOT_ENV names an environment, and there is no {python}")
    else:
        base = os.environ.get("LEROBOT_PYTHON", "python3.12")
        if not shutil.which(base):
            raise SystemExit(
                f"LeRobot needs Python 3.12, and {base} is missing: set LEROBOT_PYTHON"
            )
        python = python_with("lerobot", *_LEROBOT, base=base)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    command = [python, "-I", script, folder]  # -I: nothing of ours is on its path
    done = subprocess.run(command, env=os.environ | offline, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{script.name} failed")
    return done.stdout

"""Each peer's own Python environment, made under `.tools/` on first use."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"


def python_with(name: str, *requirements: str) -> Path:
    folder = TOOLS / name
    python, stamp, wanted = folder / "bin" / "python", folder / "installed", " ".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return python

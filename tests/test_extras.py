import subprocess
import sys

import pytest

WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import collector
try:
    getattr(collector, sys.argv[1])
except collector.UsageError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("extra", "missing"),
    [
        ("sb3", ["stable_baselines3"]),
        ("sb3", ["stable_baselines3", "gymnasium", "torch"]),
        ("pettingzoo", ["pettingzoo"]),
        ("pettingzoo", ["pettingzoo", "gymnasium"]),
    ],
)
def test_an_adapter_without_its_library_names_its_own_extra(extra, missing):
    command = [sys.executable, "-c", WITHOUT, extra, *missing]
    (line,) = subprocess.check_output(command, text=True).splitlines()
    assert line.startswith(missing[0])
    assert line.endswith(f" is not installed: run pip install 'rl-collector[{extra}]'")

import subprocess
import sys


def test_the_benchmark_runs_and_agrees_with_awkward(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.tensorize", "--tiny"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Parquet to files" in done.stdout

"""A program that has read data exits cleanly.

One of pyarrow's threads can still hold its input after the call has returned. If Python owns that
input and has begun to exit, the thread aborts the process as it frees it.
"""

import subprocess
import sys

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import collector
from collector.formats import checksums
from tests.support.folders import write
from tests.support.trajectories import simple

PRELUDE = """
import os, sys, time
from pathlib import Path

def threads():
    return set(map(int, os.listdir("/proc/self/task")))
"""

FILTER = """
import collector, pyarrow.acero, pyarrow.compute as pc
data = collector.Dataset(sys.argv[1])
data.index
before = threads()
print(len(data.filter(pc.field("length") < 5)), len(threads() - before))
"""

# pyarrow's threads run only when nothing else can, as on a busy machine, so they finish late.
LATE_THREADS = """
from collector.lerobot.folder import open_parquet

def read():
    with open_parquet(Path(sys.argv[1])) as file:
        return len(file.read())

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
sys.setswitchinterval(0.2)
before = threads()
read()
for thread in threads() - before:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
rows = read()
end = time.monotonic() + 0.05
while time.monotonic() < end:
    pass
sys.exit(rows)
"""


def run_script(script, path):
    command = [sys.executable, "-c", PRELUDE + script, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_filter_starts_no_thread(tmp_path):
    write(tmp_path, [simple(number, steps=3 + number) for number in range(4)])
    result = run_script(FILTER, tmp_path)
    assert result.stdout == "2 0\n", result.stderr


def test_a_program_exits_cleanly_just_after_it_read_a_lerobot_table(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": [3, 4]}), tmp_path / "table.parquet")
    for _ in range(4):
        result = run_script(LATE_THREADS, tmp_path / "table.parquet")
        assert (result.returncode, result.stderr) == (2, "")


def test_the_csv_parser_gets_no_memory_of_pythons(tmp_path, monkeypatch):
    write(tmp_path, [simple()], "csv")
    read_checked, read_csv = checksums.read_checked, pyarrow.csv.read_csv
    ours, parsed = [], []

    def note_read(*args):
        ours.append(read_checked(*args))
        return ours[-1]

    def note_parsed(source, *options):
        parsed.append(source.read_buffer())
        source.seek(0)
        return read_csv(source, *options)

    monkeypatch.setattr(checksums, "read_checked", note_read)
    monkeypatch.setattr(pyarrow.csv, "read_csv", note_parsed)
    assert [len(episode) for episode in collector.read(tmp_path)] == [5]
    assert parsed
    assert all(buffer.to_pybytes() in ours for buffer in parsed)
    assert not {each.address for each in parsed} & {pa.py_buffer(each).address for each in ours}

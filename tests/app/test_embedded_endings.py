"""Programs that call `collector.serve`, and the ways in which they end."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

import collector
from tests.support.processes import free_url, wait_for

ROOT = Path(__file__).parents[2]
PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import collector

def announce(server):
    print(server.pid, server.url, flush=True)

def sleep():
    time.sleep(100)
"""


class Program:
    """Runs in a process group of its own, as a shell would run it."""

    def __init__(self, folder, code):
        self.run = folder / "run"
        self._errors = folder / "errors"
        (folder / "program.py").write_text(PRELUDE + dedent(code))
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "program.py"],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        line = self.process.stdout.readline()
        assert line, self.errors
        pid, url = line.split()
        self.collector, self._socket = int(pid), Path(url.removeprefix("ipc://"))

    @property
    def errors(self):
        return self._errors.read_text()

    def collector_runs(self):
        """An orphan may stay a zombie, where nothing reaps it."""
        try:
            return "State:\tZ" not in Path(f"/proc/{self.collector}/status").read_text()
        except OSError:
            return False

    def stored(self):
        """Once the collector has gone: each episode's actor, and whether it was interrupted."""
        wait_for(lambda: not self.collector_runs())
        assert not self._socket.parent.exists()
        return sorted((e.actor_id, e.interrupted) for e in collector.read(self.run))


@pytest.fixture
def start(tmp_path):
    programs = []

    def start(code):
        programs.append(Program(tmp_path, code))
        return programs[-1]

    yield start
    for program in programs:
        with suppress(ProcessLookupError):
            os.killpg(program.process.pid, signal.SIGKILL)
        program.process.communicate()


def test_killing_the_parent_leaves_the_data_stored_and_no_process(start):
    program = start("""
        server = collector.serve("run", sinks="arrow:run/arrow?roll-seconds=3600")
        with collector.Client(actor_id="parent") as client:
            client.publish({"reward": [1.0]})
        announce(server)
        sleep()
    """)
    assert program.collector_runs()
    assert list(collector.read(program.run)) == []
    program.process.kill()
    assert program.stored() == [("parent", False)]
    assert program.errors == ""


def test_it_outlives_the_thread_that_started_it_but_not_a_parent_whose_forks_live_on(start):
    program = start("""
        made = []
        thread = threading.Thread(target=lambda: made.append(collector.serve("run")))
        thread.start()
        thread.join()
        client = collector.Client(actor_id="parent")
        client.publish({"reward": [1.0]})
        made[0].commit()
        if os.fork() == 0:
            sleep()
        client.publish({"reward": [2.0]})
        client.flush()
        announce(made[0])
        sleep()
    """)
    program.process.kill()
    program.process.wait()
    with collector.serve(program.run), collector.Client(actor_id="rerun") as client:
        client.publish({"reward": [3.0]})
    assert program.stored() == [("parent", False), ("parent", False), ("rerun", False)]
    os.killpg(program.process.pid, 0)  # the fork is still there


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_the_parent_and_a_slow_worker_flush(start, number):
    program = start("""
        def work():
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with collector.Client(actor_id="worker") as client:
                episode = client.episode()
                episode.step(reward=1.0)
                client.flush()
                try:
                    ready.set()
                    sleep()
                except KeyboardInterrupt:
                    time.sleep(0.7)  # longer than a drain alone would wait
                    episode.end()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with collector.serve("run") as server:
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            context.Process(target=work).start()
            collector.Client(actor_id="parent").episode().step(reward=1.0)
            ready.wait()
            announce(server)
            sleep()
    """)
    os.kill(program.collector, number)
    os.killpg(program.process.pid, number)
    assert program.process.wait() == -number
    assert program.stored() == [("parent", True), ("worker", False)]


def test_at_exit_it_drains_after_the_clients_and_the_workers(start):
    program = start("""
        def work():
            collector.Client(actor_id="worker").episode().step(reward=1.0)
            ready.set()
            sleep()

        server = collector.serve("run")
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        context.Process(target=work, daemon=True).start()
        collector.Client(actor_id="parent").episode().step(reward=1.0)
        ready.wait()
        announce(server)
    """)
    assert program.process.wait() == 0
    assert not program.collector_runs()
    assert program.stored() == [("parent", True), ("worker", True)]
    assert program.errors == ""


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_data_that_is_left_is_logged_when_nothing_can_be_raised(start, ending):
    program = start(f"""
        server = collector.serve("run", sinks="{free_url()}", drain_timeout=0.2)
        with collector.Client() as client:
            client.publish({{"reward": [1.0]}})
        announce(server)
        {ending}
    """)
    program.process.wait()
    wait_for(lambda: not program.collector_runs())
    assert program.errors.count("stopped with parts undelivered") == 1


def test_the_drain_does_not_wait_for_a_learner_that_died_with_the_parent(start):
    program = start(f"""
        feed = collector.subscribe(url := "{free_url()}")
        server = collector.serve("run", sinks=["arrow:run/arrow", url], drain_timeout=600)
        with collector.Client(actor_id="parent") as client:
            client.publish({{"reward": [1.0]}})
        announce(server)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert program.stored() == [("parent", False)]
    assert "has yet to take 1 part" in program.errors


def test_a_worker_that_outlives_the_block_is_told_and_does_not_wait(start):
    program = start("""
        def work():
            client = collector.Client(close_timeout=None)
            client.episode().step(reward=1.0)
            ready.set()
            ended.wait()
            client.close()

        context = multiprocessing.get_context("fork")
        ready, ended = context.Event(), context.Event()
        with collector.serve("run", drain_timeout=0.2) as server:
            context.Process(target=work).start()
            ready.wait()
            announce(server)
        ended.set()
    """)
    assert program.process.wait() == 0
    assert "Refused: actor" in program.errors
    assert "the collector that collector.serve started there has ended" in program.errors


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_child_processes_get_the_default_url_of_their_own_moment(start, method):
    program = start(f"""
        def work(name):
            with collector.Client(actor_id=name) as client:
                client.publish({{"reward": [1.0]}})

        def check(url):
            assert os.environ.get("COLLECTOR_URL") == url

        def in_child(*arguments):
            process = multiprocessing.get_context("{method}").Process(None, *arguments)
            process.start()
            process.join()
            assert process.exitcode == 0

        if __name__ == "__main__":
            before = os.environ.get("COLLECTOR_URL")
            for name in ("first", "second"):
                with collector.serve("run") as server:
                    in_child(work, None, [name])
            in_child(check, None, [before])
            announce(server)
    """)
    assert program.stored() == [("first", False), ("second", False)]


def test_the_program_loads_none_of_the_readers_libraries(start):
    program = start("""
        with collector.serve("run") as server, collector.Client(actor_id="parent") as client:
            client.publish({"reward": [1.0]})
            server.commit()
        assert not {"pyarrow", "torch", "nats", "pydantic"} & sys.modules.keys()
        announce(server)
    """)
    assert program.stored() == [("parent", False)]

"""Real processes, and the real signal."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from textwrap import dedent

import pytest

from tests.support.processes import free_url

KILLED = -signal.SIGTERM
PATIENCE = 30
NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]

PRELUDE = """
import asyncio, ctypes, itertools, multiprocessing, operator, os, platform
import signal, sys, threading, time
import collector

URL, TERM = sys.argv[1], signal.SIGTERM

def record(client, steps=3):
    episode = client.episode()
    for t in range(steps):
        episode.step(t=t)
    return episode

def ready():
    print("ready", flush=True)

def idle():
    ready()
    while True:
        time.sleep(0.05)

def stick(library):
    '''In native code that no signal ends. It says so itself, so that no signal comes before.'''
    libc, lock = library(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    calls = [(libc.write, 1, b"ready\\n", 6), (libc.pthread_mutex_lock, lock)]
    list(itertools.starmap(operator.call, calls))
"""


@pytest.fixture
def actor(tmp_path):
    """`with actor(code, url) as process` runs a program. It ends, children too, with the block."""

    @contextmanager
    def start(code, url, prefix=()):
        script = tmp_path / "actor.py"
        script.write_text(PRELUDE + dedent(code))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*prefix, sys.executable, script, url]
        with subprocess.Popen(command, start_new_session=True, **pipes) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    return start


def outcome(process):
    said, errors = process.communicate(timeout=PATIENCE)
    return process.returncode, said, errors


def terminate(process, target=None):
    assert process.stdout.readline() == "ready\n", outcome(process)
    os.kill(target(process) if target else process.pid, signal.SIGTERM)
    return outcome(process)


def stored(receiver):
    return sorted((len(episode), episode.interrupted) for episode in receiver.episodes())


def test_every_client_stores_its_open_episodes_and_the_process_dies_of_the_signal(actor, receiver):
    code = """
    first, second = collector.Client(URL), collector.AsyncClient(URL)
    record(first, 1).end(), record(first, 2), record(first, 3)
    asyncio.run(second.episode().step(t=0))
    thread = threading.Thread(target=lambda: record(collector.Client(URL), 4))
    thread.start(), thread.join()
    collector.Client(URL).close()
    idle()
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert stored(receiver) == [(1, False), (1, True), (2, True), (3, True), (4, True)]


def test_other_threads_stop_recording_without_an_error(actor, receiver):
    code = """
    def act(episode):
        try:
            while True:
                episode.step(t=0)
        finally:
            os._exit(1)

    client = collector.Client(URL)
    threading.Thread(target=act, args=[record(client)]).start()
    idle()
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert [interrupted for _, interrupted in stored(receiver)] == [True]


def test_with_no_collector_it_says_what_is_lost_and_dies_on_time(actor):
    code = """
    record(collector.Client(URL, "a", close_timeout=2))
    record(collector.Client(URL, "b", close_timeout=0.1))
    idle()
    """
    with actor(code, free_url()) as process:
        status, _, errors = terminate(process)
    assert status == KILLED
    assert "'b' has 1 unacknowledged trajectory" in errors


def test_a_second_sigterm_does_not_cut_the_first_short(actor, wire):
    with actor("record(collector.Client(URL)); idle()", wire.url) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        part = wire.feed.get(PATIENCE)
        assert len(part) == 3
        for _ in range(20):
            process.terminate()
            time.sleep(0.005)
        assert process.poll() is None
        wire.feed.ack(part)
        assert outcome(process) == (KILLED, "", "")


def test_a_main_thread_stuck_in_native_code_still_stores(actor, receiver):
    with actor("record(collector.Client(URL)); stick(ctypes.CDLL)", receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert stored(receiver) == [(3, True)]


@pytest.mark.parametrize(
    "before",
    [
        "record(collector.Client(URL, close_timeout=0.2))",
        "threading.Thread(target=(c := collector.Client(URL, close_timeout=None)).close).start()\n"
        "while threading.active_count() > 2: time.sleep(0.01)",
    ],
    ids=["open", "closed on another thread"],
)
def test_native_code_that_holds_the_gil_still_ends(actor, receiver, before):
    with actor(f"{before}\nstick(ctypes.PyDLL)", receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")


@pytest.mark.parametrize(
    ("wait", "timeout", "episodes"),
    [("idle()", 30, 1), ("stick(ctypes.CDLL)", 30, 1), ("stick(ctypes.PyDLL)", 0.2, 0)],
)
def test_pid_1_ends_too(actor, receiver, wait, timeout, episodes):
    if subprocess.run(["sh", "-c", " ".join([*NEW_PID_NAMESPACE, "true"])]).returncode:
        pytest.skip("this machine does not allow a new PID namespace")

    def its_child(process):
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            return int(children.read())

    code = f"assert os.getpid() == 1; record(collector.Client(URL, close_timeout={timeout}))\n"
    with actor(code + wait, receiver.url, NEW_PID_NAMESPACE) as process:
        assert terminate(process, its_child) == (143, "", "")
    assert stored(receiver) == [(3, True)] * episodes


@pytest.mark.parametrize(
    ("method", "inherited"), [("fork", True), ("fork", False), ("spawn", False)]
)
def test_a_pool_s_workers_store_all_that_they_recorded(actor, receiver, method, inherited):
    code = f"""
    client = None

    def rollout(number):
        global client
        client = client or collector.Client(URL)
        record(client, 2).end(), record(client, 3)

    if __name__ == "__main__":
        client = collector.Client(URL) if {inherited} else None
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            pool.map(rollout, range(50))
    """
    with actor(code, receiver.url) as process:
        assert outcome(process)[0] == 0
    assert stored(receiver) == [(2, False)] * 50 + [(3, True)] * 50


def test_workers_of_a_vector_environment_that_is_never_closed(actor, receiver):
    """As Stable-Baselines3 runs them: daemons that wait on a pipe, ended by the parent's exit."""
    code = """
    def work(pipe):
        import gymnasium
        env = collector.gym.Record(gymnasium.make("Pendulum-v1"), URL)
        env.reset()
        while pipe.recv():
            pipe.send(env.step([0.0])[1])

    if __name__ == "__main__":
        context = multiprocessing.get_context("forkserver")
        pipes = [context.Pipe() for _ in range(2)]
        for _, theirs in pipes:
            context.Process(target=work, args=[theirs], daemon=True).start()
        for ours, _ in pipes * 30:
            ours.send(True), ours.recv()
    """
    with actor(code, receiver.url) as process:
        assert outcome(process)[0] == 0
    assert stored(receiver) == [(30, True)] * 2


def test_a_fork_that_uses_no_client_dies_at_once_and_alone(actor, receiver):
    code = """
    episode = record(collector.Client(URL, close_timeout=None))
    for _ in range(30):
        if not (child := os.fork()):
            libc = ctypes.PyDLL(None)
            while True:
                libc.pause()
        os.kill(child, TERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -TERM
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    episode.end()
    """
    with actor(code, receiver.url) as process:
        assert outcome(process)[0] == 0
    assert stored(receiver) == [(3, False)]


OWN_HANDLER = "signal.signal(TERM, lambda *_: heard.set())"
CLIENT = "client = collector.Client(URL, close_timeout=0.05)"


@pytest.mark.parametrize("order", [(OWN_HANDLER, CLIENT), (CLIENT, OWN_HANDLER)])
def test_a_program_s_own_handler_is_left_in_charge(actor, receiver, order):
    code = f"""
    heard = threading.Event()
    {"; ".join(order)}
    episode, own = record(client), signal.getsignal(TERM)
    ready()
    while not heard.is_set():
        time.sleep(0.01)
    time.sleep(0.3)
    episode.end(), client.close(30)
    assert signal.getsignal(TERM) is own
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (0, "", "")
    assert stored(receiver) == [(3, False)]


@pytest.mark.parametrize("first", [True, False])
def test_a_native_handler_is_left_in_charge(actor, receiver, first):
    code = f"""
    libc = ctypes.CDLL(None)
    client = None if {first} else collector.Client(URL)
    libc.signal(TERM, libc._exit)
    collector.Client(URL).close()
    client and client.close()
    idle()
    """
    with actor(code, receiver.url) as process:
        assert terminate(process)[0] == signal.SIGTERM  # which `_exit` was given


@pytest.mark.parametrize(
    "passing_on", ["ours(number, frame)", "signal.signal(TERM, ours), os.kill(os.getpid(), TERM)"]
)
def test_a_handler_may_pass_the_signal_on_to_ours(actor, receiver, passing_on):
    code = f"""
    def handle(number, frame):
        record(client, 1).end()
        {passing_on}

    client = collector.Client(URL)
    ours = signal.signal(TERM, handle)
    record(client), idle()
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert stored(receiver) == [(1, False), (3, True)]


def test_asyncio_keeps_its_signals_and_we_keep_ours(actor, receiver):
    code = """
    async def hear(number):
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(number, heard.set)
        return heard

    async def main():
        before = await hear(signal.SIGUSR1)
        await collector.AsyncClient(URL).episode().step(t=0)
        after = await hear(signal.SIGUSR2)
        os.kill(os.getpid(), signal.SIGUSR1), os.kill(os.getpid(), signal.SIGUSR2)
        await before.wait(), await after.wait()
        stick(ctypes.CDLL)

    asyncio.run(main())
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert stored(receiver) == [(1, True)]


def test_nothing_but_sigterm_ends_the_process(actor, receiver):
    code = """
    client = collector.Client(URL, close_timeout=0)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    os.system(f"kill -USR1 {os.getpid()}; kill -STOP {os.getpid()}; kill -CONT {os.getpid()}")
    os.setuid(os.getuid())  # the C library signals every thread for this
    time.sleep(0.3)
    """
    with actor(code, receiver.url) as process:
        assert outcome(process) == (0, "", "")


def test_the_default_action_stands_unless_the_main_thread_has_an_open_client(actor, receiver):
    code = """
    def is_default():
        with open("/proc/self/status") as status:
            caught = int(status.read().split("SigCgt:")[1].split()[0], 16) >> TERM - 1 & 1
        assert (signal.getsignal(TERM) == signal.SIG_DFL) != caught
        return not caught

    with collector.Client(URL, handle_sigterm=False):
        assert is_default()
    for _ in range(2):
        with collector.Client(URL):
            collector.Client(URL).close()
            assert not is_default()
        assert is_default()
    thread = threading.Thread(target=collector.Client, args=[URL])
    thread.start(), thread.join()
    assert is_default()
    """
    with actor(code, receiver.url) as process:
        assert outcome(process) == (0, "", "")


def test_where_memory_cannot_be_executable_the_handler_works_alone(actor, receiver):
    code = """
    PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # what systemd's MemoryDenyWriteExecute sets
    if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_long, (REFUSE_EXEC_GAIN, 0, 0, 0))):
        platform.machine = lambda: "another"  # an older kernel
    record(collector.Client(URL)), idle()
    """
    with actor(code, receiver.url) as process:
        assert terminate(process) == (KILLED, "", "")
    assert stored(receiver) == [(3, True)]


def test_signals_at_random_moments_lose_no_step():
    command = [sys.executable, "-m", "tests.client.signals", "--count", "16"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr

"""A forked child, such as a loader's worker, keeps no address, connection or lock of its parent."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import collector
from collector.formats.folder.writer import FolderWriter
from tests.support.processes import free_port, free_url

# The child lives until its standard input closes. Its first hook stands for a slow start.
PRELUDE = """
import os, socket, sys, time
os.register_at_fork(after_in_child=lambda: time.sleep(0.3))
import collector
from collector.formats.folder.writer import FolderWriter
place = sys.argv[1]

def fork(then=lambda: None):
    if not os.fork():
        try:
            then()
            sys.stdin.read()
        finally:
            os._exit(0)

def say(text):
    print(text, flush=True)
"""


@contextmanager
def running(script, place):
    command = [sys.executable, "-c", PRELUDE + script, str(place)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as parent:
        try:
            yield parent
        finally:
            parent.kill()


@pytest.fixture(params=["tcp", "ipc", "abstract"])
def url(request, tmp_path_factory):
    if request.param == "abstract":
        return f"ipc://@collector-test-{free_port()}"
    return free_url() if request.param == "tcp" else f"ipc://{tmp_path_factory.mktemp('s')}/feed"


SUBSCRIBE_AGAIN = """
with collector.subscribe(place) as feed:
    feed.get(60)
    fork()
with collector.subscribe(place) as feed:
    say(feed.get(30).id)
"""


def test_a_feed_opens_again_and_its_collector_comes_back_while_a_child_lives(serve, url):
    with collector.Client(serve(url).url) as client:
        name = client.publish({})
    with running(SUBSCRIBE_AGAIN, url) as parent:
        assert parent.stdout.readline().strip() == name


KILLED_LEARNER = """
feed = collector.subscribe(place)
feed.get(60)
fork(lambda: say("forked"))
sys.stdin.read()
"""


def test_an_orphan_of_a_killed_learner_holds_neither_its_address_nor_its_collector(serve, url):
    with collector.Client(serve(url).url) as client:
        name = client.publish({})
    with running(KILLED_LEARNER, url) as parent:
        assert parent.stdout.readline()
        parent.kill()
        parent.wait()
        with collector.subscribe(url) as feed:
            assert feed.get(30).id == name


OTHER_SOCKETS = """
feed = collector.subscribe(place)
ours, theirs = socket.socketpair()
server = socket.create_server(("127.0.0.1", 0))
socket.setdefaulttimeout(60)
fork(lambda: theirs.send(repr((server.getsockname()[0], socket.getdefaulttimeout())).encode()))
theirs.close()
say(f"{ours.recv(100).decode()} {os.get_blocking(server.fileno())}")
"""


def test_the_programs_own_sockets_are_left_as_they_are():
    with running(OTHER_SOCKETS, free_url()) as parent:
        assert parent.stdout.readline() == "('127.0.0.1', 60.0) True\n"


WRITE_AGAIN = """
with FolderWriter(place):
    fork()
with FolderWriter(place):
    fork(lambda: say("forked"))
    sys.stdin.read()
"""


def test_a_folders_lock_stays_with_the_parent_and_ends_with_it(tmp_path):
    with running(WRITE_AGAIN, tmp_path) as parent:
        assert parent.stdout.readline()
        with pytest.raises(collector.CollectorError, match="in use"), FolderWriter(tmp_path):
            pass
        os.kill(parent.pid, signal.SIGKILL)
        parent.wait()
        with FolderWriter(tmp_path):
            pass


KILLED_TRAINER = """
from collector.torch import LiveDataset
live = LiveDataset(place)
def work():
    say("forked")
    say(list(live))
fork(work)
sys.stdin.read()
"""


def test_a_live_datasets_worker_ends_its_pass_when_the_trainer_is_killed():
    with running(KILLED_TRAINER, free_url()) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        assert parent.stdout.readline() == "[]\n"

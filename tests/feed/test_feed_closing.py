"""A feed closes from wherever it is asked to. Each case has a process, which a hang may cost."""

import subprocess
import sys

import pytest

import collector
from tests.support.processes import free_url
from tests.support.rollouts import record_some

PRELUDE = """
import faulthandler, gc, itertools, os, signal, sys, threading, time, weakref
import collector
faulthandler.dump_traceback_later(60, exit=True)
url = sys.argv[1]
"""


def run_learner(script, url):
    command = [sys.executable, "-c", PRELUDE + script, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def publish(served, count):
    with collector.Client(served.url) as client:
        return [client.publish({"n": [n]}, policy_version=n) for n in range(count)]


COLLECTED_ON_THE_IO_THREAD = """
from collector.transport import background
gc.disable()
feed = collector.subscribe(url)
feed.ack(feed.get())
class Owner: pass
owner = Owner()
owner.cycle = owner
weakref.finalize(owner, feed.close)
del owner
background.call(gc.collect)
assert feed.problem == "the feed is closed"
"""


def test_a_finalizer_on_the_io_thread_closes_it_and_the_exit_waits_for_the_acks(serve):
    served = serve(url := free_url())
    publish(served, 1)
    run_learner(COLLECTED_ON_THE_IO_THREAD, url)
    assert served.stop() == 0


# Round n sends the signal before the nth line that a read and `ack` run, until one has no such
# line.
AT_EVERY_LINE = """
def on_signal(*_):
    feed.close()
signal.signal(signal.SIGTERM, on_signal)
signal.signal(signal.SIGINT, signal.default_int_handler)

TRACED = ("collector.feed", "threading")
UNTRACED = ("collector.feed.rollout", "collector.feed.matching")  # they only fill arrays
def trace(frame, event, _):
    if event == "line" and next(lines) == n:
        signal.raise_signal(signal.{signal})
    name = frame.f_globals["__name__"]
    return trace if name.startswith(TRACED) and name not in UNTRACED else None

def take(feed, timeout):
    return next(feed.rollouts(timeout), None) if {rollouts} else feed.get(timeout)

for n in itertools.count():
    lines = itertools.count()
    with collector.subscribe(url) as feed:
        if {busy}:
            feed.ack(first := take(feed, None))
            print(first.policy_version)
        try:
            sys.settrace(trace)
            if part := take(feed, None if {busy} else 0.01):
                feed.ack(part)
        except (KeyboardInterrupt, collector.UsageError):
            pass
        finally:
            sys.settrace(None)
    if next(lines) <= n:
        break
assert n > 15
"""


@pytest.mark.parametrize("rollouts", [False, True], ids=["parts", "rollouts"])
@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGINT"])
def test_it_closes_in_a_signal_handler_or_after_ctrl_c_at_any_line(serve, signal, busy, rollouts):
    url = free_url()
    if busy and rollouts:
        record_some(serve(url).url, 400, steps=1, envs=1)
    elif busy:
        publish(serve(url), 400)
    acked = run_learner(AT_EVERY_LINE.format(signal=signal, busy=busy, rollouts=rollouts), url)
    assert len(set(acked)) == len(acked), "an ack before the close was lost"
    assert bool(acked) == busy


IO_THREAD_HELD_UP = """
import logging
from collector.feed import feed as module
from collector.transport import background
module._CLOSE_SECONDS = 0.1
logging.basicConfig(stream=sys.stdout)
feed, lock = collector.subscribe(url), threading.Lock()
signal.signal(signal.SIGTERM, lambda *_: feed.close())
with lock:
    background.loop().call_soon_threadsafe(lock.acquire)
    signal.raise_signal(signal.SIGTERM)
module._CLOSE_SECONDS = 60
feed.close()
collector.subscribe(url).close()
"""


def test_a_handler_that_interrupted_what_the_io_thread_waits_for_returns_all_the_same():
    assert "slow to close" in " ".join(run_learner(IO_THREAD_HELD_UP, free_url()))

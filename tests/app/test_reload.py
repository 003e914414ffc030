import signal
import sys

from tests.support import processes
from tests.support.processes import wait_for

FIRST_RELOAD_HAS_A_BUG = """
from collector.cli.main import main
from collector.service.collector import Collector
real = Collector.reconfigure
def once(*_):
    Collector.reconfigure = real
    raise KeyError("a bug")
Collector.reconfigure = once
main()
"""


def test_an_unexpected_error_is_reported_and_the_next_reload_works(serve, monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", FIRST_RELOAD_HAS_A_BUG])
    served = serve("null")
    served.process.send_signal(signal.SIGHUP)
    assert wait_for(lambda: served.status()["reload"]["last_error"], 30) == "KeyError: 'a bug'"
    assert "Traceback" in served.log
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: served.status()["reload"]["successes"])
    assert served.status()["reload"] == {"successes": 1, "failures": 1, "last_error": None}

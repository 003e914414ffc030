import re
import signal
import sys

import collector
from tests.support import processes
from tests.support.processes import free_url, wait_for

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


def test_the_log_says_what_a_reload_did_to_each_sink(serve, tmp_path):
    def reload(*sinks):
        before = served.status()["reload"]["successes"]
        settings.write_text(f"sink = {list(sinks)}")
        served.process.send_signal(signal.SIGHUP)
        wait_for(lambda: served.status()["reload"]["successes"] > before)

    (settings := tmp_path / "c.toml").write_text(f"sink = ['{free_url()}?name=a']")
    served = serve(args=["--config", settings])
    with collector.Client(served.url) as client:
        client.publish({"reward": [1.0]})
    reload(f"{free_url()}?name=a")
    reload(moved := f"{free_url()}?name=b")
    reload("null")
    reload("null", moved)
    assert re.findall(r"info +sink ([ab] .*) its backlog of 1 part", served.log) == [
        "a has new settings, and gets",
        "b replaces a, and gets",
        "b is removed, and still gets",
        "b is back in the settings, and gets",
    ]


def test_a_reload_during_the_drain_is_refused(serve):
    served = serve(free_url(), args=["--drain-timeout", "120"])
    with collector.Client(served.url) as client:
        client.publish({"reward": [1.0]})
    served.process.terminate()
    wait_for(lambda: served.status()["state"] == "draining")
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "the reload failed" in served.log or "reloaded" in served.log)
    assert served.status()["reload"]["last_error"] == "the collector is draining"

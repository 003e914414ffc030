import json
import os
import pty
import re
import signal
import subprocess
import termios

import numpy as np
import pytest
from rich.cells import cell_len

import collector
from collector.cli.dashboard import render
from tests.support.processes import COMMAND, Collector, free_port, free_url, run, wait_for
from tests.support.trajectories import AWKWARD_NAMES

ACTORS = [*AWKWARD_NAMES, "[bold]x[/]", "漢字" * 100 + "-7", "\u202egnp"]


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    """A collector with one sink that works and one whose learner is absent."""
    service = Collector(tmp_path_factory.mktemp("status"), "null", f"{free_url()}?name=learner")
    try:
        service.start()
        for actor_id, episodes in {"flooder": 5, **dict.fromkeys(ACTORS, 1)}.items():
            with collector.Client(service.url, actor_id=actor_id) as client:
                for _ in range(episodes):
                    client.publish({"reward": np.ones(10)})
        yield service
    finally:
        service.kill()


def test_it_shows_who_is_behind_and_why_in_80_columns(behind):
    done = run("status", "--http", behind.http, env=os.environ | {"COLUMNS": "80"})
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.split("\n")
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert "18 episodes, 180 steps" in lines[1]
    assert re.search(r"\nlearner +waiting +18 .*\n  nothing is listening", done.stdout)
    actors = done.stdout.partition("SEEN\n")[2].partition("\n\nBACKLOG: ")[0].splitlines()
    assert len(actors) == 1 + len(ACTORS)
    assert re.match(r"flooder +[\d.]+ +5 +5 ", actors[0])
    assert {"[bold]x[/]", "\\x1b[2J", "new\\nline"} <= {line.split()[0] for line in actors}


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 22), (200, 20)])
def test_a_screen_fits_however_large_the_numbers_and_however_much_is_wrong(behind, width, height):
    status = behind.status()
    status["actor_count"], status["links_held_back"] = 5000, 3
    status["reload"]["last_error"] = "bad\x1b 漢字漢字 " * 50
    status["sinks"][0] |= {"delivered": 999_999_999_999, "dead_letters": 2, "last_error": "ENOSPC"}
    status["sinks"][1] |= {"backlog": 999_999, "backlog_bytes": 1023 << 20, "oldest_age": 3e6}
    status["actors"][0] |= {"held_back": True, "last_seen": None, "steps_per_second": 2.5e6}
    text = render(status, width, height).plain
    lines = text.split("\n")
    assert len(lines) <= height
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)
    assert re.search(r"waiting +999,999 1023\.0 MiB +34d17h", text)
    assert re.search(r"\(waiting\) +2\.5M", text)
    assert re.fullmatch(r"and 4,99\d more", lines[-1])
    for words in (
        "reload failed: bad",
        "last error was: ENOSPC",
        "so far: 2 dead letters",
        "3 actors are waiting, because their shares",
    ):
        assert words in text


def test_a_long_problem_keeps_its_cause_unless_the_height_is_limited(behind):
    status = behind.status()
    status["sinks"][1]["problem"] = f"cannot write to {'/folder' * 40}: no space"
    assert "no space" in render(status, 80).plain


def test_json_has_the_ids_as_they_are_and_the_address_may_come_from_the_settings(behind):
    wildcard = behind.http.replace("127.0.0.1", "0.0.0.0")
    done = run("status", "--json", env=os.environ | {"COLLECTOR_HTTP": wildcard})
    assert {actor["actor_id"] for actor in json.loads(done.stdout)["actors"]} == {
        "flooder",
        *ACTORS,
    }


def test_ready_is_a_health_check(behind):
    assert run("status", "--ready", "--http", f"http://{behind.http}/").returncode == 0
    deaf = Collector(behind.folder / "deaf", "null", url=f"nats://127.0.0.1:{free_port()}")
    try:
        deaf.start(wait=False)
        done = wait_for(
            lambda: "not ready" in (d := run("status", "--ready", "--http", deaf.http)).stderr and d
        )
    finally:
        deaf.kill()
    assert done.returncode == 1


def test_a_wrong_address_gets_one_line(behind):
    for address, code, cause in [
        (f"127.0.0.1:{free_port()}", 1, "no collector answers"),
        (behind.url.removeprefix("tcp://"), 1, behind.url.removeprefix("tcp://")),
        ("9464", 2, "HOST:PORT"),
        ("off", 2, "http is off"),
    ]:
        done = run("status", "--http", address)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1), done.stderr
        assert cause in done.stderr


def test_watch_follows_a_collector_on_a_terminal_and_outlives_it(serve):
    service = serve("null")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*COMMAND, "status", "--watch", "--interval", "0.1", "--http", service.http]
    watcher = subprocess.Popen(command, stdout=terminal, env={"TERM": "xterm"})
    os.close(terminal)

    def read_until(words):
        seen = b""
        while words not in seen:
            seen = seen[-100:] + os.read(screen, 4096)

    try:
        read_until(b"no actor has sent anything yet")
        with collector.Client(service.url, actor_id="walker-3") as client:
            client.publish({"reward": np.ones(10)})
        read_until(b"walker-3")
        service.kill()
        read_until(b"no collector answers")
        watcher.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")  # it gives the screen back
        assert watcher.wait(60) == 0
    finally:
        watcher.kill()
        watcher.wait()
        os.close(screen)

"""The parent's end of the process that `collector.serve` starts. `child.py` has the other end.

They exchange JSON objects over a socket, which is the child's standard input:

| the parent sends                               | the child answers                              |
| ---------------------------------------------- | ---------------------------------------------- |
| `folder`, `url`, `parent`, `settings`, `feeds` | `{"answers": 0}`, once it is ready             |
| `{"commit": N}`                                | `{"answers": N}`, with an `error` if it failed |
| `{"stop": true, "ended_feeds": [...]}`         | nothing                                        |

The drain does not wait for the addresses in `ended_feeds`. If the parent dies, it does not wait for
those in `feeds`, which are the parent's own.

The child's last message is `{"failure": ...}`: null after a full drain, or else the reason.
"""

import itertools
import json
import logging
import os
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from collector.errors import CollectorError, UsageError
from collector.feed.addresses import own_feeds
from collector.processes import start_module
from collector.transport.address import PRIVATE_PREFIX

_MAX_TEMPORARY_BYTES = 64  # the path of a socket holds 103 bytes on macOS, and we add 32

Message = dict[str, Any]

log = logging.getLogger("collector")


def send(connection: Connection, message: Message) -> None:
    """If the other end has gone, `receive` tells."""
    with suppress(OSError):
        connection.send_bytes(json.dumps(message, default=str).encode())


def receive(connection: Connection) -> Message | None:
    """None once the other end has gone."""
    try:
        message: Message = json.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return None
    return message


class ChildHandle:
    """Starts the child, and returns once it is ready. Any thread may call its methods.

    A thread reads the child's messages and waits for its end, so that a death is noticed at once.
    """

    def __init__(self, folder: Path, settings: Message) -> None:
        self._folder = folder
        self._numbers = itertools.count(1)
        self._waiting: dict[int, SimpleQueue[Message]] = {}  # for each request, until its answer
        self._last_message: Message | None = None  # set once the child has ended
        self._is_serving = False
        with ExitStack() as on_failure:
            self._private_folder = _make_private_folder()
            on_failure.callback(shutil.rmtree, self._private_folder, ignore_errors=True)
            self.url = f"ipc://{self._private_folder}/actors"
            self._connection, theirs = Pipe()
            with theirs:
                self._process = start_module("collector.app.child", theirs)
            self.pid = self._process.pid
            on_failure.callback(self._process.wait)
            on_failure.callback(self._process.kill)  # it has acknowledged nothing yet
            threading.Thread(target=self._watch, name="collector-child", daemon=True).start()
            start = {"folder": folder, "url": self.url, "parent": os.getpid(), "settings": settings}
            self._ask(0, start | {"feeds": own_feeds()})
            if failure := self.failure:
                raise failure
            self._is_serving = True
            on_failure.pop_all()

    def commit(self, timeout: float | None) -> bool:
        """False if the time ran out."""
        number = next(self._numbers)
        answer = self._ask(number, {"commit": number}, timeout)
        if failure := self.failure:
            raise failure
        if answer and "error" in answer:
            raise CollectorError(answer["error"])
        return answer is not None

    def stop(self, *, has_failed: bool) -> None:
        """If the program has failed, so have the learners in it."""
        self._is_serving = False
        send(self._connection, {"stop": True, "ended_feeds": own_feeds() if has_failed else []})

    def wait(self) -> None:
        """Until the child has ended."""
        self._ask(next(self._numbers), None)

    @property
    def failure(self) -> CollectorError | None:
        """Why the child ended, unless it still runs or has drained fully."""
        if (last := self._last_message) and last["failure"]:
            return (UsageError if last.get("is_usage") else CollectorError)(last["failure"])
        return None

    def _ask(
        self, number: int, request: Message | None, timeout: float | None = None
    ) -> Message | None:
        """The answer, or the child's last message if it ends first. None if the time runs out."""
        # Not a future or an event, whose lock Ctrl-C could leave held.
        answers = self._waiting[number] = SimpleQueue()
        try:
            if request:
                send(self._connection, request)
            limit = timeout and min(timeout, threading.TIMEOUT_MAX)
            return self._last_message or answers.get(timeout=limit)
        except Empty:
            return None
        finally:
            del self._waiting[number]

    def _watch(self) -> None:
        while (message := receive(self._connection)) and "answers" in message:
            if answers := self._waiting.get(message["answers"]):
                answers.put(message)
        status = self._process.wait()
        last = message or {"failure": self._describe_death(status)}
        if self._is_serving:
            log.error("%s", last["failure"])
        self._last_message = last
        shutil.rmtree(self._private_folder, ignore_errors=True)  # which tells its clients
        for answers in self._waiting.copy().values():
            answers.put(last)

    def _describe_death(self, status: int) -> str:
        how = f"exited with status {status} (standard error may say why)"
        if status < 0:
            how = f"died of signal {-status} ({signal.strsignal(-status)})"
        return (
            f"the collector for {self._folder} {how}. All that it acknowledged is safe: "
            "the next collector.serve on that folder delivers it"
        )


def _make_private_folder() -> str:
    """Only this user can enter it. It is not in the run's folder, whose path may be too long."""
    parent = tempfile.gettempdir()
    is_usable = len(os.fsencode(parent)) <= _MAX_TEMPORARY_BYTES and "?" not in parent
    return tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent if is_usable else "/tmp")

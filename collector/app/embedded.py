"""`collector.serve`: a collector for one program, in a child process."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from collector.app import default_url
from collector.app.child_handle import ChildHandle
from collector.client.base import flush_blocking, open_clients, report_loss
from collector.display import quoted
from collector.errors import CollectorError, FlushTimeout, Refused, UsageError
from collector.formats.folder.listing import RUN_LOCK
from collector.storage.filesystem import LOCAL, Closable, lock_folder
from collector.transport import background

log = logging.getLogger("collector")


def serve(
    folder: str | os.PathLike[str], *, sinks: str | Sequence[str] | None = None, **settings: Any
) -> "EmbeddedCollector":
    """Start a collector in a child process, and return once it is ready.

        with collector.serve("runs/a"):
            with collector.Client() as client:
                client.publish({"obs": obs, "action": action})
        episodes = list(collector.read("runs/a"))

    It keeps its spool in `folder`, and writes Arrow files there unless `sinks` names the sinks to
    use instead. Any setting of `collector serve` is a keyword. Until it is closed, its private
    address is the default URL of this process and of the processes that this one starts.
    """
    return EmbeddedCollector(_absolute(folder), {"sinks": sinks} | settings)


class EmbeddedCollector:
    """A running collector, as `serve` returns it.

    - It drains on `close`, on leaving its block, when this process exits, and if this one dies.
    - No signal reaches it, so on Ctrl-C or SIGTERM it is still there for the actors' last data.
    - It belongs to the process that started it. A forked child only sends to it.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._has_reported = False  # its failure, which only the first `close` raises
        with ExitStack() as stack:
            stack.enter_context(closing(_lock(folder)))
            self._child = ChildHandle(folder, settings)
            stack.callback(self._child.stop)
            stack.callback(background.at_exit(self._close_or_log, last=True))
            default_url.begin(self.url)
            stack.callback(default_url.end, self.url)
            self._undo = stack.pop_all()

    @property
    def url(self) -> str:
        """Where actors publish. Only this user, on this machine, can reach it."""
        return self._child.url

    @property
    def pid(self) -> int:
        """The id of the child process."""
        return self._child.pid

    def commit(self, timeout: float | None = None) -> None:
        """Flush this process's clients, and return once all that was acknowledged can be read.

        That is, from the Arrow and CSV sinks. Raises `FlushTimeout` after `timeout` seconds, and
        `CollectorError` if such a sink fails or the collector has died.
        """
        if os.getpid() != self._pid:
            raise UsageError("only the process that called collector.serve can commit")
        started = time.monotonic()
        try:
            for client in open_clients(self.url):
                if session := client._session:
                    flush_blocking(session, _left(timeout, started))
        except Refused as error:
            if failure := self._child.failure:
                raise failure from error
            raise
        if not self._child.commit(_left(timeout, started)):
            raise FlushTimeout(f"{self._folder} was not committed after {timeout:g} s")

    def close(self) -> None:
        """Close this process's clients of it, and return once it has drained.

        Raises `CollectorError` if it died, or could not deliver everything. If this call is
        interrupted, the collector still finishes its drain.
        """
        if os.getpid() != self._pid:
            return
        with self._undo:
            errors = self._close_clients()
        self._child.wait()
        if not self._has_reported and (failure := self._child.failure):
            self._has_reported = True
            errors.insert(0, failure)
        for error in errors[1:]:
            report_loss(error)
        if errors:
            raise errors[0]

    def _close_clients(self) -> list[CollectorError]:
        errors, started, clients = [], time.monotonic(), open_clients(self.url)
        for client in clients:  # first, so that all have sent their episodes if a wait is cut short
            client._stop_recording()
        for client in clients:
            try:
                client._close_blocking(_left(client._close_timeout, started))
            except CollectorError as error:
                errors.append(error)
        return errors

    def _close_or_log(self) -> None:
        try:
            self.close()
        except CollectorError as error:
            log.error("%s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        """Our error must not hide the program's own, but it explains a client's `Refused`."""
        if failure is None or isinstance(failure, Refused):
            self.close()
        else:
            self._close_or_log()

    def __repr__(self) -> str:
        return f"<collector for {self._folder} at {self.url}>"


def _absolute(folder: object) -> Path:
    text = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"collector.serve needs the path of a folder, not {quoted(folder)}")
    if "://" in text:  # not shown: it may hold a secret
        raise UsageError("collector.serve needs a folder: a URL goes in listen= or sinks=")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _lock(folder: Path) -> Closable:
    taken = f"{folder} is in use by another collector.serve: close that one, or use another folder"
    try:
        return lock_folder(LOCAL, folder / RUN_LOCK, if_taken=taken)
    except OSError as error:
        reason = "it is a file" if os.path.isfile(folder) else error.strerror
        raise CollectorError(f"cannot write to {folder}: {reason}") from error


def _left(timeout: float | None, started: float) -> float | None:
    return None if timeout is None else max(0.0, started + timeout - time.monotonic())

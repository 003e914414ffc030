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
from collector.storage.object_store import is_url
from collector.transport import background

log = logging.getLogger("collector")


def serve(
    folder: str | os.PathLike[str], *, sinks: str | Sequence[str] | None = None, **settings: Any
) -> "EmbeddedCollector":
    """Start a collector in a child process, and return once it is ready.

    Until it is closed, it is the default collector of this process and of the processes that
    this one starts, so a client needs no URL.

    ```python
    with collector.serve("runs/a"):
        with collector.Client() as client:
            client.publish({"reward": [0.0, 0.5, 1.0]})
    episodes = list(collector.read("runs/a"))
    ```

    Args:
        folder: The run's folder, which is made if it is missing. It gets the spool in `spool/`
            and, by default, Arrow files in `arrow/`.
        sinks: Where the data goes in place of those Arrow files, each written as for
            `collector serve --sink`. Relative paths start at the working directory.
        **settings: Any other setting of the command `collector serve`, such as
            `spool_limit="1GiB"`. `COLLECTOR_*` variables and settings files are not read.

    Returns:
        The running collector. Use it in a `with` block, or call `close`. Otherwise it is closed
            when the program exits.

    Raises:
        UsageError: A setting or a sink is invalid.
        CollectorError: The folder cannot be written or is in use, or a port is taken.
    """
    return EmbeddedCollector(_absolute(folder), {"sinks": sinks} | settings)


class EmbeddedCollector:
    """A collector that runs in a child process, as `collector.serve` returns it.

    It drains, which means that it delivers what it still holds and then stops, when you call
    `close`, when its `with` block ends, and when your program exits or dies. It ignores Ctrl-C and
    SIGTERM, so that it is still there for the actors' last steps.

    If the block ends with an exception, the drain does not wait for a feed of this same process.
    What that feed has not acked stays in the spool for the next run.

    It belongs to the process that started it. A forked child can send to it, but cannot commit or
    close it.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._has_reported = False  # its failure, which only the first `close` raises
        self._block_has_failed = False
        with ExitStack() as stack:
            stack.enter_context(closing(_lock(folder)))
            self._child = ChildHandle(folder, settings)
            stack.callback(lambda: self._child.stop(has_failed=self._block_has_failed))
            stack.callback(background.at_exit(self._close_or_log, last=True))
            default_url.begin(self.url)
            stack.callback(default_url.end, self.url)
            self._undo = stack.pop_all()

    @property
    def url(self) -> str:
        """The `ipc://` address to which actors send. Only this user on this host can reach it."""
        return self._child.url

    @property
    def pid(self) -> int:
        """The id of the collector's process."""
        return self._child.pid

    def commit(self, timeout: float | None = None) -> None:
        """Wait until what has been recorded so far can be read from the files.

        It flushes this process's clients. Then it waits until each Arrow, CSV and S3 sink has
        stored all that the collector has acknowledged. It does not wait for learners or NATS.

        Args:
            timeout: The most seconds to wait. `None` waits for as long as it takes.

        Raises:
            FlushTimeout: The time ran out.
            CollectorError: The collector has died, or one of those sinks is failing, as on a full
                disk. What was acknowledged is safe in the spool.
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
        """Close this process's clients of the collector, and wait until it has drained.

        Their open episodes are stored as `interrupted`. If this call is itself interrupted, the
        collector still finishes its drain.

        Raises:
            CollectorError: The collector has died, or could not deliver everything within
                `drain_timeout`. What was acknowledged is safe in the spool, and the next
                `collector.serve` on the same folder delivers it.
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
        """Return the collector itself. It is closed when the block ends."""
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self._block_has_failed = isinstance(failure, Exception | KeyboardInterrupt)
        # Our error must not hide the program's own, but it explains a client's `Refused`.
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
    if is_url(text):  # not shown: it may hold a secret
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

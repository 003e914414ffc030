"""How a lane's sink is doing, as status and the log tell it. Nothing is decided by it."""

import asyncio
import errno
import logging
from collections import Counter

from collector.display import counted, printable, quoted
from collector.errors import CollectorError, Unavailable
from collector.throttle import Throttle

_TRANSIENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO)
_WARNING_SECONDS = 10.0  # between two warnings of one kind
_PATIENCE_SECONDS = 3.0  # before a wait is logged: every connection begins with a short one

log = logging.getLogger(__name__)


def _is_transient(error: BaseException) -> bool:
    transient = isinstance(error, Unavailable | TimeoutError | ConnectionError)
    return transient or (isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS)


class SinkHealth:
    """One lane's counts and latest problem. The counts go on when the lane gets another sink.

    `state` is the word that users see: starting, ok, waiting, retrying, broken or removed.
    """

    def __init__(self) -> None:
        self.state = "starting"
        self.problem: str | None = None
        self.last_error: str | None = None
        self._failed_at: float | None = None
        self.delivered = self.failures = self.skipped = self.dead_letters = 0
        self.events: Counter[str] = Counter()  # the sink's own
        self._name = ""
        self._warnings = Throttle(_WARNING_SECONDS)
        self._wait_warning: asyncio.TimerHandle | None = None

    @property
    def last_error_age(self) -> float | None:
        """In seconds."""
        if self._failed_at is None:
            return None
        return asyncio.get_running_loop().time() - self._failed_at

    def note_start(self, name: str) -> None:
        self._name, self.state, self.problem = name, "starting", None

    def note_absence(self, name: str) -> None:
        """The collector has started without this sink, which has a backlog."""
        self._name, self.state = name, "removed"
        self.problem = "it is not in the settings, and its backlog is kept while the spool has room"

    def note_ready(self) -> None:
        if self.problem is not None:
            self.cancel_wait_warning()
            log.info("sink %s is ready", self._name)
        self.state, self.problem = "ok", None

    def note_wait(self, problem: str) -> None:
        if problem != self.problem and self._wait_warning is None:
            later = asyncio.get_running_loop().call_later
            self._wait_warning = later(_PATIENCE_SECONDS, self._warn_of_wait)
        self.state, self.problem = "waiting", problem

    def note_failure(self, error: BaseException, *, is_first: bool) -> None:
        """Of failures in a row, only the first and those with a new reason are logged."""
        known = isinstance(error, CollectorError | OSError)
        reason = printable(str(error) if known and str(error) else repr(error), 500)
        if is_first or reason != self.last_error:
            trace = None if known else error
            log.warning(
                "sink %s failed, and is tried again: %s", self._name, reason, exc_info=trace
            )
        self.state = "retrying" if _is_transient(error) else "broken"
        self.problem = self.last_error = reason
        self._failed_at = asyncio.get_running_loop().time()
        self.failures += 1
        self.cancel_wait_warning()

    def note_skipped(self, parts: int) -> None:
        self.skipped += parts
        total = counted(self.skipped, "part")
        self._warn("sink %s is too far behind, and has skipped %s so far", total)

    def note_dead_letter(self, id: str, reason: str) -> None:
        self.dead_letters += 1
        self._warn("sink %s cannot take a part of %s, now a dead letter: %s", quoted(id), reason)

    def cancel_wait_warning(self) -> None:
        if self._wait_warning:
            self._wait_warning.cancel()
            self._wait_warning = None

    def _warn_of_wait(self) -> None:
        self._wait_warning = None
        self._warn("sink %s is waiting: %s", self.problem)

    def _warn(self, message: str, *values: object) -> None:
        if self._warnings.lets_through(asyncio.get_running_loop().time(), message):
            log.warning(message, self._name, *values)

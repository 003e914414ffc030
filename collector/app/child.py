"""The process that `collector.serve` starts. `child_handle.py` lists the messages."""

import logging
import os
import shutil
import signal
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

# A scheduler may signal every process of a job. This one must outlast the actors, and drains when
# its parent says so or dies. Blocked before the imports, which are slow and start threads.
if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))

import anyio

from collector.app.child_handle import Message, receive, send
from collector.app.server import Server
from collector.config import from_keywords
from collector.display import counted
from collector.errors import CollectorError, UsageError
from collector.formats.folder.listing import RECORD
from collector.service.lane import Lane
from collector.storage.filesystem import LOCAL, Closable
from collector.transport.address import Address

_LOCK = ".collector.lock"
_LOOK_SECONDS = 0.1
# A signal that ends the parent may have reached its workers too, and they may still be flushing.
_QUIET_SECONDS = 2.0  # the drain waits until they have all closed, or have been silent this long
_GRACE_SECONDS = 10.0  # but no longer than this
_LAST_ACKS_SECONDS = 1.0  # for the acks that a failed learner had already sent
_PATIENCE_SECONDS = 2.0  # after which a drain says what it is waiting for

log = logging.getLogger("collector")


class ChildCollector:
    """Runs a `Server` for the parent, until the parent says to stop or is gone."""

    def __init__(self, parent: Connection, start: Message) -> None:
        self._parent, self._parent_pid = parent, start["parent"]
        self._folder = Path(start["folder"])
        self._server = _make_server(self._folder, start["url"], start["settings"])
        self._collector = self._server.collector
        self._first_feeds: list[str] = start["feeds"]
        self._causes: dict[Lane, str] = {}  # why a learner holds parts, as it last said

    def run(self) -> str | None:
        """Returns what is wrong, if the drain left data."""
        with closing(self._wait_for_last_run()):
            self._server.run(self._obey_parent)
        left = list(map(self._describe_backlog, self._lanes_with_backlog()))
        if not left:
            return None
        return (
            f"the collector for {self._folder} stopped with parts undelivered: {'; '.join(left)}. "
            "They are safe: the next collector.serve on that folder delivers them"
        )

    def _lanes_with_backlog(self) -> list[Lane]:
        return [lane for lane in self._collector.lanes if lane.plan and lane.backlog]

    def _describe_backlog(self, lane: Lane) -> str:
        cause = lane.health.problem or self._causes.get(lane, "it is too slow")
        return f"{lane.name} has yet to take {counted(len(lane.backlog), 'part')} ({cause})"

    def _wait_for_last_run(self) -> Closable:
        """Our parent has the folder. So whoever holds this lock has no parent left, and drains."""
        try:
            return LOCAL.lock(self._folder / _LOCK, wait=False)
        except BlockingIOError:
            log.warning("waiting for the last run on %s to finish its drain", self._folder)
            return LOCAL.lock(self._folder / _LOCK, wait=True)

    async def _obey_parent(self) -> None:
        await self._collector.running.wait()
        send(self._parent, {"answers": 0})
        async with anyio.create_task_group() as tasks:
            while (request := await self._next_request()) and "commit" in request:
                tasks.start_soon(self._commit, request["commit"])
            tasks.start_soon(self._commit, 0)  # so that the files need not wait for the workers
            await self._let_workers_finish()
            tasks.start_soon(self._keep_noting_causes)
            await self._stop_sinks(request["ended_feeds"] if request else self._first_feeds)
            self._server.stop()
            await anyio.sleep(_PATIENCE_SECONDS)
            self._say_what_is_awaited()

    def _say_what_is_awaited(self) -> None:
        """Of learners only. Files are not stuck, and a sink with a problem logs that itself."""
        seconds = self._server.settings.drain_timeout
        for lane in self._lanes_with_backlog():
            if lane.has_sink and lane in self._causes:
                backlog = self._describe_backlog(lane)
                log.warning("waiting up to %g s (drain_timeout): %s", seconds, backlog)

    async def _keep_noting_causes(self) -> None:
        """A lane forgets its learner's counts when its sink ends, which is before we report."""
        while True:
            for lane in self._lanes_with_backlog():
                if found := lane.readers.cause_and_cure(len(lane.backlog)):
                    self._causes[lane] = f"it {found[0]}"
            await anyio.sleep(_LOOK_SECONDS)

    async def _stop_sinks(self, names: list[str]) -> None:
        """Their learners have failed with the parent, so a drain would wait for them in vain."""
        for lane in [lane for lane in self._collector.lanes if lane.name in names]:
            await lane.stop(_LAST_ACKS_SECONDS)

    async def _next_request(self) -> Message | None:
        """None if the parent is gone.

        The socket alone would not tell, as the parent's forks keep it open. Nor would Linux's
        signal on a parent's death, which also comes when only the thread that started us ends.
        """
        while not self._parent.poll():
            if os.getppid() != self._parent_pid:
                return None
            with anyio.move_on_after(_LOOK_SECONDS):
                await anyio.wait_readable(self._parent)
        return receive(self._parent)

    async def _commit(self, number: int) -> None:
        answer: Message = {"answers": number}
        try:
            await self._collector.commit()
        except CollectorError as error:
            answer["error"] = f"cannot commit, and the data waits in the spool: {error}"
        send(self._parent, answer)

    async def _let_workers_finish(self) -> None:
        ingest, now = self._collector.ingest, anyio.current_time
        began = now()
        deadline = began + min(_GRACE_SECONDS, self._server.settings.drain_timeout)
        while ingest.links:
            if now() >= min(max(began, ingest.last_arrival) + _QUIET_SECONDS, deadline):
                return
            await anyio.sleep(_LOOK_SECONDS)


def _make_server(folder: Path, url: str, keywords: Message) -> Server:
    # The default sink is relative, since a `?` in the folder's path would start the sink's options.
    defaults = {"sink": ["arrow:arrow"], "spool": folder / "spool", "listen": [url]}
    settings = from_keywords(keywords, defaults | {"http": "off", "log_level": "warning"})
    listen = [url, *(other for other in settings.listen if other != url)]
    settings = settings.model_copy(update={"listen": listen})
    has_own_sinks = keywords.get("sinks") is not None or keywords.get("sink") is not None
    if not has_own_sinks and (folder / RECORD).exists():
        raise UsageError(f"{folder} is a sink's folder: give collector.serve the one above it")
    return Server(lambda: settings, [], Path() if has_own_sinks else folder)


def _serve(parent: Connection, start: Message) -> Message:
    """Returns the last message."""
    try:
        return {"failure": ChildCollector(parent, start).run()}
    except CollectorError as error:
        return {"failure": str(error), "is_usage": isinstance(error, UsageError)}
    except Exception as error:
        log.exception("the collector failed unexpectedly")
        return {"failure": f"the collector for {start['folder']} failed: {error!r}"}


def main() -> None:
    parent = Connection(0)
    if start := receive(parent):
        last = _serve(parent, start)
        send(parent, last)
        if os.getppid() != start["parent"] and last["failure"]:
            log.error("%s", last["failure"])
        if private_folder := Address.parse(start["url"]).private_folder:
            shutil.rmtree(private_folder, ignore_errors=True)


if __name__ == "__main__":
    main()

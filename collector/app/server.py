"""`collector serve` as a process: signals, reload, HTTP, and the report at the end."""

import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import anyio

import collector
from collector.app import logs
from collector.app.wiring import make_listeners, make_policy
from collector.config import Settings
from collector.display import counted
from collector.errors import CollectorError, UsageError
from collector.host import Host, keep_freed_memory
from collector.service import metrics
from collector.service.collector import Collector
from collector.service.http import HttpServer, Response, json_response
from collector.tasks import Wakeup, raising_first_error
from collector.transport.address import Address
from collector.transport.zmq import ZmqListener

EXIT_DATA_LEFT = 3
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_NEED_A_RESTART = ("listen", "spool", "http", "name", "insecure")  # a reload cannot change these
_GC_ALLOCATIONS = 50_000  # between collections: records make many containers, and no cycles
_MAX_OPEN_FILES = 1 << 20  # asked for where there is no hard limit
_WATCHDOG_SECONDS = 15.0  # past the drain's own deadline

_Job = Callable[[], Coroutine[Any, Any, None]]

log = logging.getLogger("collector")


class Server:
    """Runs a `Collector` as a process, with its HTTP routes and its signals.

    SIGTERM or SIGINT drains it, even one that came during start-up, and a second stops it at once.
    If the drain hangs, a watchdog thread ends the process. SIGHUP reloads the settings, one reload
    at a time, and a failed reload never stops the collector.
    """

    def __init__(
        self, load: Callable[[], Settings], held_signals: list[int], sink_root: Path = Path()
    ) -> None:
        """The caller adds each signal to `held_signals` until `run` takes over."""
        self._load, self._held_signals, self._sink_root = load, held_signals, sink_root
        self.settings = settings = load()
        logs.configure(settings.log_level, settings.log_format)
        self._host = Host()
        self._listeners = make_listeners(settings)
        policy = make_policy(settings, self._host, sink_root)
        self.collector = Collector(settings.spool, self._listeners, policy, self._host)
        self._reload: dict[str, Any] = {"successes": 0, "failures": 0, "last_error": None}
        self._reload_wanted = Wakeup()
        self._metrics = metrics.Metrics(lambda: self._status(actors=False))
        self.collector.on_sync = self._metrics.sync_seconds.observe
        self.collector.on_ack = self._metrics.ack_seconds.observe

    def run(self, *jobs: _Job) -> dict[str, Any]:
        """Serve until it has drained, with `jobs` running beside it. Returns the report."""
        _allow_many_connections()
        keep_freed_memory()
        with raising_first_error():
            return anyio.run(self._serve, *jobs, backend="asyncio")  # `Collector` needs asyncio

    def stop(self) -> None:
        """Drain; or, the second time, stop at once."""
        self.collector.stop()
        seconds = self.settings.drain_timeout + _WATCHDOG_SECONDS
        watchdog = threading.Timer(seconds, _exit_stuck_drain)
        watchdog.daemon = True
        watchdog.start()

    async def _serve(self, *jobs: _Job) -> dict[str, Any]:
        self._started = anyio.current_time()
        with anyio.open_signal_receiver(*_SIGNALS) as signals:
            for held in self._held_signals:
                self._on_signal(held)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._receive_signals, signals)
                if address := self.settings.http_address:
                    await tasks.start(HttpServer(self._routes()).serve, *address)
                for job in (self._announce_then_reload, *jobs):
                    tasks.start_soon(job)
                await self.collector.run()
                tasks.cancel_scope.cancel()
        for number in _SIGNALS:  # a late one must not cost the report or the exit status
            signal.signal(number, signal.SIG_IGN)
        if left := self.collector.undelivered:
            log.info("stopped with %s left in the spool for the next start", counted(left, "part"))
        return self._report()

    async def _receive_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            self._on_signal(number)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._reload_wanted.set()
        else:
            self.stop()

    async def _announce_then_reload(self) -> None:
        await self.collector.running.wait()
        gc.freeze()  # what is loaded by now stays for good, so the garbage collector can skip it
        gc.set_threshold(_GC_ALLOCATIONS)
        self._log_start()
        while True:
            await self._reload_wanted.wait()
            error = await self._try_reload()
            self._reload["successes" if error is None else "failures"] += 1
            self._reload["last_error"] = error

    def _log_start(self) -> None:
        settings, held = self.settings, counted(self.collector.spool.quota.parts, "part")
        log.info("listening on %s", ", ".join(self._addresses()))
        log.info("the spool %s has %s to deliver", settings.spool, held)
        for plan in self.collector.policy.sinks:
            log.info("delivering to sink %s", plan.name)
        if settings.http_address:
            log.info("status and metrics are at http://%s", settings.http)

    async def _try_reload(self) -> str | None:
        """Returns what went wrong, if anything did."""
        outcome = "and the old settings stay in force"
        try:
            if self.collector.state != "running":
                raise UsageError(f"the collector is {self.collector.state}")
            settings = self._load()
            for name in _NEED_A_RESTART:
                if getattr(settings, name) != getattr(self.settings, name):
                    raise UsageError(f"a change of {name} needs a restart")
            with_keys = [each for each in self._listeners if isinstance(each, ZmqListener)]
            keys = [listener.read_keys() for listener in with_keys]
            await self.collector.reconfigure(make_policy(settings, self._host, self._sink_root))
            outcome = "and only the keys stay as they were"
            logs.configure(settings.log_level, settings.log_format)
            self.settings = settings
            for listener, new in zip(with_keys, keys, strict=True):
                listener.use_keys(new)
        except (CollectorError, OSError) as error:
            log.error("the reload failed, %s: %s", outcome, error)
            return str(error)
        except Exception as error:  # our own bug, which must not end reloading
            log.exception("the reload failed unexpectedly, and may have been applied in part")
            return f"{type(error).__name__}: {error}"
        log.info("reloaded the settings")
        return None

    def _addresses(self) -> list[str]:
        return [str(Address.parse(url)) for url in self.settings.listen]

    def _status(self, *, actors: bool = True) -> dict[str, Any]:
        return {
            "version": collector.__version__,
            "name": self.settings.name,
            "uptime": anyio.current_time() - self._started,
            "ready": self.collector.unready() is None,
            "listen": self._addresses(),
            "reload": self._reload,
        } | self.collector.status(actors=actors)

    def _routes(self) -> dict[str, Callable[[], Response]]:
        def health() -> Response:
            """Always 200: a restart would not fix a sink, so only the body lists the problems."""
            problems = self.collector.problems()
            return json_response(
                200, {"status": "degraded" if problems else "ok", "problems": problems}
            )

        def readiness() -> Response:
            reason = self.collector.unready()
            return json_response(503 if reason else 200, {"ready": not reason, "reason": reason})

        return {
            "/healthz": health,
            "/readyz": readiness,
            "/status": lambda: json_response(200, self._status()),
            "/metrics": lambda: Response(200, metrics.CONTENT_TYPE, self._metrics.render()),
        }

    def _report(self) -> dict[str, Any]:
        status = self.collector.status(actors=False)
        counts = ("delivered", "backlog", "skipped", "dead_letters")
        return {
            "acknowledged": status["acknowledged"],
            "duplicates": status["duplicates"],
            "refusals": status["refusals"],
            "damaged_records": status["spool"]["damaged_records"],
            "sinks": {
                s["name"]: {key: s[key] for key in counts} | s["events"] for s in status["sinks"]
            },
            "left_in_spool": self.collector.undelivered,
        }


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS calls the hard limit infinite, and refuses a soft one above a maximum of its own.
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    while soft != resource.RLIM_INFINITY and wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except (ValueError, OSError):
            wanted = wanted * 3 // 4


def _exit_stuck_drain() -> None:
    os.write(2, b"collector: the drain is stuck; all that was acknowledged is safe in the spool\n")
    os._exit(EXIT_DATA_LEFT)

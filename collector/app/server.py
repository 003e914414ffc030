"""`collector serve` as a process: signals, reload, HTTP, and the report at the end."""

import asyncio
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable
from typing import Any

import collector
from collector.app import logs
from collector.app.wiring import make_listeners, make_policy
from collector.config import Settings
from collector.errors import CollectorError, UsageError
from collector.host import Host, keep_freed_memory
from collector.service import metrics
from collector.service.collector import Collector
from collector.service.http import HttpServer, Response, json_response
from collector.tasks import Wakeup
from collector.transport.address import Address
from collector.transport.zmq import ZmqListener

EXIT_DATA_LEFT = 3
_FIXED = ("listen", "spool", "http", "name", "insecure")  # a reload cannot change these
_GC_ALLOCATIONS = 50_000  # records make many containers and no cycles
_MOST_OPEN_FILES = 1 << 20  # asked for where there is no hard limit
_WATCHDOG_SECONDS = 15.0  # past the drain's own deadline

log = logging.getLogger("collector")


class Server:
    def __init__(self, load: Callable[[], Settings], held_signals: list[int]) -> None:
        """`held_signals` are those that came, and still come, before `run` can handle them."""
        self._load, self._held_signals = load, held_signals
        self._settings = settings = load()
        logs.configure(settings.log_level, settings.log_format)
        self._host = Host()
        self._listeners = make_listeners(settings)
        policy = make_policy(settings, self._host)
        self._collector = Collector(settings.spool, self._listeners, policy, self._host)
        self._reload: dict[str, Any] = {"successes": 0, "failures": 0, "last_error": None}
        self._reload_wanted = Wakeup()
        self._metrics = metrics.Metrics(lambda: self._status(actors=False))
        self._collector.on_sync = self._metrics.sync_seconds.observe
        self._collector.on_ack = self._metrics.ack_seconds.observe

    async def run(self) -> dict[str, Any]:
        """Serve until a signal has drained it. Returns the report."""
        loop = asyncio.get_running_loop()
        self._started = loop.time()
        _allow_many_connections()
        keep_freed_memory()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number)
        for held in self._held_signals:
            self._on_signal(held)
        address = self._settings.http_address
        http = await HttpServer(self._routes()).start(*address) if address else None
        reloader = asyncio.create_task(self._announce_then_reload())
        try:
            await self._collector.run()
        finally:
            reloader.cancel()
            if http:
                http.close()
        return self._report()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._reload_wanted.set()
            return
        self._collector.stop()
        watchdog = threading.Timer(self._settings.drain_timeout + _WATCHDOG_SECONDS, _give_up)
        watchdog.daemon = True
        watchdog.start()

    async def _announce_then_reload(self) -> None:
        await self._collector.running.wait()
        gc.freeze()  # what is loaded by now never goes, so no collection need walk it
        gc.set_threshold(_GC_ALLOCATIONS)
        settings = self._settings
        log.info(
            "listening on %s; spool %s with %d pending; sinks %s; HTTP %s",
            ", ".join(self._addresses()),
            settings.spool,
            self._collector.spool.quota.entries,
            ", ".join(plan.name for plan in self._collector.policy.sinks),
            settings.http,
        )
        while True:
            await self._reload_wanted.wait()
            error = await self._try_reload()
            self._reload["successes" if error is None else "failures"] += 1
            self._reload["last_error"] = error

    async def _try_reload(self) -> str | None:
        """Returns what went wrong, if anything did."""
        outcome = "and the old settings stay in force"
        try:
            settings = self._load()
            for name in _FIXED:
                if getattr(settings, name) != getattr(self._settings, name):
                    raise UsageError(f"a change of {name} needs a restart")
            guarded = [each for each in self._listeners if isinstance(each, ZmqListener)]
            keys = [listener.read_keys() for listener in guarded]
            await self._collector.reconfigure(make_policy(settings, self._host))
            outcome = "with the other settings applied"
            logs.configure(settings.log_level, settings.log_format)
            self._settings = settings
            for listener, new in zip(guarded, keys, strict=True):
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
        return [str(Address.parse(url)) for url in self._settings.listen]

    def _status(self, *, actors: bool = True) -> dict[str, Any]:
        return {
            "version": collector.__version__,
            "name": self._settings.name,
            "uptime": asyncio.get_running_loop().time() - self._started,
            "ready": self._collector.unready() is None,
            "listen": self._addresses(),
            "reload": self._reload,
        } | self._collector.status(actors=actors)

    def _routes(self) -> dict[str, Callable[[], Response]]:
        def health() -> Response:
            """Always 200: a restart mends no sink, so only the body tells of trouble."""
            problems = self._collector.problems()
            return json_response(
                200, {"status": "degraded" if problems else "ok", "problems": problems}
            )

        def readiness() -> Response:
            reason = self._collector.unready()
            return json_response(503 if reason else 200, {"ready": not reason, "reason": reason})

        return {
            "/healthz": health,
            "/readyz": readiness,
            "/status": lambda: json_response(200, self._status()),
            "/metrics": lambda: Response(200, metrics.CONTENT_TYPE, self._metrics.render()),
        }

    def _report(self) -> dict[str, Any]:
        status = self._collector.status(actors=False)
        counts = ("delivered", "backlog", "skipped", "dead_letters")
        return {
            "acknowledged": status["acknowledged"],
            "duplicates": status["duplicates"],
            "refusals": status["refusals"],
            "damaged_records": status["spool"]["damaged_records"],
            "sinks": {
                s["name"]: {key: s[key] for key in counts} | s["events"] for s in status["sinks"]
            },
            "left_in_spool": self._collector.undelivered,
        }


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS calls the hard limit infinite, and refuses a soft one above a maximum of its own.
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    while soft != resource.RLIM_INFINITY and wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except (ValueError, OSError):
            wanted = wanted * 3 // 4


def _give_up() -> None:
    os.write(2, b"collector: the drain is stuck; all that was acknowledged is safe in the spool\n")
    os._exit(EXIT_DATA_LEFT)

"""One event loop on virtual time for many processes, any of which can be paused or killed.

A callback belongs to the process that scheduled it. While that process does not run, its callbacks
are put aside, so a kill runs no `finally` block, as with SIGKILL.
"""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

from tests.simulation.disk import Crash

_PROCESS = contextvars.ContextVar("process", default=None)
_MOST_STEPS_AT_ONCE = 200_000
_READ_SECONDS = 10.0  # longer than any pause of a process
_TICK_SECONDS = 1e-6  # a timer is never exactly on time; code may count on the clock moving


class Violation(AssertionError):
    """A promise was broken."""


class _Handle:
    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments = callback, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.now = 0.0
        self.ready, self.processes = deque(), []
        self._timers, self._order, self._tasks = [], itertools.count(), {}
        self._ending = False
        self._failure = None

    def time(self):
        return self.now

    def get_debug(self):
        return False

    def call_soon(self, callback, *arguments, context=None):
        self.ready.append(handle := _Handle(callback, arguments, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        handle = _Handle(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(self.expect_to_be_read, context=options.get("context"))
        return task

    def expect_to_be_read(self, future):
        """asyncio tells of an error that nobody read only when the garbage collector finds it."""

        def check():
            if future._log_traceback:
                self.call_exception_handler({"exception": future.exception()})

        if future._log_traceback:
            self.call_later(_READ_SECONDS, check)

    def call_exception_handler(self, context):
        """An error that nobody waits for is a bug, unless its process died of it."""
        if not isinstance(error := context.get("exception"), Crash):
            self.fail(error or Violation(context["message"]))

    def fail(self, error):
        self._failure = self._failure or error

    def run(self, coroutine):
        """Raises what the coroutine raises, or what escapes from any callback."""
        asyncio._set_running_loop(self)
        try:
            main = self.create_task(coroutine)
            while not (main.done() or self._failure):
                self._run_ready()
                if not main.done() and not self._advance():
                    raise Violation("everything waits, and nothing will ever happen")
            if self._failure:
                raise self._failure
            return main.result()
        finally:
            self._unwind()
            asyncio._set_running_loop(None)

    def _run_ready(self):
        ready = self.ready
        for _ in range(_MOST_STEPS_AT_ONCE):
            if not ready:
                return
            handle = ready.popleft()
            if handle.callback is None:
                continue
            process = handle.context.get(_PROCESS)
            if process is None or process.running or self._ending:
                handle.context.run(handle.callback, *handle.arguments)
            else:
                process.put_aside.append(handle)
        raise Violation("a busy loop: time does not pass")

    def _advance(self):
        if not self._timers:
            return False
        when, _, handle = heapq.heappop(self._timers)
        self.now = max(self.now, when) + _TICK_SECONDS
        self.ready.append(handle)
        return True

    def _unwind(self):
        """End every task, so that none is left to the garbage collector."""
        self._ending = True
        for process in self.processes:
            process.kill()
            self.ready.extend(process.put_aside)
        for _ in range(100):
            for task in list(self._tasks):
                task.cancel()
            try:
                self._run_ready()
            except (Exception, Crash):  # the dead may be in any state
                continue
            if not self._tasks:
                return


class Process:
    def __init__(self, loop):
        self.loop = loop
        self.alive = self.running = True
        self.put_aside = []
        self.on_death = []
        self._context = contextvars.copy_context()
        self._context.run(_PROCESS.set, self)
        loop.processes.append(self)

    def call_at(self, when, callback, *arguments):
        return self.loop.call_at(when, callback, *arguments, context=self._context)

    def call(self, callback, *arguments):
        return self.loop.call_soon(callback, *arguments, context=self._context)

    def spawn(self, coroutine):
        """An error that escapes from it ends the simulation."""
        task = self.loop.create_task(coroutine, context=self._context.copy())
        task.add_done_callback(self._check, context=contextvars.Context())
        return task

    def _check(self, task):
        if not task.cancelled() and task.exception() and self.alive:
            self.loop.fail(task.exception())

    def pause(self):
        self.running = False

    def resume(self):
        if self.alive:
            self.running = True
            self.loop.ready.extend(self.put_aside)
            self.put_aside = []

    def kill(self):
        if self.alive:
            self.alive = self.running = False
            for callback in self.on_death:
                callback()


class FakeWorker:
    """Runs each call whole, in order, with a delay before it and another before its answer."""

    def __init__(self, process, delay):
        self._process, self._delay = process, delay
        self._free_at = 0.0

    def run(self, function, *arguments):
        loop = self._process.loop
        future = loop.create_future()
        start = max(loop.now, self._free_at) + self._delay()
        self._free_at = start + self._delay()
        self._process.call_at(start, self._call, future, self._free_at, function, arguments)
        return future

    def _call(self, future, end, function, arguments):
        try:
            settle, outcome = future.set_result, function(*arguments)
        except Crash:
            return
        except Exception as error:
            settle, outcome = future.set_exception, error
        self._process.call_at(end, lambda: future.done() or settle(outcome))
        self._process.call_at(end, self._process.loop.expect_to_be_read, future)

    def close(self):
        pass

"""The one thread on which all of a process's clients and feeds do their I/O."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, TypeVar

from collector.host import keep_freed_memory

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []
_tasks: set["asyncio.Task[None]"] = set()  # the loop alone would not keep them alive


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None:  # a signal handler may come here, so take the lock only to start
        with _lock:
            if _loop is None:
                keep_freed_memory()
                new = asyncio.SelectorEventLoop()
                threading.Thread(target=new.run_forever, name="collector-io", daemon=True).start()
                _loop = new
    return _loop


def spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `function()` on the thread. This shares no lock with it, so it is safe in a handler."""

    def start() -> None:
        task = asyncio.create_task(function())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(asyncio.Task.result)  # so that the loop logs a failure at once

    loop().call_soon_threadsafe(start)


def call(function: Callable[[], T]) -> T:
    """Run a function that does not block on the thread, and wait for its result."""
    # A future has a lock, which Ctrl-C here could leave held, and the thread waiting for it.
    outcome: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    async def run() -> None:
        try:
            outcome.put((function(), None))
        except Exception as error:
            outcome.put((None, error))

    spawn(run)
    result, error = outcome.get()
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def at_exit(function: Callable[[], None], *, last: bool = False) -> Callable[[], None]:
    """Call `function` when this process exits. Returns a function that cancels that.

    Unlike `atexit`, this also runs in a child of `multiprocessing`, and never in a fork.
    With `last`, it runs after the others, and after the children of `multiprocessing` have ended.
    """
    return Finalize(None, function, exitpriority=-20 if last else 20).cancel


def _after_fork() -> None:
    """The thread is gone. Its loop shares descriptors with the parent, so it must never close."""
    global _lock, _loop
    _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)

"""The one thread on which all of a process's clients and feeds do their I/O."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from collector.host import keep_freed_memory

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            keep_freed_memory()
            _loop = asyncio.SelectorEventLoop()
            threading.Thread(target=_loop.run_forever, name="collector-io", daemon=True).start()
        return _loop


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, loop())


def call(function: Callable[[], T]) -> T:
    """Run a function that does not block on the thread, and wait for its result."""

    async def run() -> T:
        return function()

    return submit(run()).result()


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Call `function` when this process exits. Returns a function that cancels that.

    Unlike `atexit`, this also runs in a child of `multiprocessing`, and never in a fork.
    """
    return Finalize(None, function, exitpriority=20).cancel


def _after_fork() -> None:
    """The thread is gone. Its loop shares descriptors with the parent, so it must never close."""
    global _lock, _loop
    _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)

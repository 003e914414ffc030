"""On SIGTERM, the process's clients store what they hold, and it then dies of that signal.

Python runs a handler only on the main thread, and only between instructions. So the signal also
wakes two native threads, and whichever of the three is able to ends the process:

| the main thread is in             | who acts                            | the data |
| --------------------------------- | ----------------------------------- | -------- |
| Python                            | the handler                         | stored   |
| native code that released the GIL | the stand-in, which runs the same   | stored   |
| native code that holds the GIL    | the backstop, after `close_timeout` | lost     |
"""

import ctypes
import logging
import math
import os
import signal
import threading
import time
from ctypes import c_int, c_long, c_void_p
from signal import SIG_DFL, SIGTERM
from typing import NoReturn, Protocol

from collector.client import native
from collector.client.native import NativeCall

_EXIT_STATUS = 128 + SIGTERM  # for PID 1, which the default action does not end
_HEAD_START_MICROSECONDS = 50_000  # for the handler, which can re-enter the main thread's locks
_LOGGING_SECONDS = 0.25  # the end of a timeout is kept for saying what is lost
_LONGEST_SECONDS = 1 << 30

# Unlike `signal.getsignal` and `signal.signal`, these see native handlers, and work on any thread.
_get_action = ctypes.PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", ctypes.pythonapi))

log = logging.getLogger("collector.client")


class ProtectedClient(Protocol):
    def _stop_for_good(self) -> None:
        """Hand over all that is held, without waiting."""

    def _close_or_log(self, timeout: float) -> None: ...


class _Threads:
    """The stand-in and the backstop. They sleep until `wake` is called, or the process ends."""

    def __init__(self, python_action: int) -> None:
        semaphore = native.allocate(64)
        self._delay = (c_long * 2).from_address(native.allocate(16))  # a `timespec`
        post, wait = (
            NativeCall("sem_post", semaphore),
            NativeCall("sem_wait", semaphore, until_zero=True),
        )
        self.action = native.make_function([post, post, NativeCall(python_action, SIGTERM)])
        self.wake = ctypes.CFUNCTYPE(None)(native.make_function([post, post]))
        native.libc().sem_init(c_void_p(semaphore), 0, 0)
        stand_in = [
            NativeCall("usleep", _HEAD_START_MICROSECONDS),
            NativeCall(native.address_of(_from_c)),
        ]
        backstop = [
            NativeCall("nanosleep", ctypes.addressof(self._delay)),
            NativeCall("signal", SIGTERM, SIG_DFL),
            NativeCall("kill", os.getpid(), SIGTERM),
            NativeCall("_exit", _EXIT_STATUS),
        ]
        native.start_thread([wait, *stand_in])
        native.start_thread([wait, *backstop])

    def set_delay(self, seconds: float) -> None:
        fraction, whole = math.modf(min(seconds, _LONGEST_SECONDS))
        self._delay[:] = [int(whole), int(fraction * 1e9)]


_timeouts: dict[ProtectedClient, float] = {}  # of the open clients
_threads: _Threads | None = None
_own_actions: set[int] = set()  # the C handlers that lead straight to `_handle`
_ending = threading.RLock()  # held for good by the thread that ends the process
_began = False
_forking = threading.local()


def protect(client: ProtectedClient, timeout: float) -> None:
    """Close `client` on SIGTERM, unless the program handles that signal itself."""
    _timeouts[client] = timeout
    _set_delay()
    is_default = signal.getsignal(SIGTERM) == SIG_DFL and not _get_action(SIGTERM)
    if _on_main_thread() and (is_default or _is_installed()):
        _install()


def release(client: ProtectedClient) -> None:
    """After the last client, the default action is back, or the handler does just the same."""
    if not _began:
        _timeouts.pop(client, None)
        _set_delay()
        if not _timeouts and _on_main_thread():
            _uninstall()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_installed() -> bool:
    return signal.getsignal(SIGTERM) is _handle and _get_action(SIGTERM) in _own_actions


def _install() -> None:
    global _threads
    signal.signal(SIGTERM, _handle)
    _own_actions.add(python_action := _get_action(SIGTERM))
    try:
        _threads = _threads or _Threads(python_action)
    except OSError as error:
        log.debug("SIGTERM will wait while the main thread is in native code: %s", error)
        return
    _set_delay()
    _own_actions.add(_threads.action)
    _set_action(SIGTERM, _threads.action)


def _uninstall() -> None:
    if _is_installed():
        _set_action(SIGTERM, None)  # first, or Python would drop a signal that came just now
        signal.signal(SIGTERM, SIG_DFL)


def _set_delay() -> None:
    if _threads:
        _threads.set_delay(max(_timeouts.copy().values(), default=0))


def _handle(number: int, frame: object) -> None:
    if _threads:
        _threads.wake()  # in case the program's own handler has called this one
    _store_and_die()


def _store_and_die() -> None:
    global _began
    with _ending:  # if the stand-in came first, this stops the main thread where it is
        if _began:
            return  # a second SIGTERM, which has interrupted the handler of the first
        try:
            _began, start, timeouts = True, time.monotonic(), _timeouts.copy()
            for client in timeouts:
                client._stop_for_good()
            for client in sorted(timeouts, key=timeouts.__getitem__):
                timeout = timeouts[client] - min(_LOGGING_SECONDS, timeouts[client] / 4)
                client._close_or_log(max(0.0, start + timeout - time.monotonic()))
        finally:
            _die()


_from_c = ctypes.CFUNCTYPE(None)(_store_and_die)


def _die() -> NoReturn:
    try:
        _set_action(SIGTERM, None)
        os.kill(os.getpid(), SIGTERM)
    finally:
        os._exit(_EXIT_STATUS)


def _before_fork() -> None:
    """Python forgets a signal that reaches a child in its first moments, so hold it back."""
    if _is_installed() and SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        _forking.blocked = True
        signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


def _unblock() -> None:
    if vars(_forking).pop("blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _in_child() -> None:
    """The child holds nothing, so SIGTERM ends it at once, until it uses a client."""
    global _threads, _ending, _began
    try:
        _threads, _ending, _began = None, threading.RLock(), False
        _timeouts.clear()
        _uninstall()
    finally:
        _unblock()


os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)

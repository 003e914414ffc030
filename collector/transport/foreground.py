"""How the I/O thread wakes a task of the user's, on asyncio or on trio."""

from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel


class CallerWakeup:
    """Made by the task that will wait, for one wait. Any thread may `set` it, and never blocks.

    anyio's own `from_thread` calls wait for the event loop, so a busy caller would stall the I/O
    of every client and feed in the process.
    """

    def __init__(self) -> None:
        self._event = anyio.Event()
        token: Any = anyio.lowlevel.current_token().native_token  # trio's, or asyncio's loop
        self._call_soon = getattr(token, "run_sync_soon", None) or token.call_soon_threadsafe

    def set(self, *_: object) -> None:
        with suppress(RuntimeError):  # the caller's event loop has ended
            self._call_soon(self._event.set)

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns True when set, or False after `timeout` seconds."""
        with anyio.move_on_after(timeout):
            await self._event.wait()
        return self._event.is_set()

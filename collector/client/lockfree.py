"""How the actor's threads change a client: all at once, or not at all.

Between any two instructions, Python may raise `KeyboardInterrupt`, or run a signal handler that
calls `flush` or `close`. A lock is no help against either: the change that it guards stays half
done, and the handler would wait for the very code that it interrupted. So the client has no lock,
and keeps three rules:

1. What the actor's threads share is kept in versions: `Totals`, `OpenPart` and `OpenBatch`. A
   version is never altered. A new one takes its place, and the old one is marked `replaced`.
2. A change is first worked out on the side, from the versions that it read. `apply_at_once` then
   makes all of it in one instruction, unless one of those has been replaced. Then it starts over.
3. What the I/O thread alters, no other thread does. Python runs no signal handler on that thread.
"""

from itertools import starmap
from operator import call
from typing import Any

Call = tuple[Any, ...]  # a function, and its arguments


def apply_at_once(calls: tuple[Call, ...]) -> bool:
    """Make `calls` in order, with nothing in between. False if one of them stopped the rest.

    A call that returns a true value stops the rest, so conditions come first, and changes return
    None. Each must be a built-in that runs no Python code, such as `setattr` or `list.append`,
    and makes no container, as that can start the garbage collector. The interpreter then has no
    chance to handle a signal, or to switch threads.
    """
    return not any(starmap(call, calls))

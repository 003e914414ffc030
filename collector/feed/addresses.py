"""The `tcp://` and `ipc://` addresses at which this process has opened a feed.

`collector.serve` uses them to tell the learners that end with this program from all other sinks.
"""

import os

_opened_by: dict[str, int] = {}  # the id of the process, since a fork inherits the dict


def note_feed(address: str) -> None:
    _opened_by[address] = os.getpid()


def own_feeds() -> list[str]:
    return [address for address, pid in _opened_by.copy().items() if pid == os.getpid()]

"""The log of what a feed skips: every item at level DEBUG, and a warning now and then."""

import logging
import time
from collections import Counter

from collector.display import quoted
from collector.throttle import Throttle

_WARNING_SECONDS = 60.0  # between two warnings of one kind

log = logging.getLogger(__name__)


class SkipLog:
    """Its kinds are named as in `FeedStats`, such as `stale` and `unscored`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._warnings = Throttle(_WARNING_SECONDS)

    def note(self, kind: str, noun: str, id: str, why: str) -> None:
        log.debug("skipped %s %r: %s", noun, id, kind)  # the whole id, which `quoted` may cut
        self._counts[kind] += 1
        if self._warnings.lets_through(time.monotonic(), kind):
            count = self._counts[kind]
            so_far = f" ({count:,} like it so far)" if count > 1 else ""
            log.warning("skipped %s %s%s: %s", noun, quoted(id), so_far, why)

"""`max_lag`: which data is too far behind the learner's policy.

A unit is stale only if its newest step is, so no step of the current policy is ever skipped.
"""

import threading
from bisect import bisect_left, bisect_right

from collector.feed.skips import SkipLog
from collector.wire.record import WireRecord

_REMEMBERED_VERSIONS = 4096


def newest_versions(record: WireRecord) -> list[int | None]:
    """Of each part: the policy version of its last step."""
    firsts, lasts = record.values("policy_version"), record.values("last_policy_version")
    return [first if last is None else last for first, last in zip(firsts, lasts, strict=True)]


class Staleness:
    """Compares with the learner's version, or with a guess if the learner states none.

    The guess is the highest version among the data that was *made* earlier. What merely *came*
    earlier says nothing, since a backlog is replayed in no particular order.
    """

    def __init__(self) -> None:
        self.policy_version: int | None = None
        self._lock = threading.Lock()  # among readers only, so `close` never needs it
        # When each new highest version was first made. Both lists rise.
        self._times: list[int] = []
        self._versions: list[int] = []
        self._skips = SkipLog()

    def is_stale(self, version: int | None, created_ns: int, max_lag: int) -> bool:
        if version is None:
            return False
        if (current := self.policy_version) is None:
            current = self._guess(version, created_ns)
        return current - version > max_lag

    def note_skip(self, noun: str, id: str, max_lag: int) -> None:
        self._skips.note("stale", noun, id, f"it is more than max_lag={max_lag} versions behind")

    def _guess(self, version: int, created_ns: int) -> int:
        with self._lock:
            times, versions = self._times, self._versions
            earlier = bisect_right(times, created_ns)
            if earlier and versions[earlier - 1] >= version:
                return versions[earlier - 1]
            outdated = slice(bisect_left(times, created_ns), bisect_right(versions, version))
            times[outdated], versions[outdated] = [created_ns], [version]
            del times[:-_REMEMBERED_VERSIONS], versions[:-_REMEMBERED_VERSIONS]
            return version

"""`feed.problem`: why nothing comes, in words."""

from typing import Any

from collector.display import counted, quoted
from collector.feed.handover import Handover
from collector.feed.inlet import Inlet
from collector.feed.rollout_inbox import RolloutInbox
from collector.feed.stats import FeedStats
from collector.feed.unit_inbox import UnitInbox


def why_nothing_comes(inlet: Inlet, inbox: Handover[Any], stats: FeedStats) -> str | None:
    if problem := inlet.problem:
        return problem
    if inbox.has_ready:
        return None
    waits = [
        f"{counted(count, noun)} {'waits' if count == 1 else 'wait'} for {what}"
        for count, noun, what in _waits(inbox)
        if count
    ]
    if store := inlet.full_store:
        waits.insert(0, f"{store} is full{_cure(stats)}")
    return "; ".join(waits) or None


def _cure(stats: FeedStats) -> str:
    if stats.uncommitted:
        return (
            f", and this feed has not committed {counted(stats.uncommitted, 'part')}: "
            "commit more often, or raise its limit"
        )
    if held := max(0, stats.received - stats.acked):
        return f", and {held} that this feed gave are not acked: ack sooner, or raise its limit"
    return ""


def _waits(inbox: Handover[Any]) -> list[tuple[int, str, str]]:
    """How many of what are waiting, and for what."""
    if isinstance(inbox, RolloutInbox):
        return [(inbox.waiting_parts, "part", "an actor to call end_rollout")]
    if not isinstance(inbox, UnitInbox):
        return []
    assembler = inbox.assembler
    keys = " and ".join(map(quoted, sorted(assembler.require)))
    return [
        (assembler.open_episodes, "episode", "more parts"),
        (assembler.waiting_for_members if assembler.by_group else 0, "group", "more members"),
        (assembler.waiting_for_scores, inbox.noun, f"the annotation {keys}"),
    ]

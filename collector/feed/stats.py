"""What a feed counts."""

from dataclasses import dataclass


@dataclass
class FeedStats:
    """What a feed has counted, as `feed.stats` gives it.

    An *item* is what the feed is read for: a part, an episode, a group or a rollout. The last three
    counts say how things stand now. The others add up from `subscribe` on.

    Attributes:
        received: Items that the feed has given to you.
        acked: Items that you have acked.
        duplicates: Parts that were dropped, because they had come before.
        stale: Items that were skipped, because they were too old for `max_lag`.
        refused: Items that could not be decoded, and NATS messages that could not be read. Over
            ZMQ they become dead letters.
        unused: Parts and annotations that were skipped, because they belong to no item.
        incomplete: Groups that were skipped for lack of members, or rollouts for lack of parts.
        unscored: Groups or episodes that were skipped for lack of a required annotation.
        waiting_for_members: Groups that wait for more members, or episodes for more parts.
        waiting_for_scores: Groups or episodes that wait for a required annotation.
        uncommitted: Parts and annotations that are acked or skipped, and wait for `commit`.
    """

    received: int = 0
    acked: int = 0
    duplicates: int = 0
    stale: int = 0
    refused: int = 0
    unused: int = 0
    incomplete: int = 0
    unscored: int = 0
    waiting_for_members: int = 0
    waiting_for_scores: int = 0
    uncommitted: int = 0

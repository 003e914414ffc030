"""What a feed counts."""

from dataclasses import dataclass


@dataclass
class FeedStats:
    """Where no unit is given, it is what the feed is read for: parts, episodes, groups or rollouts.

    The first ones count from `subscribe` on. The last three say how things stand now.
    """

    received: int = 0
    acked: int = 0
    duplicates: int = 0  # parts that were dropped, because they had come before
    stale: int = 0  # skipped by `max_lag`
    refused: int = 0  # could not be decoded; they are the sender's dead letters
    unused: int = 0  # parts and annotations that were acked, because they belong to nothing given
    incomplete: int = 0  # skipped, because they lacked parts or members
    unscored: int = 0  # skipped, because they lacked an annotation that is required
    waiting_for_members: int = 0  # or, for an episode, for its other parts
    waiting_for_scores: int = 0
    uncommitted: int = 0  # parts and annotations that are acked or skipped, and await `commit`

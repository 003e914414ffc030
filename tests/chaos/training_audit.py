"""Whether the updates in a trainer's last checkpoint used each scored group once, and whole.

A group is compared by a digest of its members' ids, turns and rewards. One side computes it from
the batch that the model got, and the other from an Arrow sink, which no feed has touched.
"""

import hashlib
from collections import Counter, defaultdict

MUST_BE_NONE = ("lost", "repeated", "torn", "miscounted")


def digests(rows):
    """By group, from (group, id, the messages of each turn, the replies, reward)."""
    groups = defaultdict(list)
    for group, *member in rows:
        groups[group].append(repr(member))
    return {
        group: hashlib.sha256("".join(sorted(members)).encode()).hexdigest()[:16]
        for group, members in groups.items()
    }


def batch_digests(batch):
    turns = zip(batch["messages"], batch["reply"].tolist(), batch.lengths.tolist(), strict=True)
    return digests(
        (group, id, messages[:length], replies[:length], annotations["reward"])
        for group, id, annotations, (messages, replies, length) in zip(
            batch.group_ids, batch.ids, batch.annotations, turns, strict=True
        )
    )


def stored_digests(episodes):
    def row(episode):
        messages, replies = list(episode.steps["messages"]), episode.steps["reply"].tolist()
        return episode.group_id, episode.id, messages, replies, episode.annotations["reward"]

    return digests(map(row, episodes))


def surviving(journal, saved_version):
    """The (group, digest) pairs that the saved model has seen, and how many were rolled back.

    A line is `update LIFE VERSION GROUP:DIGEST...`. A life starts at the last checkpoint, so of
    several lives that made an update, only the latest one's is in the model.
    """
    updates = [(int(line[1]), int(line[2]), line[3:]) for line in journal if line[0] == "update"]
    latest = {version: life for life, version, _ in sorted(updates) if version < saved_version}
    assert len(latest) == saved_version, "the journal lacks an update that the checkpoint has"
    kept = [pairs for life, version, pairs in updates if latest.get(version) == life]
    trained = [tuple(pair.split(":")) for pairs in kept for pair in pairs]
    return trained, sum(len(pairs) for *_, pairs in updates) - len(trained)


def count(trained, skipped, counted, stored):
    """`skipped` has the groups that the feed skipped, and `counted` is what its stats said."""
    times = Counter([*(group for group, _ in trained), *skipped])
    return {
        "scored": len(stored),
        "trained": len(trained),
        "skipped": counted,
        "lost": len(stored.keys() - times.keys()),
        "repeated": times.total() - len(times),
        "torn": sum(stored.get(group) != digest for group, digest in trained),
        "miscounted": abs(len(skipped) - counted),
    }

"""What the actors of a chaos run were promised, and whether a destination has it."""

from collections import defaultdict
from typing import NamedTuple

# The run itself writes these into an actor's journal.
STARTED = "started"
TERMINATED = "terminated"  # it died of SIGTERM


class Promise(NamedTuple):
    steps: int
    exact: bool  # or more steps may have followed
    endings: tuple[str, ...] = ()  # its last part is one of these, if it must have one

    def is_kept_by(self, parts):
        steps = sum(length for length, _ in parts)
        enough = steps == self.steps if self.exact else steps >= self.steps
        return enough and (not self.endings or any(ending in self.endings for _, ending in parts))


def promises(journal):
    """By episode: all that came before a flush, or before a SIGTERM at which no loss was logged."""
    promised, recorded, lossy = {}, {}, False
    for word, *rest in journal:
        if word == STARTED:
            recorded, lossy = {}, False
        elif word in ("open", "ending", "whole"):
            recorded[rest[0]] = word, int(rest[1])
        elif word == "loss":
            lossy = True
        elif word == "flushed" or (word == TERMINATED and not lossy):
            closed = word == TERMINATED
            promised |= {id: _promise(*state, closed) for id, state in recorded.items()}
            recorded = {id: state for id, state in recorded.items() if state[0] != "whole"}
    return promised


def _promise(state, steps, closed):
    if state == "whole":
        return Promise(steps, True, ("ended",))
    if state == "ending":  # the signal came during `end`
        return Promise(steps, True, ("ended", "interrupted"))
    return Promise(steps, False, ("interrupted",) if closed else ())


def count(lines, promised):
    """For one destination: parts, episodes lost, parts repeated, parts altered."""
    parts = defaultdict(dict)
    for id, part, length, ending, _ in lines:
        parts[id][part] = int(length), ending
    return {
        "parts": len(lines),
        "lost": sum(not promise.is_kept_by(parts[id].values()) for id, promise in promised.items()),
        "repeated": len(lines) - sum(map(len, parts.values())),
        "altered": sum(line[-1] != "intact" for line in lines),
    }

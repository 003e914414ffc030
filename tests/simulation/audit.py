"""Holds what reached each destination against what the actors were told."""

from collections import Counter

from tests.simulation.actors import name_in, name_of
from tests.simulation.destinations import Learner, Link
from tests.simulation.loop import Violation


def audit(world):
    for node in world.nodes:
        for _, _, letter, destination in node.letters():
            destination.buried.add(name_in(letter.record))
        for destination in node.destinations:
            if destination is world.trainer:
                destination.audit()
            elif type(destination) is not Link:  # what a relay got shows in its own destinations
                for stream in destination.streams(node):
                    _check_stream(world, destination, stream)
                _check_nothing_is_lost(world, node, destination)


def _check_stream(world, destination, parts):
    counts, latest = Counter(), {}
    for part in parts:
        key = name_of(part)
        sent = world.sent.get(key)
        if sent is None or sent.poisoned or not sent.matches(part):
            raise Violation(f"altered: {destination.kind} got a {key} that nobody sent")
        counts[key] += 1
        if counts[key] > 1 and destination.exactly_once:
            raise Violation(f"twice: {destination.kind} holds {key} more than once")
        # A sink that may skip, or was away, may be given what it missed after a restart.
        steady = world.has_one_way and destination.owed_since == 0 and not destination.best_effort
        if counts[key] == 1 and steady and key not in destination.replayed:
            if sent.seq < latest.get(sent.writer, 0):
                raise Violation(f"out of order: {destination.kind} got {key} after a later one")
            latest[sent.writer] = sent.seq


def _upstream(world, node):
    """The addresses of a collector, and of all whose records reach it."""
    found = {node.address}
    for other in world.nodes:
        if any(type(each) is Link and each.kind == node.address for each in other.destinations):
            found |= _upstream(world, other)
    return found


def _check_nothing_is_lost(world, node, destination):
    if destination.owed_since is None or (destination.best_effort and node.may_skip):
        return
    upstream = _upstream(world, node)
    for key, sent in world.sent.items():
        if sent.is_annotation and isinstance(destination, Learner):  # `get` shows none
            continue
        owed = sent.acknowledged in upstream and sent.time >= destination.owed_since
        if owed and key not in destination.kept and key not in destination.buried:
            raise Violation(f"lost: {key} was acknowledged, and {destination.kind} never got it")

"""Makes units from parts and annotations, in memory, by the rules that the shard stage uses too.

    parts ──▶ open episode ──▶ open group ──▶ waiting for scores ──▶ ready ──▶ released

A unit skips the stages that it does not need. Each stage gives up what has waited longest first,
and none stands in another's way. A group's id is free again once the group has all its members.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

from collector.feed.blockage import Incomplete
from collector.feed.payloads import Payloads
from collector.feed.units import HeldEpisode, HeldPart, PartId, Unit, UnitKey
from collector.trajectory.annotations import Annotation
from collector.trajectory.coverage import Coverage, JoinPlan, PartSpan, is_episode
from collector.trajectory.grouper import Grouper, GroupState
from collector.trajectory.joiner import Joiner
from collector.trajectory.ranges import Ranges

REMEMBERED_EPISODES = 50_000  # that were given, and whose repeats are dropped; about 10 MB


@dataclass(slots=True)
class _EarlyAnnotations:
    since: float
    items: list[Annotation] = field(default_factory=list)

    @property
    def names(self) -> list[PartId]:
        return [(each.writer, each.seq) for each in self.items]


@dataclass(slots=True)
class _PartialEpisode:
    since: float
    parts: dict[PartSpan, HeldPart] = field(default_factory=dict)
    has_ending: bool = False


class UnitAssembler(Joiner[HeldPart, HeldEpisode], Grouper[UnitKey, HeldEpisode]):
    """Each part or annotation ends in a unit that is passed to `on_ready`, or in `on_unused`.

    `on_unused` gets None for a repeat; otherwise a warning, or "" if there is nothing to warn of.
    """

    def __init__(
        self,
        payloads: Payloads,
        on_ready: Callable[[Unit], None],
        on_unused: Callable[[list[PartId], str | None], None],
        *,
        by_group: bool,
    ) -> None:
        self.by_group = by_group
        self.require: frozenset[str] = frozenset()
        self.waiting = 0  # parts and annotations
        self._payloads, self._on_ready, self._on_unused = payloads, on_ready, on_unused
        self._now = 0.0
        # The stages, each with what has been silent longest first.
        self._open: OrderedDict[str, _PartialEpisode] = OrderedDict()
        self._groups: OrderedDict[UnitKey, Unit] = OrderedDict()
        self._unscored: OrderedDict[Unit, None] = OrderedDict()
        self._early: OrderedDict[str, _EarlyAnnotations] = OrderedDict()  # by episode
        self._members: dict[str, tuple[Unit, list[Annotation]]] = {}  # until they are released
        self._ready: set[Unit] = set()
        self._taken: OrderedDict[str, Coverage | int] = OrderedDict()  # or a whole one's length

    @property
    def waiting_for_members(self) -> int:
        return len(self._groups if self.by_group else self._open)

    @property
    def waiting_for_scores(self) -> int:
        return len(self._unscored)

    @property
    def open_episodes(self) -> int:
        return len(self._open)

    def add_part(self, part: HeldPart, now: float) -> None:
        self._now = now
        self.waiting += 1
        id, is_whole = part.id, is_episode(part) and not part.interrupted
        if is_whole and id not in self._taken and id not in self._open:  # nearly always
            self._remember(id, part.length)
            self._add_episode(HeldEpisode(id, [part]))
        elif episode := self.join(id, part, now):
            self._add_episode(episode)
        elif part.group_id and (key := (False, part.group_id)) in self._groups:
            self._groups[key].since = now  # a member is on its way
            self._groups.move_to_end(key)

    def add_annotation(self, annotation: Annotation, now: float) -> None:
        id, name = annotation.id, (annotation.writer, annotation.seq)
        if member := self._members.get(id):
            unit, annotations = member
            annotations.append(annotation)
            unit.names.append(name)
            if unit not in self._ready:
                self.waiting += 1
                if id in unit.unscored and self._is_scored(annotations):
                    self._note_score(unit, id, now)
        elif id in self._taken:
            self._on_unused([name], "")
        else:
            self.waiting += 1
            self._early.setdefault(id, _EarlyAnnotations(now)).items.append(annotation)

    def release(self, unit: Unit, *, is_acked: bool) -> None:
        """If it was refused or forgotten instead, its parts are no repeats when they come again."""
        self._ready.remove(unit)
        for id in unit.ids:
            self._members.pop(id, None)
            if not is_acked:
                self._taken.pop(id, None)

    def expire(self, now: float, groups_since: float, episodes_since: float) -> None:
        """Give up on what has been silent since those times."""
        self._now = now
        for episode in self.overdue(episodes_since):
            self._add_episode(episode)
        self.close_idle(groups_since)
        while (unit := next(iter(self._unscored), None)) and unit.since <= groups_since:
            self._give_up_scores(unit)
        for _ in range(len(self._early)):
            id, early = next(iter(self._early.items()))
            if early.since > groups_since:
                break
            if id in self._open:  # its episode is on its way
                early.since = now
                self._early.move_to_end(id)
            else:
                self._drop_annotations(id, "their episode did not come")

    def expire_oldest(self, now: float) -> None:
        stages: list[Collection[Unit | _PartialEpisode | _EarlyAnnotations]] = [self._unscored]
        stages += self._open.values(), self._groups.values(), self._early.values()
        since = min(next(iter(stage)).since for stage in stages if stage)
        self.expire(now, since, since)

    def incomplete(self, now: float) -> Iterator[Incomplete]:
        """All that waits, each of which can be given up as by its timeout.

        A whole unit that waits for its scores is left out. A slow judge keeps a stream full as a
        matter of course, and its scores do come.
        """
        self._now = now
        for id, episode in self._open.items():
            parts, early = episode.parts.values(), self._early.get(id)
            names = [part.name for part in parts] + (early.names if early else [])
            lacks_start = all(part.part or part.first_step for part in parts)
            yield Incomplete(names, partial(self._give_up_episode, id), lacks_start)
        for name, unit in self._groups.items():
            yield Incomplete(unit.names, partial(self.close, name))
        for unit in self._unscored:
            if unit.is_cut_short:
                yield Incomplete(unit.names, partial(self._give_up_scores, unit))
        for id, early in self._early.items():
            if id not in self._open:
                drop = partial(self._drop_annotations, id, "their episode did not come")
                yield Incomplete(early.names, drop, lacks_start=True)

    def _give_up_episode(self, id: str) -> None:
        if episode := self.give_up(id):
            self._add_episode(episode)

    def _give_up_scores(self, unit: Unit) -> None:
        del self._unscored[unit]
        self._finish(unit, None if self.keep_short else "unscored")

    def _add_episode(self, episode: HeldEpisode) -> None:
        last, plan = episode.parts[-1], episode.plan
        if plan and plan.late and (self.by_group or self.require):
            self._drop(episode, "they came after their episode was given")
        elif episode.given_up and self.by_group:
            self._drop(episode, "the rest of their episode did not come")
        else:
            if plan and plan.late:
                episode.id += f"#{episode.parts[plan.pieces[0].source].part}"
            group = last.group_id if self.by_group else None
            key = (False, group) if group else (True, episode.id)
            self.add_member(key, episode, last.group_size, self._now, solo=key[0], late=False)

    def _note_score(self, unit: Unit, id: str, now: float) -> None:
        unit.unscored.remove(id)
        if unit in self._unscored:
            unit.since = now
            self._unscored.move_to_end(unit)
            if not unit.unscored:
                del self._unscored[unit]
                self._finish(unit)

    def _is_scored(self, annotations: list[Annotation]) -> bool:
        return not self._missing_keys(annotations)

    def _missing_keys(self, annotations: list[Annotation]) -> frozenset[str]:
        return self.require.difference(*[annotation.values for annotation in annotations])

    def _finish(self, unit: Unit, skip: str | None = None) -> None:
        self.waiting -= len(unit.names)
        for episode in unit.episodes:
            for part in episode.parts:
                self._payloads.release(part.payload)
            if episode.id in unit.unscored:
                unit.missing_keys |= self._missing_keys(episode.annotations)
        unit.episodes = [episode for episode in unit.episodes if episode.id not in unit.unscored]
        unit.skip = skip or (None if unit.episodes else "unscored")
        self._ready.add(unit)
        self._on_ready(unit)

    def _drop(self, episode: HeldEpisode, why: str) -> None:
        self._drop_parts(episode.parts, why)
        if episode.id in self._early:
            self._drop_annotations(episode.id, "")

    def _drop_parts(self, parts: Sequence[HeldPart], why: str | None) -> None:
        self.waiting -= len(parts)
        for part in parts:
            self._payloads.release(part.payload)
        self._on_unused([part.name for part in parts], why and f"skipped parts: {why}")

    def _drop_annotations(self, id: str, why: str) -> None:
        names = self._early.pop(id).names
        self.waiting -= len(names)
        hint = "With several workers, pass group_id= to annotate() beside an episode's id"
        self._on_unused(names, why and f"skipped annotations: {why}. {hint}")

    # ---- for `Joiner` ----

    def _on_repeat(self, id: str, part: HeldPart) -> None:
        self._drop_parts([part], None)

    def _coverage(self, id: str) -> Coverage:
        if (taken := self._taken.get(id)) is None:
            return Coverage()
        if isinstance(taken, Coverage):
            return deepcopy(taken)
        return Coverage(Ranges([(1, taken)] if taken else ()), end=taken, known=True)

    def _note_taken(self, id: str, coverage: Coverage) -> None:
        is_plain = coverage.complete and not (coverage.interrupted or coverage.unplaced)
        self._remember(id, coverage.steps.through if is_plain else coverage)

    def _remember(self, id: str, taken: Coverage | int) -> None:
        self._taken[id] = taken
        if len(self._taken) > REMEMBERED_EPISODES + len(self._members):
            self._taken.popitem(last=False)

    def _is_open(self, id: str) -> bool:
        return id in self._open

    def _hold(self, id: str, part: HeldPart, now: float) -> bool:
        episode = self._open.setdefault(id, _PartialEpisode(now))
        episode.since = now
        episode.has_ending |= part.last
        self._open.move_to_end(id)
        return episode.parts.setdefault(PartSpan.of(part), part) is part

    def _holds_ending(self, id: str) -> bool:
        return self._open[id].has_ending

    def _held(self, id: str) -> Sequence[HeldPart]:
        return list(self._open[id].parts.values())

    def _release(self, id: str, *, used: bool) -> None:
        episode = self._open.pop(id)
        if not used:
            self._drop_parts(list(episode.parts.values()), None)

    def _silent_episode(self, since: float) -> str | None:
        id = next(iter(self._open), None)
        return id if id is not None and self._open[id].since <= since else None

    def _episode(
        self, id: str, plan: JoinPlan, parts: Sequence[HeldPart], *, given_up: bool
    ) -> HeldEpisode:
        return HeldEpisode(id, list(parts), plan, given_up)

    # ---- for `Grouper` ----

    def _group(self, name: UnitKey) -> GroupState:
        return unit.state if (unit := self._groups.get(name)) else GroupState()

    def _join(self, name: UnitKey, member: HeldEpisode, group: GroupState, now: float) -> None:
        unit = self._groups[name] = self._groups.get(name) or Unit(name[1], now)
        self._groups.move_to_end(name)
        unit.state, unit.since = group, now
        unit.episodes.append(member)
        unit.ids.append(member.id)
        unit.names += [part.name for part in member.parts]
        if early := self._early.pop(member.id, None):
            member.annotations += early.items
            unit.names += early.names
        self._members[member.id] = unit, member.annotations
        if self.require and not self._is_scored(member.annotations):
            unit.unscored.add(member.id)

    def _set_aside(self, name: UnitKey, member: HeldEpisode, reason: str) -> None:
        self._drop(member, "their group_size differs from that of their group")

    def _admit(self, name: UnitKey, status: str) -> None:
        unit = self._groups.pop(name)
        if unit.unscored:
            unit.since = self._now
            self._unscored[unit] = None
        else:
            self._finish(unit)

    def _mark_short(self, name: UnitKey) -> None:
        self._finish(self._groups.pop(name), "incomplete")

    def _silent_group(self, since: float, status: str) -> UnitKey | None:
        name = next(iter(self._groups), None)
        return name if name and self._groups[name].since <= since else None

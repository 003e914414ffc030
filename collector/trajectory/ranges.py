"""A set of positive integers that mostly come in runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from operator import index


class Ranges:
    """A set of positive integers, kept as runs. Its size follows the runs, not the numbers."""

    def __init__(self, runs: Iterable[tuple[int, int]] = ()) -> None:
        """Raises `TypeError` or `ValueError` unless each run is a first and a last number."""
        # Sorted, inclusive, and never touching one another.
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        for first, last in runs:
            if not 0 < index(first) <= index(last):
                raise ValueError(f"{first} to {last} is not a run")
            self.add(first, last)

    def __contains__(self, number: int) -> bool:
        place = bisect_left(self._lasts, number)
        return place < len(self._lasts) and self._firsts[place] <= number

    @property
    def run_count(self) -> int:
        return len(self._firsts)

    def add(self, first: int, last: int) -> list[range]:
        """Add `first` through `last`. Returns those of them that are new."""
        firsts, lasts = self._firsts, self._lasts
        if lasts and first == lasts[-1] + 1:  # nearly always
            lasts[-1] = last
            return [range(first, last + 1)]
        low, high = bisect_left(lasts, first - 1), bisect_right(firsts, last + 1)
        new = self.missing(first, last)
        if low < high:
            first, last = min(first, firsts[low]), max(last, lasts[high - 1])
        firsts[low:high], lasts[low:high] = [first], [last]
        return new

    def add_all(self, numbers: Sequence[int]) -> None:
        """For rising numbers."""
        for run in runs_of(numbers):
            self.add(run.start, run.stop - 1)

    def places_missing(self, numbers: Sequence[int]) -> list[range]:
        """Where, among rising numbers, those stand that are not in the set."""
        if numbers[0] > self.highest:  # nearly always
            return [range(len(numbers))]
        return runs_of([place for place, number in enumerate(numbers) if number not in self])

    def discard(self, first: int, last: int) -> None:
        """Take out `first` through `last`, as far as they are in the set."""
        firsts, lasts = self._firsts, self._lasts
        low, high = bisect_left(lasts, first), bisect_right(firsts, last)
        if low < high:
            ends = (firsts[low], first - 1), (last + 1, lasts[high - 1])
            kept = [run for run in ends if run[0] <= run[1]]
            firsts[low:high], lasts[low:high] = [a for a, _ in kept], [b for _, b in kept]

    def missing(self, first: int, last: int) -> list[range]:
        """Those of `first` through `last` that are not in the set."""
        firsts, lasts = self._firsts, self._lasts
        gaps = []
        for place in range(bisect_left(lasts, first), bisect_right(firsts, last)):
            if first < firsts[place]:
                gaps.append(range(first, firsts[place]))
            first = lasts[place] + 1
        return [*gaps, range(first, last + 1)] if first <= last else gaps

    @property
    def through(self) -> int:
        """The highest number that has all before it in the set."""
        return self._lasts[0] if self._firsts and self._firsts[0] == 1 else 0

    @property
    def highest(self) -> int:
        """The highest number in the set, or 0."""
        return self._lasts[-1] if self._lasts else 0

    def next_gap(self, start: int = 1) -> int:
        """The first number from `start` on that is not in the set."""
        place = bisect_left(self._lasts, start)
        is_in_set = place < len(self._lasts) and self._firsts[place] <= start
        return self._lasts[place] + 1 if is_in_set else start

    def longest_runs(self, count: int) -> list[tuple[int, int]]:
        """The `count` longest runs, in order. Of two that are as long, the lower is chosen."""
        return sorted(sorted(self.runs(), key=lambda run: run[0] - run[1])[:count])

    def keep_longest(self, count: int) -> None:
        runs = self.longest_runs(count)
        self._firsts, self._lasts = [first for first, _ in runs], [last for _, last in runs]

    def runs(self, most: int | None = None, start: int = 0) -> list[tuple[int, int]]:
        """Up to `most` runs in order, leaving out those that end before the number `start`."""
        low = bisect_left(self._lasts, start)
        chosen = slice(low, None if most is None else low + most)
        return list(zip(self._firsts[chosen], self._lasts[chosen], strict=True))

    def keep_highest(self, count: int) -> None:
        """Forget all but the highest `count` runs, which is at least one."""
        del self._firsts[:-count], self._lasts[:-count]


def limit_runs(sets: Collection[Ranges], most: int) -> None:
    """Forget the lowest runs of the sets that have the most, until `most` are left in all.

    Each set keeps one run, and a set with few runs loses none for another's sake.
    """
    counts = [each.run_count for each in sets]
    if sum(counts) <= most:
        return
    share = max(counts)
    while share > 1 and sum([min(count, share) for count in counts]) > most:
        share //= 2
    for each in sets:
        each.keep_highest(share)


def runs_of(numbers: Sequence[int]) -> list[range]:
    """Rising numbers, as runs of consecutive ones."""
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:  # nearly always
        return [range(numbers[0], numbers[-1] + 1)]
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs

"""A set of positive integers that mostly come in runs."""

from bisect import bisect_left, bisect_right


class Ranges:
    def __init__(self) -> None:
        # Sorted, inclusive, and never touching one another.
        self._firsts: list[int] = []
        self._lasts: list[int] = []

    def add(self, first: int, last: int) -> list[range]:
        """Add `first` through `last`. Returns those of them that are new."""
        firsts, lasts = self._firsts, self._lasts
        if lasts and first == lasts[-1] + 1:  # nearly always
            lasts[-1] = last
            return [range(first, last + 1)]
        low, high = bisect_left(lasts, first - 1), bisect_right(firsts, last + 1)
        new = []
        start = first
        for index in range(low, high):
            if start < firsts[index]:
                new.append(range(start, firsts[index]))
            start = max(start, lasts[index] + 1)
        if start <= last:
            new.append(range(start, last + 1))
        if low < high:
            first, last = min(first, firsts[low]), max(last, lasts[high - 1])
        firsts[low:high], lasts[low:high] = [first], [last]
        return new

    @property
    def through(self) -> int:
        """The highest number that has all before it in the set."""
        return self._lasts[0] if self._firsts and self._firsts[0] == 1 else 0

    def runs(self, most: int) -> list[tuple[int, int]]:
        return list(zip(self._firsts[:most], self._lasts[:most], strict=True))

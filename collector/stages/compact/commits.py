"""Which of a folder's commits become one. Only neighbours do, so episodes keep their order."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from os.path import basename
from typing import NamedTuple

from collector.dataset.store import ListedFile
from collector.formats.folder.journal import Journal
from collector.formats.folder.listing import FileName
from collector.formats.folder.replace import OldCommits
from collector.limits import GIB, MIB
from collector.trajectory.ranges import Ranges

# The most that is rewritten at once. It bounds the free disk that is needed, and the work that a
# kill undoes. An episode is joined only if all its parts are rewritten at once.
MERGE_BYTES = 4 * GIB
SMALL_BYTES = 32 * MIB  # a larger commit is rewritten only to join or to drop


class FolderCommit(NamedTuple):
    """A commit as the folder has it now. One that was merged stands for several."""

    first: int
    last: int
    total: int  # the highest file number that `last` has had
    missing: int  # files
    is_merged: bool
    files: list[ListedFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def name_of(file: ListedFile) -> FileName:
    name = FileName.parse(basename(file.name))
    assert name is not None, "a folder's listing has no other files"
    return name


def stored_commits(files: Iterable[ListedFile], journal: Journal) -> list[FolderCommit]:
    merges = {merge.last: merge for merge in journal.merges}
    by_number: defaultdict[int, list[ListedFile]] = defaultdict(list, {n: [] for n in merges})
    for file in files:
        by_number[name_of(file).commit].append(file)
    commits = []
    for number, own in sorted(by_number.items()):
        first, _, replaced, total = merges.get(number, (number, number, 0, 0))
        total = max([total, *(name_of(file).total for file in own)])
        missing = max(0, total - replaced - len(own))
        commits.append(FolderCommit(first, number, total, missing, number in merges, own))
    return commits


def commits_to_join(commits: list[FolderCommit], spans: list[tuple[int, int]]) -> Ranges:
    """The commits in which joining would gain something, from the spans of joinable episodes."""
    numbers = [commit.last for commit in commits]
    before = [0, *accumulate(commit.size for commit in commits)]
    found = Ranges()
    for first, last in spans:
        start, stop = bisect_left(numbers, first), bisect_right(numbers, last)
        is_done = first == last and commits[start].is_merged
        if not is_done and (first == last or before[stop] - before[start] <= MERGE_BYTES):
            found.add(first, last)
    return found


def merge_groups(
    commits: Iterable[FolderCommit], must_change: Callable[[FolderCommit], bool]
) -> Iterator[list[FolderCommit]]:
    """The commits to rewrite, in groups that each become one."""
    wanted = (commit for commit in commits if commit.size < SMALL_BYTES or must_change(commit))
    return (group for group in _neighbours(wanted) if len(group) > 1 or must_change(group[0]))


def _neighbours(commits: Iterable[FolderCommit]) -> Iterator[list[FolderCommit]]:
    group: list[FolderCommit] = []
    size = 0
    for commit in commits:
        if group and (commit.first != group[-1].last + 1 or size + commit.size > MERGE_BYTES):
            yield group
            group, size = [], 0
        group.append(commit)
        size += commit.size
    if group:
        yield group


def as_old(group: list[FolderCommit]) -> OldCommits:
    names = [basename(file.name) for commit in group for file in commit.files]
    missing = sum(commit.missing for commit in group)
    return OldCommits(group[0].first, group[-1].last, group[-1].total, missing, names)

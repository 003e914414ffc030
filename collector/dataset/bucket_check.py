"""`verify` for a prefix of a bucket. It fetches every byte.

A bucket has no commit record, temporary files or journal, which are most of the work of `check.py`.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, pairwise

from collector.dataset.annotations import batches_in
from collector.dataset.bucket_store import open_bucket
from collector.dataset.store import FileDeleted, ListedFile, warn_deleted
from collector.dataset.survey import Survey
from collector.errors import DamagedData
from collector.formats.folder.listing import FileName
from collector.storage.object_store import BucketUrl


def verify(url: BucketUrl, survey: Survey) -> list[str]:
    """One line for each piece of damage. `survey` is shown every part that can be read."""
    episodes, annotations = open_bucket(url).listing()
    return [
        *_missing(episodes + annotations),
        *_damage(episodes, partial(_check_parts, survey)),
        *_damage(annotations, _check_annotations),
    ]


def _check_parts(survey: Survey, file: ListedFile) -> None:
    with file.reading():
        for part in file.open():
            survey.add(part, file.name)


def _check_annotations(file: ListedFile) -> None:
    for _ in batches_in(file):
        pass


def _damage(files: list[ListedFile], check: Callable[[ListedFile], None]) -> Iterator[str]:
    for file in files:
        try:
            check(file)
        except DamagedData as error:
            yield str(error)
        except FileDeleted:
            warn_deleted(file)


def _missing(files: list[ListedFile]) -> Iterator[str]:
    """An uploader's names have no gaps. They may start anywhere, as old objects may be deleted."""
    for folder, paths in groupby(sorted(map(str, files)), os.path.dirname):
        names = filter(None, (FileName.parse(os.path.basename(path)) for path in paths))
        for a, b in pairwise(names):
            if (b.commit, b.number) != a.next_place:
                yield f"{folder} is missing the files between {a} and {b}"

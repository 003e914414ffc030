"""The Arrow folder, inside a stage's output, that keeps what a live or followed source sent.

A feed is acknowledged once its episodes and annotations are here, so this may be their only copy.
"""

from contextlib import closing
from functools import partial
from pathlib import Path

from collector.dataset import check as trajectories
from collector.dataset.locations import StoredAt
from collector.formats.annotations import ValueRow, annotations_of
from collector.formats.folder.writer import FolderWriter
from collector.stages import state
from collector.stages.episode_reader import EpisodeReader
from collector.stages.source import Source
from collector.trajectory.coverage import PartSpan
from collector.trajectory.large import labels_of, parts_of

FOLDER = "received"


def gather(source: Source, folder: Path) -> StoredAt:
    """A place that has the source's episodes.

    A source that is neither live nor followed is that place itself, and `max_episodes` is left to
    the caller. Any other is received into `folder` until it ends, after what earlier runs received.
    """
    if not source.waits:
        return source.place
    _receive(source, folder)
    return folder


def verify(out: Path) -> list[str]:
    folder = out / FOLDER
    return trajectories.verify(folder) + state.verify(folder) if folder.is_dir() else []


def _receive(source: Source, folder: Path) -> None:
    with (
        closing(state.lock(folder)),
        FolderWriter(folder) as writer,
        state.StageDatabase(folder) as db,
    ):
        if writer.state is None:
            writer.commit([])  # a folder that `read` takes, even if nothing comes
        with EpisodeReader(source, db, partial(_annotate, writer)) as reader:
            _copy(reader, writer)
            if unfinished := reader.episodes.unfinished:
                source.notify(f"{unfinished} unfinished episodes wait in {folder} for the next run")


def _annotate(writer: FolderWriter, rows: list[ValueRow]) -> None:
    for annotation in annotations_of(rows):
        writer.annotate(annotation)


def _copy(reader: EpisodeReader, writer: FolderWriter) -> None:
    # The folder commits before the reader does, so after a kill between the two its last episodes
    # come again. Each commit of the folder lists them. One that comes back fuller is not a repeat.
    # Release 0.1.0 listed bare ids, which cannot tell the two apart.
    listed = (tuple(entry) for entry in writer.state if not isinstance(entry, str))
    ahead = {entry for entry in listed if not reader.episodes.is_taken(entry[0])}
    while not reader.ended:
        taken = set()
        for episode in reader.batch():
            labels = labels_of(episode)
            taken.add(entry := (labels.id, *PartSpan.of(labels)))
            if entry not in ahead:
                for part in parts_of(episode):
                    writer.add(part)
        if taken - ahead or writer.pending_bytes:
            writer.commit(list(taken | ahead))
        reader.commit()
        ahead = {entry for entry in ahead if not reader.episodes.is_taken(entry[0])}

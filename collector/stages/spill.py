"""Receives a live or followed source into an Arrow folder of whole episodes."""

from contextlib import closing
from pathlib import Path

from collector.formats.writer import FolderWriter
from collector.stages import state
from collector.stages.intake import Intake
from collector.stages.source import Source
from collector.trajectory.coverage import Span


def receive(source: Source, folder: Path) -> None:
    with (
        closing(state.lock(folder)),
        FolderWriter(folder) as writer,
        state.StageDatabase(folder) as db,
    ):
        if writer.state is None:
            writer.commit([])  # a folder that `read` takes, even if nothing comes
        with Intake(source, db) as intake:
            _copy(intake, writer)
            if unfinished := intake.episodes.unfinished:
                source.notify(f"{unfinished} unfinished episodes wait in {folder} for the next run")


def _copy(intake: Intake, writer: FolderWriter) -> None:
    # The folder commits before the intake does, so after a kill between the two its last episodes
    # come again. Each commit of the folder lists them. One that comes back fuller is not a repeat.
    # Release 0.1.0 listed bare ids, which cannot tell the two apart.
    listed = (tuple(entry) for entry in writer.state if not isinstance(entry, str))
    ahead = {entry for entry in listed if not intake.episodes.is_taken(entry[0])}
    while not intake.ended:
        taken = set()
        for episode in intake.batch():
            taken.add(entry := (episode.id, *Span.of(episode)))
            if entry not in ahead:
                writer.add(episode)
        if taken - ahead:
            writer.commit(list(taken | ahead))
        intake.commit()
        ahead = {entry for entry in ahead if not intake.episodes.is_taken(entry[0])}

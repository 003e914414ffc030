"""Receives a live or followed source into an Arrow folder of whole episodes."""

from contextlib import closing
from pathlib import Path

from collector.files.writer import FolderWriter
from collector.stages import state
from collector.stages.intake import Intake
from collector.stages.source import Source


def receive(source: Source, folder: Path) -> None:
    with closing(state.lock(folder)), FolderWriter(folder) as writer, state.State(folder) as db:
        if writer.state is None:
            writer.commit([])  # a folder that `read` takes, even if nothing comes
        with Intake(source, db) as intake:
            _copy(intake, writer)
            if unfinished := intake.episodes.unfinished:
                source.notify(f"{unfinished} unfinished episodes wait in {folder} for the next run")


def _copy(intake: Intake, writer: FolderWriter) -> None:
    # The folder commits before the intake does, so after a kill between the two its last episodes
    # come again. Each commit of the folder names them.
    ahead = {name for name in writer.state if not intake.episodes.is_taken(name)}
    while not intake.ended:
        taken = set()
        for episode in intake.batch():
            taken.add(episode.id)
            if episode.id not in ahead:
                writer.add(episode)
        if taken - ahead:
            writer.commit(list(taken | ahead))
        intake.commit()
        ahead -= taken

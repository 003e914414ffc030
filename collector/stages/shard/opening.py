"""Opening a dataset for writing: its lock, its state and, with `overwrite`, its replacement.

A replacement is built as a draft, and the old dataset stays until `install`. What a feed sends is
acknowledged as it comes, so the draft of a live source may hold the only copy. Before the first
acknowledgement it gets a mark that names the command. A marked draft is never discarded, and a
dataset that still has its mark was left by a kill, so the same command goes on with it.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from collector.errors import UsageError
from collector.formats.shards import manifest
from collector.stages import state
from collector.stages.shard.output import ShardOutput
from collector.stages.shard.settings import ShardOptions, ShardSettings
from collector.stages.shard.state import ShardState
from collector.stages.source import Source
from collector.storage.atomic import Replacement, replace_file
from collector.storage.digests import digest_json
from collector.storage.filesystem import LOCAL, make_directories

_MARK = f"{state.FOLDER}/overwriting"


def _names_in(folder: Path) -> Iterator[str]:
    yield from (*manifest.our_files(folder), *state.FILES, _MARK, manifest.NAME)


class OpenDataset:
    """Holds a dataset's lock and state inside a `with`, and gives its `output`.

    A draft that is neither installed nor marked by the end of the `with` is deleted.
    """

    def __init__(
        self,
        out: Path,
        options: ShardOptions,
        *,
        keep_short: bool,
        overwrite: bool,
        source: Source | None = None,
    ) -> None:
        # A bad setting is refused before anything is touched.
        settings = ShardSettings().given(options)
        self._out, self._options, self._keep_short = out, options, keep_short
        self._overwrite = overwrite
        self._command: bytes | None = None
        if overwrite and source and source.is_live:
            feed = [str(source), source.name, source.worker, source.workers]
            self._command = digest_json([feed, asdict(settings)]).encode()
        self._replacement = Replacement(out, _names_in)
        self._database = ExitStack()
        self._is_marked = False

    @property
    def is_draft(self) -> bool:
        return self._folder != self._out

    def __enter__(self) -> Self:
        out, named = self._out, self._out / manifest.NAME
        if named.exists() and not manifest.is_manifest(named) and not state.exists(out):
            raise UsageError(f"{named} belongs to something else: choose another --out")
        with ExitStack() as stack:
            stack.enter_context(closing(state.lock(out)))
            self._replacement.recover()
            if named.exists():  # else this draft of release 0.1.0 may have the only copy
                shutil.rmtree(out / state.FOLDER / "draft", ignore_errors=True)
            stack.callback(self._discard_unmarked_draft)
            stack.enter_context(self._database)
            self._open(self._choose_folder())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._stack.__exit__(kind, error, traceback)

    def _choose_folder(self) -> Path:
        out, draft = self._out, self._replacement.draft
        if (draft / _MARK).exists():
            if self._command is None:
                raise UsageError(
                    f"{draft} has the only copy of what a feed sent to an unfinished --overwrite: "
                    "run that command again, or delete that folder"
                )
            replace_file(LOCAL, draft / _MARK, self._command)
            return draft
        self._replacement.discard()
        if (out / _MARK).exists() and (out / _MARK).read_bytes() == self._command:
            return out
        has_files = (out / manifest.NAME).exists() or any(manifest.our_files(out))
        if self._overwrite and (has_files or state.exists(out)):
            make_directories(LOCAL, draft / state.FOLDER)
            return draft
        if has_files and not state.exists(out):
            raise UsageError(
                f"{out} holds a dataset without its {state.FOLDER} folder, so it cannot be "
                "added to: replace it with --overwrite"
            )
        self._unmark()
        return out

    def _open(self, folder: Path) -> None:
        self._folder = folder
        shard_state = ShardState(self._database.enter_context(state.StageDatabase(folder)))
        self.output = ShardOutput(folder, self._out, shard_state, self._options, self._keep_short)

    def _discard_unmarked_draft(self) -> None:
        if not (self._replacement.draft / _MARK).exists():
            self._replacement.discard()

    def _unmark(self) -> None:
        if (self._out / _MARK).exists():
            LOCAL.unlink(self._out / _MARK)
            LOCAL.sync_directory(self._out / state.FOLDER)

    def before_acknowledging(self) -> None:
        """The source is about to be told that some of its data is safe here."""
        if self._command and not self._is_marked:
            replace_file(LOCAL, self._folder / _MARK, self._command)
            self._is_marked = True

    def install(self) -> None:
        """Put a published draft in the old dataset's place. `output` is a new one afterwards."""
        before = self.output.before
        self._database.close()
        self._replacement.install()
        self._open(self._out)
        self.output.before = before

    def finish(self, *, replace: bool = True) -> dict[str, Any]:
        """Finish the output, and report. `replace` says whether a draft is fit to be installed."""
        report = self.output.finish()
        self._database.close()
        if self.is_draft:
            if not replace:
                return report | {"kept_old_dataset": True}
            self._replacement.install()
        self._unmark()
        return report

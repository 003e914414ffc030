"""`collector view`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_source
from collector.display import quoted
from collector.errors import CollectorError, UsageError
from collector.stages.source import Source
from collector.storage.atomic import replacing_file

app = typer.Typer()


@app.command("view")
@takes_source
def view_command(
    source: Source,
    save: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.rrd", help="Write the recording to this file. You can repeat it."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --save replace a file that exists.")
    ] = False,
    connect: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Send to the viewer at HOST:PORT, or at a URL such as "
            "rerun+http://HOST:9876/relay.",
        ),
    ] = None,
    spawn: Annotated[
        bool,
        typer.Option(
            "--spawn", help="Open a viewer, or use the one on port 9876. It stays open afterwards."
        ),
    ] = False,
    actor: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Show only this actor's episodes. You can repeat it."),
    ] = None,
    episode: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Show only the episode with this whole id. You can repeat it."
        ),
    ] = None,
    reward: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD",
            help="Sum this field of the steps to get the return. Name a nested one as in "
            "info.score. By default, the return is the one that `collector ls` shows.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show episodes and their returns in Rerun.

    Every field is drawn as lines, images, tensors or text. Give --spawn or --connect to see the
    episodes in a viewer, --save to write them to a file, or both. This command needs the rerun
    extra.

    Example:
      collector view runs/a --spawn
    """
    if not (save or connect or spawn):
        raise UsageError("view needs --save FILE.rrd, --connect ADDRESS or --spawn")
    from collector.dataset.dataset import NEEDS_WHOLE_ID, looks_shortened
    from collector.stages.view import open_source, view
    from collector.stages.view.recording import Recording

    if source.waits and any(map(looks_shortened, episode or ())):  # a stored source refuses it
        warn(f"--episode {NEEDS_WHOLE_ID}")
    viewer_only = not (save or source.is_live)  # neither a file nor a collector waits for it
    episodes = open_source(source, episode or ())
    with ExitStack() as stack:
        files = list(dict.fromkeys(path.resolve() for path in save or ()))
        drafts = {
            f: stack.enter_context(replacing_file(f)) for f in files if overwrite and f.is_file()
        }
        recording = Recording(
            "collector",
            save=[drafts.get(file, file) for file in files],
            overwrite=overwrite,
            connect=connect,
            spawn=spawn,
            warn=warn,
        )
        with closing(recording), progress("episodes") as update:
            report = view(
                episodes,
                recording,
                actors=set(actor or ()),
                ids=set(episode or ()),
                reward=reward,
                paced=viewer_only,
                progress=update,
            )
        if drafts and source.waits and not (report["episodes"] or report["filtered_out"]):
            raise CollectorError(f"{source} gave no episode, so the old recording is kept")
        if episode and not report["episodes"]:
            raise CollectorError(f"{source} gave no episode that matches --actor and --episode")
    if report["filtered_out"] and not report["episodes"]:
        warn("no episode matches --actor")
    if report["episodes"] and not report["returns"]:
        warn(
            f"no returns are shown, as no episode has numbers in {quoted(reward or 'reward')}. "
            "--reward names a field of the steps to sum, and annotations are under /annotations"
        )
    show(report | {"viewer_missed_bytes": recording.dropped_bytes}, as_json)
    if viewer_only and recording.viewer_missed_data:
        raise typer.Exit(1)

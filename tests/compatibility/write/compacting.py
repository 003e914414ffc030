"""A folder as a kill leaves it in the middle of `compact --drop`, with old and new files in it."""

import shutil
from unittest import mock

import numpy as np

import collector
from collector.stages.compact.run import compact
from collector.storage.filesystem import LOCAL
from tests.compatibility.write.actors import ACTOR, description, publish_small


def _record(run):
    with collector.serve(run) as server, collector.Client(server.url, ACTOR) as client:
        kept, dropped = publish_small(client, "whole", reward=1), publish_small(client, "dropped")
        with client.episode(task_id="in-parts") as episode:
            for t in range(2):
                episode.step(t=t)
                client.flush()
                server.commit()
            episode.end()
    return kept | description("in-parts", {"t": np.arange(2)}, id=episode.id), dropped["dropped"]


def write(out, scratch):
    kept, dropped = _record(scratch)
    unlink = LOCAL.unlink

    def copy_before_the_first_deletion(path):
        if path.suffix == ".arrow" and not (out / "arrow").exists():
            shutil.copytree(scratch / "arrow", out / "arrow")
        unlink(path)

    with mock.patch.object(LOCAL, "unlink", copy_before_the_first_deletion):
        compact(scratch, [dropped["id"]])
    return {"episodes": kept}

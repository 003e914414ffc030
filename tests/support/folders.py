"""Folders of trajectories, written without a collector."""

import time
from pathlib import Path

import numpy as np

from collector import Trajectory, read
from collector.dataset.batches import BatchCache
from collector.dataset.places import scan
from collector.dataset.store import LocalStore
from collector.formats.folder.listing import ANNOTATIONS, committed_names
from collector.formats.folder.reader import StoredFile
from collector.formats.folder.writer import FolderWriter
from collector.trajectory import join
from collector.trajectory.annotations import Annotation

KINDS = ("arrow", "csv")


def write(folder, trajectories, kind="arrow", **options):
    """Add one commit to `folder`, and return the folder."""
    with FolderWriter(folder, kind, **options) as writer:
        for trajectory in trajectories:
            writer.add(trajectory)
    return folder


def annotate(folder, values_by_id, kind="arrow", created_ns=None):
    """Add one commit of annotations to `folder`, and return the folder."""
    with FolderWriter(folder, kind) as writer:
        for seq, (id, values) in enumerate(values_by_id.items()):
            writer.annotate(Annotation(created_ns or time.time_ns(), b"j" * 16, seq, id, values))
    return folder


def committed_files(folder):
    return [Path(folder, name) for name in committed_names(Path(folder))]


def annotation_files(folder):
    inner = folder / ANNOTATIONS
    return committed_files(inner) if inner.is_dir() else []


def annotations_in(path):
    return {episode.id: episode.annotations for episode in read(path)}


def listed(paths):
    return [file for path in paths for file in LocalStore(path.parent).files([path.name])]


def read_files(paths):
    """The parts in some of a folder's files, in the order of their arrival, repeats included."""
    return filter(None, map(BatchCache().part_if_left, scan(listed(paths))))


def merge_files(folder, files, kind="arrow"):
    """Put some files' parts into a new file, with episodes joined if they can be; delete those."""
    by_id = {}
    for part in read_files(files):
        by_id.setdefault(part.id, []).append(part)
    joined = {id: [join(parts)] for id, parts in by_id.items()}
    joined = {id: e for id, e in joined.items() if e[0].last and not e[0].interrupted}
    write(folder, [part for parts in (by_id | joined).values() for part in parts], kind)
    for file in files:
        file.unlink()


def parse_file(name, data):
    """The parts in the bytes of a file called `name`."""
    return list(StoredFile.in_memory(name, data))


def cut(start, stop, *, last=False, **labels):
    """Some steps of the episode "e", in which each step's field `t` is its place."""
    steps, final = {"t": np.arange(start, stop)}, {"t": np.int64(stop)} if last else {}
    return Trajectory(
        id="e", actor_id="a", steps=steps, final=final, first_step=start, last=last, **labels
    )


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)

"""Folders of trajectories, written without a collector."""

from collector.files.writer import FolderWriter

KINDS = ("arrow", "csv")


def write(folder, trajectories, kind="arrow", **options):
    """Add one commit to `folder`, and return the folder."""
    with FolderWriter(folder, kind, **options) as writer:
        for trajectory in trajectories:
            writer.add(trajectory)
    return folder


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)

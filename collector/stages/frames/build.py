"""What every build does: reuse an unchanged cache, or make a new one from a plan and its frames.

Work happens in a hidden folder inside the cache. An earlier cache stays valid until the new one
takes its place, so a build that fails or is killed takes nothing away.
"""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash

from collector.errors import CollectorError, UsageError
from collector.formats.npy import ArrayWriter, open_array
from collector.limits import MIB
from collector.stages.frames import cache
from collector.stages.frames.cache import FILES, FORMAT
from collector.stages.frames.labels import LabelCounts, unpack
from collector.stages.frames.plan import SamplePlan
from collector.stages.frames.settings import FrameSettings
from collector.storage.digests import digest_json
from collector.trajectory import Array

# Raise this when the same input and settings give other frames or labels, so that none is reused.
REVISION = 2

_CHECKSUM_BYTES = 8
_COPY_BYTES = 8 * MIB

Fingerprints: TypeAlias = dict[str, dict[str, str] | None]  # None for a file that cannot be read


@dataclass(frozen=True)
class FrameFile:
    """Frames on their way into a cache, kept so that a killed build goes on where it stopped.

    This is a .npy file, named by a digest of all that decides its content, beside a file with each
    frame's checksum. Neither is synced: after a crash, only the frames that still match are kept.
    """

    path: Path
    size: tuple[int, int]

    def recover(self) -> int:
        """Cut the file back to the frames that are intact, and count them."""
        with open(self._checksums, "a+b") as checksums:
            self._writer().finish(checksums.tell() // _CHECKSUM_BYTES)
            checksums.seek(0)
            intact = 0
            for frame in open_array(self.path):
                if xxhash.xxh3_64_digest(frame.data) != checksums.read(_CHECKSUM_BYTES):
                    break
                intact += 1
            checksums.truncate(intact * _CHECKSUM_BYTES)
        self._writer().finish(intact)
        return intact

    def extend(self, frames: Iterable[Array]) -> None:
        """Add to a recovered file. The last frame counts only if `frames` ends without error."""
        with closing(self._writer()) as writer, open(self._checksums, "ab", buffering=0) as listed:
            writer.rows = listed.tell() // _CHECKSUM_BYTES
            checksum = b""
            for frame in map(np.ascontiguousarray, frames):
                listed.write(checksum)
                writer.append(frame[None])
                checksum = xxhash.xxh3_64_digest(frame.data)
            writer.finish()
            listed.write(checksum)

    def discard(self) -> None:
        self._checksums.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    @property
    def _checksums(self) -> Path:
        return self.path.with_suffix(".sums")

    def _writer(self) -> ArrayWriter:
        return ArrayWriter(self.path, np.uint8, (3, *self.size), resume=True)


def _join(frame_files: Sequence[FrameFile], target: Path) -> int:
    """Move all frames into one array, and count them. Each file is deleted once it is copied."""
    first, *others = frame_files
    with closing(first._writer()) as writer:
        writer.rows = len(open_array(first.path))
        step = max(1, _COPY_BYTES // int(np.prod(writer.row_shape)))
        for other in others:
            frames = open_array(other.path)
            for start in range(0, len(frames), step):
                writer.append(frames[start : start + step])
            other.discard()
        writer.finish()
    first.path.replace(target)
    return writer.rows


@dataclass(frozen=True)
class Extracted:
    frame_files: Sequence[FrameFile]
    inputs: Fingerprints
    audit: dict[str, Any]


class FrameInput(Protocol):
    """Where a build's samples and frames come from: videos or episodes."""

    def fingerprints(self, known: Fingerprints) -> Fingerprints:
        """The input files' fingerprints. `known` has those that an earlier build took."""

    def extract(self, plan: SamplePlan, work: Path) -> Extracted:
        """Fill the plan, and store the frames that it needs in files under `work`."""


class MinMax:
    """The least and the greatest of the numbers seen."""

    def __init__(self) -> None:
        self.bounds: list[int] = []

    def add(self, numbers: Any) -> None:
        if len(numbers):
            seen = [*self.bounds, int(numbers.min()), int(numbers.max())]
            self.bounds = [min(seen), max(seen)]


def check_output(out: Path) -> None:
    taken = [name for name in FILES if (out / name).exists()]
    if taken and not FORMAT.recognises(out):
        raise UsageError(f"--out: {out} is not a frame cache, and its {taken[0]} would be replaced")


def build(source: FrameInput, out: Path, settings: FrameSettings) -> dict[str, Any]:
    """Returns the audit, and as `reused` whether the cache was there already."""
    check_output(out)
    key = digest_json([REVISION, settings.report()])
    with FORMAT.locked(out) as replacement:
        earlier = FORMAT.intact(out)
        if earlier and earlier["key"] == key:
            inputs = earlier["inputs"]
            if digests(source.fingerprints(inputs)) == digests(inputs):
                return {"reused": True, **earlier["audit"]}
        work = replacement.draft
        work.mkdir(exist_ok=True)
        try:
            with closing(SamplePlan(work, settings)) as plan:
                extracted = source.extract(plan, work)
                audit = _write(plan, extracted, work)
        except sqlite3.Error as error:
            raise CollectorError(f"cannot sort the samples in {work}: {error}") from error
        details = {"key": key, "audit": audit, "inputs": extracted.inputs}
        description = cache.format_for(len(settings.cameras)).describe(work, FILES, details)
        replacement.install()
        return {"reused": False, **description["audit"]}


def digests(inputs: Mapping[str, Mapping[str, str] | None]) -> dict[str, str | None]:
    return {name: found["digest"] if found else None for name, found in inputs.items()}


def _write(plan: SamplePlan, extracted: Extracted, work: Path) -> dict[str, Any]:
    label_counts, frame_range, masked = LabelCounts(), MinMax(), 0
    cameras = len(plan.settings.cameras)
    slot_shape = (cameras, plan.settings.slots) if cameras > 1 else (plan.settings.slots,)
    with ExitStack() as stack:
        writers = slots, frame_index, labels, label_ends = [
            stack.enter_context(closing(ArrayWriter(work / name, dtype, shape)))
            for name, dtype, shape in (
                (cache.SLOTS, "int64", slot_shape),
                (cache.FRAME_INDEX, "int64", slot_shape),
                (cache.LABELS, "uint8", ()),
                (cache.LABEL_ENDS, "int64", ()),
            )
        ]
        for rows, places, records in plan.kept():
            slots.append(rows.reshape(-1, *slot_shape))
            frame_index.append(places.reshape(-1, *slot_shape))
            label_ends.append(labels.rows + np.cumsum(list(map(len, records))))
            labels.append(np.frombuffer(b"".join(records), np.uint8))
            frame_range.add(places[places >= 0])
            masked += int((rows < 0).sum())
            for record in records:
                label_counts.add(unpack(record)[0])
        for writer in writers:
            writer.finish()
    if not slots.rows:
        raise CollectorError(f"no sample was kept: {_why_none(plan)}")
    return {
        "requested": plan.requested,
        "kept": slots.rows,
        "missing": dict(sorted(plan.missing.items())),
        "not_selected": dict(+plan.not_selected),
        "slots": slots.rows * cameras * plan.settings.slots,
        "masked_slots": masked,
        "stored_frames": _join(extracted.frame_files, work / cache.FRAMES),
        "frame_range": frame_range.bounds,
        **extracted.audit,
        "labels": label_counts.report(),
        "settings": plan.settings.report(),
    }


def _why_none(plan: SamplePlan) -> str:
    causes = [f"{reason}: {count}" for reason, count in plan.missing.items()]
    causes += [f"left out ({why}): {count}" for why, count in (+plan.not_selected).items()]
    example = f" (the first: {plan.first_problem})" if plan.first_problem else ""
    return "; ".join(causes) + example if causes else "the input has none"

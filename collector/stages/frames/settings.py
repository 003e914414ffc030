"""Everything that decides a cache's content, checked before any work starts."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from collector.display import quoted
from collector.errors import UsageError

MAX_SIDE = 8192
MAX_SLOTS = 1024
MAX_CAMERAS = 64
MAX_OFFSET = 10**9
CELL_SECONDS_RANGE = (0.001, 86_400)
CHANNEL_AXES = {"first": 0, "last": 2}

CameraNames: TypeAlias = str | tuple[str, ...]  # one camera's field or column, or one for each


def each_camera(names: CameraNames) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True, kw_only=True)
class FrameSettings(ABC):
    offsets: tuple[int, ...] = (-8, -4, -2, -1)
    allow_current_frame: bool = False
    size: tuple[int, int] = (192, 336)
    where: tuple[tuple[str, str], ...] = ()
    max_samples: int | None = None
    balance_by: str | None = None
    seed: int = 0
    strict: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.slots <= MAX_SLOTS:
            raise UsageError(f"--offsets gives {self.slots} slots; the range is 1 to {MAX_SLOTS}")
        if not 1 <= len(self.cameras) <= MAX_CAMERAS:
            raise UsageError(f"a cache has 1 to {MAX_CAMERAS} cameras, not {len(self.cameras)}")
        if max(self.offsets) > 0:
            raise UsageError(
                f"--offsets has {max(self.offsets)}, which is after the sample: "
                "offsets must be negative"
            )
        if 0 in self.offsets and not self.allow_current_frame:
            raise UsageError(
                "--offsets has 0, the sample's own moment: offsets must be negative, "
                "unless you pass --allow-current-frame"
            )
        if min(self.offsets) < -MAX_OFFSET:
            raise UsageError(f"--offsets reaches back at most {MAX_OFFSET:,}")
        if not all(1 <= side <= MAX_SIDE for side in self.size):
            raise UsageError(f"--size takes a height and a width from 1 to {MAX_SIDE}")
        if self.max_samples is not None and not 1 <= self.max_samples < 1 << 63:
            raise UsageError(f"--max-samples must be a count from 1, not {self.max_samples}")
        if self.balance_by is not None and self.max_samples is None:
            raise UsageError("--balance-by needs --max-samples")

    @property
    @abstractmethod
    def cameras(self) -> tuple[str, ...]:
        """The field or the column that each camera's frames come from."""

    @property
    def slots(self) -> int:
        """How many each camera has in one sample."""
        return len(self.offsets)

    def report(self) -> dict[str, Any]:
        return asdict(self) | {
            "size": "{}x{}".format(*self.size),
            "where": ["=".join(condition) for condition in self.where],
        }


@dataclass(frozen=True, kw_only=True)
class VideoSettings(FrameSettings):
    cell_seconds: float = 0.25
    frame_in_cell: tuple[int, ...] = (2,)
    video_column: CameraNames = "video"
    time_column: str = "time"
    episode_column: str | None = None
    start_column: CameraNames = ()

    def __post_init__(self) -> None:
        if not self.frame_in_cell or not set(self.frame_in_cell) <= {0, 1, 2, 3}:
            raise UsageError("--frame-in-cell takes quarters from 0 to 3")
        low, high = CELL_SECONDS_RANGE
        if not low <= self.cell_seconds <= high:
            raise UsageError(
                f"--cell-seconds must be from {low} to {high}, not {self.cell_seconds}"
            )
        if self.start_column and self.episode_column:
            raise UsageError("give --start-column or --episode-column, not both")
        if (starts := len(each_camera(self.start_column))) not in (0, 1, len(self.cameras)):
            raise UsageError(
                f"give --start-column once, or once for each --video-column, not {starts} times"
            )
        super().__post_init__()

    @property
    def cameras(self) -> tuple[str, ...]:
        return each_camera(self.video_column)

    @property
    def start_columns(self) -> tuple[str, ...]:
        """One for each camera, or none."""
        names = each_camera(self.start_column)
        return names * len(self.cameras) if len(names) == 1 else names

    @property
    def slots(self) -> int:
        return len(self.offsets) * len(self.frame_in_cell)


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(FrameSettings):
    field: CameraNames
    channels: str | None = None
    max_episodes: int | None = None

    def __post_init__(self) -> None:
        if self.channels is not None and self.channels not in CHANNEL_AXES:
            raise UsageError(f"--channels is first or last, not {quoted(self.channels)}")
        super().__post_init__()

    @property
    def cameras(self) -> tuple[str, ...]:
        return each_camera(self.field)

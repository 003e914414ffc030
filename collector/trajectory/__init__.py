"""The data model: a trajectory, its columns and labels, and how its parts are cut and joined."""

from collector.trajectory.dtypes import Array
from collector.trajectory.lossy import LossyImages
from collector.trajectory.model import Trajectory
from collector.trajectory.parts import join, split
from collector.trajectory.ragged import Column, Ragged
from collector.trajectory.tree import FieldPath, flatten, nest, path_name

__all__ = [
    "Array",
    "Column",
    "FieldPath",
    "LossyImages",
    "Ragged",
    "Trajectory",
    "flatten",
    "join",
    "nest",
    "path_name",
    "split",
]

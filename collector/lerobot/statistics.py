"""The statistics by which LeRobot's policies scale a feature, in bounded memory."""

from typing import Any

import numpy as np

from collector.trajectory import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_VALUES, _LEAST_SAMPLED_ROWS = 1 << 20, 16


class FeatureStatistics:
    """Figures for each place along a feature's last axis. NaN and infinity are left out.

    The least, the greatest, the mean and the deviation cover every row. So do the quantiles up to
    a million values, and past that they cover a random sample.
    """

    def __init__(self, width: int, random: np.random.Generator) -> None:
        self._random = random
        self._steps = 0
        self._count, self._mean, self._squares = np.zeros((3, width))
        self._least, self._most = np.full(width, np.inf), np.full(width, -np.inf)
        self._sample: list[Array] = []
        self._sampled, self._share = 0, 1.0
        self._most_sampled = max(_LEAST_SAMPLED_ROWS, _SAMPLED_VALUES // width)

    def add(self, values: Array) -> None:
        """Count the values of some steps. The first axis is that of the steps."""
        self._steps += len(values)
        rows = values.reshape(-1, len(self._mean)).astype(np.float64)
        is_finite = np.isfinite(rows)
        rows[~is_finite] = np.nan
        self._least = np.fmin(self._least, np.fmin.reduce(rows))
        self._most = np.fmax(self._most, np.fmax.reduce(rows))
        count = is_finite.sum(axis=0)
        # Chan's way to merge variances, which stays exact for values that are far from zero.
        with np.errstate(over="ignore", invalid="ignore"):
            mean = rows.sum(axis=0, where=is_finite) / np.maximum(count, 1)
            change, weight = mean - self._mean, count / np.maximum(self._count + count, 1)
            self._squares += np.square(rows - mean).sum(axis=0, where=is_finite)
            self._squares += change**2 * self._count * weight
            self._mean += change * weight
        self._count += count
        self._keep(rows)

    def _keep(self, rows: Array) -> None:
        """Every row so far is in the sample with the same chance, which halves when it is full."""
        self._sample.append(self._some_of(rows, self._share))
        self._sampled += len(self._sample[-1])
        while self._sampled > self._most_sampled:
            self._sample = [self._some_of(np.concatenate(self._sample), 0.5)]
            self._sampled, self._share = len(self._sample[0]), self._share / 2

    def _some_of(self, rows: Array, share: float) -> Array:
        return rows if share == 1 else rows[self._random.random(len(rows)) < share]

    def result(self, shape: tuple[int, ...] = (-1,)) -> dict[str, Any]:
        """As lists of that shape. A place with no finite value has zeros."""
        figures = {
            "min": self._least,
            "max": self._most,
            "mean": self._mean,
            "std": np.sqrt(self._squares / np.maximum(self._count, 1)),
            **dict(zip(_QUANTILES, self._quantiles(), strict=True)),
        }
        table = np.nan_to_num(np.array(list(figures.values())))
        table[:, self._count == 0] = 0
        lists = {
            name: row.reshape(shape).tolist() for name, row in zip(figures, table, strict=True)
        }
        return lists | {"count": [self._steps]}

    def _quantiles(self) -> Array:
        """As `np.nanquantile` gives them, which is slow, since it takes a column at a time."""
        ordered = np.sort(
            np.concatenate([*self._sample, np.full_like(self._mean, np.nan)[None]]), 0
        )
        last = np.maximum((~np.isnan(ordered)).sum(axis=0) - 1, 0)
        places = np.outer(list(_QUANTILES.values()), last)
        below, above = (
            np.take_along_axis(ordered, rounded(places).astype(np.int64), 0)
            for rounded in (np.floor, np.ceil)
        )
        quantiles: Array = below * (1 - places % 1) + above * (places % 1)
        return quantiles

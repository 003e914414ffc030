import math

import numpy as np
import pytest

from collector import Trajectory
from collector.trajectory.reward import reward_of

ABSENT = object()


@pytest.mark.parametrize(
    ("annotated", "in_metadata", "final", "steps", "expected"),
    [
        (0, 2, 3.0, [4, 1], 0),
        (ABSENT, 0, 3.0, [4, 1], 0),
        (ABSENT, ABSENT, np.float32(0), [4, 1], 0),
        (ABSENT, ABSENT, np.array([1, 2]), [4, 1], 3),
        (ABSENT, ABSENT, ABSENT, [4, 1], 5),
        (ABSENT, ABSENT, ABSENT, ABSENT, None),
        (True, 2, 3.0, [4, 1], 1),
        (None, "high", "low", [4, 1], 5),
        ([1], {"a": 1}, np.complex64(1), [4, 1], 5),
        (math.nan, 2, 3.0, [4, 1], None),
        (ABSENT, ABSENT, np.float32("inf"), [4, 1], None),
    ],
)
def test_the_first_number_is_the_reward(annotated, in_metadata, final, steps, expected):
    def holding(value, convert=lambda value: value):
        return {} if value is ABSENT else {"reward": convert(value)}

    episode = Trajectory(
        id="e",
        actor_id="a",
        steps=holding(steps, np.array),
        final=holding(final),
        metadata=holding(in_metadata),
        annotations=holding(annotated),
    )
    assert reward_of(episode) == expected

"""What the fixtures hold. Add to this, but change nothing: old releases have written it."""

import ml_dtypes
import numpy as np

from collector import Trajectory
from tests.support.trajectories import ragged

WRITER, LINK = bytes(range(16)), bytes(range(16, 32))
SPANS = [(1, 5), (9, 12)]
FRAMES = {
    "hello": {"link": LINK, "sink": "out"},
    "data": {"link": LINK, "prev": 0, "sizes": [6]},
    "bye": {"link": LINK, "writer": WRITER},
    "ack": {"link": LINK, "settled": [[1, 2]], "refused": [[2, "malformed", "why"]]}
    | {"credit": 4096, "slots": 8, "reset": False},
    "refusal": {"code": "busy", "reason": "why"},
}


def episode(number):
    count = np.arange(3) + number
    return Trajectory(
        id=f"episode-{number}",
        actor_id="=actor é",
        steps={
            "obs": {
                "pixels": np.broadcast_to(
                    count.astype(np.uint8)[:, None, None, None], (3, 4, 4, 3)
                ),
                "enemies": ragged([np.full((n, 2), n + number, np.float32) for n in (1, 0, 2)]),
            },
            "action": (count, count % 2 == 0),
            "value": (count / 4).astype(ml_dtypes.bfloat16),
            "words": ragged(['a,\n"b"', None, "☃"]),
        },
        final={"reward": np.float32(-0.5)},
        metadata={"seed": number, "tags": ["x", None, 1.5]},
        policy_version=7,
        group_id=f"group-{number // 2}",
        group_size=2,
        task_id="reach",
        created_ns=1_800_000_000_000_000_000,
    )


def compressible():
    return Trajectory(id="large", actor_id="actor", steps={"obs": np.ones((2, 65_536), np.uint8)})


EPISODES = [episode(number) for number in range(4)]

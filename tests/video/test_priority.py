"""Only a process that may take real-time priority, as root's may, can show the fault."""

import os
from contextlib import suppress

import numpy as np

from collector.client.lossy import encoder_for
from collector.video.form import ImageForm


def test_encoding_av1_leaves_every_thread_at_its_usual_priority():
    usual, seen = os.sched_getscheduler(0), set()

    def images():
        for _ in range(3):
            yield np.zeros((32, 32, 3), np.uint8)
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    seen.add(os.sched_getscheduler(int(thread)))

    encoder_for("camera", "av1").encode(ImageForm("av1", (32, 32, 3)), images())
    assert seen == {usual} == {os.sched_getscheduler(0)}

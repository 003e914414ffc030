"""Runs many seeds, and adds up what happened in them."""

import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context

from tests.simulation.faults import planted
from tests.simulation.world import World


def run_one(seed, plant):
    counts, started = Counter(), time.process_time()
    with planted(plant) if plant else nullcontext():
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            counts["failed"] += 1
    for sent in world.sent.values():
        kind = "annotations" if sent.is_annotation else "parts acknowledged"
        counts[kind] += bool(sent.acknowledged)
    counts["groups trained on"] = world.groups_trained
    counts["blocks"] = world.blocks
    counts["restarts"] = sum(node.lives - 1 for node in world.nodes)
    counts["s of CPU"] = time.process_time() - started
    return counts


def run_many(seeds, plant):
    """On every core. Returns how many failed."""
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        totals = sum(pool.map(partial(run_one, plant=plant), seeds), Counter())
    keys = "failed", "parts acknowledged", "annotations", "groups trained on", "blocks", "restarts"
    counts = (f"{totals[key]:.0f} {key}" for key in (*keys, "s of CPU"))
    print(f"{len(seeds)} seeds", *counts, sep=", ")
    return totals["failed"]

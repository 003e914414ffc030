"""Runs the real collector on a fake clock, disk and network, with faults drawn from a seed."""

import argparse
import sys
import time
from collections import Counter
from contextlib import nullcontext

from tests.simulation.faults import FAULTS, planted
from tests.simulation.world import World


def run_many(seeds):
    totals, started = Counter(), time.process_time()
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            totals["failed"] += 1
        for sent in world.sent.values():
            kind = "annotations" if sent.is_annotation else "parts acknowledged"
            totals[kind] += bool(sent.acknowledged)
        totals["groups trained on"] += world.groups_trained
        totals["blocks"] += world.blocks
        totals["restarts"] += sum(node.lives - 1 for node in world.nodes)
    keys = "failed", "parts acknowledged", "annotations", "groups trained on", "blocks", "restarts"
    counts = (f"{totals[key]} {key}" for key in keys)
    print(f"{len(seeds)} seeds", *counts, f"{time.process_time() - started:.0f} s of CPU", sep=", ")
    return totals["failed"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this one, and print its trace")
    parser.add_argument("--plant", choices=FAULTS, help="a mistake that should be caught")
    options = parser.parse_args()
    with planted(options.plant) if options.plant else nullcontext():
        if options.seed is not None:
            print("trace", World(options.seed, print).run().digest)
        elif run_many(range(options.first, options.first + options.seeds)):
            sys.exit("replay one with --seed")


main()

"""Runs the real collector on a fake clock, disk and network, with faults drawn from a seed."""

import argparse
import sys
from contextlib import nullcontext

from tests.simulation.faults import FAULTS, planted
from tests.simulation.many import run_many
from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this one, and print its trace")
    parser.add_argument("--plant", choices=FAULTS, help="a mistake that should be caught")
    options = parser.parse_args()
    if options.seed is not None:
        with planted(options.plant) if options.plant else nullcontext():
            print("trace", World(options.seed, print).run().digest)
    elif run_many(range(options.first, options.first + options.seeds), options.plant):
        sys.exit("replay one with --seed")


main()

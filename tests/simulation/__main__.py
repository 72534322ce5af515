"""`make simulate`: play many seeds, or replay one."""

import argparse
import gc
import sys
import time
from multiprocessing import Pool

from tests.simulation.edges import simulated
from tests.simulation.play import play, schedule

_BATCH = 50


def broken_promises(seeds: range) -> list[tuple[int, str]]:
    with simulated():
        return [(seed, str(broken)) for seed in seeds if (broken := play(seed))]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Play schedules of faults.")
    parser.add_argument("--seeds", type=int, default=100_000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--replay", type=int, metavar="SEED", help="print this one's schedule")
    options = parser.parse_args()
    if options.replay is not None:
        with simulated():
            print(schedule(options.replay))
        return 0

    began = time.monotonic()
    count = 0
    seeds = range(options.first, options.first + options.seeds)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    gc.freeze()
    gc.set_threshold(50_000)
    with Pool(options.workers) as pool:
        for found in pool.imap(broken_promises, batches):
            for seed, error in found:
                count += 1
                print(f"seed {seed}: {error}", flush=True)
    print(f"{options.seeds} schedules in {time.monotonic() - began:.0f} s; {count} broke a promise.")
    if count:
        print("See what happened with --replay SEED.")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())

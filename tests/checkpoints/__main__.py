"""Plays generated histories of checkpoints: python -m tests.checkpoints [--histories N] [--first SEED]."""

import argparse
import multiprocessing
import sys

from tests.checkpoints.history import play


def broken_promise(seed):
    try:
        play(seed)
    except AssertionError as error:
        return str(error)
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=None)
    options = parser.parse_args()
    failures = 0
    with multiprocessing.Pool(options.workers) as workers:
        seeds = range(options.first, options.first + options.histories)
        for played, failure in enumerate(workers.imap(broken_promise, seeds, chunksize=10), start=1):
            if failure:
                failures += 1
                print(failure, flush=True)
            if played % 1000 == 0 or played == options.histories:
                print(f"{played} histories, {failures} with a broken promise", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

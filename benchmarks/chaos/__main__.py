"""Two or three faults a round, at random moments, on clusters of real sshd hosts.

    python -m benchmarks.chaos [--rounds 200] [--seed 1] [--only ROUND] [--at-once 12]

Each round is one `orch up` of a job that notes all that it does in a file. That file, and the hosts' processes, are the
truth that orch's commands are held against. docs/internals/testing.md lists the faults and the checks.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.chaos import checks
from benchmarks.chaos.play import Round
from benchmarks.chaos.schedule import draw
from tests.support import Cluster
from tests.support.sandbox import require_namespaces

UNPLAYED = "rounds that could not be played"


def one_round(seed, number, verbose):
    """Returns the round, and the counts that it adds to."""
    schedule = draw(seed, number)
    game = Round(schedule)
    found = []
    try:
        with Cluster(schedule.hosts) as cluster:
            game.play(cluster)
            found = list(checks.findings(game))
    except Exception:
        found = [(UNPLAYED, traceback.format_exc())]
    if found or verbose:
        report = [f"=== Round {number}. Replay it with --seed {seed} --only {number}"]
        report += [f"FOUND {count}: {details}" for count, details in found]
        print("\n".join([*report, str(schedule), game.transcript(), ""]), file=sys.stderr, flush=True)
    return game, {count for count, _ in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=int, nargs="+", metavar="ROUND", help="play just these, and show all they said")
    parser.add_argument("--at-once", type=int, default=12, help="rounds side by side; most of a round is waiting")
    arguments = parser.parse_args()
    require_namespaces("chaos")
    numbers = arguments.only or range(arguments.rounds)
    began = time.monotonic()

    def play(number):
        time.sleep(max(0, began + min(numbers.index(number), arguments.at_once) - time.monotonic()))  # not all at once
        return one_round(arguments.seed, number, bool(arguments.only))

    with ThreadPoolExecutor(arguments.at_once) as pool:
        played = dict(zip(numbers, pool.map(play, numbers), strict=True))
    games = [game for game, _ in played.values()]
    for kind, times in sorted(Counter(strike.kind for game in games for strike in game.strikes).items()):
        print(f"{kind.replace('_', ' '):26}{times:4}")
    attempts = Counter(min(2, max((worker.attempt for worker in game.workers), default=0)) for game in games)
    print(f"{attempts[0]} rounds ended before the job started, and {attempts[2]} had a restart")
    print(f"{sum(not game.schedule.is_watched for game in games)} rounds were played with no controller")
    print(f"{sum(map(checks.healthy, games))} rounds had only faults that a job must survive")
    stops = [seconds for game in games if (seconds := checks.seconds_to_stop(game)) is not None]
    if stops:
        print(f"From a failed command to the last node's last write: {max(stops):.2f} s at most")
    print(f"{len(played)} rounds in {time.monotonic() - began:.0f} s:")
    for count in (*checks.CHECKS, UNPLAYED):
        rounds = [str(number) for number, (_, counts) in played.items() if count in counts]
        print(f"{len(rounds):4} {count}" + (f": --only {' '.join(rounds)}" if rounds else ""))
    return any(counts for _, counts in played.values())


if __name__ == "__main__":
    sys.exit(main())

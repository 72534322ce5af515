"""How true is `orch rccl-bench` on links shaped by tbf? Run as root: python -m benchmarks.locate

Eight test hosts. busbw is set against the shaped rate. Then, in seeded trials, `--locate` must name the one node at a
third of the rate, and nobody in a healthy cluster. PyTorch is loaded once for all trials.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from dataclasses import replace

from tests.support import CHECKOUT, VENV_SETUP, Cluster

NODES = 8
RATES_MBIT = (60, 90, 120)


def serve(engine):
    """Take one measurement for each line of options. This runs on the test cluster's controller."""
    from orchestrator.bench import run
    from orchestrator.bench.modes import BenchWatcher
    from orchestrator.bench.options import Options
    from orchestrator.inventory.load import load

    options = Options(engine=engine)
    with run.opened(load(), options) as ready:
        for line in sys.stdin:
            ready.engine.options = replace(options, **json.loads(line))
            print(json.dumps(ready.measure(BenchWatcher()).to_json()), flush=True)


def shape(cluster, mbit, slow=None):
    for host in cluster:
        host.shape(f"{mbit // 3 if host.name == slow else mbit}mbit")


def accuracy(cluster, measure):
    shape(cluster, RATES_MBIT[0])
    result = measure(min_bytes=8 << 20, max_bytes=8 << 20)
    share = result["busbw"] / (RATES_MBIT[0] / 8000)
    print(f"{result['engine']}/{result['backend']}, {NODES} nodes, 8 MiB: busbw is {share:.1%} of the shaped rate")
    return abs(share - 1) <= 0.2


def trials(cluster, measure, seeds, faulty):
    right = 0
    rounds = 0
    began = time.monotonic()
    for seed in seeds:
        chance = random.Random(seed)
        mbit = chance.choice(RATES_MBIT)
        slow = cluster.names[0 if seed == seeds[0] else chance.randrange(NODES)] if faulty else None
        shape(cluster, mbit, slow)
        result = measure(locate=True)
        rounds = max(rounds, result["locate"]["rounds"])
        if (result["slow_nodes"], result["slow_links"], result["ok"]) == ([slow] * faulty, [], not faulty):
            right += 1
        else:
            print(f"  seed {seed}, {mbit} Mbit/s, slow node {slow}: {json.dumps(result['locate'])}")
    what = "named the slow node, and only it" if faulty else "accused nobody in a healthy cluster"
    seconds = (time.monotonic() - began) / len(seeds)
    print(f"--locate {what}: {right} of {len(seeds)} trials, at most {rounds} rounds, {seconds:.1f} s each")
    return right == len(seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial, which always slows rank 0")
    parser.add_argument("--engine", choices=("torch", "tcp"), default="torch")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.trials)
    with Cluster(NODES) as cluster:
        cluster.inventory(job={"setup": VENV_SETUP})
        program = f"import sys; sys.path.append({str(CHECKOUT)!r}); import benchmarks.locate as b; b.serve(sys.argv[1])"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = cluster.popen([sys.executable, "-c", program, arguments.engine], **pipes)

        def measure(**options):
            print(json.dumps(options), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline() or sys.exit("the engine ended"))

        passed = [accuracy(cluster, measure), *(trials(cluster, measure, seeds, faulty) for faulty in (True, False))]
        server.communicate()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

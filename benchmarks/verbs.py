"""Does the verbs engine measure what ib_write_bw does? Run as root: python -m benchmarks.verbs

In the RDMA lab, both send one way on one rail, in turn, with the same size and number of writes. It exits 1 if the
medians differ by more than 15%. Soft-RoCE on emulated CPUs is slow, so only the ratio means anything.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.rdma.lab import Lab

BYTES = 1 << 20
TOLERANCE = 0.15


def perftest(lab, writes):
    """Run ib_write_bw, and return its rate in 10⁹ bytes a second. perftest's own megabyte is 2²⁰ bytes."""
    command = f"ib_write_bw -F --ib-dev rxe0 --gid-index 1 --size {BYTES} --iters {writes} --output bandwidth"
    with ThreadPoolExecutor() as pool:
        server = pool.submit(lab[1].run, command)
        lab[1].run("until ss -Hltn sport 18515 | grep -q .; do sleep 0.2; done")
        said = lab[0].run(f"{command} {lab[1].address}")
        server.result()
    return float(said.split()[-1]) * 2**20 / 1e9


def engine(lab, writes):
    flags = f"--engine verbs --collective broadcast -b {BYTES} -e {BYTES} -n {writes} -w 1 --json"
    return lab.orch("rccl-bench", *flags.split(), timeout=600).expect(0).json()["busbw"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    repeat = parser.parse_args().repeat
    ratios = []
    print("| Link | `ib_write_bw`, MB/s | `verbs` engine, MB/s | Ratio |\n|---|---|---|---|")
    with Lab() as lab:
        lab.inventory(defaults={"hcas": ["rxe0"]})
        for rate, writes in ((None, 200), ("40mbit", 20)):
            if rate:
                lab.switch.sh(f"tc qdisc add dev {lab[1].port(0)} root tbf rate {rate} burst 16kb limit 4mb")
            samples = [(perftest(lab, writes), engine(lab, writes)) for _ in range(repeat)]
            theirs, ours = map(statistics.median, zip(*samples, strict=True))
            ratios.append(ours / theirs)
            print(
                f"| {rate or 'not shaped'} | {theirs * 1000:.2f} | {ours * 1000:.2f} | {ratios[-1]:.2f} |", flush=True
            )
    sys.exit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    main()

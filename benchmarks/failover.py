"""What outages cost a run with default settings, two members, one spare and no controller.

    python -m benchmarks.failover

It exits with 1 if a spare takes over 90 s to step in, or if an outage that passes costs a restart. It takes about two
minutes, since nothing is scaled down.
"""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.support import Cluster, faults, wait_for
from tests.support.journal import Journal
from tests.support.sandbox import require_namespaces

LONGEST_FAILOVER = 90
AFTERMATH = 25


@contextmanager
def unattended_run():
    with Cluster(3) as cluster:
        journal = Journal(cluster.sandbox.folder)
        job = {"command": journal.command(prints="0", ignores_term=True), "restarts": 3}
        cluster.orch("up", "-d", cluster.inventory(job=job, nodes={"gpu01": {}, "gpu02": {}, "gpu03": {"spare": True}}))
        wait_for(lambda: cluster.orch("status", "--json").json()["spares"])
        for process in cluster.controller.processes():
            os.kill(process.pid, signal.SIGKILL)
        yield cluster, journal


def power_loss(node):
    with unattended_run() as (cluster, journal):
        lost_at = time.time()
        cluster[node].kill()
        wait_for(lambda: len(journal.workers(2)) == 2, 400, "attempt 2")
        seconds = max(worker.began for worker in journal.workers(2)) - lost_at
    return f"{node} loses power: running again after {seconds:.0f} s", seconds <= LONGEST_FAILOVER


def outage(nodes, seconds):
    with unattended_run() as (cluster, journal):
        with ExitStack() as cuts:
            for node in nodes:
                cuts.enter_context(faults.cut_off(cluster[node]))
            time.sleep(seconds)
        time.sleep(AFTERMATH)
        workers = journal.workers()
        goes_on = len(workers) == 2 and all(time.time() - worker.writes[-1] < 3 for worker in workers)
    return f"{', '.join(nodes)} cut off for {seconds} s: {'no restart' if goes_on else 'the job was stopped'}", goes_on


def main():
    require_namespaces("this benchmark")
    with ThreadPoolExecutor(5) as pool:
        cases = [
            pool.submit(power_loss, "gpu01"),
            pool.submit(power_loss, "gpu02"),
            pool.submit(outage, ["gpu01"], 45),
            pool.submit(outage, ["gpu02"], 45),
            pool.submit(outage, ["gpu01", "gpu02", "gpu03"], 100),
        ]
    results = [case.result() for case in cases]
    for words, _ in results:
        print(words)
    return not all(holds for _, holds in results)


if __name__ == "__main__":
    sys.exit(main())

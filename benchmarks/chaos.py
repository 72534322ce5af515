"""Random faults at random moments, start-up included, on clusters of real sshd hosts.

    python -m benchmarks.chaos [--rounds 200] [--seed 1] [--only ROUND]

Each round is one `orch up` of a job that prints numbered lines, leaves a process outside its session, and then waits.
The job also counts its lines in a file, which is the truth that orch's logs are held against.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support import Cluster, wait_for

LINES = 60
JOB = f"""
echo $$ > worker; setsid sleep 900 &
for n in $(seq {LINES}); do [ -e fail ] && exit 3; echo "line $n"; echo $n >> written; sleep 0.03; done
until [ -e release ]; do [ -e fail ] && exit 3; sleep 0.1; done
"""
ORPHANS, BAD_LINES, HEALTHY_KILLED, WRONG_CULPRITS = COUNTS = (
    "orphans",
    "lost or repeated lines",
    "healthy runs killed",
    "wrong culprits",
)


class Round:
    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.victim = chance.choice(list(cluster))
        self.others = [host for host in cluster if host is not self.victim]
        self.up = None
        self.up_saw_all = True
        self.found = []
        self.stop_seconds = 0.0

    # Faults that a run must survive.

    def kill_controller(self):
        self.up_saw_all = False
        self.up.kill()

    def close_terminal(self):
        self.up_saw_all = False
        self.up.signal(signal.SIGHUP)

    def suspend_controller(self):
        self.up.signal(signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.5, 9))
        self.up.signal(signal.SIGCONT)

    def drop_ssh(self):
        for host in self.chance.sample(list(self.cluster), self.chance.randint(1, 3)):
            host.drop_ssh()

    def control_network_blip(self):
        self.victim.link_down("mgmt")
        time.sleep(self.chance.uniform(0.5, 9))
        self.victim.link_up("mgmt")

    def short_partition(self):
        self.cluster.partition(self.victim, self.others)
        time.sleep(self.chance.uniform(0.5, 9))
        self.cluster.heal()

    # Faults that must stop it, with the victim named.

    def command_fails(self):
        self.victim.write("fail", "")

    def command_fails_unwatched(self):
        wait_for(lambda: all(self.written(host) for host in self.cluster))
        self.kill_controller()
        self.command_fails()

    def worker_killed(self):
        wait_for(lambda: self.written(self.victim))
        os.kill(int((self.victim.home / "worker").read_text()), signal.SIGKILL)

    def supervisor_killed(self):
        found = wait_for(lambda: [each.pid for each in self.victim.processes() if each.name == "orch-supervisor"])
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def power_cut(self):
        self.victim.kill()

    def partition(self):
        self.cluster.partition(self.victim, self.others)

    # Stops that a person asked for.

    def ctrl_c(self):
        self.up.interrupt()

    def down_from_elsewhere(self):
        wait_for(lambda: self.written(self.victim))
        second = self.cluster.new_controller()
        second.orch("down", "-i", second.inventory()).expect()

    def written(self, host):
        path = host.home / "written"
        return len(path.read_text().split()) if path.exists() else 0

    def play(self, fault):
        quick = fault in (Round.supervisor_killed, Round.power_cut, Round.partition)
        inventory = self.cluster.inventory(job={"command": JOB, "peer_timeout": 3 if quick else 300})
        self.up = self.cluster.spawn("up", inventory)
        self.wait_for_the_moment()
        fault(self)
        if fault in SURVIVED:
            for host in self.cluster:
                host.write("release", "")
        ended = self.up.wait()
        if fault is Round.power_cut:
            self.victim.revive()
        self.check_orphans()
        self.cluster.heal()
        started = any(map(self.written, self.cluster))
        if started:
            self.check_lines(ended.stdout, cut=fault in (Round.supervisor_killed, Round.power_cut))
        if fault in SURVIVED and started:
            state = self.cluster.orch("status", "--json").json()["state"]
            self.expect(state == "succeeded" and ended.code in (0, -9, -1), HEALTHY_KILLED, f"{state}: {ended}")
        elif fault in FATAL:
            self.check_culprit(ended)
        return started

    def wait_for_the_moment(self):
        """Half the faults fall in start-up: just after the victim's first login, or as it arms."""
        if self.chance.random() < 0.5:
            stage = self.victim.home / ".local/state/orch-node" / self.chance.choice(["helper", "runs"])
            while self.up.running and not stage.exists():
                time.sleep(0.005)
            time.sleep(self.chance.uniform(0, 0.1))
        else:
            wait_for(lambda: not self.up.running or self.written(self.victim))
            time.sleep(self.chance.uniform(0, 3))

    def expect(self, holds, count, details):
        if not holds:
            self.found.append((count, details))

    def check_orphans(self):
        """With no `down`: the gang must have cleaned up by itself."""
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.cluster.processes(), 100)
        self.expect(not (left := self.cluster.processes()), ORPHANS, left)

    def check_lines(self, shown, cut):
        stored = self.cluster.orch("logs").expect().stdout
        for host in self.cluster:
            for output in (stored, shown):
                numbers = [int(n) for n in re.findall(rf"^{host.name} \| line (\d+)$", output, re.MULTILINE)]
                may_end_early = (cut and host is self.victim) or (output is shown and not self.up_saw_all)
                whole = may_end_early or len(numbers) >= self.written(host)
                self.expect(whole and numbers == list(range(1, len(numbers) + 1)), BAD_LINES, f"{host.name}: {numbers}")

    def check_culprit(self, ended):
        if ended.code == 3:  # it struck before the start; a range such as gpu[01-02] would be an accusation too
            nothing_ran = not any(map(self.written, self.cluster))
            self.expect(nothing_ran and self.victim.name in ended.stderr, WRONG_CULPRITS, ended)
            return
        verdict = self.cluster.orch("why", "--json").json()
        (record,) = self.cluster.orch_home.glob("runs/*/1/states.json")
        nodes = json.loads(record.read_text())["nodes"]
        if nodes[self.victim.name]["state"] == "failed":  # the hosts share one clock
            self.stop_seconds = max(node["ended"] for node in nodes.values()) - nodes[self.victim.name]["ended"]
        told = not self.up_saw_all or re.search(rf"^{self.victim.name}[:,]", ended.stderr, re.MULTILINE)
        self.expect(verdict["node"] == self.victim.name and told, WRONG_CULPRITS, f"{verdict}: {ended}")


SURVIVED = (
    Round.kill_controller,
    Round.close_terminal,
    Round.suspend_controller,
    Round.drop_ssh,
    Round.control_network_blip,
    Round.short_partition,
)
FATAL = (
    Round.command_fails,
    Round.command_fails_unwatched,
    Round.worker_killed,
    Round.supervisor_killed,
    Round.power_cut,
    Round.partition,
)
ASKED = (Round.ctrl_c, Round.down_from_elsewhere)


def one_round(seed, number):
    chance = random.Random(f"{seed}/{number}")
    fault = chance.choice(SURVIVED + FATAL + ASKED)
    with Cluster(chance.randint(3, 4)) as cluster:
        game = Round(cluster, chance)
        try:
            started = game.play(fault)
        except AssertionError as error:  # orch hung or printed a traceback
            started = True
            game.expect(False, HEALTHY_KILLED if fault in SURVIVED else ORPHANS, error)
    for count, details in game.found:
        print(f"round {number}, {fault.__name__} on {game.victim.name}: {count}: {details}", file=sys.stderr)
    return fault.__name__, started, [count for count, _ in game.found], game.stop_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=int, nargs="+", metavar="ROUND", help="play just these rounds")
    parser.add_argument("--at-once", type=int, default=6, help="rounds side by side; most of a round is waiting")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.at_once) as pool:
        played = list(pool.map(lambda n: one_round(arguments.seed, n), arguments.only or range(arguments.rounds)))
    for fault, rounds in sorted(Counter(fault for fault, *_ in played).items()):
        unstarted = sum(not started for name, started, *_ in played if name == fault)
        print(f"{fault.replace('_', ' '):26}{rounds:4} rounds, {unstarted} of them ended before the job started")
    print(f"From a failed command to the last node's end: {max(seconds for *_, seconds in played):.2f} s at most")
    found = Counter(count for _, _, counts, _ in played for count in counts)
    print(f"{len(played)} rounds: " + ", ".join(f"{found[count]} {count}" for count in COUNTS))
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())

"""What is measured. Each row yields figures; each checks that the work was really done."""

import os
import re
import shutil
import time
from pathlib import Path

from tests.support import CHECKOUT, VENV_SETUP, wait_for

from . import speed_files, speed_logs
from .speed_bench import GIVE_UP, MB, Figure, Goal, command_line, cpu_seconds, measure, write_training_log
from .speed_recovery import copy, recovery, restart
from .speed_runs import many_runs

CLOCK = ["date", "+started=%s.%N"]
DELAY_MS = 50
TUNED = "pdsh-curve25519"


def start_times(usage, hosts):
    times = [float(found) for found in re.findall(rb"started=(\d+\.\d{9})", usage.head)]
    assert len(times) == hosts, f"{len(times)} of {hosts} hosts started"
    return times


def pick(taken, value):
    return {name: [value(sample) for sample in samples] for name, samples in taken.items()}


def launch(bench):
    """A whole launch of a command that prints the time."""
    cluster = bench.cluster(bench.sizes.hosts)

    def take(tool):
        usage = measure(cluster, command_line(tool, cluster, CLOCK))
        times = start_times(usage, len(cluster))
        return usage.seconds, max(times) - min(times)

    taken = bench.rounds(bench.tools(), take)
    work = f"{len(cluster)} hosts"
    yield Figure(f"A launch on {work}, whose work shares the cores", "s", pick(taken, lambda sample: sample[0]))
    yield Figure(f"First to last start, {work}", "s", pick(taken, lambda sample: sample[1]), None, Goal(1 / 10, TUNED))


def cost(bench):
    """The CPU time of the controller, with its children, for a whole `orch up -- true`."""
    cluster = bench.cluster(bench.sizes.hosts)
    tools = bench.tools([TUNED, "paramiko"])
    taken = bench.rounds(tools, lambda tool: measure(cluster, command_line(tool, cluster, ["true"])).cpu, factor=3)
    work = f"Controller CPU for `orch up -- true`, {len(cluster)} hosts"
    yield Figure(work, "s", taken, Goal(1.0, TUNED))


def output(bench):
    """Many lines, all stored and shown.

    Ansible does not stream, and Fabric takes many minutes, so they sit this one out.
    """
    cluster = bench.cluster(bench.sizes.writers)
    lines = bench.sizes.lines
    log = write_training_log(cluster.folder / "training.log", lines // len(cluster))

    def take(tool):
        usage = measure(cluster, command_line(tool, cluster, ["cat", log]))
        assert usage.lines == lines, f"{tool} showed {usage.lines} of {lines} lines"
        return usage.seconds

    taken = bench.rounds(bench.tools(["pdsh", "pdsh-curve25519", "paramiko"]), take)
    assert measure(cluster, ["orch", "logs"]).lines == lines, "orch did not store every line"
    yield Figure(f"{lines:,} lines from {len(cluster)} hosts", "s", taken, Goal(0.45, "pdsh"), Goal(0.35, "pdsh"))


def first_step(bench):
    """The time from the command to the first training step."""
    cluster = bench.cluster(3)
    for rank, host in enumerate(cluster):
        shutil.copy(CHECKOUT / "tests/support/train.py", host.home)
        flags = f"--nnodes 3 --node-rank {rank} --master-addr {cluster[0].address()} --master-port 29400"
        host.write("by-hand.sh", f"{VENV_SETUP}\nGLOO_SOCKET_IFNAME={host.nic()} exec torchrun {flags} train.py\n")
    inventory = cluster.inventory(job={"setup": VENV_SETUP, "command": "torchrun train.py"})

    def take(tool):
        argv = ["orch", "up", inventory] if tool == "orch" else command_line(tool, cluster, ["sh", "by-hand.sh"])
        usage = measure(cluster, argv, mark=b"first step")
        assert usage.head.count(b"first step") == 3, f"{tool} did not train on every host"
        return usage.seconds_to_mark

    taken = bench.rounds(bench.tools(["pdsh"]), take, factor=3)  # importing torch varies by more than orch costs
    yield Figure("Command to first training step, 3 hosts", "s", taken, Goal(1.1, "pdsh"), Goal(1.0, "pdsh"))


def scale(bench):
    """`orch up -- true` on many hosts: what each costs the controller, against a launch of the usual size."""
    cluster = bench.cluster(bench.sizes.many)
    many = bench.sizes.many
    usual = bench.sizes.hosts
    taken = bench.rounds((many, usual), lambda n: measure(cluster, command_line("orch", cluster, ["true"], n)), most=1)
    peer = f"{usual} hosts"
    cpu = {name: [usage.cpu * 1000 / n for usage in taken[n]] for name, n in (("orch", many), (peer, usual))}
    yield Figure(f"Controller CPU a node, {many} hosts", "ms", cpu, Goal(1, peer))
    own = {"orch": taken[many]}
    yield Figure(
        f"Controller memory, {many} hosts", "MB", pick(own, lambda usage: usage.megabytes), Goal(300), Goal(150)
    )


def memory(bench):
    """The controller's peak memory with a big log, which is written once."""
    size = f"{bench.sizes.big_log // MB:,} MB"
    (controller, written) = bench.big_run
    read = measure(controller, ["orch", "logs"])
    assert read.lines == written.lines, f"orch stored {read.lines} of {written.lines} lines"
    for command, usage in (("up", written), ("logs", read)):
        work = f"Controller memory, `orch {command}` with {size} of logs"
        yield Figure(work, "MB", {"orch": [usage.megabytes]}, Goal(300), Goal(150))


def _percent_of_a_core(groups, seconds):
    """Measure how much of a core each group of pids uses over the next `seconds`."""
    before = [cpu_seconds(pids) for pids in groups]
    time.sleep(seconds)
    return [100 * (cpu_seconds(pids) - earlier) / seconds for pids, earlier in zip(groups, before, strict=True)]


def _resident_megabytes(pids):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) for status in statuses) * 1024 / MB


def supervisor(bench):
    """Everything that orch keeps on a node beside a silent, detached job; the costliest node."""
    cluster = bench.cluster(bench.sizes.writers, "idle")
    cluster.orch("up", "-d", cluster.inventory(), "--", "sleep", "86400").expect()
    wait_for(lambda: sum(process.name == "sleep" for process in cluster.processes()) == len(cluster))
    time.sleep(2)  # The launch's helpers leave, and the gang's links come up.
    nodes = [[process.pid for process in host.processes() if process.name != "sleep"] for host in cluster]

    def take(_):
        used = max(_percent_of_a_core(nodes, bench.sizes.idle / bench.repeat))
        return max(map(_resident_megabytes, nodes)), used

    taken = bench.rounds(["orch"], take)
    cluster.orch("down").expect()
    work = f"An idle supervisor in a gang of {len(cluster)}"
    yield Figure(f"{work}, memory", "MB", pick(taken, lambda sample: sample[0]), Goal(30), Goal(15))
    yield Figure(f"{work}, CPU", "% of a core", pick(taken, lambda sample: sample[1]), Goal(0.5))


def tail(bench):
    """`orch logs --tail 100`, of a big log against a small one."""
    small = f"{bench.sizes.small_log / MB:g} MB"
    controllers = {"orch": bench.big_run[0], small: bench.logging_run(bench.sizes.small_log)[0]}

    def take(name):
        usage = measure(controllers[name], ["orch", "logs", "--tail", "100"])
        assert usage.lines >= 100, f"--tail 100 showed {usage.lines} lines"
        return usage.seconds

    work = f"`orch logs --tail 100`, {bench.sizes.big_log // MB:,} MB of logs"
    yield Figure(work, "s", bench.rounds(controllers, take, factor=5), Goal(1.5, small), Goal(1.0, small))


def startup(bench):
    """`orch --help`, and `orch status` of a finished run, against an empty Typer app's help."""
    cluster = bench.cluster(3)
    measure(cluster, command_line("orch", cluster, ["true"]))
    empty = cluster.write("empty.py", "import typer\n\ntyper.run(lambda: None)\n")
    commands = {"--help": ["orch", "--help"], "status": ["orch", "status"], "typer": ["python", empty, "--help"]}
    taken = bench.rounds(commands, lambda name: measure(cluster, commands[name]).seconds, factor=5)
    for name in ("--help", "status"):
        samples = {"orch": taken[name], "typer": taken["typer"]}
        yield Figure(f"`orch {name}`", "s", samples, Goal(1.3, "typer"), Goal(1.0, "typer"))


def round_trips(bench):
    """The round trips of a launch: the time that it gains when the hosts are 50 ms away, over 50 ms."""
    near = bench.cluster(3)
    far = bench.cluster(3, "far")
    far.controller.delay(DELAY_MS // 2)

    def moments(tool, cluster):
        usage = measure(cluster, command_line(tool, cluster, CLOCK))
        return max(start_times(usage, 3)) - usage.began, usage.seconds

    def take(tool):
        pairs = zip(moments(tool, near), moments(tool, far), strict=True)
        return [(late - early) * 1000 / DELAY_MS for early, late in pairs]

    taken = bench.rounds(bench.tools(), take)
    yield Figure("Round trips until the job starts", "", pick(taken, lambda sample: sample[0]))
    yield Figure("Round trips of the whole command", "", pick(taken, lambda sample: sample[1]))


def steady(bench):
    """What a silent job on many hosts costs the controller that follows it, and rank 0's supervisor."""
    cluster = bench.cluster(bench.sizes.many)
    job = cluster.spawn(*command_line("orch", cluster, ["echo ready; exec sleep 86400"])[1:])
    job.wait_for_output("ready", count=len(cluster), timeout=GIVE_UP)
    time.sleep(bench.sizes.idle / 2)
    hub = [process.pid for process in cluster[0].processes() if process.name == "orch-supervisor"]
    controller, rank_0 = _percent_of_a_core([[job.pid], hub], bench.sizes.idle)
    threads, descriptors = (len(os.listdir(f"/proc/{job.pid}/{name}")) for name in ("task", "fd"))
    job.interrupt()
    job.wait(GIVE_UP).expect(130)
    work = f"A silent job on {len(cluster)} hosts"
    yield Figure(f"{work}: the controller's CPU", "% of a core", {"orch": [controller]})
    yield Figure(f"{work}: the controller's threads", "", {"orch": [threads]})
    yield Figure(f"{work}: the controller's descriptors", "", {"orch": [descriptors]})
    yield Figure(f"{work}: the CPU of rank 0's supervisor", "% of a core", {"orch": [rank_0]})


_ROWS = (cost, launch, output, first_step, supervisor, startup, copy, restart, tail, memory, round_trips, scale, steady)
_ROWS += (recovery, many_runs)
_ROWS += speed_files.ROWS + speed_logs.ROWS
ROWS = {row.__name__.replace("_", "-"): row for row in _ROWS}

"""How a figure is taken: clusters, command lines, whole-process measurements and interleaved rounds."""

import contextlib
import functools
import os
import random
import signal
import statistics
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import Cluster, need
from tests.support.sandbox import require_namespaces

MB = 10**6
PEERS = ("pdsh", "pdsh-curve25519", "ansible", "fabric", "paramiko")
PEER_SCRIPT = Path(__file__).with_name("speed_peers.py")
GIVE_UP = 900


@dataclass(frozen=True)
class Sizes:
    hosts: int
    many: int
    writers: int
    lines: int
    big_log: int
    small_log: int
    idle: int
    receivers: int
    big_file: int
    weights: int
    small_files: int
    checkpoint: int
    stored_runs: int


FULL = Sizes(
    hosts=64,
    many=500,
    writers=8,
    lines=2_000_000,
    big_log=2000 * MB,
    small_log=2 * MB,
    idle=30,
    receivers=16,
    big_file=200 * MB,
    weights=1 << 30,
    small_files=20_000,
    checkpoint=2 << 30,
    stored_runs=5000,
)
QUICK = Sizes(
    hosts=3,
    many=6,
    writers=3,
    lines=30_000,
    big_log=20 * MB,
    small_log=MB // 10,
    idle=2,
    receivers=3,
    big_file=4 * MB,
    weights=1 << 26,
    small_files=500,
    checkpoint=1 << 24,
    stored_runs=50,
)


@dataclass
class Goal:
    """orch may take `limit` times what `peer` takes; without a peer, `limit` itself."""

    limit: float
    peer: str | None = None


@dataclass
class Figure:
    work: str
    unit: str
    samples: dict[str, list[float]]
    must: Goal | None = None
    aim: Goal | None = None

    def medians(self):
        return {name: statistics.median(values) for name, values in self.samples.items()}

    def against(self, goal):
        medians = self.medians()
        return medians["orch"] / medians[goal.peer] if goal.peer else medians["orch"]

    def misses(self, goal):
        return bool(goal) and goal.peer in (None, *self.samples) and self.against(goal) > goal.limit


@dataclass
class Usage:
    began: float
    seconds: float = 0
    cpu: float = 0
    megabytes: float = 0
    lines: int = 0
    head: bytes = b""
    seconds_to_mark: float | None = None


def measure(controller, argv, mark=None):
    """Run a command to its end, with 1,024 descriptors, while reading its output as a terminal would."""
    argv, env, cwd = controller.command(["prlimit", "--nofile=1024", *argv])
    errors = controller.folder / "stderr"
    usage = Usage(time.time())
    start = time.perf_counter()
    with errors.open("wb") as stderr:
        process = controller.sandbox.start(argv, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=stderr, bufsize=0)
    limit = threading.Timer(GIVE_UP, os.killpg, (process.pid, signal.SIGKILL))
    limit.daemon = True
    limit.start()
    with process.stdout:
        while data := process.stdout.read(1 << 16):
            usage.lines += data.count(b"\n")
            if len(usage.head) < 1 << 18:
                usage.head += data
                if mark and usage.seconds_to_mark is None and mark in usage.head:
                    usage.seconds_to_mark = time.perf_counter() - start
    _, status, used = os.wait4(process.pid, 0)
    usage.seconds = time.perf_counter() - start
    limit.cancel()
    process.returncode = os.waitstatus_to_exitcode(status)
    assert not process.returncode, f"{argv} exited {process.returncode}\n{usage.head[-2000:]}\n{errors.read_text()}"
    usage.cpu = used.ru_utime + used.ru_stime
    usage.megabytes = used.ru_maxrss * 1024 / MB
    return usage


def cpu_seconds(pids):
    """Return the CPU time of these processes, by their own clocks, which count threads that have ended too."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def command_line(tool, cluster, command, hosts=None):
    """Return the words with which `tool` runs a command on the first `hosts` hosts, at once, over new connections."""
    names = cluster.names[:hosts]
    listed = ",".join(names)
    if tool == "orch":
        return ["orch", "up", cluster.inventory(nodes=names), "--", *command]
    text = " ".join(map(str, command))
    if tool.startswith("pdsh"):
        kex = ["env", "PDSH_SSH_ARGS_APPEND=-oKexAlgorithms=curve25519-sha256"] if tool != "pdsh" else []
        return [*kex, need("pdsh"), "-S", "-R", "ssh", "-f", "1024", "-w", listed, text]
    if tool == "ansible":
        settings = ["PIPELINING=1", "PYTHON_INTERPRETER=/usr/bin/python3", "SSH_ARGS=-oControlMaster=no"]
        ansible = ["env", *(f"ANSIBLE_{setting}" for setting in settings), "ansible"]
        return [*ansible, "all", "-i", f"{listed},", "-f", len(names), "-m", "command", "-a", text]
    return ["python", PEER_SCRIPT, tool, listed, text]


def write_training_log(path, lines):
    """Write lines of 109 bytes whose numbers vary, so that they compress no better than a real log."""
    numbers = random.Random(1)
    with path.open("w") as file:
        for step in range(lines):
            loss, norm, rate, speed = (numbers.random() for _ in range(4))
            file.write(
                f"[INFO] step {step:8d} | loss {loss * 3:.6f} | grad_norm {norm:.6f} | lr {rate / 1e4:.4e}"
                f" | tokens/s {speed * 9e4:9.2f} | epoch 0.010\n"
            )
    return path


class Bench(contextlib.ExitStack):
    """Owns the clusters, so that rows of one size share one."""

    def __init__(self, sizes, repeat, without):
        super().__init__()
        self.sizes = sizes
        self.repeat = repeat
        self._without = set(without)
        self._clusters = {}

    def cluster(self, hosts, purpose=None):
        require_namespaces("the benchmark")
        if (hosts, purpose) not in self._clusters:
            self._clusters[hosts, purpose] = self.enter_context(Cluster(hosts))
        return self._clusters[hosts, purpose]

    def tools(self, peers=PEERS):
        return ["orch", *(peer for peer in peers if peer not in self._without)]

    def rounds(self, names, take, factor=1, most=None):
        """Call `take(name)` for each name in turn, round after round. The first round fills caches and is dropped."""
        names = list(names)
        taken = {name: [] for name in names}
        for number in range(min(self.repeat * factor, most or self.repeat * factor) + 1):
            shift = number % len(names)
            for name in names[shift:] + names[:shift]:
                taken[name].append(take(name))
        return {name: values[1:] for name, values in taken.items()}

    @functools.cached_property
    def big_run(self):
        return self.logging_run(self.sizes.big_log)

    def logging_run(self, size):
        """Return a controller whose one run wrote `size` bytes, and what that run used."""
        cluster = self.cluster(self.sizes.writers)
        controller = cluster.new_controller()
        share = size // len(cluster)
        copies = -(-share // (25 * MB))
        lines = -(-share // copies // 109)
        log = write_training_log(controller.folder / "training.log", lines)
        usage = measure(controller, command_line("orch", controller, ["cat", *[log] * copies]))
        assert usage.lines == lines * copies * len(cluster), f"orch showed {usage.lines} lines"
        return controller, usage

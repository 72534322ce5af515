"""Plays one schedule on a cluster, and keeps what happened. It judges nothing."""

import contextlib
import math
import os
import shutil
import signal
import threading
import time
from dataclasses import dataclass

from benchmarks.chaos.schedule import CRASHES, NODE_AWAY, RESTARTS, SSH_LOST, STOP_GRACE, Fault
from tests.support import faults
from tests.support.journal import Journal

STATE_DIR = "disk/state"
COMMAND_LIMIT = 90  # a command that takes longer has hung
TIDY_LIMIT = 100  # supervisors that were armed and never told to start take the longest to go
# How long a lasting fault waits for the run to react.
STOP_LIMIT = 15
RESTART_LIMIT = 40
CONNECT_TIMEOUT = 6
AFTERMATH = 4  # long enough to see two attempts write side by side


def within(seconds, condition, pause=0.25):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return value


@dataclass
class Strike:
    """A fault as it really fell."""

    kind: str
    node: str
    start: float
    end: float = math.inf


class Typed:
    """An orch command in the background, and what ran on the hosts at the moment when it ended."""

    def __init__(self, cluster, controller, *args):
        self.verb = args[0]
        self.where = controller.name
        self.start = time.time()
        self.end = math.inf
        self.hung = False
        self.pids_left = set()
        self.background = controller.spawn(*args)
        self._waiter = threading.Thread(target=self._wait, args=(cluster,), daemon=True)
        self._waiter.start()

    def _wait(self, cluster):
        self.background.process.wait()
        self.end = time.time()
        self.result = self.background.so_far()
        if self.verb == "down":
            self.pids_left = {process.pid for process in cluster.processes()}

    @property
    def running(self):
        return self._waiter.is_alive()

    def finish(self, since=None):
        """Waits for its end; kills it at the limit, which counts from `since`, or else from its start."""
        self._waiter.join(max(0, (since or self.start) + COMMAND_LIMIT - time.time()))
        if self.background.running and self.end == math.inf:
            self.hung = True
            self.background.process.kill()
        self._waiter.join()
        return self

    def __str__(self):
        words = self.result.argv[next(n for n, word in enumerate(self.result.argv) if word.endswith("/orch")) + 1 :]
        return f"orch {' '.join(words)} on {self.where}: {'hung' if self.hung else f'exit {self.result.code}'}"


class Round:
    def __init__(self, schedule):
        self.schedule = schedule
        self.strikes = []
        self.typed = []
        self.workers = []
        self.leftovers = []
        self.run = None
        self.began = time.time()
        self.status = self.logs = self.why = None
        self._undo = {}

    def play(self, cluster):
        self._set_up(cluster)
        self.up = self._type(self.first, "up")
        self._wait_for_the_moment()
        if not self.schedule.is_watched:
            self._strike(Fault("kill_controller", cluster.names[0], at=0, lasts=0))
        self._strike_all()
        self._hold_lasting_faults()
        for command in self.typed[1:]:
            command.finish()
        for fault in list(self._undo):
            self._lift(fault)
        if not self._is_over():
            time.sleep(AFTERMATH)
        self.journal.release()
        self.up.finish(since=time.time())
        self._let_it_end()
        self.workers = self.journal.workers()
        if self.workers:
            self._ask_what_happened()

    def _set_up(self, cluster):
        schedule = self.schedule
        self.cluster = cluster
        self.first = cluster.controller
        self.second = cluster.new_controller()
        self.journal = Journal(cluster.sandbox.folder)
        self._disks = {host.name: host.small_disk("disk", "8m") for host in cluster}
        self._records_disk = faults.records_on_small_disk(self.first)
        prints = " || ".join(["lines < 10", *(f"NODE_RANK == {rank}" for rank in schedule.printing)])
        job = {
            "command": self.journal.command(prints, schedule.ignores_term),
            "restarts": schedule.restarts,
            "peer_timeout": schedule.peer_timeout,
            "stop_grace": STOP_GRACE,
        }
        nodes = {host.name: {"spare": number >= schedule.size} for number, host in enumerate(cluster)}
        for controller in (self.first, self.second):
            controller.inventory(job=job, nodes=nodes, defaults={"state_dir": f"~/{STATE_DIR}"})
            with (controller.home / ".ssh/config").open("a") as config:
                config.write(f"Host *\n  ConnectTimeout {CONNECT_TIMEOUT}\n")

    def _type(self, controller, *args):
        self.typed.append(Typed(self.cluster, controller, *args))
        return self.typed[-1]

    def _wait_for_the_moment(self):
        host = self.cluster[self.schedule.faults[0].node]
        reached = {
            "login": lambda: "Accepted" in host.sshd_log.read_text(),
            "arming": (self._disks[host.name] / "state/runs").exists,
            "running": lambda: len(self.journal.workers()) >= self.schedule.size,
        }[self.schedule.moment]
        within(
            COMMAND_LIMIT, lambda: reached() or not self.up.running, 0.2 if self.schedule.moment == "running" else 0.03
        )

    def _strike_all(self):
        """Strike and lift every fault in the schedule's order, from one thread."""
        steps = [(fault.at, self._strike, fault) for fault in self.schedule.faults]
        steps += [(fault.at + fault.lasts, self._lift, fault) for fault in self.schedule.faults if fault.lasts]
        zero = time.monotonic()
        for at, step, fault in sorted(steps, key=lambda step: step[0]):
            if step == self._strike or fault in self._undo:
                time.sleep(max(0, zero + at - time.monotonic()))
                step(fault)

    def _strike(self, fault):
        self._find_run()
        strike = Strike(fault.kind, fault.node, time.time())
        self.strikes.append(strike)
        if isinstance(
            lasting := getattr(self, fault.kind)(self.cluster[fault.node]), contextlib.AbstractContextManager
        ):
            lasting.__enter__()
            self._undo[fault] = strike, lasting
        else:
            strike.end = time.time()

    def _lift(self, fault):
        strike, lasting = self._undo.pop(fault)
        lasting.__exit__(None, None, None)
        strike.end = time.time()

    def _find_run(self):
        self.run = self.run or next((path.name for path in self.first.orch_home.glob("runs/[0-9a-f]*")), None)
        return self.run

    def _hold_lasting_faults(self):
        if self._up_must_end():
            self.up.finish(since=time.time())
        elif self._undo and self.schedule.calls_for_a_reaction:
            limit = RESTART_LIMIT if self.schedule.restarts else STOP_LIMIT
            within(limit, lambda: self._is_over() or self._has_restarted(), 0.5)
        elif self._undo:
            within(AFTERMATH, self._is_over, 0.5)

    def _up_must_end(self):
        """A node of a quiet job that may not restart is gone for good, and `up` can hear of it from another."""
        schedule = self.schedule
        workers = self.journal.workers()
        by_hand = any(strike.kind in RESTARTS for strike in self.strikes)
        if (
            not schedule.is_watched
            or schedule.restarts
            or by_hand
            or schedule.printing
            or len(workers) != schedule.size
        ):
            return False
        nodes = {worker.node for worker in workers}
        settled = max(worker.began for worker in workers) + 2
        lasting = [strike for strike, _ in self._undo.values()]
        gone = [strike for strike in lasting if strike.kind in (*NODE_AWAY, "freeze_supervisor", "cut_power")]
        heard = nodes - {strike.node for strike in lasting if strike in gone or strike.kind in SSH_LOST}
        return bool(heard) and any(strike.node in nodes and strike.start > settled for strike in gone)

    def _has_restarted(self):
        return any(worker.attempt > 1 and len(worker.writes) > 5 for worker in self.journal.workers())

    def _is_over(self):
        """True if no controller is left, no job, frozen or not, and no supervisor that could start another."""
        afflicted = {strike.node for strike, _ in self._undo.values()}
        if self.schedule.restarts and any(
            faults.supervisors(host) for host in self.cluster if host.name not in afflicted
        ):
            return False
        if self.up.running or any(os.path.exists(f"/proc/{worker.pid}") for worker in self.journal.workers()):
            return False
        return not self.first.processes() and not self.second.processes()

    def _let_it_end(self):
        """Wait for the run to tidy up. With no lease, what a killed supervisor leaves takes a controller."""
        kinds = {strike.kind for strike in self.strikes}
        watched = kinds <= {"kill_supervisor", "fill_node_disk", "status_elsewhere", "partition", *CRASHES}
        if "kill_supervisor" in kinds and not watched and self._find_run():
            self._type(self.first, "down", self.run, "-i", "inventory.yml").finish()

        def left():
            return [process for machine in (self.cluster, self.first, self.second) for process in machine.processes()]

        if not within(TIDY_LIMIT, lambda: not left(), 2):
            self.leftovers = left()

    def _ask_what_happened(self):
        finding = [self._find_run(), "-i", "inventory.yml"] if self._find_run() else ["-i", "inventory.yml"]
        self.logs = self._type(self.first, "logs", *finding).finish()
        self.status = self._type(self.first, "status", "--json", *finding).finish()
        if not all(worker.finished for worker in self.workers):
            self.why = self._type(self.first, "why", "--json", "--attempt", "1", *finding).finish()

    def transcript(self):
        def span(start, end):
            return f"{start - self.began:6.1f} to {end - self.began:5.1f} s"

        rows = [(s.start, f"{span(s.start, s.end)}  {s.kind} ({s.node})") for s in self.strikes]
        rows += [(w.began, f"{span(w.began, w.writes[-1])}  {w}") for w in self.workers]
        for command in self.typed:
            if command.running:
                continue
            output = command.result.output
            if "--json" in command.result.argv:
                output = " ".join(output.split())
            said = [line for line in output.splitlines() if "| line " not in line]
            rows.append((command.start, "\n        ".join([f"{span(command.start, command.end)}  {command}", *said])))
        return "\n".join(row for _, row in sorted(rows))

    # The faults. One that returns a context manager lasts until it is lifted.

    def kill_controller(self, _):
        faults.send([process.pid for process in self.first.processes()], signal.SIGKILL)

    def close_terminal(self, _):
        self.up.background.signal(signal.SIGHUP)

    def freeze_controller(self, _):
        return faults.frozen(self.first)

    def cut_off_controller(self, _):
        return faults.cut_off(self.first)

    def fill_controller_disk(self, _):
        return faults.full(self._records_disk)

    def delete_records(self, _):
        if self.first.orch_home.exists():
            shutil.rmtree(self.first.orch_home.rename(self._records_disk / "deleted"), ignore_errors=True)

    def fill_node_disk(self, host):
        return faults.full(self._disks[host.name])

    def drop_ssh(self, _):
        for host in self.cluster:
            if host.all_processes():
                host.drop_ssh()

    def refuse_ssh(self, host):
        return faults.without_ssh(host)

    def cut_control_network(self, host):
        return faults.cut_off(host, [self.first, self.second])

    def partition(self, host):
        return faults.cut_off(host, [other for other in self.cluster if other is not host])

    def cut_off_node(self, host):
        return faults.cut_off(host)

    def freeze_node(self, host):
        return faults.frozen(host)

    @contextlib.contextmanager
    def pause_node(self, host):
        """Pause a host as a virtual machine is paused: its kernel takes in nothing either."""
        with faults.frozen(host), faults.cut_off(host):
            yield

    @contextlib.contextmanager
    def freeze_supervisor(self, host):
        pids = faults.supervisors(host)
        faults.send(pids, signal.SIGSTOP)
        yield
        faults.send(set(pids) & set(faults.supervisors(host)), signal.SIGCONT)

    def kill_supervisor(self, host):
        faults.send(faults.supervisors(host), signal.SIGKILL)

    @contextlib.contextmanager
    def cut_power(self, host):
        host.kill()
        yield
        host.revive()

    def fail_command(self, host):
        self.journal.fail(host.name)

    def kill_worker(self, host):
        here = {process.pid for process in host.processes()}
        faults.send(here & {worker.pid for worker in self.journal.workers()}, signal.SIGKILL)

    def ctrl_c(self, _):
        self.up.background.interrupt()

    def _about_the_run(self, controller, *args):
        """Type a command with the run's id, once there is one: a bare `down` before that would rightly stop nothing."""
        if within(3, lambda: self._find_run() or not self.up.running, 0.05) and self.run:
            self._type(controller, *args, self.run, *(["-i", "inventory.yml"] if controller is self.second else []))

    def down(self, _):
        self._about_the_run(self.first, "down")

    def down_elsewhere(self, _):
        self._about_the_run(self.second, "down")

    def restart(self, _):
        self._about_the_run(self.first, "restart", "-d")

    def restart_elsewhere(self, _):
        self._about_the_run(self.second, "restart", "-d")

    def status_elsewhere(self, _):
        self._about_the_run(self.second, "status")

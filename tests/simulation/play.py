"""One schedule, from its seed: a cluster, a job, and up to five faults, which may overlap."""

from dataclasses import dataclass, replace

from orchestrator.inventory.model import Job
from orchestrator.node.protocol.runs import Rules
from tests.simulation.controller import SimulatedController
from tests.simulation.faults import FAULTS
from tests.simulation.gpu_queue import QueuedCluster
from tests.simulation.node import SimulatedNode
from tests.simulation.progress import check_progress
from tests.simulation.promises import Promises
from tests.simulation.world import Machine, World

SETTLED_BY = 700.0
SETTLED_BY_WITH_DEFAULTS = 4000.0
FAULT_SECONDS = [0.5, 2, 5, 8, 14, 24, 40]
FAULT_SECONDS_WITH_DEFAULTS = [2, 14, 45, 100, 200, 400]


@dataclass
class Scenario:
    size: int
    spares: int
    restarts: int
    rules: Rules
    length: float  # of the job
    setup: float  # the longest
    chatty: float  # the share of nodes that print
    unready: float  # the chance that one cannot arm
    fails_fast: bool  # a connection that is blocked fails at once, and does not time out
    has_gpus: bool = False
    copies: bool = False  # checkpoints


class SimulatedCluster:
    def __init__(self, seed, trace=False):
        self.world = world = World(seed, trace)
        pick = world.random.choice
        rules = Rules(
            pick([6, 6, 6, 6, 9, 14, None]),
            pick([None] * 5 + [8]),
            pick([1, 1, 4, Job.stop_grace, Job.stop_grace, None]),
        )
        rules = replace(rules, time_limit=pick([None] * 5 + [12]))
        job = pick([3, 10, 16, 30]), pick([0.1, 1, 8]), pick([0, 0.5, 1]), pick([0] * 9 + [0.3])
        self.scenario = scenario = Scenario(
            pick([1, 2, 2, 3, 3, 3, 4]), pick([0, 1, 1, 2]), pick([0, 1, 1, 2]), rules, *job, pick([False, True])
        )
        if pick([False, True]):  # a long job that can be restarted: most of the rules are about those
            scenario.spares, scenario.restarts, scenario.length = pick([1, 2]), pick([1, 3]), pick([30, 60, 90])
        self.has_defaults = world.random.random() < 0.08  # seldom, since minutes of beats are slow to play
        if self.has_defaults:
            rules = Rules(peer_timeout=Job.peer_timeout, hang_timeout=Job.hang_timeout, stop_grace=Job.stop_grace)
            scenario.length = pick([30, 450])
        scenario.has_gpus, scenario.copies = pick([False, True, True]), pick([False, True])
        scenario.rules = replace(rules, notifies=pick([False, True]), collective_timeout=pick([None, 5]))
        self.promises, self.outside = Promises(world, scenario), Machine(world, "outside")
        self.active = [f"node{rank}" for rank in range(scenario.size)]
        self.spares = [f"spare{number}" for number in range(scenario.spares)]
        self.nodes = {
            name: SimulatedNode(world, name, scenario, self.promises, on_armed=self._on_armed)
            for name in self.active + self.spares
        }
        self._faults_at_go = []
        self.controllers, self.dead = [], {}

    def play(self):
        world, chance = self.world, self.world.random
        world.log(self.scenario)
        SimulatedController(self, "up").up()
        moment = chance.uniform(0, min(self.scenario.length, 10) + 1)
        durations = FAULT_SECONDS_WITH_DEFAULTS if self.has_defaults else FAULT_SECONDS
        for fault in chance.choices(list(FAULTS), list(FAULTS.values()), k=chance.randint(1, 5)):
            node = self.nodes[chance.choice(self.active * 2 + self.spares)]
            seconds = chance.choice(durations)
            if chance.random() < 0.1:
                self._faults_at_go.append((fault, node, seconds))
            else:
                world.after(moment, self._begin, fault, node, seconds)
            moment += chance.choice([0, 0.3, 2, 6, 14]) * chance.random()
        world.run(SETTLED_BY_WITH_DEFAULTS if self.has_defaults else SETTLED_BY, check=self.promises.invariants.check)
        self.promises.at_the_end(self)
        check_progress(self)

    def _on_armed(self, attempt):
        """Lets some faults fall between arming and "go", a moment too short for chance to find."""
        if all(name in attempt.jobs and attempt.jobs[name].armed for name in attempt.names):
            for fault, node, seconds in self._faults_at_go:
                self.world.after(self.world.random.uniform(0, 0.02), self._begin, fault, node, seconds)
            self._faults_at_go = []

    def _begin(self, fault, node, seconds):
        self.world.log("FAULT", fault.__name__, node.name, seconds)
        self.promises.faults.add(fault.__name__)
        self.world.spawn(self.outside, fault(self, node, seconds))


def broken_promise(seed):
    """Each seed gives one run under faults, and a queue of runs."""
    try:
        SimulatedCluster(seed).play()
        QueuedCluster(seed).play()
    except AssertionError as error:
        return error
    return None


def schedule(seed):
    """All that happened, for a person."""
    lines = []
    for cluster in (SimulatedCluster(seed, trace=True), QueuedCluster(seed, trace=True)):
        try:
            cluster.play()
        except AssertionError as error:
            cluster.world.log("BROKEN", error)
        lines += cluster.world.trace
    return "\n".join(lines)

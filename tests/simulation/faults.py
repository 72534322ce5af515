"""What can go wrong. Each fault is a generator: it breaks something, yields how long for, and mends it."""

from math import inf

from orchestrator.run.control import Signal
from tests.simulation.controller import SimulatedController

CONTROLLERS = ("up", "restart", "down")  # the name of a command is that of the machine where it is typed


def _links(some, others):
    return [(a, b) for a in some for b in others if a != b]


def _impair(table, links, seconds, amount=1):
    for link in links:
        table[link] += amount
    yield seconds
    for link in links:
        table[link] -= amount


def _both_ways(some, others):
    return _links(some, others) + _links(others, some)


def crash(cluster, node, seconds):
    for job in node.jobs:
        job.do(job.exit, 1)
    yield 0


def stall(cluster, node, seconds):
    attempts = [job.attempt for job in node.jobs if job.writes]
    for attempt in attempts:
        attempt.stalled_since = min(attempt.stalled_since, cluster.world.now)
    yield seconds
    for attempt in attempts:
        attempt.stalled_since = inf


def cut_fabric(cluster, node, seconds):
    cluster.promises.disturb(node, seconds)
    yield from _impair(cluster.world.blocked, _both_ways([node.name], cluster.nodes), seconds)


def cut_one_way(cluster, node, seconds):
    cluster.promises.disturb(node, seconds)
    everyone = [*cluster.nodes, *CONTROLLERS[: cluster.world.random.choice([0, 3])]]
    links = cluster.world.random.choice([_links([node.name], everyone), _links(everyone, [node.name])])
    yield from _impair(cluster.world.blocked, links, seconds)


def partition(cluster, node, seconds):
    side = {node.name, cluster.world.random.choice(list(cluster.nodes))}
    rest = [name for name in [*cluster.nodes, *CONTROLLERS[: cluster.world.random.choice([0, 3])]] if name not in side]
    for name in sorted(side):
        cluster.promises.disturb(cluster.nodes[name], seconds)
    yield from _impair(cluster.world.blocked, _both_ways(sorted(side), rest), seconds)


def cut_ssh(cluster, node, seconds):
    cluster.promises.seconds_out_of_reach += seconds
    yield from _impair(cluster.world.blocked, _both_ways([node.name], CONTROLLERS), seconds)


def cut_off(cluster, node, seconds):
    cluster.promises.disturb(node, seconds * 2)
    yield from _impair(cluster.world.blocked, _both_ways([node.name], [*cluster.nodes, *CONTROLLERS]), seconds * 2)


def cut_off_in_stages(cluster, node, seconds):
    """Cuts one of the node's two networks, and later the other. Until then, the one that is left renews its lease."""
    first, second = cluster.world.random.sample([cut_fabric, cut_ssh], k=2)
    first_stage = seconds + 15
    second_stage = (cluster.scenario.rules.peer_timeout or 0) + 70  # until a spare has taken over
    cluster.world.spawn(cluster.outside, first(cluster, node, first_stage + second_stage))
    yield first_stage
    yield from second(cluster, node, second_stage)


def lose_packets(cluster, node, seconds):
    cluster.promises.disturb(node, seconds)
    yield from _impair(cluster.world.lossy, _both_ways([node.name], [*cluster.nodes, *CONTROLLERS]), seconds)


def delay(cluster, node, seconds):
    cluster.promises.disturb(node, seconds)
    links = _links([*cluster.nodes, *CONTROLLERS], [node.name])
    yield from _impair(cluster.world.delayed, links, seconds, cluster.world.random.choice([1, 4, 16, 32]))


def delay_then_cut_off(cluster, node, seconds):
    """Old messages go on arriving after the cut, and prove nothing new."""
    yield from delay(cluster, node, min(seconds, 3))
    yield from cut_off(cluster, node, seconds)


def _freeze(cluster, processes, seconds):
    for process in processes:
        process.freeze()
    yield seconds
    for process in processes:
        process.thaw()


def freeze_node(cluster, node, seconds):
    cluster.promises.disturb(node, seconds)
    yield from _freeze(cluster, [*reversed(node.processes()), node], seconds)


def suspend_node(cluster, node, seconds):
    """Its network comes back later than its processes."""
    cluster.world.spawn(cluster.outside, cut_off(cluster, node, seconds))
    yield from freeze_node(cluster, node, seconds * 1.5)


def freeze_all_nodes(cluster, node, seconds):
    for each in cluster.nodes.values():
        cluster.world.spawn(cluster.outside, freeze_node(cluster, each, seconds + cluster.world.random.random()))
    yield 0


def freeze_supervisor(cluster, node, seconds):
    cluster.promises.disturb(node, seconds * 2)
    for job in node.jobs:
        job.unsupervised = True
    yield from _freeze(cluster, [job.driver for job in node.jobs], seconds * 2)


def kill_supervisor(cluster, node, seconds):
    cluster.promises.disturb(node, None)
    for job in node.jobs:
        job.driver.alive, job.unsupervised = False, True
    yield 0


def reboot(cluster, node, seconds):
    cluster.promises.disturb(node, None)
    for process in [node, *node.processes()]:
        process.alive, process.rebooted = False, True
    for job in node.jobs:
        node.news[job, "ended"] = cluster.world.now
    yield seconds
    node.alive = not cluster.dead.get(node)


def die(cluster, node, seconds):
    cluster.dead[node] = True
    yield from reboot(cluster, node, 0)


def fill_disk(cluster, node, seconds):
    node.disk_full += 1
    yield seconds
    node.disk_full -= 1


def delete_state_dir(cluster, node, seconds):
    node.saved, node.mark, cluster.promises.wiped = {}, 0, True
    yield 0


def controller_offline(cluster, node, seconds):
    """The nodes come back one by one."""
    away = seconds + 12
    for name in cluster.nodes:
        links, late = _both_ways([name], ["up"]), cluster.world.random.choice([0, 1, 6])
        cluster.world.spawn(cluster.outside, _impair(cluster.world.blocked, links, away + late))
    yield 0


def suspend_controller(cluster, node, seconds):
    yield from _freeze(cluster, cluster.controllers[:1], seconds * 2)


def kill_controller(cluster, node, seconds):
    cluster.controllers[0].end("killed")
    cluster.controllers[0].alive, cluster.controllers[0].died = False, cluster.world.now
    yield 0


def crash_unattended(cluster, node, seconds):
    """With the controller dead, asleep or cut off."""
    away = cluster.world.random.choice([kill_controller, suspend_controller, controller_offline])
    cluster.promises.faults = cluster.promises.faults - {"crash_unattended"} | {"crash", away.__name__}
    cluster.world.spawn(cluster.outside, away(cluster, node, seconds / 2))
    yield cluster.world.random.choice([0, 0.5, 3])
    yield from crash(cluster, node, 0)


def cut_during_restart(cluster, node, seconds):
    """Fails the job with the controller away, and cuts the node off from the others while they prepare to restart."""
    seconds += cluster.scenario.rules.stop_grace or 0  # the other nodes may take so long to stop
    yield from crash_unattended(cluster, node, seconds)
    yield cluster.world.random.uniform(1, 5)
    yield from cut_fabric(cluster, node, seconds)


def detach(cluster, node, seconds):
    cluster.controllers[0].do(cluster.controllers[0].feed, Signal.LEAVE)
    yield 0


def ctrl_c(cluster, node, seconds):
    cluster.promises.typed = True
    cluster.controllers[0].do(cluster.controllers[0].feed, Signal.STOP)
    yield 0


def _type(cluster, name):
    """On a machine that knows nothing, or what `up` knows by now."""
    cluster.promises.typed = True
    command = SimulatedController(cluster, name, cluster.world.random.choice([{}, cluster.controllers[0].records]))
    cluster.world.spawn(command, getattr(command, name)())


def down(cluster, node, seconds):
    _type(cluster, "down")
    yield 0


def restart(cluster, node, seconds):
    _type(cluster, "restart")
    yield 0


def down_after_restart(cluster, node, seconds):
    """The `down` meets the marks of the `restart`, whose machine's clock may be ahead."""
    _type(cluster, "restart")
    yield seconds / 2
    _type(cluster, "down")


def two_restarts(cluster, node, seconds):
    _type(cluster, "restart")
    yield seconds / 20
    _type(cluster, "restart")


FAULTS = {
    **dict.fromkeys([crash, crash_unattended, cut_off, down], 4),
    **dict.fromkeys([cut_fabric, cut_ssh, freeze_node, suspend_node, controller_offline, restart], 2),
    **dict.fromkeys(
        [cut_one_way, partition, lose_packets, delay, freeze_all_nodes, freeze_supervisor, two_restarts], 1
    ),
    **dict.fromkeys([kill_supervisor, reboot, die, fill_disk, suspend_controller, kill_controller, detach, stall], 1),
    **dict.fromkeys([cut_during_restart, delay_then_cut_off], 2),
    cut_off_in_stages: 4,
    down_after_restart: 1,
    **dict.fromkeys([delete_state_dir, ctrl_c], 0.5),
}

"""Single orders of events on the pure supervisor. The simulator plays whole runs."""

from dataclasses import replace

from orchestrator.node.supervise.gang import Send
from orchestrator.node.supervise.supervisor import Do, Happened, Heard, Supervisor

from orchestrator.node.protocol.runs import (
    DOWN,
    RESTART,
    Beat,
    Cause,
    NodeState,
    Order,
    Reason,
    Report,
    Rules,
    Stop,
    Verb,
    Where,
)
from orchestrator.node.supervise import marks
from orchestrator.run.states import lost_nodes


def running(rules, nodes=("a", "b")):
    machine = Supervisor(nodes, 0, rules, 0.0, 0.0)
    machine.step(Happened.ARMED, 0.0)
    assert Do.START in machine.step(Order(Verb.GO, proof=0.0), 0.0)
    return machine


def idle(machine, until):
    """What it does when left alone, each with its time."""
    done = []
    while (now := machine.due) <= until:
        done += [(now, action) for action in machine.step(Happened.TIME, now)]
    return done


def test_a_thawed_node_keeps_its_job_paused_though_others_wake_it():
    machine = running(Rules(6, None, 1, leased=True))
    assert Do.PAUSE in machine.step(Happened.TIME, 60.0)
    assert [action for _, action in idle(machine, 61.1)].count(Do.PAUSE) == 5
    assert Do.KILL in [action for _, action in idle(machine, 80.0)]
    assert 59 < machine.report.stood_still <= 60


def test_a_higher_rank_that_tells_of_the_end_is_answered_once_so_that_it_need_not_post():
    machine, lost = running(Rules(6, None, 1), ("a", "b", "c")), Cause(Reason.LOST, "b")

    def answers(now):
        actions = machine.step(Heard(2, Beat(now, 0.0, None, 0, (), lost, {})), now)
        return [(action.rank, action.beat.cause) for action in actions if isinstance(action, Send)]

    idle(machine, 0.1)
    assert answers(0.1) == [(2, lost)]
    assert answers(0.2) == []


def test_of_two_nodes_that_miss_each_other_the_one_that_stood_still_is_lost():
    a = Report(NodeState.STOPPED, Cause(Reason.LOST, "b"), silent_at_stop=("b",))
    b = Report(NodeState.STOPPED, Cause(Reason.LOST, "a"), silent_at_stop=("a",))
    assert lost_nodes({"a": a, "b": b}) == ["a", "b"]
    assert lost_nodes({"a": a, "b": replace(b, stood_still=20.0)}) == ["b"]


def test_a_delayed_stop_spares_its_controllers_later_attempt():
    stop = Stop(Where("run", "a", 1), 5, RESTART, 1.0, None)
    assert marks.is_newer(2, 5, stop) and not marks.is_newer(1, 5, stop)
    assert not marks.is_newer(2, 4, stop) and not marks.is_newer(2, 5, replace(stop, cause=DOWN))

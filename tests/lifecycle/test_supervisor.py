"""Single orders of events on one supervisor. The simulator plays whole runs."""

from dataclasses import replace

import pytest

from orchestrator.node.lifecycle.attempt import Do, Examined, Exited, Happened, Reviewed
from orchestrator.node.lifecycle.coordinator import Send
from orchestrator.node.lifecycle.supervisor import (
    Arm,
    CallOff,
    Check,
    Claims,
    Heard,
    Signal,
    StopAttempt,
    Store,
    Stored,
    Supervisor,
    event_for,
)
from orchestrator.node.protocol.orders import Order, Standing, Verb
from orchestrator.node.protocol.pool import (
    Ballot,
    Beat,
    Ending,
    Fitness,
    Outcome,
    Phase,
    Proposal,
    Result,
    StoredState,
    Vote,
)
from orchestrator.node.protocol.ranks import Stall
from orchestrator.node.protocol.runs import DOWN, RESTART, Cause, NodeState, Reason
from tests.lifecycle.samples import A_FAILED, B_LOST, RULES, WIPED, beat, record, status

BALLOT = Ballot(1, "a")
SECOND = record(attempt=2, restarts_made=1)
FAILED = Ending(Result.FAILED, 1, A_FAILED, is_announced=True)


class Node:
    """A supervisor whose disk answers at once, unless `disk_error` is None."""

    def __init__(self, name="b", of_record=None, is_introduced=True, disk_error="", rules=RULES, **missed):
        self.now = 100.0
        self.disk_error = disk_error
        self.sent = {}  # the last message to each node
        self.done = []  # all other actions
        state = StoredState(of_record or record(), generation=7)
        self.supervisor = Supervisor(name, tuple("abs"), rules, state, self.now, epoch=1000.0, **missed)
        self.feed(Signal.INTRODUCED if is_introduced else Signal.TIME)

    @property
    def status(self):
        return self.sent["a"]

    @property
    def report(self):
        return self.supervisor.attempt.report

    def feed(self, *events):
        """Return the actions that follow, but for sending and storing."""
        before = len(self.done)
        for event in events:
            for action in self.supervisor.step(event, self.now):
                if isinstance(action, Send):
                    self.sent[action.node] = action.message
                elif not isinstance(action, Store):
                    self.done.append(action)
                elif self.disk_error is not None:
                    self.feed(Stored(action.state, self.disk_error))
        return self.done[before:]

    def hear(self, phase=Phase.RUNNING, sender="a", **fields):
        return self.feed(Heard(sender, beat(phase, **{"echo": self.now, "lag": 0.0, **fields})))

    def wait(self, seconds):
        before = len(self.done)
        until = self.now + seconds
        while self.supervisor.due <= until:
            self.now = self.supervisor.due
            self.feed(Signal.TIME)
        self.now = until
        return self.done[before:]

    def end_job(self, code=1):
        return self.feed(Exited(code), Happened.EMPTIED, Examined(WIPED))


def running(**settings):
    node = Node(**settings)
    node.feed(Happened.ARMED)
    assert node.hear() == [Do.START]
    return node


def between_attempts():
    node = running()
    node.end_job()
    return node


@pytest.mark.parametrize(
    ("order", "event"),
    [
        (Order(Verb.ASK), None),
        (Order(Verb.INTRODUCE), Signal.INTRODUCED),
        (Order(Verb.STOP_ATTEMPT, attempt=2, cause=B_LOST), StopAttempt(2, B_LOST)),
        (Order(Verb.CALL_OFF, cause=DOWN, force=True), CallOff(DOWN, force=True)),
        (Order(Verb.CALL_OFF), None),
        (Order(Verb.END, ending=FAILED), FAILED),
    ],
)
def test_orders_become_events(order, event):
    assert event_for(order) == event


# Arming.


def test_a_member_arms_only_once_the_record_is_on_its_disk():
    node = Node(disk_error=None)
    node.hear(Phase.ARMING)
    assert (node.done, node.status.state) == ([], NodeState.ARMING)
    assert node.supervisor.standing() == Standing(7, 1, 3, is_live=True, is_busy=True, first_to_arm=1)
    assert node.feed(Stored(node.supervisor.state)) == [Arm(record())]
    assert (node.supervisor.standing().first_to_arm, node.supervisor.standing().is_busy) == (2, True)


def test_a_spare_only_stands_by():
    node = Node("s")
    node.hear(spares=("s",), waits_for="a node")
    assert (node.done, node.status.state) == ([], None)
    assert node.supervisor.standing() == Standing(
        7, 1, 3, is_live=True, first_to_arm=2, spares=("s",), waits_for="a node"
    )


def test_a_member_whose_disk_is_full_refuses_the_attempt():
    (arm,) = Node(disk_error="No space").done
    assert arm.refusal.message == "its state_dir cannot be written: No space"


@pytest.mark.parametrize(
    ("event", "cause"),
    [(StopAttempt(1, A_FAILED), A_FAILED), (CallOff(DOWN), DOWN), (Signal.TERMINATED, Cause(Reason.SIGNAL, "b"))],
)
def test_an_attempt_that_is_stopped_before_it_is_armed_still_leaves_a_report(event, cause):
    node = Node(disk_error=None)
    assert Claims.LEAVE not in node.feed(event)
    arm = node.feed(Stored(node.supervisor.state))[0]
    assert (arm.refusal.message, node.report.cause) == ("the attempt was stopped before it was armed", cause)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_supervisor_that_is_never_introduced_hears_nobody_and_leaves(name):
    node = Node(name, is_introduced=False)
    node.feed(Happened.ARMED)
    assert node.hear(sender="s") + node.wait(60.5) == []
    assert (node.sent, node.report.silent) == ({}, ())
    assert node.wait(0.2) == [Do.TERM]
    assert node.supervisor.state.ending == Ending(Result.UNKNOWN, 1, Cause(Reason.EXPIRED, name), is_announced=True)
    assert Claims.LEAVE in node.end_job() + node.wait(1)


def test_a_beat_that_overtakes_the_introduction_is_answered_without_waiting_for_the_next():
    node = Node(is_introduced=False)
    node.feed(Happened.ARMED)
    node.hear(Phase.ARMING)
    assert node.sent == {}
    node.feed(Signal.INTRODUCED)
    assert node.status.state is NodeState.ARMED


@pytest.mark.parametrize(
    ("missed_outcome", "state", "cause"),
    [(None, NodeState.UNKNOWN, B_LOST), (Outcome(NodeState.SUCCEEDED), NodeState.SUCCEEDED, None)],
)
def test_a_node_that_is_taken_back_tells_what_its_disk_knows_and_arms_only_a_later_attempt(
    missed_outcome, state, cause
):
    node = Node(missed_attempt=2, missed_outcome=missed_outcome)
    node.wait(2)
    node.hear()
    assert (node.status.state, node.status.cause, node.status.has_finished) == (state, cause, cause is None)
    assert (node.status.acked_elsewhere, node.supervisor.standing().first_to_arm) == (2, 3)
    assert node.hear(attempt=2, record=SECOND) + node.done == []
    assert node.status.outcome == WIPED
    assert node.hear(attempt=3, record=record(attempt=3)) == [Arm(record(attempt=3))]


# Running.


def test_its_status_echoes_the_beat_and_tells_how_long_the_job_was_quiet():
    node = running()
    node.wait(1)
    node.feed(Signal.OUTPUT)
    node.wait(2)
    node.hear(clock=55.0)
    assert node.status == status(clock=103.0, echo=55.0, state=NodeState.RUNNING, quiet_for=2.0)


def test_what_setup_prints_is_no_sign_of_a_start():
    node = Node()
    node.feed(Signal.OUTPUT)
    node.hear(Phase.ARMING)
    assert node.status.quiet_for is None


def test_a_paused_job_is_not_quiet():
    node = running()
    for _ in range(40):
        node.wait(2)
        node.hear(lag=None)
    assert (node.report.paused, node.status.quiet_for) == (True, 0.0)


def test_news_is_sent_unasked():
    node = running()
    stall = Stall(40, "all_reduce", waiting=1)
    node.feed(Reviewed(stall))
    assert node.status.stall == stall.describe()
    node.sent.clear()
    node.feed(Signal.OUTPUT)
    assert node.sent == {}


def test_it_takes_facts_from_any_coordinator_but_obeys_only_the_one_that_it_follows():
    node = Node()
    node.feed(Happened.ARMED)
    node.hear(Phase.ARMING, spares=("s",))
    assert node.hear(sender="s", finished=("a",)) == []
    assert node.sent["s"].follows_another and not node.status.follows_another
    assert (node.report.finished_ranks, node.supervisor.standing().spares) == ((0,), ("s",))
    assert node.hear(sender="s", cause=A_FAILED, is_failure_announced=True) == [Do.TERM]
    assert node.status.is_failure_announced
    node.hear(sender="s", ending=FAILED)
    assert node.status.ending == FAILED


def test_it_tells_each_coordinator_when_it_last_acked_to_another():
    node = running()
    node.wait(2)
    node.hear(sender="s")
    node.hear()
    assert (node.sent["s"].acked_elsewhere, node.status.acked_elsewhere) == (2, None)


def test_it_reports_whom_the_coordinator_misses_and_that_it_misses_the_coordinator():
    node = running(name="s", of_record=record("abs", ""))
    node.hear(silent={"b": 9.0})
    assert node.report.silent == ("b",)
    node.wait(7)
    node.feed(Signal.TIME)
    assert node.report.silent == ("b", "a")


def test_a_stop_records_a_coordinator_only_if_that_is_late():
    for seconds, silences in ((3, {}), (4, {"a": 4.0})):
        node = running()
        node.wait(seconds)
        node.feed(Signal.TIME, CallOff(DOWN))
        assert node.report.heard_at_stop == silences


def test_it_leads_while_no_coordinator_from_ahead_hears_it():
    node = running()
    node.wait(5.9)
    assert "s" not in node.sent
    node.wait(0.2)
    assert isinstance(node.sent["s"], Beat)
    node.hear(echo=None)
    node.wait(2)
    assert node.sent["s"].silent == {"a": 7.5}
    node.hear()
    node.sent.clear()
    node.wait(5)
    assert node.sent == {}


def test_a_node_that_thaws_pauses_its_job_and_blames_nobody():
    node = running()
    node.now += 200
    assert node.feed(Signal.TIME, Signal.TIME) == [Do.PAUSE]
    assert "s" not in node.sent
    node.feed(StopAttempt(1, B_LOST))
    assert node.report.stood_still == 198.5


def test_a_spare_can_thaw_and_pass_over_what_no_job_of_its_own_has_sent():
    node = Node("s")
    node.now += 200
    assert node.feed(Signal.OUTPUT, Happened.ARMED) == []


def test_a_stop_records_the_silences_of_the_beat_that_brings_it():
    node = running()
    node.hear(cause=Cause(Reason.LOST, "a"), silent={"a": 60.0})
    assert node.report.silent_at_stop == ("a",)


def test_only_the_first_cause_counts():
    node = Node("s")
    node.hear(cause=B_LOST)
    node.hear(cause=A_FAILED)
    assert node.status.cause == B_LOST


def test_down_stops_a_job_whatever_ending_its_node_knows():
    node = running()
    assert node.feed(Ending(Result.SUCCEEDED, 1)) == []
    assert node.feed(CallOff(DOWN)) == [Do.ASK_TO_SAVE]


def test_orders_and_beats_of_an_earlier_attempt_stop_nothing():
    node = Node(of_record=SECOND)
    assert node.feed(StopAttempt(1, A_FAILED), FAILED) + node.hear(cause=A_FAILED, clock=9.0) == []
    assert (node.status.record, node.status.echo) == (SECOND, -1)


@pytest.mark.parametrize(("is_relayed", "is_stopped"), [(False, True), (True, False)])
def test_without_the_probe_only_a_member_that_was_heard_directly_can_be_lost(is_relayed, is_stopped):
    node = Node("a", rules=replace(RULES, peer_timeout=6, is_network_proved=False))
    node.feed(Happened.ARMED, Heard("b", status(state=NodeState.ARMED), is_relayed))
    assert (Do.TERM in node.wait(20)) is is_stopped


def test_go_names_a_wall_time():
    node = Node("a")
    node.feed(Happened.ARMED, Heard("b", status(state=NodeState.ARMED)))
    node.wait(0)
    assert node.sent["b"].start_at == pytest.approx(1100.008)


def test_a_coordinator_that_thaws_gives_the_others_time_to_answer():
    node = Node("a", record(restarts_left=0), rules=replace(RULES, peer_timeout=20))
    node.feed(Happened.ARMED)
    node.wait(1)
    node.now += 100
    node.feed(Signal.TIME)
    assert node.wait(15) == []
    assert node.wait(5) == [Do.TERM]


def test_the_wait_for_the_first_coordinator_begins_with_the_first_introduction():
    node = Node(is_introduced=False)
    for seconds in (30, 5):
        node.wait(seconds)
        node.feed(Signal.INTRODUCED, Signal.TIME)
    assert node.sent == {}
    node.wait(1.1)
    assert "s" in node.sent


def test_a_beat_of_an_earlier_attempt_gets_no_ack():
    node = Node(of_record=SECOND)
    node.hear(sender="s")
    node.hear(attempt=2)
    assert node.status.acked_elsewhere is None


def test_it_tells_of_the_latest_ack_to_any_other_coordinator():
    node = running()
    node.wait(4)
    node.hear(sender="s")
    node.wait(1)
    node.feed(Heard("t", beat(attempt=0)))
    assert node.sent["t"].acked_elsewhere == 1


# Between attempts.


def test_it_withdraws_only_once_its_job_has_ended_and_keeps_its_gpus():
    node = running()
    node.hear(Phase.CHECKING, check=5.0)
    assert not node.status.has_withdrawn
    node.end_job()
    node.hear(Phase.STOPPING)
    assert not node.status.has_withdrawn
    node.wait(1)
    node.hear(Phase.FENCING, check=5.0, ballot=BALLOT)
    node.hear(Phase.FENCING, sender="s")
    assert (node.status.has_withdrawn, node.status.vote, node.sent["s"].acked_elsewhere) == (True, Vote(), 1)
    assert node.done == [Arm(record()), Do.START]


def test_it_makes_each_check_once():
    node = between_attempts()
    assert node.hear(Phase.CHECKING, check=5.0, checked_nodes=("a", "b")) == [Check(5.0, ("a", "b"))]
    assert node.hear(Phase.CHECKING, check=5.0) + node.feed(Fitness(check=5.0)) == []
    assert node.status.fitness == Fitness(check=5.0)


def test_the_answer_to_an_earlier_check_is_dropped():
    node = between_attempts()
    node.hear(Phase.CHECKING, check=6.0)
    node.feed(Fitness(check=6.0), Fitness(check=5.0))
    assert node.status.fitness == Fitness(check=6.0)


def test_the_check_waits_for_the_disk_and_fails_with_it():
    node = between_attempts()
    node.disk_error = None
    node.hear(Phase.CHECKING, check=5.0)
    node.feed(Fitness(check=5.0))
    assert node.status.fitness is None
    node.feed(Stored(node.supervisor.state, "No space"))
    assert node.status.fitness == Fitness(
        check=5.0, problem="cannot write to its state_dir (No space)", cannot_store=True
    )


def test_it_tells_of_a_vote_only_once_that_is_on_its_disk():
    node = between_attempts()
    proposal = Proposal(BALLOT, SECOND)
    node.disk_error = "No space"
    node.hear(Phase.CANVASSING, ballot=BALLOT)
    node.hear(Phase.CANVASSING, ballot=BALLOT)
    assert node.status.vote == Vote()
    node.disk_error = ""
    node.hear(Phase.CANVASSING, ballot=BALLOT)
    assert node.status.vote == Vote(BALLOT)
    node.hear(Phase.PROPOSING, ballot=BALLOT, proposal=proposal)
    assert node.status.vote == Vote(BALLOT, proposal)
    node.disk_error = None
    assert node.hear(Phase.ARMING, attempt=2, record=SECOND) == []
    assert node.status.vote == node.supervisor.state.vote == Vote()


def test_word_of_a_later_attempt_kills_the_job_before_the_next_is_armed():
    node = running()
    node.hear(waits_for="a node")
    assert node.feed(Heard("s", status(attempt=2, record=SECOND))) == [Do.KILL]
    assert (node.report.cause, node.supervisor.standing().waits_for) == (B_LOST, "")
    assert node.end_job(137) == [Arm(SECOND)]


def test_a_node_that_was_replaced_gives_up_its_gpus_and_stands_by():
    assert between_attempts().hear(attempt=2, record=record("as", "b", attempt=2)) == [Claims.RELEASE_GPUS]


def test_with_no_restart_left_the_gpus_are_free_as_soon_as_the_job_has_ended():
    node = Node("s")
    node.hear(attempt=2, record=record("as", "b", attempt=2, restarts_left=0))
    assert node.end_job() == [Do.TERM, Claims.RELEASE_GPUS]


# The end.


@pytest.mark.parametrize(
    ("order", "signal", "is_announced"),
    [
        (CallOff(DOWN), Do.ASK_TO_SAVE, False),
        (CallOff(DOWN, force=True), Do.KILL, False),
        (CallOff(RESTART), Do.ASK_TO_SAVE, True),
    ],
)
def test_a_run_that_is_called_off_leaves_once_its_job_has_ended(order, signal, is_announced):
    node = running()
    assert node.feed(order) == [signal]
    assert node.status.ending == Ending(Result.STOPPED, 1, order.cause, is_announced=is_announced)
    assert node.end_job() == [Claims.RELEASE_GPUS, Claims.LEAVE]


def test_it_leaves_only_once_the_ending_is_on_its_disk_and_votes_no_more():
    node = between_attempts()
    node.disk_error = None
    assert node.feed(FAILED) + node.hear(Phase.CHECKING, check=5.0) == [Claims.RELEASE_GPUS]
    assert node.feed(Stored(node.supervisor.state)) == [Claims.LEAVE]


def test_an_ending_stays_but_for_the_news_that_it_was_announced():
    node = running()
    assert node.feed(replace(FAILED, is_announced=False), CallOff(RESTART)) == []
    node.feed(Ending(Result.STOPPED, 1, DOWN))
    assert node.supervisor.state.ending == replace(FAILED, is_announced=False)
    node.feed(FAILED, Ending(Result.STOPPED, 1, DOWN, is_announced=True))
    assert (node.supervisor.state.ending, node.report.cause) == (FAILED, A_FAILED)


def test_only_an_idle_node_leaves_with_a_coordinator_that_has_lost_touch():
    node = running()
    ending = Ending(Result.UNKNOWN, 1)
    node.hear(Phase.ENDED, ending=ending)
    node.end_job()
    node.hear(Phase.ENDED, sender="s", ending=ending)
    assert node.supervisor.state.ending is None
    assert Claims.LEAVE in node.hear(Phase.ENDED, ending=ending)


def test_term_ends_its_part_and_not_the_run():
    node = running()
    assert node.feed(Signal.TERMINATED) == [Do.ASK_TO_SAVE]
    assert (node.status.cause, node.status.is_leaving, node.status.ending) == (Cause(Reason.SIGNAL, "b"), True, None)
    assert Claims.LEAVE in node.end_job()


def test_a_coordinator_leaves_only_after_the_others():
    node = Node("a")
    node.feed(Heard("b", status(state=NodeState.ARMING)), CallOff(DOWN))
    node.end_job()
    assert Claims.LEAVE not in node.wait(5)
    assert Claims.LEAVE in node.wait(3)


def test_it_wakes_for_each_deadline_of_its_job_and_for_its_turn_to_lead():
    node = running()
    node.wait(5)
    node.feed(Signal.TIME)
    assert node.supervisor.due == 106.0
    node.hear(cause=A_FAILED)
    assert node.supervisor.due == 105.3


def test_a_member_that_has_yet_to_arm_keeps_its_gpus():
    assert Node(of_record=record(restarts_left=0), disk_error=None).done == []


def test_a_node_that_was_replaced_leaves_only_once_its_job_is_gone():
    node = running()
    node.hear(attempt=2, record=record("as", "b", attempt=2))
    assert node.feed(CallOff(DOWN)) == []
    assert Claims.LEAVE in node.end_job()


def test_a_coordinator_that_gets_term_does_not_wait_for_the_others():
    node = Node("a")
    assert Claims.LEAVE in node.feed(Signal.TERMINATED) + node.end_job()


def test_a_node_that_got_term_arms_no_later_attempt():
    node = running()
    node.feed(Signal.TERMINATED)
    node.hear(attempt=2, record=SECOND)
    assert node.end_job()[0].refusal


def test_term_stops_nothing_on_a_spare_or_on_a_node_that_has_finished():
    spare = Node("s")
    finished = running()
    spare.hear()
    finished.end_job(0)
    for node in (spare, finished):
        assert Claims.LEAVE in node.feed(Signal.TERMINATED)
        assert node.status.cause is None

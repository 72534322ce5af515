"""How a copier follows its supervisor's orders and answers its peers, without threads, links or a real clock."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.node.checkpoints.copier import process
from orchestrator.node.convert import dumps, from_json, to_json
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import AskCopier
from orchestrator.node.protocol.copying import BeginAttempt, CopierNews, CopierOrder, Copying, Resumption, Tenant
from orchestrator.node.protocol.runs import Checkpoint
from tests.checkpoints.kit import SERIES, START

PLACES = dict.fromkeys("abs", ("127.0.0.1", 1))
FIRST = Resumption(BeginAttempt(Tenant("run", 10)))
PLANS = {"a": Resumption(BeginAttempt(Tenant("run", 12)), "step-5", True, ("note",)), "b": Resumption(name="step-5")}
BEGIN = CopierOrder(1, ("a", "b"), PLACES, begin=True)
RESUME = CopierOrder(3, ("a", "b"), PLACES, resume=True, rejected="step-6")
FINISH = CopierOrder(finish=True)


class Node:
    """A copier whose background work runs at once, but for its pulse."""

    def __init__(self, monkeypatch, name="a", series=SERIES, first=FIRST):
        self.now = 1000.0
        self.news = []
        self.links = mock.Mock(epoch=0, last_asked=self.now)
        self.restart = mock.Mock(return_value=PLANS)
        self.watching = mock.Mock()
        self.disk = mock.Mock()
        self.thread = mock.Mock()
        self.server = mock.Mock()
        events = SimpleNamespace(Condition=threading.Condition, Lock=threading.Lock, Event=self._event)
        events.Timer = lambda seconds, work: SimpleNamespace(start=work)
        stand_ins = {
            "CopierPool": lambda *_: self.links,
            "ReplicationLoop": self.watching,
            "restore": SimpleNamespace(restart=self.restart),
            "container_access": self.disk,
            "handlers": self.disk,
            "in_background": self._in_background,
            "threading": events,
            "time": SimpleNamespace(monotonic=lambda: self.now, sleep=self.pass_time),
            "_ORDER_PATIENCE": 0,
        }
        for each, stand_in in stand_ins.items():
            monkeypatch.setattr(process, each, stand_in)
        monkeypatch.setattr(process.peers, "Server", self.server)
        self.copier = process.Copier(name, Copying(series, None, START, first), None, self)

    def pass_time(self, seconds):
        self.now += seconds

    def _event(self):
        event = threading.Event()
        event.wait = lambda seconds: event.is_set() or self.pass_time(seconds)
        return event

    def _in_background(self, work, *arguments):
        if arguments:
            work(*arguments)
        else:
            self.pulse = work
        return self.thread

    def recv(self, size):
        order = self.orders.pop(0) if self.orders else None
        if isinstance(order, Exception):
            raise order
        return dumps(order) if order else b""

    def send(self, message):
        self.news.append(from_json(CopierNews, json.loads(message)))

    def follow(self, *orders):
        """Give these orders and hang up. Returns the last news."""
        self.orders = list(orders)
        self.copier.run()
        return self.news[-1] if self.news else None

    def ask(self, **request):
        """As a peer."""
        answer = self.server.call_args.args[2]
        return [event for event, _ in answer(to_json(AskCopier(**request))) if event][0][0]

    def beat(self, *takes):
        """Let the pulse beat on a disk that takes so many seconds each time. Returns the times and the signs."""
        beats = []

        def heartbeat(series, node, epoch, is_job_running):
            beats.append((self.now - 1000, epoch, is_job_running))
            if len(beats) > len(takes):
                raise EOFError
            self.pass_time(takes[len(beats) - 1])
            raise OSError("a fault of the disk stops no pulse")

        self.disk.heartbeat = heartbeat
        with pytest.raises(EOFError):
            self.pulse()
        return beats


def test_rank_0_plans_an_attempt_once_for_all(monkeypatch):
    node = Node(monkeypatch)
    variables = {"ORCH_CHECKPOINT": "/out/step-5", "ORCH_CHECKPOINT_STEP": "5"}
    node.follow(RESUME)
    assert node.news == [CopierNews(attempt=3, name="step-5", variables=variables, has_older=True, notes=("note",))]
    assert node.ask(resume=3, node="b") == PLANS["b"]
    [(_, _, members, spares, criteria)] = [call.args for call in node.restart.call_args_list]
    assert (members, spares, criteria.rejected) == (("a", "b"), ["s"], "step-6")
    assert (criteria.start, node.links.places) == (replace(START, attempt=3, epoch=12), PLACES)


def test_a_plan_is_told_of_the_last_checkpoint_that_the_run_has_had(monkeypatch):
    node = Node(monkeypatch, first=replace(FIRST, name="step-1"))
    node.follow(RESUME, replace(RESUME, attempt=4), replace(BEGIN, attempt=4))
    node.watching.call_args.kwargs["tell"](checkpoint=Checkpoint("/out/step-9", 0, "copied"))
    node.follow(replace(RESUME, attempt=5))
    assert [call.args[-1].had for call in node.restart.call_args_list] == ["step-1", "step-5", "/out/step-9"]


def test_a_refusal_too_is_made_once_for_all(monkeypatch):
    node = Node(monkeypatch)
    node.restart.side_effect = [Refusal("lost"), PLANS]
    assert node.follow(replace(RESUME, attempt=1)).refusal == "lost"
    with pytest.raises(Refusal, match="lost"):
        node.ask(resume=1, node="b")


@pytest.mark.parametrize(("attempt", "reason"), [(2, "attempt 2 is over"), (4, "it has not begun attempt 4")])
def test_a_peer_gets_no_plan_for_another_attempt(monkeypatch, attempt, reason):
    node = Node(monkeypatch)
    node.follow(RESUME)
    with pytest.raises(Refusal, match=reason):
        node.ask(resume=attempt, node="b")


def test_another_rank_asks_rank_0_for_its_plan(monkeypatch):
    node = Node(monkeypatch, "b")
    node.links.ask_copier.return_value = to_json(PLANS["b"])
    assert node.follow(RESUME).name == "step-5"
    node.links.ask_copier.assert_called_once_with("a", AskCopier(resume=3, node="b"))


def test_a_plan_that_comes_after_a_later_order_is_dropped(monkeypatch):
    node = Node(monkeypatch, "b")
    node.links.ask_copier.side_effect = lambda *_: node.follow(CopierOrder(4)) or to_json(PLANS["b"])
    assert node.follow(RESUME) is None


def test_a_request_for_the_disk_goes_to_the_links_as_background_traffic(monkeypatch):
    node = Node(monkeypatch)
    node.links.answer.return_value = [(["reply"], b"")]
    assert node.ask(kind="Scan") == "reply" and node.server.call_args.kwargs == {"yields": True}


def test_an_attempt_begins_with_its_own_plan_and_under_a_new_watch(monkeypatch):
    node = Node(monkeypatch)
    assert node.follow(BEGIN, RESUME, replace(BEGIN, attempt=3)).begun == 3
    assert node.disk.ask.call_args_list == [mock.call(SERIES, FIRST.begin), mock.call(SERIES, PLANS["a"].begin)]
    assert [name for name, *_ in node.watching.mock_calls] == ["", "().stop", "", "().stop"]
    assert node.watching.call_args.args[2:] == (("a", "b"), ["s"])


@pytest.mark.parametrize("more", [{"name": "b"}, {"series": replace(SERIES, folder="")}, {"first": Resumption()}])
def test_only_rank_0_watches_and_only_a_folder_with_books(monkeypatch, more):
    node = Node(monkeypatch, **more)
    node.follow(BEGIN)
    assert node.news == [CopierNews(begun=1)] and not node.watching.called


def test_the_job_starts_though_its_disk_cannot_be_got_ready(monkeypatch):
    node = Node(monkeypatch)
    node.disk.ask.side_effect = OSError("full")
    node.follow(BEGIN)
    assert node.news[-2:] == [CopierNews(trouble="a: full", begun=1), CopierNews(begun=1)]
    assert node.beat() == [(0.5, 10, False)]


def test_the_last_order_is_read_though_the_supervisor_left_news_unread(monkeypatch):
    assert Node(monkeypatch).follow(ConnectionResetError(), BEGIN).begun == 1


def test_the_pulse_is_slower_on_a_slow_disk(monkeypatch):
    node = Node(monkeypatch)
    node.follow(BEGIN)
    assert node.beat(0, 0.125, 5) == [(time, 10, True) for time in (0.5, 1, 2.375, 9.375)]


def test_no_job_runs_in_an_epoch_that_the_disk_only_holds_copies_for(monkeypatch):
    node = Node(monkeypatch)
    node.links.epoch = 11
    node.follow(BEGIN)
    assert node.beat() == [(0.5, 11, False)]


def test_rank_0_dismisses_the_others_once_the_last_save_is_safe(monkeypatch):
    node = Node(monkeypatch)
    node.links.ask_copier.side_effect = [Refusal("gone"), None]
    node.follow(BEGIN, FINISH, RESUME)
    assert node.links.ask_copier.call_args_list == [mock.call(each, AskCopier(leave=True)) for each in "bs"]
    assert (node.thread.join.call_count, node.now, node.orders) == (2, 1000, [RESUME])


@pytest.mark.parametrize("name", "ab")
def test_a_copier_that_nobody_dismisses_leaves_four_seconds_after_the_last_request(monkeypatch, name):
    node = Node(monkeypatch, name)
    node.watching.return_value.finish.return_value = False
    node.follow(BEGIN, FINISH)
    assert 1004 <= node.now < 1004.2 and not node.links.ask_copier.called


def test_a_copier_that_is_dismissed_leaves_at_once(monkeypatch):
    node = Node(monkeypatch, "b")
    assert node.ask(leave=True) is None
    node.follow(FINISH)
    assert node.now == 1000

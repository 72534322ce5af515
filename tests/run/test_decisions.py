import time
from types import SimpleNamespace

import pytest

from orchestrator.inventory.model import Job
from orchestrator.run.launch import what_must_exist
from orchestrator.run.notices import Notices
from orchestrator.run.states import most_missed, run_state

DOWN, FAILED = {"kind": "down", "node": None}, {"kind": "failed", "node": "a"}


@pytest.mark.parametrize(
    ("command", "program", "script"),
    [
        ("torchrun --nnodes=2 train.py --config x.py", "torchrun", "train.py"),
        (("python3", "-u", "my train.py"), "python3", "my train.py"),
        ("./run.sh 2>&1 | tee log", "./run.sh", None),
        ("python -m trainer made/later.py", "python", None),
        ("torchrun --no-python tool.py", "torchrun", None),
        ("python $SCRIPT other.py", "python", None),
        ("cd src && python train.py", "cd", None),
        ("PATH=bin trainer", None, None),
        ("train () { :; }; train", None, None),
        ("trainer || fallback", None, None),
        ("(trainer)", None, None),
    ],
)
def test_only_what_is_surely_needed_is_required(command, program, script):
    found = what_must_exist(command)
    assert (found.get("program"), found.get("script")) == (program, script)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"state": "armed"}, {"state": "arming"}, "starting"),
        ({"state": "succeeded", "started": 1}, {"state": "running", "started": 1}, "running"),
        ({"state": "failed", "cause": FAILED}, {"state": "running"}, "stopping"),
        ({"state": "failed", "cause": FAILED}, {"state": "unknown"}, "failed"),
        ({"state": "stopped", "cause": DOWN}, {"state": "unknown"}, "unknown"),
        ({"state": "succeeded"}, {"state": "unknown"}, "unknown"),
        ({"state": "succeeded"}, {"state": "unknown", "lost": True, "processes": 0}, "failed"),
        (
            {"state": "failed", "cause": FAILED, "stopped_at": 11},
            {"state": "stopped", "cause": DOWN, "stopped_at": 70, "offset": 60},
            "stopped",
        ),
    ],
)
def test_the_runs_state_follows_from_its_nodes(a, b, expected):
    assert run_state({"a": a, "b": b}) == expected


def test_the_node_that_most_others_miss_is_the_one_cut_off():
    assert most_missed({"a": {"silent": ["b", "c"]}, "b": {"silent": ["a"]}, "c": {"silent": ["a"]}}) == ["a"]
    assert most_missed({"a": {"silent": ["b"]}, "b": {"silent": ["a"]}}) == ["a", "b"]


def test_a_cut_off_node_that_speaks_first_gets_rank_0_no_warning():
    reports, warnings = {name: {"state": "running", "started": 1.0} for name in "abc"}, []
    run = SimpleNamespace(id="run", cluster=SimpleNamespace(job=Job()))
    attempt = SimpleNamespace(run=run, created=time.time())
    mirror = SimpleNamespace(
        attempt=attempt, states=lambda: reports, absent={}, disk_error=None, last_output=time.monotonic()
    )
    notices = Notices(mirror, SimpleNamespace(warn=lambda message, fix: warnings.append(message)))
    for witness, missed in ("ba", "ab", "cb"):
        reports[witness]["silent"] = [missed]
        notices.review()
    assert warnings == ["b: silent; the other nodes do not hear it"]

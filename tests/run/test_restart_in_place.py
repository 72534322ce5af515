"""Restarts with no controller. The simulator has the races; these show the real processes."""

import os
import re
import signal

import pytest

from tests.run.jobs import node_states
from tests.support import wait_for, wait_until_clean

# Each attempt waits for a file, and then rank 1 fails, unless the file says otherwise.
GATED = """echo "attempt $ORCH_ATTEMPT from [${ORCH_CHECKPOINT##*/}] with" $(ls "$ORCH_CHECKPOINT" 2>&-)
mkdir -p out/step-$ORCH_ATTEMPT; echo >out/step-$ORCH_ATTEMPT/shard$NODE_RANK; touch began-$ORCH_ATTEMPT
until [ -s gate-$ORCH_ATTEMPT ]; do sleep 0.05; done; . ./gate-$ORCH_ATTEMPT"""
FAILS = "[ $NODE_RANK = 0 ] && sleep 600; exit 7"
TEMPLATE = """\
extends: _trainer
command: |
  echo attempt {{ attempt }} from {{ checkpoint or 'nothing' }}; touch began-{{ attempt }}
  mkdir -p {{ output_dir }}/checkpoint-{{ attempt }} && cd {{ output_dir }}/checkpoint-{{ attempt }}
  [ "$NODE_RANK" = 1 ] || { echo w | tee adapter_model.bin >optimizer.pt; echo {} >trainer_state.json; }
  cd; until [ -s gate-$ORCH_ATTEMPT ]; do sleep 0.05; done; . ./gate-$ORCH_ATTEMPT
"""


@pytest.fixture
def two(make_cluster):
    return make_cluster(2)


def start(cluster, **job):
    cluster.inventory(job={"command": GATED, "restarts": 3, "stop_grace": 1, **job})
    up = cluster.spawn("up")
    await_attempt(cluster, 1)
    return up


def await_attempt(cluster, number):
    wait_for(lambda: all((host.home / f"began-{number}").exists() for host in cluster), what=f"attempt {number}")


def open_gate(cluster, number, script):
    for host in cluster:
        host.write(f"gate-{number}", script)


def test_the_nodes_restart_from_the_newest_checkpoint_and_any_command_finds_the_attempt(two):
    start(two, checkpoints={"path": "out/step-*", "done": "shard0"}).kill()
    open_gate(two, 1, FAILS)
    open_gate(two, 2, "exit $NODE_RANK")  # rank 0 has finished when rank 1 fails
    await_attempt(two, 3)
    status = two.orch("status", "--json").expect().json()
    assert (status["state"], status["attempt"], status["controller"]) == ("running", 3, "none")
    assert 0 < status["training_share"] < 1
    open_gate(two, 3, "true")
    two.orch("wait").expect()
    lines = re.findall(r"gpu02 \| (attempt.*)", two.orch("logs").stdout)
    assert lines[1:] == [f"attempt {n + 1} from [step-{n}] with shard0 shard1" for n in (1, 2)]
    assert two.new_controller().orch("status", "-i", "gpu01,gpu02,", "--json").json()["attempt"] == 3
    wait_until_clean(two)


def test_a_controller_that_wakes_follows_the_attempt_that_it_finds_and_ctrl_c_stops_that(two):
    up = start(two)
    os.kill(up.pid, signal.SIGSTOP)
    open_gate(two, 1, FAILS)
    open_gate(two, 2, FAILS)
    await_attempt(two, 3)
    os.kill(up.pid, signal.SIGCONT)
    up.wait_for_output("attempt 3 from", count=2)
    os.kill(up.pid, signal.SIGINT)
    assert "begun attempt 2 by themselves" in up.wait().expect(130).stderr
    wait_until_clean(two)
    assert node_states(two)[0] == "stopped" and not (two[0].home / "began-4").exists()


def test_the_same_error_on_every_node_twice_ends_the_run(two):
    start(two).kill()
    for number in (1, 2):
        open_gate(two, number, 'trap "" TERM; echo "[rank$NODE_RANK]: KeyError: lr"; exit 1')
    ended = two.orch("wait", "--json").expect(1).json()
    assert (ended["attempt"], ended["note"]) == (2, "Not restarting: every node has failed twice with the same error.")
    wait_until_clean(two)


def test_down_between_two_attempts_leaves_nothing_to_start(two):
    start(two, setup="[ $ORCH_ATTEMPT = 1 ] || { touch arming; sleep 600; }").kill()
    open_gate(two, 1, FAILS)
    wait_for((two[1].home / "arming").exists)
    two.orch("down").expect()
    wait_until_clean(two)
    assert node_states(two)[0] == "stopped" and not (two[0].home / "began-2").exists()


def test_a_template_gets_its_checkpoint_afresh_and_its_paths_are_checked_again(two):
    two.write("mine.yml", TEMPLATE)
    for host in two:
        host.write("data.jsonl", "")
    params = {"model": "a/b", "dataset": "data.jsonl", "output_dir": "my out", "cpu": True}
    start(two, command=None, template="mine.yml", params=params, restarts=2).kill()
    wait_for((two[0].home / "my out/checkpoint-1/trainer_state.json").exists)
    open_gate(two, 1, FAILS)
    await_attempt(two, 2)
    assert (two[1].home / "my out/checkpoint-1/optimizer.pt").exists()
    (two[1].home / "data.jsonl").unlink()
    open_gate(two, 2, FAILS)
    ended = two.orch("wait").expect(1).stderr
    assert "attempt 3" in ended and "params.dataset: there is no data.jsonl" in ended
    assert re.search(r"gpu02 \| attempt 2 from .*/my out/checkpoint-1\n", two.orch("logs").stdout)
    assert not (two[0].home / "began-3").exists()

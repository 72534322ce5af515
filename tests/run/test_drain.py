"""Stops that let the job save, and drains, on real hosts. The simulator has the races."""

import os
import re
import signal
from contextlib import suppress

import pytest

from tests.run.test_spares import close_the_laptop, power_off, status, with_spares
from tests.support import VENV_SETUP, hardware, wait_for

pytestmark = [pytest.mark.namespaces, pytest.mark.slow]

# Every node saves its own part: step 1 at the start, step 5 when told to, and step 9 on TERM.
JOB = """
save() { mkdir -p out/ck-$1; echo $1 >out/ck-$1/part-$NODE_RANK; touch out/ck-$1/done; }
[ -z "$ORCH_CHECKPOINT" ] || { cp $ORCH_CHECKPOINT/part-$NODE_RANK resumed; exec sleep 600; }
[ -z "$SAVES_ON_TERM" ] || trap '[ ! -e is-slow ] || sleep 3; save 9; exit 0' TERM
save 1
until [ -e save-now ]; do sleep 0.1 || :; done
save 5
while :; do sleep 0.1 || :; done
"""


def start(cluster, saves_on_term, spares=1, **job):
    checkpoints = {"path": "out/ck-*", "done": "done"}
    env = {"SAVES_ON_TERM": "1" if saves_on_term else ""}
    with_spares(cluster, spares, command=JOB, env=env, checkpoints=checkpoints, stop_grace=20, **job)
    cluster.orch("up", "-d").expect()
    wait_for(lambda: status(cluster)["checkpoint"], what="the first checkpoint to be safe")


def save_now(cluster):
    for host in cluster:
        host.write("save-now", "")


def resumed_from(host):
    path = host.home / "resumed"
    return wait_for(lambda: path.exists() and path.read_text().split(), 120, f"the job to resume on {host.name}")[-1]


def test_what_the_job_saves_at_down_is_on_two_nodes_when_down_returns(make_cluster):
    cluster = make_cluster(3)
    start(cluster, saves_on_term=True)
    down = cluster.orch("down").expect()
    power_off(cluster, "gpu01")

    assert re.search(r"stopped after .*\ncheckpoint \S+/ck-9, .* safe on two nodes", down.stderr)
    assert "stop_grace" not in down.stderr
    cluster.orch("up", "-d").expect()
    assert resumed_from(cluster["gpu03"]) == "9"


def test_down_says_when_the_grace_has_run_out_during_a_save(make_cluster):
    cluster = make_cluster(2)
    command = "[ $NODE_RANK = 0 ] || trap 'sleep 600' TERM; touch up; while :; do sleep 0.1; done"
    cluster.orch("up", "-d", with_spares(cluster, 0, command=command, stop_grace=3)).expect()
    wait_for(lambda: all((host.home / "up").exists() for host in cluster), what="both jobs")
    assert re.search(r"stop_grace ran out on (gpu02|gpu\[01-02\]),", cluster.orch("down").expect().stderr)


def test_at_the_time_limit_a_job_that_saves_and_exits_with_0_has_not_succeeded(make_cluster):
    cluster = make_cluster(2)
    start(cluster, saves_on_term=True, spares=0, time_limit=5)
    assert cluster.orch("wait", "--json").expect(1).json()["state"] == "stopped"
    wait_for(lambda: status(cluster)["checkpoint"]["kept"] == "copied", what="the last checkpoint to be copied")
    assert status(cluster)["checkpoint"]["path"].endswith("ck-9")


def test_down_after_checkpoint_says_what_it_waits_for_and_outlives_its_terminal(make_cluster):
    cluster = make_cluster(2)
    start(cluster, saves_on_term=False, spares=0)
    cluster.spawn("down", "--after-checkpoint").wait_for_output("Waiting for  a checkpoint after")
    close_the_laptop(cluster)
    assert "It stops at the next checkpoint." in cluster.orch("status").stdout

    save_now(cluster)
    wait_for(lambda: not cluster.processes(), what="the nodes to stop the run")
    now = status(cluster)
    assert (now["state"], now["checkpoint"]["path"][-4:], now["checkpoint"]["kept"]) == ("stopped", "ck-5", "copied")


def test_with_nnodes_and_no_restarts_only_a_marked_spare_stands_by(make_cluster):
    cluster = make_cluster(4)
    start(cluster, saves_on_term=False, nnodes=2)
    assert wait_for(lambda: status(cluster)["spares"]) == ["gpu04"]
    assert "gpu04 takes the place of gpu02" in cluster.orch("drain", "gpu02", "--now").expect().stderr
    assert resumed_from(cluster["gpu04"]) == "1"


def test_a_drained_node_is_free_and_its_files_are_elsewhere_though_no_restart_is_allowed(make_cluster):
    cluster = make_cluster(3, hardware=hardware.mi300x(hcas=0))
    start(cluster, saves_on_term=False)
    drain = cluster.spawn("drain", "gpu01").wait_for_output("at the next checkpoint")
    save_now(cluster)
    assert "gpu03 takes the place of gpu01, which was drained." in drain.wait().expect().stderr

    cluster.orch("up", "--limit", "gpu01", "--set", "checkpoints=", "--", "true").expect()
    assert (cluster["gpu03"].home / "out/ck-5/part-0").exists()
    assert resumed_from(cluster["gpu03"]) == "5"
    assert "no spare stands by" in cluster.orch("drain", "gpu02").expect(3).stderr
    assert 'Did you mean "gpu02"?' in cluster.orch("drain", "gpu2").expect(2).stderr
    power_off(cluster, "gpu01")
    assert "gpu01: cannot be reached" in cluster.orch("down").expect(0).stderr


@pytest.mark.parametrize("command", [("down",), ("restart", "-d")])
def test_a_drained_node_that_is_switched_off_leaves_no_doubt_though_it_is_half_the_pool(make_cluster, command):
    cluster = make_cluster(2)
    cluster.orch("up", "-d", with_spares(cluster, 1, command="sleep 600")).expect()
    cluster.orch("drain", "gpu01", "--now").expect()
    power_off(cluster, "gpu01")
    assert [node["name"] for node in cluster.orch(*command, "--json").expect().json()["nodes"]] == ["gpu02"]


@pytest.mark.parametrize("node", ["gpu01", "gpu02"])
def test_when_a_node_shuts_down_a_spare_goes_on_from_what_the_job_saved_then(make_cluster, node):
    cluster = make_cluster(3)
    start(cluster, saves_on_term=True, restarts=1)
    close_the_laptop(cluster)
    other = {"gpu01": "gpu02", "gpu02": "gpu01"}[node]
    cluster[other].write("is-slow", "")  # so the save is complete only after this node's job has ended
    for process in cluster[node].processes():
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)

    assert resumed_from(cluster["gpu03"]) == "9"
    wait_for(lambda: not cluster[node].processes(), what="everything of the run to leave the node")


def test_a_job_that_exits_with_0_while_systemd_stops_the_node_has_not_succeeded(make_cluster):
    cluster = make_cluster(2)
    cluster["gpu02"].program("systemctl", "echo stopping; exit 1")
    ended = cluster.orch("up", "--json", with_spares(cluster, 0, command="true")).expect(1)
    assert "gpu02" in ended.stderr
    assert status(cluster)["state"] == "failed"


def test_a_torchrun_that_only_waits_for_the_other_nodes_does_not_use_up_the_grace(make_cluster):
    cluster = make_cluster(2)
    for host in cluster:
        host.write("rank.sh", "touch up; [ $RANK = 0 ] || exec sleep 600")
    command = "torchrun --no-python bash rank.sh"
    cluster.orch("up", "-d", with_spares(cluster, 0, command=command, setup=VENV_SETUP, stop_grace="1h")).expect()
    wait_for(lambda: all((host.home / "up").exists() for host in cluster), what="both ranks")
    status(cluster)  # meanwhile rank 0 ends, and its torchrun begins to wait
    cluster.orch("down", timeout=200).expect()
    assert not any(each.name == "pt_elastic" for each in cluster.processes())


def test_a_dead_node_that_was_replaced_fails_neither_fetch_nor_down(make_cluster):
    cluster = make_cluster(3)
    start(cluster, saves_on_term=False, restarts=1)
    power_off(cluster, "gpu02")
    resumed_from(cluster["gpu03"])

    assert "gpu02 has left the run" in cluster.orch("fetch", "out/ck-1").expect(0).stderr
    cluster.orch("fetch", "out/ck-1", "--node", "gpu[01-02]").expect(1)
    assert "gpu02: cannot be reached" in cluster.orch("down").expect(0).stderr


def test_top_says_restarting_between_attempts(make_cluster):
    cluster = make_cluster(2)
    cluster.orch("up", "-d", with_spares(cluster, 0, command="sleep 600", restarts=100)).expect()
    assert "restarting" not in cluster.orch("top", "--once").expect().stdout
    power_off(cluster, "gpu02")
    wait_for(lambda: "restarting" in cluster.orch("top", "--once").stdout, what="top to show the restart")


def test_waiting_for_a_checkpoint_is_refused_where_the_job_has_none(make_cluster):
    cluster = make_cluster(2)
    cluster.orch("up", "-d", with_spares(cluster, 1, command="sleep 600")).expect()
    assert "`orch down` stops it now" in cluster.orch("down", "--after-checkpoint").expect(2).stderr
    assert "--now" in cluster.orch("drain", "gpu01").expect(2).stderr
    assert cluster.orch("drain", "gpu01", "--now", "--json").expect().json()["nodes"][0]["name"] == "gpu02"

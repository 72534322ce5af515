import json
import re
import subprocess
from datetime import datetime

import pytest

from tests.run.jobs import PYTHON

TAKING_TURNS = """
for n in 1 2 3 4 5 6; do
  if [ $((n % 2)) != $NODE_RANK ]; then
    until [ $n = 1 ] || [ -e turn$((n - 1)) ]; do sleep 0.01; done
    echo "line $n" >&$((n == 4 ? 2 : 1)); sleep 0.3; touch turn$n
  fi
done"""
ODD_BYTES = r"""
printf 'bad \xff\xfe byte\n'; printf '\033]0;title\007\033[2J\033[31mred\033[0m\a\n'; printf 'crlf\r\n'
for n in $(seq 300); do printf '\rbar %s' $n; done; echo
head -c 3000000 /dev/zero | tr '\0' x; echo; printf 'no newline'"""


@pytest.fixture(scope="module")
def finished(module_local):
    module_local.orch("up", module_local.inventory(job={"command": TAKING_TURNS})).expect()
    return module_local


def texts(controller, *args):
    return [line["text"] for line in controller.orch("logs", "--json", *args).expect().json_lines()]


def test_nodes_are_merged_in_time_order(finished):
    assert finished.orch("logs").stdout.splitlines() == [f"node{2 - n % 2} | line {n}" for n in range(1, 7)]
    fourth = finished.orch("logs", "--json").json_lines()[3]
    assert datetime.strptime(fourth.pop("time"), "%Y-%m-%dT%H:%M:%S.%fZ")
    assert fourth == {"node": "node2", "attempt": 1, "stream": "stderr", "text": "line 4"}


def test_filters_combine(finished):
    fourth = finished.orch("logs", "--json").json_lines()[3]["time"]
    assert texts(finished, "--node", "node1", "--tail", "2") == ["line 3", "line 5"]
    assert texts(finished, "--grep", "[25]$") == ["line 2", "line 5"]
    assert texts(finished, "--since", fourth[:-4] + "Z", "-f") == ["line 4", "line 5", "line 6"]
    assert texts(finished, "--since", "1h", "--tail", "0") == []


@pytest.mark.parametrize(
    "mistake", [("--grep", "("), ("--since", "teatime"), ("--node", "node9"), ("--attempt", "2"), ("--tail", "-1")]
)
def test_a_bad_filter_is_named(finished, mistake):
    assert mistake[0] in finished.orch("logs", *mistake).expect(2).stderr


def test_out_collects_raw_logs_a_merged_log_and_the_plan(finished):
    for _ in range(2):
        finished.orch("logs", "--out", "saved").expect()
    saved = finished.cwd / "saved"
    assert (saved / "nodes/node1.log").read_text() == "line 1\nline 3\nline 5\n"
    assert re.findall(r"Z node\d \| line (\d)", (saved / "merged.log").read_text()) == list("123456")
    assert json.loads((saved / "plan.json").read_text())["nodes"][1]["env"]["NODE_RANK"] == "1"
    mine = finished.write("mine/plan.json", "my own")
    finished.orch("logs", "--out", "mine").expect(2)
    assert mine.read_text() == "my own"


def test_odd_bytes_lose_nothing_and_drive_no_terminal(local):
    live = local.orch("up", local.inventory(job={"command": ODD_BYTES}, nodes=["n"])).expect().stdout
    expected = [r"bad \xff\xfe byte", r"red\x07", "crlf", "bar 300", "x" * 3_000_000, "no newline"]
    assert live == local.orch("logs").stdout == "".join(f"n | {line}\n" for line in expected)
    local.orch("logs", "--out", "saved").expect()
    assert (local.cwd / "saved/nodes/n.log").read_bytes() == subprocess.check_output(["bash", "-c", ODD_BYTES])


@pytest.mark.slow
def test_a_terminal_gets_colour_and_bars_in_place(local):
    command = r"printf '\033]0;title\007\033[31mred\n'; for n in 1 2 3; do printf '\rbar %s' $n; sleep 0.4; done; echo"
    shown = local.spawn("up", local.inventory(job={"command": command}, nodes=["n"]), pty=True).read()
    assert "\x1b[31mred\x1b[0m" in shown and "title" not in shown
    assert re.search(r"bar [12]\r\x1b\[2K", shown) and re.findall(r"bar \d\r\n", shown) == ["bar 3\r\n"]
    assert "\x1b[3" not in local.spawn("logs", pty=True, env={"NO_COLOR": "1"}).read()


@pytest.mark.slow
def test_a_place_that_cannot_be_written_is_bad_input(local):
    inventory, nowhere = local.inventory(job={"command": "touch started"}), local.write("file", "") / "below"
    assert "ORCH_HOME: cannot write" in local.orch("up", inventory, env={"ORCH_HOME": str(nowhere)}).expect(2).stderr
    assert not (local.cwd / "started").exists()
    local.orch("up", inventory).expect()
    for command in ("logs", "report"):
        assert "--out" in local.orch(command, "--out", nowhere).expect(2).stderr


@pytest.mark.slow
def test_logs_outlive_their_nodes(make_cluster):
    cluster = make_cluster(2)
    up = cluster.spawn("up", cluster.inventory(job={"command": "echo kept; sleep 600"})).wait_for_output("kept", 2)
    up.kill()
    for host in cluster:
        host.stop_sshd()
    result = cluster.orch("logs").expect()
    assert sorted(result.stdout.splitlines()) == ["gpu01 | kept", "gpu02 | kept"] and "gpu[01-02]" in result.stderr


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(local):
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    local.inventory(job={"command": f"head -c 100000000 <(yes {'x' * 99})"})
    for command in (["up"], ["logs"], ["logs", "--tail", "5"]):
        assert int(local.run([PYTHON, "-c", peak, local.executable, *command]).expect().stdout) < 120_000


@pytest.mark.slow
def test_a_node_whose_clock_is_an_hour_ahead_keeps_its_place(local):
    shift = "import sys, time; real = time.time; time.time = lambda: real() + 3600; exec(sys.argv[1])"
    python = local.write("ahead", f'#!/bin/sh\nexec {PYTHON} -I -S -c "{shift}" "$4"\n', 0o755)
    nodes = {"node1": {"python": str(python)}, "node2": {}}
    local.orch("up", local.inventory(job={"command": TAKING_TURNS}, nodes=nodes)).expect()
    assert texts(local) == [f"line {n}" for n in range(1, 7)]
    (record,) = local.orch_home.glob("runs/*/1/states.json")
    assert round(json.loads(record.read_text())["nodes"]["node1"]["offset"], -1) == 3600


@pytest.mark.slow
def test_memory_does_not_grow_with_a_line(local):
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    local.inventory(job={"command": "yes é | tr -d '\\n' | head -c 230000000; false"}, nodes=["n"])
    for command in (["up"], ["logs", "--json", "--tail", "9"]):
        assert int(local.run([PYTHON, "-c", peak, local.executable, *command]).expect().stdout) < 210_000


@pytest.mark.parametrize(
    ("command", "expected"),
    [("echo step 1/9 loss 1; kill -9 $$", "SIGKILL"), ("python3 -c 'import nosuch'; true", "no failure")],
)
def test_why_reads_a_collected_folder_with_its_exit_codes(local, command, expected):
    local.orch("up", local.inventory(job={"command": command}, nodes=["n"]))
    local.orch("logs", "--out", "saved").expect()
    verdict = local.orch("why", "saved").expect().stdout
    assert expected in verdict and "merged" not in verdict

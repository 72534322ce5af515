"""Who gets TERM when a job is stopped, even if the node is so busy that the job runs between two signals."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# In a process of its own, since the job's processes are all the children of the one that holds it.
STOP_SLOWLY = """
import os, signal, sys, time
from orchestrator.node.protocol.commands import Environment
from orchestrator.node.protocol.recipes import Spec
from orchestrator.node.runtime import processes
from orchestrator.node.runtime.shell import Shell
from orchestrator.node.supervise.job.processes import JobProcesses
from orchestrator.node.supervise.loop import Loop

def send_and_wait(pids, number, send=processes.send):
    send(pids, number)
    time.sleep(0.1)

spec = Spec(nodes=("gpu01",), rank=0, master_port=0, command="", environment=Environment())
job = JobProcesses(Loop(), spec, Shell(spec.environment, [sys.argv[1]], "marker"), print, print)
while not os.path.exists("ready"):
    time.sleep(0.01)
processes.send = send_and_wait
job.signal(signal.SIGTERM)
while job.reap():
    time.sleep(0.01)
"""


def stop_slowly(script, folder):
    subprocess.run([sys.executable, "-c", STOP_SLOWLY, f"cd {folder}; {script}"], cwd=folder, check=True, timeout=50)


def test_what_a_handler_of_term_starts_gets_no_term(tmp_path):
    stop_slowly("trap 'sleep 0.6 && touch saved; exit' TERM; touch ready; while :; do sleep 100; done", tmp_path)
    assert (tmp_path / "saved").exists()


TRAINING = "trap 'sleep 0.6 && echo saving && touch saved; exit' TERM; touch ready; while :; do sleep 0.1; done"


def test_tee_stays_while_its_command_saves(tmp_path):
    (tmp_path / "train.sh").write_text(TRAINING)
    stop_slowly("bash train.sh | tee log", tmp_path)
    assert (tmp_path / "saved").exists()


def test_timeout_does_not_repeat_the_signal(tmp_path):
    (tmp_path / "train.sh").write_text(TRAINING)
    stop_slowly("timeout --verbose 100 bash train.sh 2>errors; true", tmp_path)
    assert "sending signal" not in (tmp_path / "errors").read_text()
    assert (tmp_path / "saved").exists()


def test_a_child_that_starts_just_before_term_gets_it_too(tmp_path):
    stop_slowly("trap 'wait; touch ended; exit' TERM; touch ready; while :; do sleep 100 & sleep 0.02; done", tmp_path)
    assert (tmp_path / "ended").exists()

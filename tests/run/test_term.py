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


@pytest.mark.parametrize("command", ["bash train.sh | tee log", "timeout 100 bash train.sh; true"])
def test_a_program_that_follows_its_command_gets_no_term_that_would_spoil_the_save(tmp_path, command):
    handler = "sleep 0.6 && echo saving && touch saved; exit"
    (tmp_path / "train.sh").write_text(f"trap '{handler}' TERM; touch ready; while :; do sleep 0.1; done")
    stop_slowly(command, tmp_path)
    assert (tmp_path / "saved").exists()


def test_a_child_that_starts_just_before_term_gets_it_too(tmp_path):
    stop_slowly("trap 'wait; touch ended; exit' TERM; touch ready; while :; do sleep 100 & sleep 0.02; done", tmp_path)
    assert (tmp_path / "ended").exists()

import json
import os
import re
import signal

import pytest

from tests.frameworks.jobs import MESSAGES, PATIENCE, trainer_state, tuning, write_job
from tests.support import wait_for

EXTRA = "--model_type llama --template chatml --dataloader_num_workers 0 --gradient_checkpointing false"


def steps(output):
    return [int(step) for step in re.findall(r"'loss'.*?'global_step/max_steps': '(\d+)/", output)]


@pytest.mark.timeout(1800)  # the first run installs ms-swift
def test_ms_swift_is_killed_and_resumes_on_hosts_with_separate_disks(two_hosts):
    first, second = two_hosts
    params = tuning(max_steps=8, save_steps=2)
    write_job(two_hosts, "ms-swift", "swift-sft", {"train.jsonl": MESSAGES}, params=params, command=EXTRA, restarts=1)
    up = two_hosts.spawn("up")
    up.wait_for_output("'global_step/max_steps': '3/8'", timeout=PATIENCE)
    assert not (second.home / "job/out/checkpoint-2/trainer_state.json").exists()
    [worker] = [process for process in second.processes() if re.search(r" -u \S+/cli/sft\.py", process.command)]
    os.kill(worker.pid, signal.SIGKILL)
    # orch removes what it has brought to the second node once two newer checkpoints are safe, so look now.
    [brought] = wait_for(lambda: list(second.home.glob("job/out/checkpoint-*/trainer_state.json")), PATIENCE)
    state_on_second = json.loads(brought.read_text())
    done = up.wait(timeout=PATIENCE).expect(0)

    resumed = int(re.search(r"Resuming from \S+/checkpoint-(\d+)", done.stderr)[1])
    assert state_on_second == trainer_state(first, resumed)
    lines = two_hosts.orch("logs", "--json").json_lines()
    again = "\n".join(line["text"] for line in lines if line["attempt"] == 2)
    assert steps(again) == list(range(resumed + 1, 9))
    assert "world_size: 2" in again
    losses = [entry["loss"] for entry in trainer_state(first, 8)["log_history"] if "loss" in entry]
    assert len(losses) == 8 and losses[-1] < losses[0]
    wait_for(lambda: not two_hosts.processes())

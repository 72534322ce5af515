import re

import pytest

from tests.frameworks.jobs import INSTRUCTIONS, MESSAGES, PATIENCE, trainer_state, tuning, write_job

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1800)]


def assert_two_ranks_took(steps, host):
    state = trainer_state(host, steps)
    assert len([entry for entry in state["log_history"] if "loss" in entry]) == steps
    assert state["epoch"] == steps * 2 / 64  # two of the 64 samples in each step


@pytest.mark.parametrize("layout, rows", [("alpaca", INSTRUCTIONS), ("messages", MESSAGES)], ids=["alpaca", "messages"])
def test_llama_factory_tunes_on_two_hosts_with_a_dataset_that_orch_registers(two_hosts, layout, rows):
    params = tuning(max_steps=2, chat_template="chatml", dataset_format=layout)
    write_job(two_hosts, "llama-factory", "llama-factory-lora", {"train.jsonl": rows}, params=params)
    done = two_hosts.orch("up", timeout=PATIENCE).expect(0)
    assert "world size: 2" in done.stdout
    assert_two_ranks_took(2, two_hosts[0])


def test_peft_tunes_on_two_hosts_prints_its_speed_and_goes_on_from_its_checkpoint(two_hosts):
    write_job(two_hosts, "ms-swift", "peft-lora", {"train.jsonl": MESSAGES}, params=tuning(max_steps=2))
    report = r"step (\d)/\d: [1-9]\d* tokens/s, \d\.\d\d GiB host memory"
    assert re.findall(report, two_hosts.orch("up", timeout=PATIENCE).expect(0).stdout) == ["1", "2"]
    further = two_hosts.orch("up", "--", "--max_steps", "3", timeout=PATIENCE).expect(0)
    assert re.findall(report, further.stdout) == ["3"]
    assert_two_ranks_took(3, two_hosts[0])

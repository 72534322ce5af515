"""The real Megatron-SWIFT, on two hosts with separate disks. without_gpu/ has what stands in."""

import re
from pathlib import Path

import pytest

from tests.frameworks.jobs import MESSAGES, PATIENCE, write_job

pytestmark = [pytest.mark.stacks, pytest.mark.namespaces, pytest.mark.timeout(1800)]

WITHOUT_GPU = Path(__file__).with_name("without_gpu")
EXTRA = (
    "--model_type qwen3 --template chatml --check_model false --ddp_backend gloo "
    "--dataloader_num_workers 1 --dataset_num_proc 1 "
    # To save a merged model, ms-swift adds the adapters to the weights and subtracts them again, which rounds them.
    "--merge_lora false"
)


def losses(output):
    """The loss that was printed for each step."""
    rows = re.findall(r"'loss': '?([\d.]+).*'iteration': '(\d+)/", output)
    return {int(step): float(loss) for loss, step in rows}


@pytest.mark.parametrize("tuner_type", ["full", "lora"])
def test_megatron_saves_and_resumes_with_the_losses_of_an_unbroken_run(make_cluster, tiny_model, tuner_type):
    cluster = make_cluster(2)
    params = {"model": str(tiny_model), "dataset": "train.jsonl", "output_dir": "out", "tuner_type": tuner_type}
    params |= {"train_iters": 6, "save_steps": 3, "max_length": 128, "lr": 0.003}
    files = {"train.jsonl": MESSAGES}
    write_job(
        cluster, "megatron", "megatron-sft", files, env={"PYTHONPATH": str(WITHOUT_GPU)}, params=params, command=EXTRA
    )

    unbroken = losses(cluster.orch("up", timeout=PATIENCE).expect(0).stdout)
    assert list(unbroken) == [1, 2, 3, 4, 5, 6]
    assert unbroken[6] < unbroken[1]
    assert list(cluster[0].home.glob("job/out/checkpoint-6/*.safetensors"))
    status = cluster.orch("status", "--json").json()
    assert status["progress"]["step"] == 6

    # The later losses match only if the weights, the optimizer, the schedule and the place in the data all came back.
    resumed = cluster.orch("up", "--from", f"{status['run']}:checkpoint-3", timeout=PATIENCE).expect(0)
    assert losses(resumed.stdout) == {step: unbroken[step] for step in (4, 5, 6)}

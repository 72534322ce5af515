import pytest

from orchestrator.events import Reporter
from orchestrator.health import torchrun
from orchestrator.inventory.model import Job


def warnings(command, nnodes=2):
    said, reporter = [], Reporter()
    reporter.warn = lambda message, fix="": said.append(message)
    torchrun.check(Job(command=command), nnodes, reporter)
    return said


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("torchrun --nnodes=4 train.py", "--nnodes 4, but the job has 2 nodes"),
        (("venv/bin/torchrun", "--standalone", "--nnodes", "1", "train.py"), "--nnodes 1"),
        ("cd x && A=1 exec torchrun --nproc_per_node 8 \\\n --node_rank 0 train.py | tee log", "--node-rank 0"),
        ("torchrun --master_addr=127.0.0.1 -m train", "--master-addr 127.0.0.1"),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint localhost:29400 train.py", "--rdzv-endpoint localhost:29400"),
        ("python3 -u -m torch.distributed.launch --use_env --node_rank=0 train.py", "--node-rank 0"),
        ("[ $NODE_RANK = 0 ] || exit; torchrun --standalone train.py", "--standalone"),
    ],
)
def test_a_flag_that_cannot_fit_gets_a_warning(command, words):
    [warning] = warnings(command)
    assert words in warning


@pytest.mark.parametrize(
    "command",
    [
        "torchrun train.py --nnodes 4 --standalone",
        "torchrun --nnodes 2 --node_rank $NODE_RANK --master_addr=$MASTER_ADDR train.py",
        "torchrun --nnodes 1:4 --rdzv_backend=c10d --node_rank=0 --rdzv_endpoint=gpu01 train.py",
        "echo torchrun --standalone",
        "# torchrun --standalone\ntorchrun train.py",
        "python -c 'print(1); torchrun --standalone'",
    ],
)
def test_other_commands_get_none(command):
    assert warnings(command) == []


def test_standalone_suits_one_node_and_is_refused_for_several(local):
    assert warnings("torchrun --standalone --node_rank=0 train.py", nnodes=1) == []
    refusal = local.orch("up", local.inventory(), "--", "torchrun", "--standalone", "train.py").expect(2)
    assert "Take --standalone out" in refusal.stderr
    assert local.orch("runs", "--json").json()["runs"] == []

"""Jobs that name, rotate or clear their checkpoints in less usual ways, and disks that forget them."""

import os
import shutil

import pytest

from orchestrator.errors import NotReady
from orchestrator.inventory.model import Job, Node
from orchestrator.node.checkpoints.disk import unmatched
from orchestrator.node.checkpoints.manifests import names
from orchestrator.node.protocol.series import Series
from orchestrator.transfer import training

PART = {"w": "x" * 1000, "done": ""}


@pytest.mark.parametrize(
    ("ordered", "step"),
    [
        (["loss=0.92-step=100.ckpt", "loss=0.31-step=300.ckpt"], 300),
        (["epoch=1-val_loss=0.92.ckpt", "epoch=2-val_loss=1.5e-05.ckpt"], 2),
        (["acc91-it7.ckpt", "acc88-it8.ckpt"], 8),
        (["run2-epoch1.5.ckpt", "run2-epoch2.5.ckpt"], 2),
        (["2027.01.02-900.ckpt", "2027.01.03-10.ckpt"], 10),
    ],
)
def test_a_metric_in_a_name_is_no_step(ordered, step):
    assert names.oldest_first("*.ckpt", ordered) == ordered
    assert names.is_later("*.ckpt", ordered[1], ordered[0])
    assert names.step("*.ckpt", ordered[1]) == step


@pytest.mark.parametrize(("is_renamed", "first_to_count"), [(True, 2), (False, 4)])
def test_saves_count_though_the_first_was_larger_and_only_the_latest_is_kept(disks, is_renamed, first_to_count):
    cluster = disks(done="")
    cluster.save("step-1", ["weights", "config"])
    assert cluster.replicate(quiet_seconds=11) == "step-1"
    for step in range(2, first_to_count + 1):
        cluster.save(f"step-{step}", ["weights"])
        if is_renamed:
            cluster.renamed.add(f"{cluster.folders['a']}/step-{step}")
        cluster.remove("a", f"step-{step - 1}")
        safe = cluster.replicate(quiet_seconds=2)
        assert safe == f"step-{step if step == first_to_count else 1}"


def test_what_resumptions_have_brought_to_other_ranks_does_not_pile_up(disks):
    cluster = disks()
    for step in range(1, 6):
        cluster.save(f"step-{step}", {**PART, "deep/er": "x", "log": "x"}, {"own": "x"})
        assert cluster.replicate() == f"step-{step}"
        cluster.end()
        assert cluster.restart() == f"step-{step}"
        if step == 1:
            cluster.write("b", "step-1/notes", "mine")
    assert sorted(cluster.contents("b", "step-1")) == ["notes", "own"]
    assert os.listdir(f"{cluster.folders['b']}/step-3") == ["own"]
    assert "w" in cluster.contents("b", "step-4")
    assert {"w", "own"} <= cluster.contents("a", "step-1").keys()


def test_a_job_that_begins_by_clearing_its_folder_is_still_recorded_and_copied(disks):
    cluster = disks()
    for node in "ab":
        shutil.rmtree(cluster.folders[node])
    cluster.look()
    assert not os.path.exists(cluster.folders["a"])  # the job may want to make it itself
    cluster.save("step-1", PART)
    assert cluster.replicate() == "step-1"
    cluster.end()
    with pytest.raises(NotReady, match="another training"):
        cluster.up("another")


@pytest.mark.parametrize(
    ("pattern", "saved", "is_stray"),
    [
        ("checkpoint-*", "out/model_100", True),
        ("checkpoint-*", "out/100", True),
        ("checkpoint-*", "out/checkpoint-last", True),
        ("checkpoint-*", "out/final/model.safetensors", True),
        ("checkpoint-*", "out/checkpoint-1/model.safetensors", False),
        ("checkpoint-*", "out/runs/version_0", False),
        ("checkpoint-*", "cache/model.safetensors", False),
        ("*/checkpoint-*", "out/1", False),
    ],
)
def test_in_the_checkpoints_own_folder_other_names_are_strays_too(tmp_path, pattern, saved, is_stray):
    (tmp_path / saved).mkdir(parents=True)
    series = Series(str(tmp_path / "out"), "", pattern, workdir=str(tmp_path))
    assert unmatched.find(series, since_ns=0) == (str(tmp_path / saved) if is_stray else "")


def test_a_tokenizers_token_is_part_of_the_training_and_a_logins_is_not():
    node = Node("a", "a", env={"PAD_TOKEN": "<pad>", "HF_TOKEN": "short"})
    assert [name for name in training.of_job(Job(command="train"), [node], None) if "TOKEN" in name] == [
        "env.PAD_TOKEN"
    ]


def test_a_report_in_the_project_is_not_code():
    def code(*paths):
        return training.of_code(dict.fromkeys(paths, "x"), "out", Series("", "", "step-*"))

    assert code("train.py") == code("train.py", "orch-3fa9c2d1.html", "nohup.out") != code("train.py", "data.html")


def test_a_nodes_own_files_stay_though_its_rank_has_changed(disks):
    cluster = disks()
    cluster.save("step-1", ["first", "done"], ["second"])
    cluster.replicate()
    cluster.end()
    cluster.members.reverse()
    cluster.restart()
    for step in (2, 3, 4):
        cluster.save(f"step-{step}", ["first", "done"], ["second"])
        assert cluster.replicate() == f"step-{step}"
    assert "first" in cluster.contents("a", "step-1")

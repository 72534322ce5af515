"""A template resumes only the same training."""

import pytest

from orchestrator.errors import NotReady
from orchestrator.transfer.launching import Lineage
from tests.templates.kit import job_of
from tests.templates.test_resume import WHOLE


def job(*extra, **params):
    return job_of("swift-sft", *extra, **{"model": "org/model", "dataset": "org/data", "output_dir": "out", **params})


@pytest.fixture
def trained(disks):
    """Two steps of four."""
    disks.move(1, disks.folders[0])
    disks.prepare(job(learning_rate=1e-4, max_steps=4))
    disks.write(0, "out/checkpoint-2", WHOLE)
    return disks


@pytest.mark.parametrize("change", [{}, {"max_steps": 8}, {"save_steps": 7}, {"learning_rate": "0.0001"}])
def test_the_same_training_goes_on(trained, change):
    seen = trained.prepare(job(**{"learning_rate": 1e-4, "max_steps": 4, **change}))
    assert seen[0]["--resume_from_checkpoint"].endswith("out/checkpoint-2") and not trained.heard.warnings


@pytest.mark.parametrize(
    ("extra", "change", "word"),
    [
        ((), {"learning_rate": 3e-4}, "learning_rate was 0.0001"),
        ((), {"dataset": "org/other"}, "dataset"),
        ((), {"max_steps": 3}, "max_steps"),
        (("--weight_decay", "0.3"), {}, "weight_decay"),
    ],
)
def test_other_training_is_refused_and_changes_nothing(trained, extra, change, word):
    before = trained.everything()
    with pytest.raises(NotReady, match=word):
        trained.prepare(job(*extra, **{"learning_rate": 1e-4, "max_steps": 4, **change}))
    assert trained.everything() == before


def test_a_run_with_nothing_left_to_train_says_so(trained):
    trained.write(0, "out/checkpoint-4", WHOLE)
    trained.prepare(job(learning_rate=1e-4, max_steps=4))
    assert "nothing is left to train" in trained.heard.warnings[0]


def test_a_run_with_its_own_folder_continues_the_earlier_one_that_is_the_same(disks):
    def launch(run, earlier, **params):
        (disks.folders[0] / run).mkdir()
        for index in (0, 1):
            disks.move(index, disks.folders[0] / run)
        _, launches = disks.launch(job(max_steps=4, **params), run=run, lineage=Lineage(earlier))
        disks.write(0, f"{run}/out/checkpoint-2", WHOLE)
        return launches["n1"].command

    launch("aaaa0001", (), learning_rate=1e-4)
    assert "resume_from" not in launch("aaaa0002", ("aaaa0001",), learning_rate=3e-4)
    third = launch("aaaa0003", ("aaaa0002", "aaaa0001"), learning_rate=1e-4)
    assert "aaaa0001/out/checkpoint-2" in third and "aaaa0003/out" in third

from dataclasses import replace

import pytest

from orchestrator.errors import NotReady
from tests.templates.kit import job_of


def test_a_path_missing_on_one_node_is_caught_and_that_node_named(disks):
    disks.write(0, "models/tiny", {"config.json": "{}"})
    with pytest.raises(NotReady) as caught:
        disks.prepare(job_of("swift-sft", model="models/tiny", dataset="org/data"))
    [problem] = caught.value.problems
    assert (problem.node, problem.message) == ("n2", f"params.model: there is no models/tiny in {disks.folders[1]}")


@pytest.mark.parametrize("path", ["train.jsonl", "./data", "/no/such/data", "~/no-such-data", "a/b/c", "a.jsonl#50"])
def test_what_cannot_be_a_hub_id_must_exist(disks, path):
    with pytest.raises(NotReady, match="missing on 2 nodes of 2"):
        disks.prepare(job_of("swift-sft", "--dataset", "org/data", path, model="org/model"))


def test_hub_ids_stay_and_paths_become_absolute(disks):
    for index in (0, 1):
        disks.write(index, "it's here", {"$a.jsonl": "{}"})
    datasets = ["org/data:one/two#5", "it's here/$a.jsonl#50"]
    seen = disks.prepare(job_of("swift-sft", model="Qwen/Qwen3.5-4B", dataset=datasets))[1]
    assert seen["--model"] == "Qwen/Qwen3.5-4B"
    assert seen["--dataset"] == [datasets[0], f"{disks.folders[1]}/{datasets[1]}"]
    assert seen["--output_dir"] == f"{disks.folders[1]}/output/swift-sft/Qwen3.5-4B"


@pytest.mark.parametrize("is_here", [True, False])
def test_a_plan_before_the_first_sync_looks_in_the_code_and_makes_nothing(disks, tmp_path_factory, is_here):
    project = tmp_path_factory.mktemp("project")
    (project / ("train.py" if is_here else "other.py")).touch()
    for index, folder in enumerate(disks.folders):
        disks.move(index, folder.parent / "not-yet")
    seen = disks.prepare(replace(job_of("torchrun", "train.py"), sync=(".",), base_dir=str(project)), dry_run=True)
    workdir = disks.folders[0].parent / "not-yet"
    assert seen[0].words[-1] == f"{workdir}/train.py"
    if is_here:
        assert disks.heard.warnings == []
    else:
        [warning] = disks.heard.warnings
        assert f"there is no train.py in {workdir}" in warning
    assert not workdir.exists()


def test_a_path_that_setup_may_make_only_warns_and_setup_does_not_run(disks):
    disks.prepare(replace(job_of("torchrun", "train.py"), setup="touch train.py"))
    assert "unless `setup` makes it" in disks.heard.warnings[0]
    assert disks.everything() == {}

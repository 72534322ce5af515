import pytest

from orchestrator.errors import InputError, NotReady
from orchestrator.templates.render import TemplateScope
from tests.templates.kit import job_of

STATE = '{\n  "global_step": 2,\n  "log": [\n    {\n    }\n  ]\n}\n'
WHOLE = {"adapter_model.safetensors": "weights", "optimizer.pt": "o", "trainer_state.json": STATE}
RANK_1 = {"rng_state_1.pth": "mine"}
ZERO = [
    {"trainer_state.json": STATE, "latest": "global_step2", "global_step2/bf16_zero_pp_rank_0_optim_states.pt": "0"},
    {"global_step2/bf16_zero_pp_rank_1_optim_states.pt": "1"},
]
MEGATRON = [
    {
        "latest_checkpointed_iteration.txt": "2",
        "iter_0000002/.metadata": "\0\x0c__0_0.distcp\0\x0c__1_0.distcp\0",
        "iter_0000002/__0_0.distcp": "0",
        "model-00001-of-00001.safetensors": "for export",
    },
    {"iter_0000002/__1_0.distcp": "1"},
]


def job(*extra, template="swift-sft", **params):
    return job_of(template, *extra, model="org/model", dataset="org/data", output_dir="out", **params)


@pytest.fixture
def shared(disks):
    disks.move(1, disks.folders[0])
    return disks


def resumed_from(seen):
    [name] = {each["--resume_from_checkpoint"].rpartition("/")[2] for each in seen}
    return name


@pytest.mark.parametrize("attempt", [1, 2])
def test_without_old_work_a_job_starts_from_step_0(disks, attempt):
    disks.write(0, "out", {"args.json": "{}", "logging.jsonl": "{}"})
    assert not any("--resume_from_checkpoint" in seen for seen in disks.prepare(job(), attempt))


@pytest.mark.parametrize("attempt", [1, 2])
def test_the_newest_checkpoint_is_the_one_with_the_highest_step(shared, attempt):
    for step in (100, 20, 9):
        shared.write(0, f"out/checkpoint-{step}", WHOLE)
    shared.write(0, "out/checkpoint-100-merged", WHOLE)
    assert resumed_from(shared.prepare(job(), attempt)) == "checkpoint-100"
    assert shared.heard.notes == [f"Resuming from {shared.folders[0]}/out/checkpoint-100"]


@pytest.mark.parametrize(
    "files",
    [
        {"adapter_model.safetensors": "weights"},
        {**WHOLE, "trainer_state.json": ""},
        {**WHOLE, "trainer_state.json": STATE[:-7]},
        {**WHOLE, "adapter_model.safetensors": ""},
        {"trainer_state.json": STATE, "model-00001-of-00002.safetensors": "half"},
        ZERO[0],
    ],
)
def test_a_checkpoint_that_was_cut_short_is_passed_over(shared, files):
    shared.write(0, "out/checkpoint-2", WHOLE)
    shared.write(0, "out/checkpoint-4", files)
    assert resumed_from(shared.prepare(job(), 2)) == "checkpoint-2"
    assert shared.heard.warnings[0].startswith("checkpoint-4 is passed over: ")


def test_rank_0s_checkpoint_is_copied_to_the_node_that_lacks_it(disks):
    disks.write(0, "out/checkpoint-2", {**WHOLE, "rng_state_0.pth": "rank 0"})
    disks.write(1, "out/checkpoint-2", {**RANK_1, "optimizer.pt": ""})
    seen = disks.prepare(job(), 2)
    assert seen[1]["--resume_from_checkpoint"] == f"{disks.folders[1]}/out/checkpoint-2"
    arrived = {path.name: path.read_text() for path in disks.folders[1].glob("out/check*/*")}
    assert arrived == {**WHOLE, **RANK_1, "rng_state_0.pth": "rank 0"}
    assert disks.heard.notes[0].startswith("Copying checkpoint-2 among n[1-2]")
    disks.prepare(job(), 3)
    assert len([note for note in disks.heard.notes if "Copying" in note]) == 1


def test_a_spare_in_rank_0s_place_gets_the_checkpoint_from_another_node(disks):
    disks.write(1, "out/checkpoint-2", WHOLE)
    disks.write(1, "out/checkpoint-4", RANK_1)
    assert resumed_from(disks.prepare(job(), 3)) == "checkpoint-2"
    assert (disks.folders[0] / "out/checkpoint-2/optimizer.pt").exists()


def test_work_that_left_with_a_node_is_not_trained_over(disks):
    disks.write(1, "out/checkpoint-2", RANK_1)
    with pytest.raises(NotReady, match="checkpoint-2: no node has a whole trainer_state.json") as caught:
        disks.prepare(job(), 2)
    assert "If a node has left the job" in caught.value.fix


def test_zero_shards_are_gathered_from_every_node(disks):
    for index in (0, 1):
        disks.write(index, "out/checkpoint-2", ZERO[index])
    assert resumed_from(disks.prepare(job(), 2)) == "checkpoint-2"
    assert [len(list(folder.glob("out/*/global_step2/*"))) for folder in disks.folders] == [2, 2]
    assert disks.heard.notes[0].startswith("Copying checkpoint-2 among n[1-2]")


@pytest.mark.parametrize("tuner, flag", [("full", "--mcore_model"), ("lora", "--mcore_adapter")])
def test_megatron_resumes_with_finetune_off_whatever_the_extras_say(disks, tuner, flag):
    for index in (0, 1):
        disks.write(index, "out/checkpoint-2", MEGATRON[index])
    seen = disks.prepare(job("--finetune", "true", "--mcore_model", "/base", template="megatron-sft", tuner_type=tuner))
    assert (seen[1][flag], seen[1]["--finetune"]) == (f"{disks.folders[1]}/out/checkpoint-2", "false")
    assert ("/base" in seen[1]) == (tuner == "lora")
    assert (disks.folders[1] / "out/checkpoint-2/iter_0000002/.metadata").exists()
    assert not list(disks.folders[1].rglob("*.safetensors"))


def test_megatron_refuses_a_checkpoint_whose_shard_is_lost(disks):
    disks.write(0, "out/checkpoint-2", MEGATRON[0])
    with pytest.raises(NotReady, match="no node has iter_0000002/__1_0.distcp"):
        disks.prepare(job(template="megatron-sft"), 2)


def test_a_finished_model_is_not_trained_over(shared):
    shared.write(0, "out", {"adapter_model.safetensors": "weights"})
    with pytest.raises(NotReady, match="holds a trained model"):
        shared.prepare(job())


def test_half_a_checkpoint_that_no_run_is_known_to_have_written_is_not_trained_over(shared):
    shared.write(0, "out/checkpoint-2", {"adapter_model.safetensors": "half"})
    with pytest.raises(NotReady, match="no complete checkpoint"):
        shared.prepare(job())


def test_a_restart_goes_on_when_the_very_first_save_was_cut(shared):
    shared.prepare(job())
    shared.write(0, "out/checkpoint-2", {"adapter_model.safetensors": "half"})
    assert "--resume_from_checkpoint" not in shared.prepare(job(), 2)[0]
    assert list(shared.folders[0].glob("out/earlier-*/checkpoint-2/adapter_model.safetensors"))


def test_fresh_moves_old_work_aside_and_leaves_the_rest(shared):
    shared.write(0, "out/checkpoint-2", WHOLE)
    shared.write(0, "out", {"notes.txt": "mine"})
    assert "--resume_from_checkpoint" not in shared.prepare(job(resume="fresh"))[0]
    [earlier, notes] = sorted((shared.folders[0] / "out").glob("[!.]*"))
    assert notes.name == "notes.txt"
    assert {path.name: path.read_text() for path in earlier.glob("checkpoint-2/*")} == WHOLE


def test_a_refused_checkpoint_leaves_the_old_work_in_its_place(disks):
    disks.write(0, "out/checkpoint-2", WHOLE)
    for node in (0, 1):
        disks.write(node, "elsewhere/best", {"optimizer.pt": "o"})
    before = disks.everything()
    with pytest.raises(NotReady, match="cannot resume from"):
        disks.prepare(job(resume="fresh", resume_from_checkpoint="elsewhere/best"))
    assert disks.everything() == before


@pytest.mark.parametrize("policy", ["auto", "fresh"])
def test_nothing_is_copied_or_moved_for_a_command_that_cannot_be_rendered(disks, monkeypatch, policy):
    def refuse(scope):
        raise InputError("a mistake in the template")

    monkeypatch.setattr(TemplateScope, "command", refuse)
    disks.write(0, "out/checkpoint-2", WHOLE)
    before = disks.everything()
    with pytest.raises(InputError):
        disks.prepare(job(resume=policy))
    assert disks.everything() == before


def test_the_draft_of_an_interrupted_copy_is_no_part_of_a_checkpoint(disks):
    disks.write(0, "out/checkpoint-2", {**WHOLE, ".orch-sync-1.lock": "\0", ".orch-sync-1.draft": "wei"})
    assert resumed_from(disks.prepare(job())) == "checkpoint-2"
    assert {path.name for path in (disks.folders[1] / "out/checkpoint-2").iterdir()} == set(WHOLE)


def test_refuse_refuses(shared):
    shared.write(0, "out/checkpoint-2", WHOLE)
    with pytest.raises(NotReady, match="already holds work"):
        shared.prepare(job(resume="refuse"))


@pytest.mark.parametrize("policy", ["fresh", "refuse"])
def test_a_restart_continues_whatever_the_policy(shared, policy):
    shared.write(0, "out/checkpoint-2", WHOLE)
    assert resumed_from(shared.prepare(job(resume=policy), 2)) == "checkpoint-2"


def test_a_named_checkpoint_starts_the_run_and_the_newest_continues_it(disks):
    disks.write(0, "elsewhere/best", WHOLE)
    named = job("--resume_from_checkpoint", "elsewhere/best")
    assert resumed_from(disks.prepare(named)) == resumed_from(disks.prepare(named, 2)) == "best"
    assert (disks.folders[1] / "elsewhere/best/optimizer.pt").exists()
    disks.write(0, "out/checkpoint-4", WHOLE)
    assert resumed_from(disks.prepare(named, 3)) == "checkpoint-4"


def test_a_checkpoint_without_optimizer_state_is_used_with_a_warning(shared):
    shared.write(0, "out/checkpoint-2", {**WHOLE, "optimizer.pt": ""})
    assert resumed_from(shared.prepare(job())) == "checkpoint-2"
    assert "no optimizer state" in shared.heard.warnings[0]


@pytest.mark.parametrize("policy, said", [("auto", "Would copy"), ("fresh", "Would move"), ("refuse", "holds work")])
def test_a_dry_run_says_what_would_happen_and_changes_nothing(disks, policy, said):
    disks.write(0, "out/checkpoint-2", WHOLE)
    before = disks.everything()
    disks.prepare(job(resume=policy), dry_run=True)
    assert said in (disks.heard.notes + disks.heard.warnings)[0]
    assert disks.everything() == before


def test_a_copy_that_fails_refuses_the_resume_and_says_why(disks):
    disks.write(0, "out/checkpoint-2", WHOLE)
    disks.write(1, ".", {"out": "a file, where the folder should be"})
    with pytest.raises(NotReady, match="copying it failed") as caught:
        disks.prepare(job(), 2)
    assert [(problem.node, "cannot create" in problem.message) for problem in caught.value.problems] == [("n2", True)]

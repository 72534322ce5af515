"""What the Megatron templates learn from the nodes."""

import json
from dataclasses import replace

import pytest

from tests.templates.kit import job_of, scope_of

MOE = """openai/gpt-oss-20b zai-org/GLM-4.5-Air moonshotai/Kimi-K2-Instruct deepseek-ai/DeepSeek-R1-0528
Qwen/Qwen3-30B-A3B
deepseek-ai/DeepSeek-V3.1-Base MiniMaxAI/MiniMax-M2 meta-llama/Llama-4-Scout-17B-16E mistralai/Mixtral-8x7B-v0.1"""
DENSE = """Qwen/Qwen3-8B deepseek-ai/DeepSeek-R1-0528-Qwen3-8B deepseek-ai/DeepSeek-R1-Distill-Llama-8B
zai-org/GLM-4-9B-0414 zai-org/GLM-4.1V-9B-Base zai-org/GLM-4.6V-Flash"""


def test_a_hub_id_is_judged_by_its_name_and_a_guess_of_dense_is_said():
    scopes = {name: scope_of(job_of("megatron-sft", model=name)) for name in f"{MOE} {DENSE}".split()}
    assert [name for name, scope in scopes.items() if scope.get("moe")] == MOE.split()
    assert [name for name, scope in scopes.items() if scope.check()] == DENSE.split()
    assert scope_of(job_of("megatron-sft", model="Qwen/Qwen3-8B", moe=False)).check() == []


@pytest.mark.parametrize(
    ("folder", "config", "moe"),
    [
        ("it's $(mine)", {"model_type": "gpt_oss", "num_experts_per_tok": 4}, True),
        ("nested", {"text_config": {"moe_intermediate_size": [1536]}}, True),
        ("typed", {"model_type": "qwen3_moe"}, True),
        ("distilled-from-moe", {"model_type": "gemma4", "num_experts": None, "num_experts_per_tok": 0}, False),
    ],
)
def test_a_folder_is_judged_by_its_config(disks, folder, config, moe):
    for index in (0, 1):
        disks.write(index, folder, {"config.json": json.dumps(config, indent=2)})
    seen = disks.prepare(job_of("megatron-sft", model=f"./{folder}"))
    assert [each["--expert_model_parallel_size"] for each in seen] == ["2" if moe else "1"] * 2
    assert disks.heard.warnings == []


@pytest.mark.parametrize("shared", [True, False])
def test_a_cache_that_the_nodes_do_not_share_is_a_warning(disks, tmp_path, monkeypatch, shared):
    for session, own in zip(disks.fleet, disks.folders, strict=True):
        env = {"MODELSCOPE_CACHE": f"{tmp_path if shared else own}/not made yet"}
        monkeypatch.setattr(session, "node", replace(session.node, env=env))
    disks.move(0, tmp_path / "before the first sync")
    disks.prepare(job_of("megatron-sft"), dry_run=True)
    assert any("do not share" in warning for warning in disks.heard.warnings) != shared


@pytest.mark.parametrize("template", ["swift-sft", "megatron-sft", "megatron-grpo"])
def test_a_rank_does_not_wait_for_months(stage, template):
    assert stage.run(job_of(template, model="a/b", dataset="c/d"))["--ddp_timeout"] == "21600"
    assert stage.run(job_of(template, "--ddp_timeout", "600", model="a/b", dataset="c/d"))["--ddp_timeout"] == "600"

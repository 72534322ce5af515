"""The pure helpers: names, pointers, stamps, layouts and formats."""

import json
import stat
import struct

import pytest

from orchestrator.node.checkpoints.disk import formats
from orchestrator.node.checkpoints.manifests import fileinfo, layouts, names, pointers, training_diff
from orchestrator.node.checkpoints.manifests.training_diff import CODE, COMMAND, TEMPLATE
from orchestrator.node.protocol.checkpoints import FileInfo
from orchestrator.node.protocol.copying import Pointer
from orchestrator.node.protocol.series import Series
from tests.checkpoints.savers import content

SERIES = Series("", "", "step-*")


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("out/step-*", ("out", "step-*")),
        ("step-*", (".", "step-*")),
        ("/step-*", ("/", "step-*")),
        ("/a/b/*/c/d-*", ("/a/b", "*/c/d-*")),
    ],
)
def test_the_pattern_begins_at_the_first_star(path, parts):
    assert names.split_path(path) == parts


@pytest.mark.parametrize(
    ("pattern", "ordered", "ignored"),
    [
        ("step-*", ["step-9", "step-20", "step-100"], ["step-best", "step-100-merged", "a/step-1", "step-5.tmp"]),
        ("*/ck-*", ["v9/ck-1", "v0/ck-2", "v1/ck-2"], ["earlier-20270102-1/ck-9", ".hidden/ck-9", "ck-3", "/ck-4"]),
        ("*.ckpt", ["epoch=1-step=9.ckpt", "epoch=2-step=1.ckpt"], ["last.ckpt", "tmp-3.ckpt"]),
        ("run-*/model16.pt", ["run-2/model16.pt", "run-10/model16.pt"], ["run-x/model16.pt"]),
        ("tmp-*", ["tmp-1"], []),
        ("best", ["best"], ["other"]),
    ],
)
def test_checkpoints_are_ordered_by_their_numbers(pattern, ordered, ignored):
    assert names.oldest_first(pattern, [*ignored, *reversed(ordered)]) == ordered


@pytest.mark.parametrize(
    ("pattern", "name", "step"),
    [
        ("*/ck-*", "v3-2027/ck-20", "20"),
        ("*.ckpt", "epoch=3-step=400-v1.ckpt", "400"),
        ("e*-i*.fp16", "e1-i7.fp16", "7"),
        ("iter_*", "iter_0000020", "20"),
        ("best", "best", ""),
        ("ck-5", "ck-5", "5"),
    ],
)
def test_a_job_is_told_the_step(pattern, name, step):
    assert names.variables("/out", pattern, name) == {"ORCH_CHECKPOINT": f"/out/{name}", "ORCH_CHECKPOINT_STEP": step}
    assert set(names.variables("/out", pattern, "").values()) == {""}


def test_a_checkpoint_from_elsewhere_gets_a_name_that_fits():
    assert names.for_step("*/ck-*.pt", 7) == "0/ck-7.pt"


@pytest.mark.parametrize(
    ("text", "turned"),
    [("step-30\n", "step-20\n"), ("30", "20"), ("/o/step-30/step-30/", "/o/step-30/step-20/"), ("020", "020")],
)
def test_a_pointer_keeps_its_form(text, turned):
    assert pointers.turned_to(SERIES, Pointer(text, is_link=True), "step-20") == Pointer(turned, is_link=True)


@pytest.mark.parametrize(
    ("text", "is_later"), [("21", True), ("20", False), ("step-21", True), ("step-20", False), ("x-99", False)]
)
def test_a_pointer_may_have_moved_on(text, is_later):
    assert pointers.names_later(SERIES, Pointer(text), "step-20") is is_later


def test_a_file_that_only_has_a_pointers_name_is_none():
    assert [pointers.is_about_checkpoints(SERIES, "latest", Pointer(text)) for text in ("news", "", "3", "step-3")] == [
        False,
        True,
        True,
        True,
    ]
    assert pointers.is_about_checkpoints(Series("", "", "step-*", done="../mine"), "mine", Pointer("news"))


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ((1, 5_000_000_001), True),
        ((1, 5_000_000_002), False),
        ((1, 5_000_000_000), True),
        ((1, 6_000_000_000), False),
        ((2, 5_000_000_001), False),
    ],
)
def test_times_count_to_the_nanosecond_unless_a_disk_keeps_only_seconds(other, is_same):
    assert (
        fileinfo.same(FileInfo(1, 5_000_000_001, stat.S_IFREG | 0o600), FileInfo(*other, stat.S_IFREG | 0o644))
        is is_same
    )


@pytest.mark.parametrize(
    ("files", "indexed_shards", "reason"),
    [
        (["a"], ["a"], ""),
        (["a"], ["b", "a"], "no node has b"),
        ([], ["b", "c", "d"], "no node has b and 2 more of its shards"),
        (["d/__0_0.distcp", ".metadata"], [], "no node has d/.metadata, which is written last"),
        (["__1_0.distcp", "__1.metadata"], [], ""),
        (["model-1-of-2.bin"], [], "it has 1 of the 2 files model-*.bin"),
        (["part-0-of-2", "part-1-of-2", "epoch-1-of-9"], [], ""),
    ],
)
def test_names_show_missing_shards(files, indexed_shards, reason):
    assert layouts.missing_shards(files, indexed_shards) == reason


STATES, SHARD = "global_step2/mp_rank_00_model_states.pt", "global_step2/zero_pp_rank_0_optim_states.pt"


@pytest.mark.parametrize(
    ("layout", "files", "world_size", "word"),
    [
        ("trainer", ["latest", STATES], 8, ""),
        ("trainer", ["latest", SHARD], 1, ""),
        ("trainer", ["latest", SHARD], 0, ""),
        ("trainer", ["latest", SHARD], 2, "shards for 1 processes"),
        ("trainer", [STATES], 1, "did not finish"),
        ("trainer", ["latest", "model.safetensors"], 1, "none of DeepSpeed's"),
        ("trainer", ["fsdp/.metadata"], 1, ""),
        ("trainer", ["model.safetensors"], 1, ""),
        ("trainer", ["optimizer.pt"], 1, "no weights"),
        ("megatron", ["iter_2/.metadata"], 1, ""),
        ("megatron", ["model.safetensors"], 1, "no Megatron state"),
    ],
)
def test_a_templates_layout(layout, files, world_size, word):
    reason = layouts.LAYOUTS[layout].lacks(files, world_size)
    assert word in reason and bool(word) == bool(reason)


def test_deepspeed_of_stage_0_has_its_optimizer():
    assert not layouts.lacks_optimizer([STATES]) and layouts.lacks_optimizer(["model.safetensors"])


HEADER = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 16]}}).encode()
TENSORS = struct.pack("<Q", len(HEADER)) + HEADER + bytes(16)


@pytest.mark.parametrize(
    ("name", "data", "verdict"),
    [
        ("a.pt", content("x", ""), True),
        ("a.pt", content("x", "")[:-1], False),
        ("a.pt", TENSORS, None),
        ("a.txt", content("x", "")[:-1], None),
        ("a.safetensors", TENSORS, True),
        ("a.safetensors", TENSORS[:-1], False),
        ("a.safetensors", TENSORS[:20], False),
        ("a.safetensors", b"weights", None),
        ("a.safetensors", b"weights:{...}", None),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_a_format_shows_whether_a_file_is_cut_short(tmp_path, name, data, verdict):
    (tmp_path / name).write_bytes(data)
    assert formats.is_whole(str(tmp_path / name), FileInfo(len(data), 0, 0)) is verdict


@pytest.mark.parametrize(
    ("text", "steps"), [('{"max_steps": 4}', 4), ("[]", 0), ('{"max_steps": "x"}', 0), ("{", None)]
)
def test_a_marker_in_json_says_how_far_the_training_goes(tmp_path, text, steps):
    (tmp_path / "state.json").write_text(text)
    assert formats.planned_steps(str(tmp_path / "state.json"), FileInfo(0, 0, 0)) == steps


BEFORE = {CODE: "1", COMMAND: "python a.py --lr 1", "env.LR": "0.1", "max_steps": "4", "env.DATA on a": "x"}


@pytest.mark.parametrize(
    ("change", "said", "is_rate"),
    [
        ({"env.LR": "1e-1", "max_steps": "8", "env.DATA on b": "y", COMMAND: "python  a.py --lr 1"}, "", False),
        ({"env.LR": "0.2"}, "env.LR was 0.1, and is 0.2", True),
        ({"env.CLR": "1"}, "env.CLR was unset, and is 1", False),
        ({"env.DATA on a": "y"}, "env.DATA on a was x, and is y", False),
        ({"max_steps": "3"}, "max_steps was 4, and is 3", False),
        ({CODE: "2"}, "the code or synced data has changed", False),
        ({TEMPLATE: "2"}, "the template has changed", False),
        ({COMMAND: "python a.py --lr 2"}, "the command had `--lr 1`, and has `--lr 2`", True),
        ({COMMAND: "python3 a.py --lr 1"}, "the command had `python`, and has `python3`", False),
    ],
)
def test_what_differs_between_trainings(change, said, is_rate):
    assert "".join(training_diff.differences(BEFORE, BEFORE | change)) == said
    assert training_diff.changed_rates(BEFORE, BEFORE | change) == ([said] if is_rate else [])


def test_only_what_both_sides_know_is_compared():
    assert training_diff.differences({}, BEFORE) == []
    assert training_diff.differences({"max_steps": "4"}, BEFORE) == []
    assert training_diff.differences({"max_steps": "5"}, BEFORE) == ["max_steps was 5, and is 4"]
    assert training_diff.differences(BEFORE, {name: BEFORE[name] for name in BEFORE if name != CODE}) == []


def test_how_a_global_batch_is_cut_up_does_not_matter():
    values = {"micro_batch_size": "1", "save_steps": "5"}
    assert training_diff.essentials(values) == {"micro_batch_size": "1"}
    assert training_diff.essentials(values | {"global_batch_size": "8"}) == {"global_batch_size": "8"}


@pytest.mark.parametrize(
    ("step", "planned", "before", "now", "is_finished"),
    [
        (4, 0, {}, {"max_steps": "4"}, True),
        (3, 3, {}, {"train_iters": "4"}, False),
        (4, 4, {"max_epochs": "1"}, {"max_epochs": "1", "max_steps": "-1"}, False),
        (4, 4, {"max_epochs": "1"}, {"max_epochs": "1"}, True),
        (3, 4, {"max_epochs": "1"}, {"max_epochs": "1"}, False),
        (3, 0, {"max_epochs": "1"}, {"max_epochs": "1"}, False),
        (4, 4, {"max_epochs": "1"}, {"max_epochs": "2"}, False),
        (4, 4, {}, {}, False),
    ],
)
def test_a_training_may_be_finished(step, planned, before, now, is_finished):
    assert training_diff.is_finished(step, planned, before, now) is is_finished

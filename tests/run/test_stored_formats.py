"""`format-1/` is a run as format 1 stored it. Every later orch must open it, so it is never made anew."""

import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("side", ["controller", "node"])
def test_a_run_in_format_1_opens_whole(local, side):
    shutil.copytree(STORED / side, local.orch_home if side == "controller" else local.home / ".local/state/orch-node")
    local.inventory()
    status = local.orch("status", "stored", "--json").expect().json()
    assert (status["state"], [node["exit_code"] for node in status["nodes"]]) == ("failed", [143, 1])
    assert status["progress"]["loss"] == 0.5
    lines = local.orch("logs", "--json", "--node", "node2").expect().json_lines()
    assert [(line["stream"], line["text"][:12]) for line in lines] == [
        ("stdout", "step 1/2 los"),
        ("stderr", "RuntimeError"),
    ]
    assert local.orch("why", "--json").json()["kind"] == "gpu-out-of-memory"
    local.orch("report", "--out", "report.html").expect()


@pytest.mark.parametrize(("text", "complaint"), [(json.dumps({"format": 2}), "newer orch"), ("{", "damaged")])
def test_a_record_that_cannot_be_read_is_named_and_kept(local, text, complaint):
    shutil.copytree(STORED / "controller", local.orch_home)
    (record,) = local.orch_home.glob("runs/*/1/states.json")
    record.write_text(text)
    for command in ("status", "logs", "why", "down"):
        assert complaint in local.orch(command).expect(1).stderr
    assert complaint in local.orch("runs").expect().stderr
    assert record.read_text() == text

"""The judgement of a save that has no manifest, case by case."""

import stat

import pytest

from orchestrator.node.checkpoints.chooser.completeness import FINISHED, SaveEvidence, judge
from orchestrator.node.protocol.checkpoints import CheckpointScan, FileInfo
from orchestrator.node.protocol.series import Series


def part(truncated=(), intact=(), was_renamed=False, **sizes):
    files = {path.replace("_", "-").strip("-"): FileInfo(size, 1, stat.S_IFREG) for path, size in sizes.items()}
    return CheckpointScan(files, truncated=truncated, intact=intact, was_renamed=was_renamed)


DONE, BARE, SMALL = part(w=9000, done=0), part(w=9000), part(w=500, done=0)
ONE_FILE, ZIP = part(_=9000), part(_=500, intact=("",))
AS_DONE, AS_BARE, AS_SMALL = {0: (2, 9000)}, {0: (1, 9000)}, {0: (2, 500)}
TWO = {0: (2, 9000), 1: (1, 9000)}
UNPROVED, SMALLER, MISSING, AWAY, SHORTER = (
    "nothing shows",
    "smaller than",
    "part of it is missing",
    "out of reach",
    "shorter",
)

CASES = [
    # Markers.
    ("done", [DONE], {}, ""),
    ("done", [BARE], {"is_followed": True, "quiet_seconds": FINISHED}, "no node has a whole done"),
    ("done", [part(done=1, truncated=("done",))], {}, "no node has a whole done"),
    ("done", [DONE], {"quiet_seconds": 0.29}, UNPROVED),
    ("done", [DONE], {"quiet_seconds": 0.3}, ""),
    ("done", [DONE], {"quiet_seconds": 0.0, "before": AS_DONE}, ""),
    ("done", [BARE], {"pointed_at": 1}, "no node has a whole done"),
    ("../latest", [BARE], {"pointed_at": 1, "awaits_pointer": True}, ""),
    ("../latest", [BARE], {"awaits_pointer": True, "is_followed": True}, "latest does not name it"),
    ("../latest", [BARE], {"is_followed": True}, ""),
    ("", [BARE], {"pointed_at": 1}, ""),
    ("", [BARE], {"awaits_pointer": True, "quiet_seconds": 99}, "the pointer beside it"),
    ("", [BARE], {"awaits_pointer": True, "is_followed": True}, ""),
    ("", [BARE], {"markers_before": 1, "quiet_seconds": 99}, "written last in the one before"),
    ("", [BARE], {"markers_before": 1, "is_followed": True}, ""),
    ("done", [part(**{"done": 0, "checkpoint-is-incomplete.txt": 9})], {}, "it still has checkpoint-is-incomplete.txt"),
    # Other signs.
    ("", [], {"quiet_seconds": FINISHED}, "it is empty"),
    ("", [part(_=9, truncated=("",))], {}, "rank 0's file is cut short"),
    ("", [BARE], {}, UNPROVED),
    ("", [BARE], {"quiet_seconds": 9.9}, UNPROVED),
    ("", [BARE], {"quiet_seconds": 10}, ""),
    ("", [part(w=1, was_renamed=True)], {}, ""),
    ("", [part(w=1, was_renamed=True), part(v=1)], {}, UNPROVED),
    ("", [ZIP], {"before": AS_BARE}, ""),
    ("", [ZIP], {"after": [AS_BARE]}, ""),
    ("", [ONE_FILE], {}, UNPROVED),
    ("", [ONE_FILE], {"quiet_seconds": 1}, ""),
    ("", [ONE_FILE, BARE], {"quiet_seconds": 1}, UNPROVED),
    ("", [BARE], {"quiet_seconds": 0.9, "before": AS_BARE}, UNPROVED),
    ("", [BARE], {"quiet_seconds": 1, "before": AS_BARE}, ""),
    ("", [BARE], {"before": {0: (1, 8744)}}, ""),
    ("", [BARE], {"before": {0: (1, 8743)}}, UNPROVED),
    ("", [BARE], {"before": {0: (1, 9001)}}, UNPROVED),
    ("", [part(w=9000, v=0)], {"before": AS_BARE}, UNPROVED),
    ("", [BARE, BARE], {"before": AS_BARE}, UNPROVED),
    # Beside the saves around it.
    ("done", [DONE], {"before": TWO, "is_followed": True}, MISSING),
    ("done", [DONE], {"before": TWO, "quiet_seconds": FINISHED}, ""),
    ("done", [DONE], {"before": TWO, "after": [AS_DONE]}, MISSING),
    ("done", [DONE], {"before": TWO, "after": [AS_DONE, AS_DONE, TWO]}, ""),
    ("done", [DONE], {"before": TWO, "after": [AS_DONE, TWO]}, MISSING),
    ("done", [DONE], {"before": TWO, "after": [AS_DONE, AS_SMALL]}, MISSING),
    ("done", [SMALL], {"before": TWO, "after": [AS_DONE, AS_DONE]}, MISSING),
    ("done", [DONE, DONE, BARE], {}, MISSING),
    ("done", [DONE, DONE], {"markers_before": 2}, ""),
    ("done", [DONE, BARE], {"markers_before": 2}, MISSING),
    ("done", [SMALL], {"before": AS_DONE, "quiet_seconds": 9}, SMALLER),
    ("done", [SMALL], {"before": AS_DONE, "is_followed": True}, ""),
    ("done", [part(w=8100, done=0)], {"before": AS_DONE}, ""),
    ("done", [part(w=8099, done=0)], {"before": AS_DONE}, SMALLER),
    ("done", [part(w=244, done=0)], {"before": AS_SMALL}, ""),
    ("done", [part(w=243, done=0)], {"before": AS_SMALL}, SMALLER),
    ("done", [SMALL], {"after": [AS_DONE]}, ""),
    ("", [part(w=500)], {"before": AS_BARE, "is_followed": True, "quiet_seconds": FINISHED}, SMALLER),
    ("", [part(w=500)], {"after": [AS_BARE, {0: (1, 500)}], "is_followed": True}, "the one after"),
    # A first save's parts beside each other.
    ("done", [DONE, part(w=500)], {}, SHORTER),
    ("done", [DONE, part(w=500)], {"is_followed": True}, ""),
    ("done", [DONE, part(w=500)], {"quiet_seconds": 60}, ""),
    ("done", [DONE, part(w=500)], {"before": {0: (2, 9000), 1: (1, 500)}}, ""),
    ("done", [DONE, part(w=500, intact=("w",))], {}, ""),
    ("done", [DONE, part(w=8743)], {}, SHORTER),
    ("done", [DONE, part(w=8744)], {}, ""),
    ("done", [DONE, part(w=8100)], {"quiet_seconds": 1}, ""),
    ("done", [DONE, part(w=8099)], {"quiet_seconds": 1}, SHORTER),
    ("done", [part(w=0, done=0), part(w=0)], {}, ""),
    ("", [BARE, part(w=500)], {"is_followed": True}, SHORTER),
    ("done", [part(shard_0=1, done=0)], {"disks": (0, 1)}, MISSING),
    ("done", [part(shard_0=1, done=0)], {"disks": (0,)}, ""),
    ("shard-0", [part(shard_0=1)], {"disks": (0, 1)}, ""),
    ("", [part(shard_0=1)], {"disks": (0, 1), "is_followed": True}, ""),
    # A disk that cannot be seen.
    ("done", [DONE], {"absent": (1, 2)}, "rank 1's disk is out of reach"),
    ("done", [DONE], {"absent": (1,), "before": TWO}, AWAY),
    ("done", [DONE], {"absent": (1,), "before": AS_DONE}, ""),
    ("done", [BARE], {"absent": (1,)}, "no node has a whole done"),
    ("", [BARE], {"absent": (1,), "before": {0: (1, 8000)}}, UNPROVED),
]


@pytest.mark.parametrize(("done", "parts", "around", "reason"), CASES)
def test_a_save_is_judged_by_its_looks(done, parts, around, reason):
    flaw = judge(Series("", "", "step-*", done), SaveEvidence(dict(enumerate(parts)), **around))
    assert bool(flaw) == bool(reason)
    if flaw:
        assert reason in flaw.reason
        assert flaw.is_unconfirmed == (reason == UNPROVED)
        assert flaw.is_uncertain == (reason == UNPROVED or "absent" in around)


@pytest.mark.parametrize(("size", "reason"), [(1, None), (0, "it has no weights")])
def test_a_templates_layout_needs_no_other_disk(size, reason):
    files = {"trainer_state.json": FileInfo(2, 1, stat.S_IFREG), "model.safetensors": FileInfo(size, 1, stat.S_IFREG)}
    flaw = judge(
        Series("", "", "checkpoint-*", layout="trainer"), SaveEvidence({0: CheckpointScan(files)}, absent=(1,))
    )
    assert (flaw and flaw.reason) == reason

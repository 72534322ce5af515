import gzip

import pytest

from orchestrator.errors import InputError
from orchestrator.failures.logfiles import evidence_from_files
from orchestrator.failures.verdict import explain
from tests.support import samples as captured
from tests.support.base import write
from tests.support.samples import fixture

LOG = "start\nTraceback (most recent call last):\n  File \"t.py\", line 2, in <module>\n    f()\nKeyError: 'x'\n"
NO_CHECKPOINT = "ValueError: Can't find a valid checkpoint at out/checkpoint-6"
PEER_GONE = "RuntimeError: [pair.cc:1] Connection closed by peer [192.0.2.2]:4000"
FAILED_PAIRS = {
    "accelerate-cpu-flag-silent-world-size-1": (0, None, "never-formed"),
    "llamafactory-resume-optimizer-cpu0-error": (1, 1, "python-exception"),
    "stack-faulthandler-blocked-allreduce": (1, 1, "hang"),
    "swift-no-gloo-ifname": (1, 1, "loopback-address"),
    "swift-resume-checkpoint-only-on-rank0": (1, 1, "checkpoint-missing"),
    "swift-wrapper-sigterm-then-rank1-sigkill": (1, 1, "killed"),
}


def prefixed(prefix, text=LOG):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize("pair", [name[5:-10] for name in captured.names("runs") if name.endswith(".rank0.log")])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_captured_pair_gets_its_true_cause(samples, pair, order):
    verdict = explain(evidence_from_files([samples.path("runs", f"{pair}.rank{n}.log") for n in order]))
    if pair.endswith("good"):
        assert verdict is None
        return
    node, rank, kind = FAILED_PAIRS[pair]
    assert (verdict.rank, verdict.kind) == (rank, kind)
    assert verdict.node == f"{pair}.rank{node}" or kind == "never-formed"
    assert verdict.everywhere == pair.startswith(("accelerate", "llamafactory"))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("last_words", "kind"),
    [
        ("", None),
        ('gpu02:7:7 [0] init.cc:1 NCCL WARN Missing "iommu=pt" from kernel command line\n', None),
        (prefixed("[rank1]: ", LOG), "python-exception"),
        (prefixed("[rank1]: ", LOG.replace("KeyError: 'x'", NO_CHECKPOINT)), "checkpoint-missing"),
        (
            "Memory access fault by GPU node-3 (Agent handle: 0x10) on address (nil). Reason: Unknown.\n",
            "gpu-memory-fault",
        ),
    ],
)
def test_a_pair_of_logs_gives_the_cause_and_not_its_echo(tmp_path, last_words, kind, order):
    steps = fixture("progress/ms-swift-4.txt")
    echo = prefixed("[rank0]: ", LOG.replace("KeyError: 'x'", PEER_GONE)) if kind else ""
    logs = [write(tmp_path / "gpu01.log", steps + echo), write(tmp_path / "gpu02.log", steps + last_words)]
    verdict = explain(evidence_from_files([logs[index] for index in order]))
    assert (verdict and (verdict.node, verdict.kind)) == (kind and ("gpu02", kind))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("hip-invalid-device-function", "wrong-gpu-target"),
        ("hip-oom-mi300x", "gpu-out-of-memory"),
        ("memory-access-fault-nil", "gpu-memory-fault"),
        ("not-a-failure-rccl-iommu-warn", None),
    ],
)
def test_each_captured_failure_is_recognised(samples, name, kind):
    verdict = explain(evidence_from_files([samples.path("failures", f"{name}.txt")]))
    assert (verdict and verdict.kind) == kind


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode("utf-16"),
        LOG.encode("utf-16-be"),
        LOG.encode("utf-8-sig"),
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("\n", "\r").encode(),
        b"\xff\xc0 junk\n" + LOG.encode(),
        gzip.compress(LOG.encode(), mtime=0),
        bytes(8193) + LOG.encode(),
        LOG.encode("utf-32"),
        prefixed("\x1b[31m").encode(),
        prefixed("[1,3]<stderr>:").encode(),
        prefixed("[default1]:[rank3]: ").encode(),
        prefixed("2026-01-01T10:00:00.123456789Z ").encode(),
        prefixed(" 3: ").encode(),
    ],
    ids=range(14),
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "gpu01.log").write_bytes(data)
    verdict = explain(evidence_from_files([tmp_path]))
    assert verdict.evidence == ['  File "t.py", line 2, in <module>', "    f()", "KeyError: 'x'"]


def test_a_merged_log_is_split_by_host(tmp_path):
    victim = prefixed("gpu01: ", LOG.replace("KeyError: 'x'", "RuntimeError: Connection closed by peer"))
    lines = zip(victim.splitlines(True), prefixed("gpu02: ").splitlines(True), strict=True)
    (tmp_path / "all.log").write_text("".join(a + b for a, b in lines) + "pdsh@ctl: gpu01: ssh exited with exit code 1")
    verdict = explain(evidence_from_files([tmp_path / "all.log"]))
    assert (verdict.node, verdict.victims) == ("gpu02", ["gpu01"])


def test_files_with_one_name_are_told_apart_by_their_folders(tmp_path):
    for name in ("gpu01", "gpu02"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.log").write_text(LOG)
    assert [node.name for node in evidence_from_files(sorted(tmp_path.glob("*/*")))] == ["gpu01", "gpu02"]


def test_what_cannot_be_read_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="holds no files"):
        evidence_from_files([tmp_path])
    with pytest.raises(InputError, match=r"gone\.log: no such file"):
        evidence_from_files([tmp_path / "gone.log"])
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LOG.encode())[:30])
    with pytest.raises(InputError, match=r"cut\.gz: cannot be read"):
        evidence_from_files([tmp_path / "cut.gz"])
    (tmp_path / "model.bin").write_bytes(bytes(range(256)) * 2 + b"\0\0\0" * 999)
    with pytest.raises(InputError, match="not a text file"):
        evidence_from_files([tmp_path / "model.bin"])

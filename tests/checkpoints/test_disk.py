"""One disk's answers, where the choice and the copies do not show them."""

import errno
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.node.checkpoints import helper_requests
from orchestrator.node.checkpoints.disk import container_access, handlers, listing
from orchestrator.node.checkpoints.disk.backup_store import BackupStore
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import AskDisk, Claim, MarkSafe, OnNode, Scan
from orchestrator.node.protocol.commands import Container, Environment
from orchestrator.node.protocol.series import Series
from tests.checkpoints.cluster import SECOND

FILES = {"w": "weights", "done": ""}


def look(cluster, node="a", newest=0, **more):
    return handlers.answer(cluster.series[node], Scan(newest, **more))


def test_a_disk_refuses_an_earlier_epoch(disks):
    cluster = disks()
    series, epoch = cluster.first, cluster.start.epoch
    handlers.answer(series, MarkSafe(epoch, "save-1"))
    with pytest.raises(Refusal, match="a later attempt, of run run1"):
        handlers.answer(series, MarkSafe(epoch - 1, "save-1"))


def test_the_first_claim_of_an_epoch_wins_and_shuts_out_only_its_own_runs_copiers(disks):
    cluster = disks()
    series, epoch = cluster.first, cluster.start.epoch
    assert [handlers.answer(series, Claim(epoch + 1, "other", node)) for node in "xy"] == ["x", "x"]
    assert look(cluster).tenant.epoch == epoch
    assert handlers.answer(series, Claim(epoch + 2, "run1", "y")) == "y"
    assert (look(cluster).tenant.epoch, look(cluster).tenant.node) == (epoch + 2, "y")
    assert [name for name in os.listdir(BackupStore(series).folder) if "claim" in name] == [f"claim-{epoch + 2}"]


def test_a_job_whose_node_died_may_have_written_until_a_little_after_its_last_sign_of_life(disks):
    cluster = disks()
    assert (look(cluster).outcome, look(cluster).ended_ns) == ("", None)
    cluster.look()
    assert 4.9 < (look(cluster).ended_ns - cluster.now) / SECOND <= 5
    cluster.end(succeeded=True)
    assert look(cluster).outcome == "succeeded" and look(cluster).ended_ns < cluster.now - 5 * SECOND
    cluster.end(succeeded=False)
    assert look(cluster).outcome == "failed"
    cluster.restart()
    assert (look(cluster).outcome, look(cluster).ended_ns) == ("", None)


def test_a_look_has_the_newest_and_those_with_copies_and_leaves_out_known_manifests(disks):
    cluster = disks()
    cluster.save("step-1", FILES)
    cluster.replicate()
    for step in (2, 3, 4):
        cluster.save(f"step-{step}", FILES)
    scan = look(cluster, newest=2)
    assert list(scan.found) == ["step-1", "step-3", "step-4"] and len(scan.names) == 4
    [manifest] = scan.manifests
    assert (manifest.run, manifest.attempt, manifest.nodes, manifest.writers) == ("run1", 1, 2, {0: "a"})
    assert not look(cluster, known={manifest.id: 0}).manifests


def test_an_unfinished_older_save_never_counts_again_but_the_users_own_does(disks):
    cluster = disks(starts=False)
    cluster.save("step-1", ["mine"])
    cluster.save("step-2", FILES)
    cluster.up()
    cluster.save("step-3", ["w"])
    cluster.save("step-4", FILES)
    for _ in range(2):
        cluster.end()
        assert cluster.restart() == "step-4"
        assert list(look(cluster).found) == ["step-1", "step-2", "step-4"]
    cluster.save("step-3", ["done"])
    assert list(look(cluster).found["step-3"].files) == ["done"]


def test_a_disk_without_hard_links_gets_copies(disks, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    cluster = disks()
    cluster.save("step-1", FILES)
    assert cluster.replicate() == "step-1" and all(look(cluster, node).copies for node in "ab")
    cluster.end()
    cluster.lose_disk("a")
    assert cluster.restart() == "step-1" and cluster.contents("a", "step-1") == {"w": b"weights", "done": b""}

    alone = disks("a", folder="alone")
    alone.save("step-1", FILES)
    assert alone.replicate() == "step-1" and not any(
        files for own in look(alone).copies.values() for files in own.values()
    )


def test_a_save_that_grows_keeps_one_manifest(disks):
    cluster = disks()
    for path in ("done", "late"):
        cluster.save("step-1", [path])
        cluster.replicate()
    [manifest] = look(cluster, "b").manifests
    assert (manifest.revision, set(manifest.parts[0])) == (1, {"done", "late"})
    assert sorted(os.listdir(BackupStore(cluster.series["b"]).path(manifest.id))) == [
        "0",
        "manifest-1.json",
        "note.json",
    ]


def test_the_manifest_of_a_deleted_checkpoint_goes_with_its_copies(disks):
    cluster = disks()
    for step in range(1, 5):
        cluster.save(f"step-{step}", FILES)
        cluster.remove("a", "step-2") if step == 4 else None
        cluster.replicate()
    kept = {node: sorted(note.name for note in look(cluster, node).notes.values()) for node in "ab"}
    assert kept == {"a": ["step-1", "step-3", "step-4"], "b": ["step-3", "step-4"]}


def test_a_spare_that_serves_another_run_is_left_alone(disks, monkeypatch):
    cluster = disks(members="b")
    cluster.look()
    monkeypatch.setattr(handlers, "time", SimpleNamespace(time_ns=lambda: cluster.now))
    cluster.members = ["a"]
    cluster.up("other")
    assert look(cluster, "b").tenant.run == "run1"
    cluster.pass_time(4)
    cluster.replicator.enlist_spares()
    assert (look(cluster, "b").tenant.run, look(cluster, "b").start.run) == ("run2", "run1")


def test_drafts_and_special_files_are_no_part_of_a_checkpoint(tmp_path):
    (tmp_path / "step-1/empty").mkdir(parents=True)
    (tmp_path / "step-1/.orch-sync-1.draft").touch()
    os.mkfifo(tmp_path / "step-1/pipe")
    series = Series(str(tmp_path), "", "step-*")
    assert list(listing.files_under(series, str(tmp_path / "step-1"))) == ["empty"]
    assert listing.files_under(series, str(tmp_path / "gone")) == {}


def test_a_folder_that_only_a_container_has_is_asked_by_way_of_a_shell(tmp_path):
    (tmp_path / "step-1").write_text("w")
    series = Series("", str(tmp_path), "step-*", inside=Environment(None, {}))
    assert container_access.ask(series, Claim(1, "run", "a")) == "a"
    assert container_access.ask(series, Scan(0)) == handlers.answer(replace(series, folder=str(tmp_path)), Scan(0))
    with pytest.raises(Refusal, match="cannot be used in the container: .*cannot create"):
        container_access.ask(replace(series, seen_as=str(tmp_path / "step-1")), Claim(1, "run", "a"))


def test_the_helper_answers_for_the_disk(tmp_path):
    (tmp_path / "step-1").write_text("w")
    request = AskDisk(Series(str(tmp_path), "", "step-*"), "Scan", {"newest": 1})
    assert helper_requests.ask_disk(None, request).names == ["step-1"]
    with pytest.raises(Refusal, match="No such file"):
        helper_requests.ask_disk(None, replace(request, kind="EndAttempt", body={"succeeded": True}))


@pytest.mark.parametrize(
    ("more", "path", "on_node"),
    [
        ({}, "/work/out", "{0}/out"),
        ({}, "/work/deep/out", ""),
        ({}, "/other", None),
        ({"args": ("--volumes-from=x",)}, "/other", ""),
    ],
)
def test_a_containers_path_is_found_on_the_node(tmp_path, more, path, on_node):
    container = Container(image="image", volumes=(f"{tmp_path}:/work", f"{tmp_path}/gone:/work/deep"), **more)
    assert helper_requests.on_node(None, OnNode(container, "/work", path)) == (on_node and on_node.format(tmp_path))
    assert helper_requests.on_node(None, OnNode(None, str(tmp_path), "a/../b")) == f"{tmp_path}/b"

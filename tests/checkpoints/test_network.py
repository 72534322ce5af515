"""How copiers ask each other's disks and pass files on. The messages are real, and only TLS is left out."""

import json
import os
from dataclasses import replace
from queue import Empty
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.node import peers
from orchestrator.node.checkpoints import helper_requests, job_end
from orchestrator.node.checkpoints.copier import network as network_module
from orchestrator.node.checkpoints.copier.network import CopierPool
from orchestrator.node.checkpoints.disk import listing
from orchestrator.node.convert import dumps, from_json
from orchestrator.node.files import batches
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import AskCopier, Claim, Fetch, FileToFetch, OnNode, Scan, StoreManifest
from orchestrator.node.protocol.commands import Container
from orchestrator.node.protocol.copying import Copying
from tests.checkpoints.kit import SERIES, START, Folder, file, files, manifest_of

FROM_A = FileToFetch(0, "sub/w", file(), "a", "step-1/sub/w")
FETCH = Fetch(1, "save-1", "step-1", [FROM_A])
COPY = ".orch-sync-copies/save-1/0/step-1/sub/w"


class Network:
    """The nodes a, b and c, of which a has a save."""

    def __init__(self, path):
        self.folders = {node: Folder(path / node) for node in "abc"}
        self.links = {node: CopierPool(node, Copying(each.series, None, START)) for node, each in self.folders.items()}
        self.links["a"].places = {node: (node, 1) for node in "abc"}
        self.folders["a"].write("step-1", files("sub/w"))
        self.dialled = []
        self.before_read = lambda: None

    def carry(self, place, credentials, request, nbytes=0):
        self.dialled.append(place[0])
        if request.read:
            self.before_read()
        for event, blob in self.links[place[0]].answer(from_json(AskCopier, json.loads(dumps(request)))):
            yield json.loads(dumps(event)), blob

    def ask(self, **requests):
        return self.links["a"].ask(requests)

    def copy_on(self, node):
        return listing.files_under(SERIES, str(self.folders[node].path / COPY)).get("")


@pytest.fixture
def network(tmp_path, monkeypatch):
    network = Network(tmp_path)
    monkeypatch.setattr(peers, "ask", network.carry)
    return network


def test_an_unexpected_error_is_named_by_its_kind_and_a_long_one_is_cut():
    assert network_module.describe_error(KeyError("x")) == "KeyError('x')"
    assert network_module.describe_error(Refusal("x" * 501)) == "x" * 500


def test_files_arrive_after_their_folders_and_with_only_their_permissions():
    found = network_module.entries([("0/step-1/w", FROM_A)])
    assert [(each.path, each.mode) for each in found] == [("0", 0o755), ("0/step-1", 0o755), ("0/step-1/w", 0o644)]


def test_a_copier_asks_its_own_disk_directly_and_the_others_by_a_link(network):
    found = network.ask(b=Scan(0), a=Scan(0), z=Scan(0))
    assert [(node, scan.names) for node, scan in found.replies.items()] == [("b", []), ("a", ["step-1"])]
    assert (found.errors, network.dialled) == ({"z": "it is not known where its copier listens"}, ["b"])


def test_a_copier_knows_the_latest_epoch_and_when_it_was_last_asked(network):
    asked = network.links["b"]
    asked.last_asked = 0
    network.ask(b=Scan(0))
    assert asked.epoch == 0 < asked.last_asked
    for epoch in (5, 3):
        network.ask(b=Claim(epoch, "run", "b"))
    assert asked.epoch == 5


def test_a_manifest_is_stored_only_if_its_paths_stay_inside(network):
    found = network.ask(
        b=StoreManifest(1, manifest_of("step-1")), c=StoreManifest(1, manifest_of("step-1", files("../w")))
    )
    assert list(found.errors) == ["c"]
    assert [network.folders[node].recorded() for node in "bc"] == [["step-1"], []]


@pytest.mark.parametrize("change", [{"id": "a/b"}, {"name": "other"}])
def test_only_a_checkpoint_is_taken(network, change):
    assert network.ask(b=replace(FETCH, **change)).errors["b"].endswith("is no checkpoint")


def test_only_a_checkpoints_files_are_given(network):
    network.folders["a"].write("notes", files(""))
    request = replace(FETCH, files=[replace(FROM_A, place="notes")])
    assert network.ask(b=request).errors == {"b": "notes is no part of a checkpoint"}


@pytest.mark.parametrize(("is_readable", "count"), [(True, 0), (False, 1)])
def test_a_file_is_taken_back_from_a_container_only_if_it_cannot_be_read(network, monkeypatch, is_readable, count):
    monkeypatch.setattr(os, "access", lambda *_, **__: is_readable)
    monkeypatch.setattr(listing, "reclaim", mock.Mock())
    assert (network.ask(b=FETCH).errors, listing.reclaim.call_count) == ({}, count)


def test_a_copy_keeps_its_stamp_and_is_flushed(network, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock())
    assert network.ask(b=FETCH).errors == {}
    assert network.copy_on("b") == file() and os.fsync.called


def test_a_node_fetches_its_own_file_without_a_link(network):
    assert network.ask(a=FETCH).errors == {}
    assert (network.copy_on("a"), network.dialled) == (file(), [])


def test_the_second_of_a_chain_reads_from_the_first(network):
    following = replace(FETCH, files=[replace(FROM_A, follows="b")])
    assert network.ask(c=following, b=FETCH).errors == {}
    assert network.copy_on("b") == network.copy_on("c") == file()
    assert sorted(network.dialled) == ["a", "b", "b", "c"]


def test_a_file_is_passed_on_while_it_arrives(network):
    passed_on = network.links["b"].answer(AskCopier(read=[(COPY, 0)], follow=1))
    early = []
    network.before_read = lambda: early.append(next(passed_on))
    assert network.ask(b=FETCH).errors == {}
    assert [batches.unpack(blob) for _, blob in (*early, *passed_on)] == [b"", b"x" * 9000]


@pytest.mark.parametrize(("path", "follow"), [("step-1/v", 1), (COPY, 0)])
def test_a_file_that_is_not_followed_is_read_from_the_disk_during_a_fetch(network, path, follow):
    network.folders["b"].write(path, files("", size=3))
    read = []
    request = AskCopier(read=[(path, 0)], follow=follow, expected={path: file(3)})
    network.before_read = lambda: read.append(next(network.links["b"].answer(request)))
    assert network.ask(b=FETCH).errors == {}
    assert [batches.unpack(blob) for _, blob in read] == [b"xxx"]


def test_a_follower_waits_two_minutes_at_most(network, monkeypatch):
    clock = iter([0, 120])
    monkeypatch.setattr(network_module, "time", SimpleNamespace(monotonic=lambda: next(clock, 120)))
    with pytest.raises(Refusal, match="has changed or gone"):
        next(network.links["b"].answer(AskCopier(read=[(COPY, 0)], follow=1, expected={COPY: file()})))


def test_a_fetch_ends_when_a_later_attempt_begins(network):
    network.before_read = lambda: network.ask(b=Claim(2, "run", "b"))
    assert network.ask(b=FETCH).errors == {"b": "a later attempt has begun"}
    assert network.copy_on("b") is None


def test_a_fetch_fails_if_its_supplier_stops_early(network):
    network.links["a"].answer = lambda request: iter(())
    assert network.ask(b=FETCH).errors == {"b": "a sent only a part"}


def test_nothing_is_fetched_into_a_folder_that_only_a_container_has():
    inside = CopierPool("a", Copying(replace(SERIES, folder=""), None, START))
    assert inside.ask({"a": FETCH}).errors == {"a": "/out cannot be reached from outside the container"}


@pytest.mark.parametrize(
    ("kind", "body", "signs"),
    [("Scan", {"newest": 1}, 121), ("EndAttempt", {"succeeded": True}, None)],
    ids=["look", "change"],
)
def test_only_a_look_is_given_up_after_two_minutes(network, monkeypatch, kind, body, signs):
    monkeypatch.setattr(network_module, "in_background", lambda work: None)
    monkeypatch.setattr(
        network_module, "SimpleQueue", lambda: mock.Mock(**{"get.side_effect": [*[Empty] * 200, ["late"]]})
    )
    said = []
    try:
        for event, _ in network.links["a"].answer(AskCopier(kind=kind, body=body)):
            said.append(event)
    except Refusal as refusal:
        said.append(str(refusal))
    assert said == ([None] * signs + ["its disk does not answer"] if signs else [None] * 200 + [["late"]])


# What the supervisor and the helper ask of a disk themselves.


def test_a_jobs_end_is_noted_and_a_later_checkpoint_is_progress(tmp_path):
    folder = Folder(tmp_path)
    folder.write("step-1", files("w"))
    folder.write("step-2", files("w"))
    watch = job_end.SaveWatch(folder.series)
    assert [watch.end(True, resumed_from) for resumed_from in ("step-1", "step-2")] == [True, False]
    assert folder.backups.job_end(None)[0] == "succeeded"


def test_progress_is_unknown_where_only_a_container_sees_the_checkpoints(monkeypatch):
    monkeypatch.setattr(job_end.container_access, "ask", mock.Mock(side_effect=Refusal("it has gone")))
    assert job_end.SaveWatch(replace(SERIES, folder="")).end(False, "") is None


@pytest.mark.parametrize(
    ("works", "source", "path", "on_node"),
    [
        (True, "{0}", "/data/out", "{0}/out"),
        (True, "{0}", "/other", ""),
        (True, ".", "/data", ""),
        (False, "{0}", "/data", ""),
    ],
)
def test_a_running_container_is_asked_for_its_mounts(tmp_path, monkeypatch, works, source, path, on_node):
    mounts = json.dumps([{"Source": source.format(tmp_path), "Destination": "/data"}])
    monkeypatch.setattr(
        helper_requests.engines, "working_engine", lambda _: SimpleNamespace(ask=lambda *_: (works, mounts))
    )
    assert helper_requests.on_node(None, OnNode(Container(name="box"), None, path)) == on_node.format(tmp_path)


def test_a_new_container_has_the_nodes_workdir_unless_a_volume_covers_it(tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    request = OnNode(Container(image="i", volumes=("/cache:/cache",)), str(work), f"{work}/out")
    assert helper_requests.on_node(None, request) == f"{work}/out"
    covered = Container(image="i", volumes=("/cache:/cache", f"{work}:{tmp_path}"))
    assert helper_requests.on_node(None, replace(request, container=covered)) == f"{work}/work/out"

"""Links of several streams, and direct links between the controller and a node."""

import hashlib
import os
import time
from contextlib import closing

import pytest

from orchestrator.events import QUIET
from orchestrator.node import peers, sockets
from orchestrator.node.files import batches, hashing
from orchestrator.node.protocol import Refusal
from orchestrator.transfer import credentials
from orchestrator.transfer.copy import source_of
from orchestrator.transfer.delivery import deliver
from tests.support import wait_for
from tests.transfer.test_copy import begun

MIB = 1 << 20
KEYS = credentials.new()


def answered(answer, streams):
    listener = sockets.listen("127.0.0.1")
    with closing(peers.Server(listener, KEYS, answer)):
        with closing(peers.dial(listener.getsockname(), KEYS, "the request", streams)) as link:
            yield from link.receive()


@pytest.mark.parametrize("streams", [1, 2, 4])
@pytest.mark.parametrize("events", [0, 1, 23])
def test_events_arrive_whole_and_in_order(streams, events):
    blobs = [os.urandom(number * 30_000 % 400_001) for number in range(events)]
    arrived = answered(lambda request: ((request, blob) for blob in blobs), streams)
    assert list(arrived) == [("the request", blob) for blob in blobs]


@pytest.mark.parametrize("streams", [1, 3])
def test_an_error_arrives_after_the_events_before_it(streams):
    def answer(request):
        yield from ((number, b"") for number in range(4))
        raise Refusal("the disk is gone")

    arrived = []
    with pytest.raises(peers.Broken, match="the disk is gone"):
        arrived.extend(number for number, _ in answered(answer, streams))
    assert arrived == [0, 1, 2, 3]


def test_a_sender_stops_once_its_reader_has_left():
    ended = []

    def endless(request):
        try:
            while True:
                yield None, bytes(MIB)
        finally:
            ended.append(True)

    with closing(answered(endless, streams=3)) as arriving:
        next(arriving)
    wait_for(lambda: ended)


@pytest.mark.parametrize(
    ("cores", "mebibytes", "streams"), [(64, 200, 1), (64, 600, 2), (64, 10**6, 4), (4, 10**6, 2), (1, 10**6, 1)]
)
def test_streams_grow_with_the_copy_and_the_machine(monkeypatch, cores, mebibytes, streams):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    assert peers.streams_for(mebibytes * MIB) == streams


def test_a_hash_on_another_core_is_the_same(monkeypatch):
    monkeypatch.setattr(hashing, "_HAS_SPARE_CORE", True)
    monkeypatch.setattr(hashing, "_WORTH_A_THREAD", 10_000)
    running = hashing.RunningHash()
    plain = hashlib.sha256()
    for number in range(40):
        block = os.urandom(4000)
        running.update(block)
        plain.update(block)
        if number % 13 == 0:
            assert running.hexdigest() == plain.hexdigest()


@pytest.mark.parametrize(("seconds_a_batch", "last_kind"), [(0, b"="), (1, b"z")])
def test_text_is_compressed_only_for_a_slow_link(monkeypatch, seconds_a_batch, last_kind):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(batches, "_BUFFERED", 1)
    kinds = []
    for _, blob in batches.pack([[batches.Block(b"text" * (batches.BATCH_BYTES // 4))] * 3]):
        clock[0] += seconds_a_batch
        kinds.append(blob[:1])
    assert kinds[0] == b"z" and set(kinds[1:]) == {last_kind}
    assert (len(kinds) == 12) == bool(seconds_a_batch)  # a slow link also gets smaller batches


def test_a_large_file_that_was_just_written_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_RECENT", 0.2)
    monkeypatch.setattr(batches, "_WORTH_WAITING", 3)
    hashes = []
    monkeypatch.setattr(batches, "RunningHash", lambda: hashes.append(hashlib.sha256()) or hashes[-1])
    (tmp_path / "new").write_bytes(b"abc")
    assert list(batches.blocks(str(tmp_path / "new")))[-1].digest == hashlib.sha256(b"abc").hexdigest()
    assert len(hashes) == 1


def test_a_node_with_no_links_copies_its_own_file(fleet_in, tmp_path):
    data = os.urandom(24 * MIB)
    (tmp_path / "big").write_bytes(data)
    fleet = fleet_in(tmp_path, tmp_path)
    source = source_of(str(tmp_path / "big"), fleet["a"], QUIET)
    assert not deliver(fleet, source, {name: (str(tmp_path / name),) for name in "ab"}, dict, QUIET).errors
    assert (tmp_path / "a/big").read_bytes() == (tmp_path / "b/big").read_bytes() == data


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.parametrize("beside_ssh", ["open", "closed", "cut midway"])
def test_large_files_go_beside_ssh_where_they_can_and_else_over_it(make_cluster, beside_ssh):
    cluster = make_cluster(1)
    [host] = cluster
    cluster.orch("up", cluster.inventory(job={"workdir": "~"}), "--", "true").expect()
    files = {"a": b"first", "big": os.urandom(40 * MIB), "last": b"after it"}
    (cluster.cwd / "tree").mkdir()
    for name, data in files.items():
        (cluster.cwd / "tree" / name).write_bytes(data)

    def move(*words, has_begun):
        host.heal()
        host.nft("tcp dport 22 counter")
        if beside_ssh == "closed":
            host.firewall(allow=[22])
        if beside_ssh == "cut midway":
            host.shape("100mbit", "mgmt")
            cluster.controller.shape("100mbit", "mgmt")
        command = cluster.spawn(*words)
        if beside_ssh == "cut midway":
            wait_for(has_begun)
            host.nft("tcp dport != 22 reject with tcp reset")
        command.wait().expect()

    def fetched_some():
        return any(draft.stat().st_size > MIB for draft in (cluster.cwd / "got" / host.name / "tree").glob("*.draft"))

    move("copy", "tree", ".", has_begun=lambda: begun(host, "tree", 1))
    over_ssh = host.run("nft list ruleset", root=True).stdout.partition(" bytes ")[2].split()[0]
    assert (int(over_ssh) < MIB) == (beside_ssh == "open")
    move("fetch", "tree", "--out", "got", has_begun=fetched_some)
    for folder in (host.home / "tree", cluster.cwd / "got" / host.name / "tree"):
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files

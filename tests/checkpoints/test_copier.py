"""Real copiers, as threads with TLS links on the loopback, under a stand-in for their supervisors."""

import json
import socket
import threading
from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.copier import network, process, replication_loop
from orchestrator.node.checkpoints.copier.network import CopierPool
from orchestrator.node.checkpoints.copier.process import Copier
from orchestrator.node.checkpoints.job_end import SaveWatch
from orchestrator.node.convert import dumps, from_json
from orchestrator.node.protocol.checkpoints import Fetch, FileInfo, FileToFetch, Manifest, Scan, StoreManifest
from orchestrator.node.protocol.copying import AttemptStart, CopierNews, CopierOrder, Copying
from orchestrator.node.protocol.series import Series
from orchestrator.transfer import credentials
from tests.support import wait_for


class CopierInThread(Copier):
    """Ends its heartbeat with its run, as the end of its process would. Otherwise it would beat into later tests."""

    def _keep_heartbeat(self):
        self.heartbeat = threading.current_thread()
        super()._keep_heartbeat()

    def run(self):
        super().run()
        self._series = replace(self._series, folder="")
        wait_for(lambda: hasattr(self, "heartbeat"))
        self.heartbeat.join()


class Node:
    def __init__(self, name, folder, keys):
        self.folder = folder
        self.copying = Copying(
            Series(str(folder), "/out", "step-*", "done"), keys, AttemptStart("run", 1, 100, nodes=3)
        )
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.line.settimeout(15)
        copier = CopierInThread(name, self.copying, self.listener, theirs)
        self.thread = threading.Thread(target=copier.run, daemon=True)
        self.thread.start()
        self.news = CopierNews()

    def tell(self, order):
        self.line.send(dumps(order))

    def until(self, holds):
        while not holds(self.news):
            self.news = from_json(CopierNews, json.loads(self.line.recv(1 << 17)))
        return self.news

    def save(self, name, **files):
        (self.folder / name).mkdir(parents=True)
        for path, text in files.items():
            (self.folder / name / path).write_text(text)

    def end(self, succeeded=False, resumed_from=""):
        return SaveWatch(self.copying.series).end(succeeded, resumed_from)


class Nodes(dict):
    attempt = 1

    @property
    def places(self):
        return {name: node.listener.getsockname() for name, node in self.items()}

    def resume(self, members):
        self.attempt += 1
        self.order = CopierOrder(self.attempt, tuple(members), self.places)
        for name in reversed(members):
            self[name].tell(replace(self.order, resume=True))
        return [self[name].until(lambda news: news.attempt == self.attempt) for name in members]

    def start(self, members):
        news = self.resume(members)
        for name in reversed(members):
            self[name].tell(replace(self.order, begin=True))
            self[name].until(lambda news: news.begun == self.attempt)
        return news

    def finish(self):
        for node in self.values():
            node.tell(CopierOrder(finish=True))
            node.line.close()
        for node in self.values():
            node.thread.join(20)
        assert not any(node.thread.is_alive() for node in self.values())


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    for name in ("_FASTEST_SCAN", "_SCAN_PER_DISK", "_RETRY_PAUSE"):
        monkeypatch.setattr(replication_loop, name, 0.02)
    monkeypatch.setattr(process, "_LINGER", 60)
    keys = credentials.new()
    found = Nodes({name: Node(name, tmp_path / name / "out", keys) for name in "abcd"})
    yield found
    for node in found.values():
        node.line.close()
    for node in found.values():
        node.thread.join(20)
        node.listener.shutdown(socket.SHUT_RDWR)
        node.listener.close()


def test_each_member_reads_the_checkpoint_ahead_of_its_job(nodes, monkeypatch):
    read = []
    monkeypatch.setattr(process, "read_ahead", lambda series, name: read.append(f"{series.folder}/{name}"))
    nodes.start("abc")
    nodes["a"].save("step-1", weights="w", done="")
    nodes["a"].until(lambda news: news.checkpoint)
    nodes.resume("abc")
    wait_for(lambda: len(read) == 3)
    assert sorted(read) == [f"{nodes[name].folder}/step-1" for name in "abc"]


def test_a_save_is_copied_to_the_spare_which_then_passes_it_down_a_chain(nodes):
    assert "no checkpoint" in nodes.start("abc")[0].notes[0]
    nodes["a"].save("step-1", weights="w" * 600_000, done="")
    safe = nodes["a"].until(lambda news: news.checkpoint).checkpoint
    assert (safe.path, safe.kept) == ("/out/step-1", "copied")
    assert (nodes["a"].end(), nodes["a"].end(resumed_from="step-1"), nodes["b"].end()) == (True, False, False)

    nodes["a"].folder.rename(nodes["a"].folder.with_name("lost"))
    news = nodes.start("dbc")
    assert [(each.name, each.refusal) for each in news] == [("step-1", "")] * 3
    assert news[1].variables == {"ORCH_CHECKPOINT": "/out/step-1", "ORCH_CHECKPOINT_STEP": "1"}
    assert news[0].notes == ("Copying step-1 from d to b, c", "Resuming from /out/step-1") and not news[1].notes
    assert [len((nodes[name].folder / "step-1/weights").read_text()) for name in "dbc"] == [600_000] * 3


def test_the_last_save_is_copied_before_the_copiers_leave(nodes):
    nodes.start("abc")
    nodes["a"].save("step-1", weights="w", done="")
    for name in "abc":
        nodes[name].end(succeeded=True)
    nodes.finish()
    assert [name for name in "bcd" if list(nodes[name].folder.rglob("weights"))]


def test_every_member_hears_a_refusal(nodes):
    nodes.start("abc")
    for step in (1, 2, 3):
        nodes["a"].save(f"step-{step}", weights="w")
    assert "step-1: no node has a whole done" in nodes["a"].until(lambda news: news.warning).warning
    news = nodes.resume("abc")
    assert all("cannot resume from step-3" in each.refusal for each in news) and not news[0].warning


def test_a_save_beside_the_pattern_is_told_of(nodes):
    nodes.start("abc")
    nodes["a"].save("v0/step-1", weights="w")
    assert "/out/v0/step-1, but no checkpoint matches" in nodes["a"].until(lambda news: news.warning).warning
    nodes["a"].save("step-1", weights="w")
    nodes["a"].until(lambda news: not news.warning)


def test_a_copier_takes_and_gives_only_a_checkpoints_files_as_recorded(nodes):
    nodes["a"].save("step-1", weights="w")
    nodes["a"].save("private", weights="w")
    status = (nodes["a"].folder / "step-1/weights").stat()
    info = FileInfo(1, status.st_mtime_ns, status.st_mode)
    pool = CopierPool("z", nodes["a"].copying)
    pool.places = nodes.places

    def fetch(path="weights", place="step-1/weights", info=info, save_id="save-1", name="step-1"):
        request = Fetch(1, save_id, name, [FileToFetch(0, path, info, "a", place)])
        return pool.ask({"b": request}).errors.get("b", "")

    assert "no part of a checkpoint" in fetch(place="private/weights")
    assert "has changed or gone" in fetch(info=info._replace(mtime_ns=info.mtime_ns + 1))
    assert "out of its folder" in fetch(path="../../../x")
    assert "is no checkpoint" in fetch(save_id="a/b") and "is no checkpoint" in fetch(name="other")
    assert "is no checkpoint" in pool.ask({"b": StoreManifest(1, Manifest("save-1", "other", {}))}).errors["b"]
    assert "not known where" in pool.ask({"y": Scan(1)}).errors["y"]
    assert not list(nodes["b"].folder.rglob("weights"))
    assert not fetch() and list(nodes["b"].folder.rglob("weights"))


def test_a_disk_that_hangs_is_given_up():
    answers = network.while_working(threading.Event().wait, patience=-1)
    with pytest.raises(Exception, match="does not answer"):
        next(answers)


def test_copiers_leave_by_themselves_when_rank_0s_is_gone(nodes, monkeypatch):
    monkeypatch.setattr(process, "_LINGER", 0.1)
    nodes["b"].tell(CopierOrder(finish=True))
    wait_for(lambda: not nodes["b"].thread.is_alive())

"""Disks in folders, with a clock of their own, on which the real chooser and copier work without processes or links."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from orchestrator.inventory.model import Job, Node
from orchestrator.node.checkpoints import restore
from orchestrator.node.checkpoints.chooser.choice import Criteria
from orchestrator.node.checkpoints.copier.replicator import Replicator
from orchestrator.node.checkpoints.disk import backup_store, handlers, listing, space
from orchestrator.node.checkpoints.manifests import names
from orchestrator.node.checkpoints.pool import Answers
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import EndAttempt, Fetch
from orchestrator.node.protocol.series import Series
from orchestrator.remote.fleet import Fleet
from orchestrator.transfer import resume
from orchestrator.transfer.launching import Launching, Origin
from orchestrator.transfer.resume import Resume
from tests.templates.kit import Heard, plan_of

SECOND = 10**9


class Cluster:
    """Use it within `simulated`. It is also the `Pool` that the procedures ask."""

    def __init__(self, folder, nodes=("a", "b"), pattern="step-*", done="", shared=False, **more):
        self.now = 1_000_000 * SECOND + 1
        self.folders = {node: f"{folder}/{'all' if shared else node}" for node in nodes}
        self.series = {node: Series(at, at, pattern, done, **more) for node, at in self.folders.items()}
        self.members = list(nodes)
        self.away = set()
        self.capacities = {}  # by folder
        self.renamed = set()
        self.open_files = set()
        self.during_copy = lambda: None
        self.origin = None
        self.fleet = Fleet([])
        self.heard = Heard()
        self.replicator = None
        self.runs = 0
        for at in self.folders.values():
            os.makedirs(at, exist_ok=True)

    # The pool.

    @property
    def first(self):
        return self.series[self.members[0]]

    def ask(self, requests):
        answers = Answers()
        for node, request in requests.items():
            try:
                if node in self.away:
                    raise Refusal("it cannot be reached")
                is_fetch = isinstance(request, Fetch)
                answers.replies[node] = (
                    self._fetch(node, request) if is_fetch else handlers.answer(self.series[node], request)
                )
            except (Refusal, OSError) as error:
                answers.errors[node] = str(error)
        return answers

    def _fetch(self, node, fetch):
        for file in fetch.files:
            self.during_copy()
            source = f"{(self.origin or self).folders[file.holder]}/{file.place}"
            if {node, file.holder} & self.away or os.stat(source).st_mtime_ns // SECOND != file.info.mtime_ns // SECOND:
                raise Refusal("the copy broke off")
            if os.stat(source).st_size != file.info.size:
                raise Refusal("the file has changed")
            target = f"{self.folders[node]}/{names.backup_path(fetch.id, fetch.name, file.rank, file.path)}"
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(source, f"{target}.draft")
            os.utime(f"{target}.draft", ns=(file.info.mtime_ns, file.info.mtime_ns))
            os.rename(f"{target}.draft", target)

    # The disks.

    def pass_time(self, seconds=0.001):
        self.now += int(seconds * SECOND)

    def touch(self, place):
        self.pass_time()
        os.close(os.open(place, os.O_WRONLY | os.O_CREAT))
        os.utime(place, ns=(self.now, self.now))
        return self.now

    def write(self, node, path, data, mode="wb"):
        """As the job or the user. Time stands still, so two nodes' files may have one stamp."""
        place = f"{self.folders[node]}/{path}"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        with open(place, mode) as file:
            file.write(data.encode() if isinstance(data, str) else data)
        os.utime(place, ns=(self.now, self.now))

    def save(self, name, *parts):
        """Write each member's files, given as contents by path or as a list of paths."""
        self.pass_time()
        for node, files in zip(self.members, parts, strict=False):
            for path, data in files.items() if isinstance(files, dict) else dict.fromkeys(files, "x").items():
                self.write(node, names.job_path(name, path), data)

    def remove(self, node, path):
        place = f"{self.folders[node]}/{path}"
        if os.path.isdir(place):
            shutil.rmtree(place)
        elif os.path.lexists(place):
            os.unlink(place)

    def lose_disk(self, node):
        shutil.rmtree(self.folders[node])
        os.makedirs(self.folders[node])

    def contents(self, node, path=""):
        """Return all files' contents and links' targets below a path."""
        top = names.job_path(self.folders[node], path)
        found = {"": _content(top)} if os.path.isfile(top) else {}
        for parent, folders, files in os.walk(top):
            links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
            for name in (*files, *links):
                found[f"{parent}/{name}"[len(top) + 1 :]] = _content(f"{parent}/{name}")
        return found

    def free_and_total(self, folder):
        if folder not in self.capacities:
            return 1 << 40, 1 << 40
        found = [
            os.lstat(f"{parent}/{name}") for parent, _, files in os.walk(folder) for name in files if "json" not in name
        ]
        used = sum({status.st_ino: status.st_size for status in found}.values())
        return self.capacities[folder] - used, self.capacities[folder]

    # A run.

    def up(self, command="train", fresh=False, origin=None, run=None, begins=True):
        """Launch a run, and return the name of its checkpoint. With `run`, restart that one."""
        self.runs += 1
        self.heard = Heard()
        attempt = self.start.attempt + 1 if run else 1
        fleet = Fleet(SimpleNamespace(name=node, node=Node(node, node)) for node in self.members)
        source = origin and Origin(*origin[:2], origin[2] if origin[2:] else self)
        launching = Launching(run=run or f"run{self.runs}", attempt=attempt, fresh=fresh, origin=source)
        launch = Resume(fleet, Job(command=command), plan_of(len(self.members), gpus=1), launching, self.heard)
        self.origin = None
        with mock.patch.object(launch, "_locate", lambda *_: self):
            launch.decide({node: self.folders[node] for node in self.members}, "out", self.first)
        copying = launch.carry_out()
        if begins:
            self.start = copying[self.members[0]].start
            self._begin({node: each.first for node, each in copying.items()})
        return copying[self.members[0]].first.name

    def restart(self, rejected=""):
        """As the nodes do by themselves."""
        self.origin = None
        self.start = replace(self.start, attempt=self.start.attempt + 1, epoch=self.start.epoch + 1)
        resumptions = restore.restart(
            self, self.first, self.members, self.spares, Criteria(self.start, rejected=rejected)
        )
        self.heard = Heard(notes=list(resumptions[self.members[0]].notes))
        self._begin(resumptions)
        return self.resumption.name

    def _begin(self, resumptions):
        self.origin = None
        self.resumption = resumptions[self.members[0]]
        self.ask({node: each.begin for node, each in resumptions.items()}).require()
        self.replicator = Replicator(self, self.first, self.members, self.spares, self.resumption.begin)
        self.replicator.enlist_spares()
        self.pass_time()

    @property
    def spares(self):
        return [node for node in self.folders if node not in self.members]

    @property
    def said(self):
        return "\n".join([*self.heard.warnings, *self.heard.notes])

    def look(self, after=0.5):
        """Let time pass, and the copiers look once."""
        self.pass_time(after)
        for node in self.folders.keys() - self.away:
            handlers.heartbeat(self.series[node], node, self.start.epoch, is_job_running=node in self.members)
        self.replicator.record(self.now / SECOND)

    def replicate(self, quiet_seconds=0.5):
        """Let the copiers record and copy what there is. Returns the name of the newest that is safe."""
        self.look()
        self.look(quiet_seconds)
        self.replicator.replicate()
        self.look(0)
        return self.replicator.safe and self.replicator.safe.path[len(self.first.seen_as) + 1 :]

    def end(self, succeeded=False):
        self.ask(dict.fromkeys(self.members, EndAttempt(succeeded)))
        self.open_files.clear()
        self.pass_time(6)


def _content(place):
    if os.path.islink(place):
        return f"-> {os.readlink(place)}".encode()
    with open(place, "rb") as file:
        return file.read()


@contextmanager
def simulated(cluster):
    """Give the product the cluster's clock, room and open files in place of this machine's."""
    stand_ins = [
        (backup_store, "touch", cluster.touch),
        (handlers, "touch", cluster.touch),
        (space, "free_and_total", cluster.free_and_total),
        (listing, "was_renamed", lambda top, files: top in cluster.renamed),
        (
            listing,
            "is_being_written",
            lambda top, files: any(names.job_path(top, p) in cluster.open_files for p in files),
        ),
        (resume, "time", SimpleNamespace(time=lambda: cluster.now / SECOND)),
        (resume.credentials, "new", lambda: None),
        (os, "fsync", lambda descriptor: None),
    ]
    with ExitStack() as patches:
        for owner, name, stand_in in stand_ins:
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        yield cluster

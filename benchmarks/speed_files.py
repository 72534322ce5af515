"""The rows about moving files over links that are not slowed: `copy`, `fetch` and `sync`, beside scp and rsync."""

import contextlib
import filecmp
import itertools
import os
import random
import re
import shlex
import shutil
import statistics
import threading
from pathlib import Path

from orchestrator.node.checkpoints.manifests.names import BACKUP_STORE
from orchestrator.node.files.removal import remove_all
from tests.support import need

from .speed_bench import Figure, Goal, cpu_seconds, measure

GIB = 1 << 30
SCP = "scp -q -c aes128-gcm@openssh.com"
STEPS_SCRIPT = Path(__file__).with_name("speed_steps.py")
_LOOK_EVERY = 0.025  # seconds


class NodeCpu:
    """Adds up the CPU seconds of all that a host's sshd starts during a `with` block, by watching those processes."""

    def __init__(self, host):
        self._sshd = int((host.folder / "sshd.pid").read_text())
        self._by_pid = {}
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self):
        self._watcher.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._watcher.join()

    @property
    def seconds(self):
        return sum(self._by_pid.values())

    def _watch(self):
        while not self._is_over.wait(_LOOK_EVERY):
            self._look_below(self._sshd)

    def _look_below(self, parent):
        with contextlib.suppress(OSError):  # it has just ended
            for pid in map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()):
                self._by_pid[pid] = cpu_seconds([pid])
                self._look_below(pid)


def _write_random(path, nbytes):
    """Write bytes that do not compress, as weights do not, and let them reach the disk before anything is timed."""
    block = os.urandom(1 << 20)
    with path.open("wb") as file:
        for _ in range(nbytes // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    return path


def _use_memory_once(source, scratch):
    """Write and delete a copy, so that each tool then writes into memory that was in use a moment ago.

    A virtual machine takes up to ten times as long over other memory, and that would fall on either tool by chance.
    """
    shutil.copyfile(source, scratch)
    scratch.unlink()


def _large_file_figures(bench, cluster, *, work, commands, source, copies, sender, receiver, must, aim):
    """Time how each tool copies `source` to `copies[tool]`. None, as sender or receiver, is the controller."""

    def take(tool):
        copies[tool].parent.mkdir(parents=True, exist_ok=True)
        _use_memory_once(source, scratch=copies[tool])
        with NodeCpu(cluster[0]) as first, NodeCpu(cluster[1]) as second:
            usage = measure(cluster, commands[tool])
        assert filecmp.cmp(source, copies[tool], shallow=False), f"{tool} did not copy the file"
        copies[tool].unlink()
        cpu = {None: usage.cpu, cluster[0]: first.seconds, cluster[1]: second.seconds}
        return {"time": usage.seconds, "sender": cpu[sender], "receiver": cpu[receiver]}

    gigabytes = source.stat().st_size / 1e9
    taken = bench.rounds(commands, take)
    source.unlink()
    seconds = {tool: [sample["time"] for sample in samples] for tool, samples in taken.items()}
    yield Figure(work, "s", seconds, Goal(must, "scp"), Goal(aim, "scp"))
    for end in ("sender", "receiver"):
        cpu = {tool: [sample[end] / gigabytes for sample in samples] for tool, samples in taken.items()}
        yield Figure(f"{work}: the {end}'s CPU", "s/GB", cpu)


def copy_between(bench):
    """`orch copy` from node to node, beside an scp that the first node runs itself."""
    cluster = bench.cluster(2, "files")
    nbytes = 2 * bench.sizes.weights
    sender, receiver = cluster
    key = shutil.copy(cluster.home / ".ssh/id_ed25519", sender.home / "key")
    sender.write("known", f"{receiver.address()} {receiver.public_key}\n")
    scp = f"{SCP} -i {Path(key).name} -o UserKnownHostsFile=known weights {receiver.address()}:got/"
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch copy` of {nbytes / GIB:.2g} GiB from node to node",
        commands={
            "orch": ["orch", "copy", f"{sender.name}:weights", "got/", "-l", receiver.name, "-i", cluster.inventory()],
            "scp": ["ssh", sender.name, scp],
        },
        source=_write_random(sender.home / "weights", nbytes),
        copies=dict.fromkeys(("orch", "scp"), receiver.home / "got/weights"),
        sender=sender,
        receiver=receiver,
        must=0.7,
        aim=0.4,
    )


def copy_to(bench):
    """`orch copy` from the controller to one node."""
    cluster = bench.cluster(2, "files")
    nbytes = bench.sizes.weights
    host = cluster[0]
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch copy` of {nbytes / GIB:.2g} GiB to a node",
        commands={
            "orch": ["orch", "copy", "weights", "got/", "-l", host.name, "-i", cluster.inventory()],
            "scp": [*SCP.split(), "weights", f"{host.name}:got/"],
        },
        source=_write_random(cluster.cwd / "weights", nbytes),
        copies=dict.fromkeys(("orch", "scp"), host.home / "got/weights"),
        sender=None,
        receiver=host,
        must=1.0,
        aim=0.5,
    )


def fetch(bench):
    """`orch fetch` from one node."""
    cluster = bench.cluster(2, "files")
    nbytes = bench.sizes.weights
    host = cluster[0]
    measure(cluster, ["orch", "up", cluster.inventory(nodes=[host.name], job={"workdir": "~"}), "--", "true"])
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch fetch` of {nbytes / GIB:.2g} GiB",
        commands={
            "orch": ["orch", "fetch", "weights", "--out", "got"],
            "scp": [*SCP.split(), f"{host.name}:weights", "got/"],
        },
        source=_write_random(host.home / "weights", nbytes),
        copies={"orch": cluster.cwd / "got" / host.name / "weights", "scp": cluster.cwd / "got/weights"},
        sender=host,
        receiver=None,
        must=1.0,
        aim=0.5,
    )


def write_project(folder, files, most_lines=130):
    """Write files of text, a hundred to a folder, in lines of 30 bytes. No two are alike, even across projects."""
    chance = random.Random()
    for number in range(files):
        path = folder / f"package{number // 100}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {chance.random()}\n" for line in range(chance.randint(7, most_lines))))


def _sync_commands(cluster, project):
    """Return how each tool brings the project to every host, into a folder of its own."""
    inventory = cluster.inventory(job={"sync": f"{project}/", "workdir": f"~/orch-{project}"})
    rsync = (
        f"printf '%s\\n' {' '.join(cluster.names)} | xargs -P 0 -I @ {need('rsync')} -a {project}/ @:rsync-{project}"
    )
    return {"orch": ["orch", "up", inventory, "--", "true"], "rsync": ["sh", "-c", rsync]}


def _modules_in(top):
    return [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names if name.endswith(".py")]


def sync(bench):
    """A whole `orch up -- true` with many small files, new and then unchanged, beside one `rsync -a` for each node."""
    cluster = bench.cluster(2, "files")
    files = bench.sizes.small_files
    numbers = itertools.count()
    for folder in (cluster.cwd, *(host.home for host in cluster)):  # the cluster would delete them one at a time
        bench.callback(lambda folder: remove_all(_modules_in(folder)), folder)

    def take(tool):
        # Nothing is deleted between rounds: for a while after that, ext4 is slow to make files.
        project = f"project{next(numbers)}"
        write_project(cluster.cwd / project, files)
        os.sync()
        command = _sync_commands(cluster, project)[tool]
        new = measure(cluster, command).seconds
        for host in cluster:
            assert len(_modules_in(host.home / f"{tool}-{project}")) == files, f"{tool} did not reach {host.name}"
        return new, measure(cluster, command).seconds

    taken = bench.rounds(["orch", "rsync"], take, most=2)
    for index, kind in enumerate(("new", "unchanged")):
        seconds = {tool: [sample[index] for sample in samples] for tool, samples in taken.items()}
        work = f"`orch up` with {files:,} {kind} small files, 2 hosts"
        yield Figure(work, "s", seconds, Goal(2, "rsync"), Goal(1, "rsync"))


def sync_scale(bench):
    """`orch up` and `orch clean` with nearly ten times the files of `sync`, which is the most that orch takes."""
    cluster = bench.cluster(1, "many files")
    few = bench.sizes.small_files
    many = few * 99 // 10
    taken = {}
    for files in (few, many):
        # Both ends are in memory, since a disk can take minutes to delete them afterwards. orch's stores are on disk.
        project = f"project{files}"
        write_project(cluster.controller.small_disk(cluster.cwd / project, "2g"), files, most_lines=10)
        workdir = cluster[0].small_disk(cluster[0].home / f"orch-{project}", "2g")
        taken[files] = measure(cluster, _sync_commands(cluster, project)["orch"])
        assert len(_modules_in(workdir)) == files, "orch did not reach the host"
    cleaning = measure(cluster, ["orch", "clean", "--older-than", "0s"])
    assert not any((cluster.orch_home / "code/contents").iterdir()), "orch did not clean its store"

    peer = f"{few:,} files"
    each = {name: [taken[files].seconds * 1e6 / files] for name, files in (("orch", many), (peer, few))}
    yield Figure(f"`orch up` with {many:,} new files, for each", "µs", each, Goal(1.2, peer), Goal(1, peer))
    yield Figure(f"Controller memory, {many:,} new files", "MB", {"orch": [taken[many].megabytes]}, Goal(300))
    yield Figure("`orch clean` of both", "s", {"orch": [cleaning.seconds]})


def copy_cost(bench):
    """What the copy of a checkpoint costs a training step, while each host's training keeps a core busy."""
    cluster = bench.cluster(2, "files")
    weights = _write_random(cluster.folder / "weights", bench.sizes.weights // 4)
    numbers = itertools.count()

    def take(_):
        workdir = f"steps{next(numbers)}"
        for host in cluster:
            (host.home / workdir).mkdir()
        copies = cluster[1].home / workdir / "out" / BACKUP_STORE / "*/0/step-1"
        job = {
            "command": shlex.join(map(str, ["python3", STEPS_SCRIPT, weights, copies, bench.sizes.idle / 15])),
            "workdir": f"~/{workdir}",
            "checkpoints": {"path": "out/step-*", "done": "done"},
        }
        printed = measure(cluster, ["orch", "up", cluster.inventory(job=job)]).head
        steps = [map(float, pair) for pair in re.findall(rb"before=(\S+) during=(\S+)", printed)]
        assert len(steps) == len(cluster), "a host did not train"
        return [1000 * statistics.mean(by_host) for by_host in zip(*steps, strict=True)]

    taken = bench.rounds(["orch"], take, most=2)["orch"]
    samples = {"orch": [during for _, during in taken], "no copy": [before for before, _ in taken]}
    yield Figure("A training step while a checkpoint is copied", "ms", samples, None, Goal(1.05, "no copy"))


ROWS = (copy_between, copy_to, fetch, sync, sync_scale, copy_cost)
